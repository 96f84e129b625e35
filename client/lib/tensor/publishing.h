/* What publishing a tensor and publishing a group share. These need the client's lock. */
#pragma once

#include "client/lib/op/op.h"
#include "common/tensor.h"

/* Adds the tensor's `bytes` to the layout, lent or staged as the flags say. */
bool publish_place(tensord_op *op, const struct tensord_item *item, uint64_t bytes,
                   struct error *error);

struct publish_content {
    const struct tensor_meta *meta;
    struct bytes user_data;
    const struct tensord_tensor *tensors; /* with their offsets in the layout */
    size_t count;
};

/* Takes the snapshot, if the layout calls for one, and sends the request. */
bool publish_send(tensord_op *op, const struct tensord_publish_options *options,
                  const struct publish_content *content, struct error *error);
