/* Reading parts of an opened group, as one request. */
#pragma once

#include "client/lib/tensor/plan.h"
#include "client/lib/tensor/reading.h"

/* Both need the client's lock, and may let go of it. The first only makes *parts, and fills the
 * lists of a source that has the group's manifest. */
bool group_plan_read(tensord_op *op, const struct tensord_receive_options *options,
                     struct plan_source *source, struct parts **parts, struct error *error);
bool group_start_read(tensord_op *op, const struct tensord_receive_options *options,
                      Pb__Receive *receive, struct error *error);
