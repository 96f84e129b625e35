/* Runs the loop, and keeps it awake for a moment after a transfer. Waking a sleeping CPU costs more
 * than all our work on a small tensor, and in an exchange the next message is about to come. */
#include "daemon/parts.h"

#include <event2/event.h>
#include <sched.h>

/* A yield this long means that others want the CPU. Then sleeping is better: a sleeper is woken
 * ahead of them, and one that yields is not. */
#define CONTENDED_YIELD (300 * MICROSECOND)
#define REST_WHEN_CONTENDED (100 * MILLISECOND)
#define CPU_READING_INTERVAL (500 * MICROSECOND)

/* A number that grows whenever a transfer makes progress. */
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

struct cpu_reading {
    int64_t time;
    int64_t cpu_time;
};

static int64_t thread_cpu_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* Reading the CPU clock is a system call, so short turns that follow each other count as one. That
 * overstates the longest by less than CPU_READING_INTERVAL. */
static void measure_turn(struct counters *counters, struct cpu_reading *last, int64_t time)
{
    if (time - last->time < CPU_READING_INTERVAL)
        return;
    int64_t cpu_time = thread_cpu_time();
    counters->longest_turn = MAX(counters->longest_turn, cpu_time - last->cpu_time);
    *last = (struct cpu_reading){time, cpu_time};
}

bool daemon_run(struct daemon *daemon)
{
    struct event_base *base = daemon->context.base;
    int64_t rest_end = has_spare_cpu() ? 0 : INT64_MAX;
    int64_t poll_end = 0;
    struct cpu_reading reading = {monotonic_now(), thread_cpu_time()};
    for (uint64_t seen = 0; !event_base_got_exit(base) && !event_base_got_break(base);) {
        int64_t time = monotonic_now();
        measure_turn(&daemon->context.counters, &reading, time);
        daemon->context.turn++;
        uint64_t activity = activity_of(&daemon->context.counters);
        if (activity != seen && time >= rest_end)
            poll_end = time + daemon->settings->busy_poll;
        seen = activity;

        bool polls = time < poll_end;
        daemon->context.is_polling = polls;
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
