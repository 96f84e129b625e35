/* Publishing with TENSORD_DELTA. The base is this client's last snapshot of the name, for as long
 * as that is published, so it takes no memory of its own. These need the client's lock. */
#pragma once

#include "client/lib/op/op.h"

struct snapshot;

/* Fills the stage, and compares meanwhile. It lets go of the lock. */
struct snapshot *snapshot_take(tensord_op *op, const struct tensord_tensor *tensors, size_t count,
                               struct error *error);

/* Adds the delta to the layout, if there is one and room for it, and gives its size. It may let go
 * of the lock. */
uint64_t snapshot_add_annex(struct snapshot *snapshot);

/* Once its publish has been sent: makes it the name's base, until snapshot_forget. */
void snapshot_keep(struct snapshot *snapshot);
void snapshot_forget(tensord_op *op);

void snapshot_free(struct snapshot *snapshot); /* accepts NULL */
