#include "daemon/rendezvous/core.h"

#include "common/text.h"
#include "daemon/rendezvous/cache.h"
#include "daemon/rendezvous/table.h"

#include <inttypes.h>
#include <stdlib.h>

/* So that a million expiries at once still let the loop turn. */
#define TIMERS_PER_TURN 1024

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
    TAILQ_INIT(&rv->history);
    TAILQ_INIT(&rv->cache_by_use);
    return rv;
}

void rendezvous_free(struct rendezvous *rv)
{
    if (!rv)
        return;
    cache_trim(rv, 0);
    history_trim(rv, 0);
    AUDIT(RB_EMPTY(&rv->names) && LIST_EMPTY(&rv->peers) && ordered_is_empty(&rv->receives));
    AUDIT(!rv->counters->tensors && !rv->counters->parked_requests && !rv->counters->receives);
    free(rv);
}

static void wake_by(struct rendezvous *rv, int64_t time)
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

void rendezvous_on_time(struct rendezvous *rv)
{
    int64_t time = now(rv);
    rv->wake_time = INT64_MAX;
    for (int fired = 0;; fired++) {
        struct timer *timer = ORDERED_OWNER(ordered_first(&rv->timers), struct timer, node);
        if (!timer)
            return;
        if (timer_time(timer) > time || fired == TIMERS_PER_TURN) {
            wake_by(rv, timer_time(timer));
            return;
        }
        void (*fire)(struct rendezvous *, struct timer *) = timer->fire;
        timer_clear(rv, timer);
        fire(rv, timer);
    }
}

bool bookkeeping_charge(struct rendezvous *rv, size_t *charged, size_t size, struct error *error)
{
    uint64_t limit = rv->settings->limits.bookkeeping;
    if (rv->counters->bookkeeping_bytes + size > limit)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "limits.bookkeeping (%s) is reached",
                         text_of_size(limit).text);
    rv->counters->bookkeeping_bytes += size;
    *charged += size;
    return true;
}

void bookkeeping_refund(struct rendezvous *rv, size_t *charged)
{
    rv->counters->bookkeeping_bytes -= *charged;
    *charged = 0;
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
