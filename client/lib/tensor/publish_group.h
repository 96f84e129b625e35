/* Lays out a state dict as one publication; manifest.h has the format. */
#pragma once

#include "client/lib/op/op.h"

/* It needs the client's lock, and may let go of it. */
bool publish_group(tensord_op *op, const struct tensord_publish_options *options,
                   struct error *error);
