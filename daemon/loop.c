/* Runs the loop, and keeps it awake for a moment after a transfer. Waking a sleeping CPU costs more
 * than all our work on a small tensor, and in an exchange the next message is about to come. */
#include "daemon/parts.h"

#include <event2/event.h>
#include <sched.h>

/* A yield this long means that others want the CPU. Then sleeping is better: a sleeper is woken
 * ahead of them, and one that yields is not. */
#define CONTENDED_YIELD (300 * MICROSECOND)
#define REST_WHEN_CONTENDED (100 * MILLISECOND)

/* What it counts is of no interest, only that it grows. */
static uint64_t activity_of(const struct counters *counters)
{
    return counters->publishes + counters->tensor_requests_sent + counters->content_writes +
           counters->transfers[STATUS_OK];
}

static bool has_spare_cpu(void)
{
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof(cpus), &cpus) < 0 || CPU_COUNT(&cpus) > 1;
}

bool daemon_run(struct daemon *daemon)
{
    struct event_base *base = daemon->context.base;
    int64_t rest_end = has_spare_cpu() ? 0 : INT64_MAX;
    int64_t poll_end = 0;
    for (uint64_t seen = 0; !event_base_got_exit(base) && !event_base_got_break(base);) {
        int64_t time = monotonic_now();
        uint64_t activity = activity_of(&daemon->context.counters);
        if (activity != seen && time >= rest_end)
            poll_end = time + daemon->settings->busy_poll;
        seen = activity;

        bool polls = time < poll_end;
        if (polls) {
            sched_yield();
            if (monotonic_now() - time > CONTENDED_YIELD)
                rest_end = time + REST_WHEN_CONTENDED;
        }
        if (event_base_loop(base, EVLOOP_ONCE | (polls ? EVLOOP_NONBLOCK : 0)) < 0)
            return false;
    }
    return true;
}
