/* Records one user's transfers for a trace: proto/insight.proto has the records. A recording ends
 * with the daemon's program, so also at an upgrade. */
#pragma once

#include "daemon/local/client.h"
#include "proto/insight.pb-c.h"

/* Answers TRACE_START or TRACE_TAKE with a TracePage, which the caller frees. */
struct bytes recorder_answer(struct local *local, struct account *account, const Pb__Ask *ask,
                             struct error *error);

void recorders_free_all(struct local *local);
