/* The direct path, on which adapters read and write GPU memory in place. These need the client's
 * lock, and may let go of it. */
#pragma once

#include "client/lib/op/op.h"

/* If the daemon's settings call for it, gives each of the layout's segments that stays in a GPU an
 * exported region, and sets layout.is_exported. Where that cannot be done it tells the daemon why,
 * and fails only if the settings require the direct path. */
bool direct_export(tensord_op *op, struct error *error);

/* For a request whose layout has the same ranges as its flow's, which has been exported. */
void direct_inherit(tensord_op *op);

/* After a receive into such a layout. */
bool direct_flush(tensord_op *op, struct error *error);
