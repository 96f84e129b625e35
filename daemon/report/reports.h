/* Failure reports: logged, kept for `tensorctl failures`, and handed to the caller.
 * Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/report/failure.h"

struct reports;

/* Both terminated. Either is NULL without memory. */
struct report {
    const char *text;
    const char *json;
};

struct reports *reports_new(struct context *context, struct error *error);

/* Logs the counts of storms that are still open. Accepts NULL. */
void reports_free(struct reports *reports);

/* Logs and keeps the failure, or counts it if a like one was just logged. If `report` is not NULL
 * it gets this failure's own report, which lasts until the next call. */
void reports_add(struct reports *reports, const struct failure *failure, struct report *report);

/* The text of {"failures": [...]}, oldest first: those that `user` may read, or all for NULL. The
 * caller frees it. NULL without memory. */
char *reports_recent(struct reports *reports, const char *user);
