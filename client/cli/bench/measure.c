/* The measuring end's loops. Each warms up first, off the clock, so that links, registrations and
 * the metadata cache are as in a running job. */
#include "client/cli/bench/bench.h"

#include <stdlib.h>

/* One credit allows at least this many small tensors, so that sending credits costs little. */
#define CREDIT_TENSORS 128
#define CREDIT_BYTES (4 * MIB)
#define WARM_UP_ROUND_TRIPS 200
#define WARM_UP_TIME (100 * MILLISECOND)

struct credit_window {
    struct runner *runner;
    uint64_t batch;
    uint64_t granted;
    uint64_t posted;
    uint64_t done;
};

static bool send_credit(struct credit_window *window, uint64_t limit, struct error *error)
{
    return runner_say(window->runner, runner_name(window->runner, "credit").text,
                      window->runner->credits++, &limit, sizeof(limit), error);
}

/* Receives up to step `end`, or what has been granted by `deadline`, and leaves nothing in flight.
 */
static bool drain(struct credit_window *window, uint64_t end, int64_t deadline, bool fully,
                  struct error *error)
{
    struct runner *runner = window->runner;
    for (; window->done < end; window->done++) {
        if (window->granted < end && window->granted - window->done <= window->batch) {
            bool is_idle = window->granted == window->done;
            if (!is_idle && monotonic_now() >= deadline) {
                end = window->granted;
            } else {
                window->granted = MIN(end, window->granted + window->batch * (is_idle ? 2 : 1));
                if (!send_credit(window, window->granted, error))
                    return false;
            }
        }
        while (window->posted < MIN(window->granted, window->done + runner->plan.depth))
            if (!runner_post(runner, window->posted++, error))
                return false;
        if (!runner_await(runner, window->done, error) ||
            !runner_verify(runner, window->done, fully, error))
            return false;
    }
    return true;
}

static bool measure_stream(struct runner *runner, struct measurement *measurement,
                           struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    struct credit_window window = {
        .runner = runner,
        .batch = MAX(plan->depth, MIN(CREDIT_TENSORS, CREDIT_BYTES / plan->size)),
    };
    /* Snapshots need as much memory made ready as the timed part will use. */
    uint64_t first = plan->copies ? 2 * window.batch : plan->depth;
    if (!drain(&window, first, INT64_MAX, true, error))
        return false;

    int64_t started = monotonic_now();
    if (!drain(&window, plan->count ? first + plan->count : BENCH_NO_MORE,
               plan->count ? INT64_MAX : started + (int64_t)plan->duration, false, error))
        return false;
    measurement->elapsed = monotonic_now() - started;
    measurement->count = window.done - first;

    if (!send_credit(&window, BENCH_NO_MORE, error))
        return false;
    for (uint64_t step = window.done - plan->depth; step < window.done; step++)
        if (!runner_verify_again(runner, step, error))
            return false;
    return true;
}

/* The receive for a later step's answer is sent in the same write as this ping. */
static bool round_trip(struct runner *runner, uint64_t step, int64_t *taken, struct error *error)
{
    int64_t started = monotonic_now();
    if (!runner_publish(runner, step, TENSORD_MORE, NULL, error) ||
        !runner_post(runner, step + 1, error) || !runner_await(runner, step, error))
        return false;
    *taken = monotonic_now() - started;
    return runner_verify(runner, step, true, error);
}

static int by_value(const void *left, const void *right)
{
    int64_t a = *(const int64_t *)left;
    int64_t b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static bool time_round_trips(struct runner *runner, uint64_t first, struct measurement *measurement,
                             struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    int64_t started = monotonic_now();
    size_t capacity = 0;
    do {
        if (measurement->count == capacity) {
            capacity = MAX(2 * capacity, 4096);
            int64_t *larger = reallocarray(measurement->round_trips, capacity, sizeof(*larger));
            if (!larger)
                return error_no_memory(error);
            measurement->round_trips = larger;
        }
        if (!round_trip(runner, first + measurement->count,
                        &measurement->round_trips[measurement->count], error))
            return false;
        measurement->count++;
        measurement->elapsed = monotonic_now() - started;
    } while (plan->count ? measurement->count < plan->count
                         : measurement->elapsed < (int64_t)plan->duration);
    qsort(measurement->round_trips, measurement->count, sizeof(int64_t), by_value);
    return true;
}

static bool measure_round_trips(struct runner *runner, struct measurement *measurement,
                                struct error *error)
{
    if (!runner_post(runner, 0, error))
        return false;
    uint64_t step = 0;
    int64_t warm_at = monotonic_now() + WARM_UP_TIME;
    while (step < BENCH_PINGS_AHEAD || (step < WARM_UP_ROUND_TRIPS && monotonic_now() < warm_at))
        if (!round_trip(runner, step++, &(int64_t){0}, error))
            return false;
    if (!time_round_trips(runner, step, measurement, error))
        return false;

    step += measurement->count;
    return runner_publish(runner, step, TENSORD_DEAD, NULL, error) &&
           runner_publish(runner, step + 1, TENSORD_DEAD, NULL, error) &&
           runner_await(runner, step, error);
}

bool bench_measure(struct runner *runner, struct measurement *measurement, struct error *error)
{
    return runner->plan.is_round_trip ? measure_round_trips(runner, measurement, error)
                                      : measure_stream(runner, measurement, error);
}
