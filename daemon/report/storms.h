/* Counts failures that are like one just logged, and logs the count when they stop. Alike are those
 * with the same status, phase, hosts, users and call sites, whose messages differ only in numbers
 * and quoted names. Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/report/recent.h"
#include "daemon/report/render.h"

#define STORM_QUIET (2 * SECOND)    /* a storm is over after this long without a failure */
#define STORM_SUMMARY (30 * SECOND) /* one that goes on has its count logged this often */
#define STORM_WORDINGS_MAX 8        /* further messages from the same sites count as alike */
#define STORMS_MAX 1024

struct storms;

/* A cancel is often what the caller wanted. */
static inline enum log_level level_of_failure(enum status status)
{
    return status == STATUS_CANCELLED ? LEVEL_WARNING : LEVEL_ERROR;
}

/* Counts also go to the first report of each storm, in `recent`. NULL without memory. */
struct storms *storms_new(struct context *context, struct recent *recent);

/* Logs the counts that are still open. Accepts NULL. */
void storms_free(struct storms *storms);

/* True if the failure was counted as part of a storm. */
bool storms_absorb(struct storms *storms, const struct report_parts *parts);

/* Watches for more failures like this one, which was logged and has that number in `recent`. */
void storms_watch(struct storms *storms, const struct report_parts *parts, uint64_t number);

/* Brings the counts in `recent` up to date. */
void storms_update_recent(struct storms *storms);
