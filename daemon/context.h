/* What every part of the daemon shares. It outlives them all. */
#pragma once

#include "daemon/counters.h"
#include "daemon/settings.h"

#include <sys/queue.h>
#include <sys/time.h>

struct event_base;
struct workers;

/* Results of receives that are queued for one client. */
struct results {
    LIST_ENTRY(results) link;
    void (*write)(struct results *results); /* NULL unless they are listed */
};

struct context {
    struct event_base *base; /* only the loop thread touches it */
    struct workers *workers;
    const struct settings *settings;
    uint64_t boot; /* random, not 0, and new at each start */
    struct counters counters;
    LIST_HEAD(, results) unwritten;
};

static inline void results_unlist(struct results *results)
{
    if (results->write)
        LIST_REMOVE(results, link);
    results->write = NULL;
}

/* Comes before any message leaves for a peer. If a confirmation went first and this daemon then
 * died, the tensor would be gone although its receive had failed. */
static inline void write_results(struct context *context)
{
    for (struct results *results; (results = LIST_FIRST(&context->unwritten));) {
        results->write(results);
        results_unlist(results);
    }
}

static inline struct timeval timeval_of(int64_t duration)
{
    int64_t microseconds = (MAX(duration, 0) + MICROSECOND - 1) / MICROSECOND;
    return (struct timeval){microseconds / 1000000, microseconds % 1000000};
}
