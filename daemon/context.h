/* What every part of the daemon shares. It outlives them all. */
#pragma once

#include "daemon/counters.h"
#include "daemon/settings.h"

#include <sys/queue.h>
#include <sys/time.h>

struct event_base;
struct workers;

struct staged_note {
    int64_t logged_at;
    char latest[256];
};

struct context {
    struct event_base *base; /* only the loop thread touches it */
    struct workers *workers;
    const struct settings *settings;
    uint64_t boot;   /* random, not 0, and new at each start */
    uint64_t turn;   /* counts the turns of the loop */
    bool is_polling; /* the loop is staying awake after a transfer, for daemon.busy_poll */
    struct counters counters;
    struct staged_note staged_notes[STAGED_REASON_COUNT];
    LIST_HEAD(, gpu) gpus; /* of all clients */
};

static inline struct timeval timeval_of(int64_t duration)
{
    int64_t microseconds = (MAX(duration, 0) + MICROSECOND - 1) / MICROSECOND;
    return (struct timeval){microseconds / 1000000, microseconds % 1000000};
}
