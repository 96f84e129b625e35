/* One piece of a stream while it is filled: tensors, each in a block of its own. These need the
 * client's lock. */
#pragma once

#include "client/lib/op/client.h"
#include "common/tensor.h"

struct stream_piece {
    uint64_t number;
    bool is_end;
    uint64_t bytes;
    struct tensord_item *items;
    size_t count;
    size_t capacity;
    struct ordered_set names; /* by hash */
    struct arena arena;
    tensord_op *publish; /* once it has been sent */
    TAILQ_ENTRY(stream_piece) links;
};

struct stream_piece *piece_new(struct error *error);
void piece_free(struct stream_piece *piece); /* accepts NULL */

bool piece_has_name(struct stream_piece *piece, const char *name);

/* A block with the item's `bytes`, at *data: a snapshot, or with `hands_over` the caller's own.
 * With a `fence` it may be in GPU memory. It may let go of the lock. */
tensord_block *piece_store(tensord_op *op, const struct tensord_item *item, uint64_t bytes,
                           bool hands_over, tensord_fence *fence, const void **data,
                           struct error *error);

/* Takes over `block`, even if it fails. */
bool piece_add(struct stream_piece *piece, const struct tensord_item *item,
               const struct tensor_meta *meta, tensord_block *block, const void *data,
               struct error *error);
