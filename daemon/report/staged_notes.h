/* Says why transfers of GPU memory were staged: in the log, in `status` and in the metrics. */
#pragma once

#include "daemon/context.h"

#include <jansson.h>

/* Counts one transfer. Each reason is logged once a minute at most. */
void staged_note(struct context *context, enum staged_reason reason, const char *why);

/* {"direct": the setting, "staged": [{"reason", "transfers", "latest"}]}, with every reason. */
json_t *staged_describe(const struct context *context);
