/* A publisher's memory, mapped by a reader on its host. These need the client's lock. */
#pragma once

#include "client/lib/op.h"

/* Maps the descriptors that came with `done`, and fills the result and its block. */
bool mapping_open(tensord_op *op, const Pb__Done *done, struct error *error);

/* Unmaps, and tells the daemon that the reader is done. */
void mapping_free(tensord_block *block);
