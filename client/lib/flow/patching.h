/* How a subscriber's gather uses deltas. It takes pieces from the plan, fetches the indexes of
 * their sources back to the step that it holds, and applies the tiles a batch at a time while the
 * next ones come. All those requests only peek. Whatever is left, for any reason, the gather then
 * reads as usual. These need the client's lock. */
#pragma once

#include "client/lib/flow/search.h"
#include "client/lib/tensor/plan.h"

struct patching;

/* Makes itself the plan's diverter. NULL if no delta can help. `sources` are the plan's. */
struct patching *patching_new(tensord_op *op, const struct search *search, struct plan *plan,
                              const struct source *sources);

/* After plan_assign. It may let go of the lock. True once it has added the rest to the plan. */
bool patching_advance(struct patching *patching);

void patching_free(struct patching *patching); /* accepts NULL */

/* Tells the subscription how fast a read without deltas was. */
void patching_note_speed(tensord_subscription *subscription, uint64_t bytes, int64_t time);
