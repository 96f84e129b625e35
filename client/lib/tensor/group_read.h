/* Reading parts of an opened group, as one request. */
#pragma once

#include "client/lib/tensor/reading.h"

/* It needs the client's lock, and may let go of it. */
bool group_start_read(tensord_op *op, const struct tensord_receive_options *options,
                      Pb__Receive *receive, struct error *error);
