/* Says why transfers of GPU memory were staged: in the log, in `status` and in the metrics. */
#pragma once

#include "daemon/context.h"
#include "daemon/rendezvous/caller.h"

#include <jansson.h>

/* Counts one transfer. Each reason is logged once a minute at most. Every user can read `why`, but
 * only the log names `teller`, the client that has said so. That may be NULL. */
void staged_note(struct context *context, enum staged_reason reason, const char *why,
                 const struct caller *teller);

/* {"direct": the setting, "staged": [{"reason", "transfers", "latest"}]}, with every reason. */
json_t *staged_describe(const struct context *context);
