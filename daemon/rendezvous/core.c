#include "daemon/rendezvous/core.h"

#include "daemon/rendezvous/cache.h"
#include "daemon/rendezvous/table.h"

#include <stdlib.h>

#define FIRST_STEPS 32
#define TIMERS_PER_CLOCK_READING 8

struct rendezvous *rendezvous_new(const struct rendezvous_io *io, void *host, uint64_t boot,
                                  const struct settings *settings, struct counters *counters)
{
    struct rendezvous *rv = calloc(1, sizeof(*rv));
    if (!rv)
        return NULL;
    rv->io = io;
    rv->host = host;
    rv->boot = boot;
    rv->settings = settings;
    rv->counters = counters;
    rv->wake_time = INT64_MAX;
    rv->pace = (struct pace){FIRST_STEPS, SIZE_MAX, MIB};
    TAILQ_INIT(&rv->sweeps);
    admission_init(&rv->admission);
    TAILQ_INIT(&rv->history);
    TAILQ_INIT(&rv->cache_by_use);
    return rv;
}

void rendezvous_free(struct rendezvous *rv)
{
    if (!rv)
        return;
    rendezvous_finish_sweeps(rv);
    cache_trim(rv, 0, SIZE_MAX);
    history_trim(rv, 0, SIZE_MAX);
    AUDIT(RB_EMPTY(&rv->accounts) && !rv->counters->arriving_bytes);
    AUDIT(RB_EMPTY(&rv->names) && LIST_EMPTY(&rv->peers) && ordered_is_empty(&rv->receives));
    AUDIT(!rv->counters->tensors && !rv->counters->parked_requests && !rv->counters->receives);
    AUDIT(ordered_is_empty(&rv->outlets) && ordered_is_empty(&rv->fetches));
    spares_release(&rv->spare_publications);
    spares_release(&rv->spare_receives);
    spares_release(&rv->spare_serves);
    free(rv);
}

void wake_by(struct rendezvous *rv, int64_t time)
{
    if (time < rv->wake_time) {
        rv->wake_time = time;
        rv->io->wake_at(rv->host, time);
    }
}

void timer_set(struct rendezvous *rv, struct timer *timer, int64_t time,
               void (*fire)(struct rendezvous *, struct timer *))
{
    timer_clear(rv, timer);
    timer->fire = fire;
    ordered_insert(&rv->timers, &timer->node, time, ++rv->sequence);
    wake_by(rv, time);
}

void timer_clear(struct rendezvous *rv, struct timer *timer)
{
    if (timer->fire)
        ordered_remove(&rv->timers, &timer->node);
    timer->fire = NULL;
}

static void fire_timers(struct rendezvous *rv)
{
    int64_t time = now(rv);
    for (int fired = 1;; fired++) {
        struct timer *timer = ORDERED_OWNER(ordered_first(&rv->timers), struct timer, node);
        if (!timer)
            return;
        if (timer_time(timer) > time ||
            (fired % TIMERS_PER_CLOCK_READING == 0 && now(rv) - time >= SLICE_TIME)) {
            wake_by(rv, timer_time(timer));
            return;
        }
        void (*fire)(struct rendezvous *, struct timer *) = timer->fire;
        timer_clear(rv, timer);
        fire(rv, timer);
    }
}

void rendezvous_on_time(struct rendezvous *rv)
{
    rv->wake_time = INT64_MAX;
    fire_timers(rv);
    sweeps_continue(rv);
}

int64_t ttl_of(const struct rendezvous *rv, int64_t asked)
{
    const struct timeout_settings *timeouts = &rv->settings->timeouts;
    int64_t ttl = asked ? asked : timeouts->ttl;
    return timeouts->max_ttl ? MIN(ttl, timeouts->max_ttl) : ttl;
}

struct bytes bytes_copy(struct bytes original)
{
    uint8_t *data = original.size ? malloc(original.size) : NULL;
    return data ? (struct bytes){memcpy(data, original.data, original.size), original.size}
                : (struct bytes){0};
}

void bytes_free(struct bytes *owned)
{
    free((void *)owned->data);
    *owned = (struct bytes){0};
}
