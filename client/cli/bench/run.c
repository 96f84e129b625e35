/* One run, from the knock to its figures. */
#include "client/cli/bench/bench.h"

#include "client/cli/output.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/random.h>

static bool name_run(struct runner *runner, char knock[static TENSORD_NAME_MAX + 1],
                     struct error *error)
{
    unsigned long long id;
    if (getrandom(&id, sizeof(id), 0) < 0)
        return error_set_errno(error, errno, "cannot make an id for the run");
    struct tensord_daemon_info info;
    tensord_daemon_info(runner->client, &info);
    snprintf(runner->prefix, sizeof(runner->prefix), BENCH_PREFIX "%016llx/", id);
    snprintf(knock, TENSORD_NAME_MAX + 1, BENCH_PREFIX "%016llx" BENCH_KNOCK "%s", id,
             info.address);
    return true;
}

static bool knock_and_wait(struct runner *runner, const char *knock, struct error *error)
{
    tensord_op *op;
    if (runner_say(runner, runner_name(runner, "plan").text, 0, &runner->plan, sizeof(runner->plan),
                   error) &&
        runner_listen(runner, knock, 0, &op, error) &&
        runner_hear(op, &(uint64_t){0}, sizeof(uint64_t), error))
        return true;
    if (error->status == STATUS_DEADLINE_EXCEEDED)
        error_set(error, error->status,
                  "%s did not answer; run `tensorctl bench --serve` there, in the same namespace",
                  runner->peer);
    return false;
}

static json_t *microseconds_at(const struct measurement *measurement, uint64_t percent)
{
    uint64_t rank = MAX(howmany(measurement->count * percent, 100), 1);
    return json_real((double)measurement->round_trips[rank - 1] / MICROSECOND);
}

static json_t *describe(const struct bench_plan *plan, const struct measurement *measurement)
{
    double seconds = (double)measurement->elapsed / SECOND;
    json_t *result =
        json_pack("{sI sI sI ss sb sb ss sI sf}", "size", (json_int_t)plan->size, "block",
                  (json_int_t)plan->block_size, "depth", (json_int_t)plan->depth, "publish",
                  plan->copies ? "copy" : "lend", "mapped", (int)plan->maps, "checksum",
                  (int)plan->has_checksum, "verified",
                  plan->verifies_all || plan->is_round_trip ? "all" : "sample", "count",
                  (json_int_t)measurement->count, "seconds", seconds);
    double rate = (double)measurement->count / seconds;
    json_object_set_new(result, "per_s", json_real(rate));
    json_object_set_new(result, "bytes_per_s", json_real(rate * (double)plan->size));
    if (measurement->round_trips) {
        json_object_set_new(result, "min_us", microseconds_at(measurement, 0));
        json_object_set_new(result, "median_us", microseconds_at(measurement, 50));
        json_object_set_new(result, "p99_us", microseconds_at(measurement, 99));
        json_object_set_new(result, "max_us", microseconds_at(measurement, 100));
    }
    return result;
}

json_t *bench_run(struct session *session, const char *peer, const struct bench_plan *plan,
                  struct error *error)
{
    struct runner runner = {
        .client = session->client, .site = session->site, .plan = *plan, .peer = peer};
    char knock[TENSORD_NAME_MAX + 1];
    pthread_t thread;
    bool is_local = strcmp(peer, "local") == 0;
    if (!name_run(&runner, knock, error))
        return NULL;

    struct measurement measurement = {0};
    bool is_measured = runner_set_up(&runner, false, error) &&
                       (!is_local || bench_start_answer(session->call, knock, &thread, error)) &&
                       knock_and_wait(&runner, knock, error) &&
                       bench_measure(&runner, &measurement, error);
    runner_release(&runner, !is_measured);
    tensord_trim(session->client);
    /* After a failure the thread may wait until its timeout, and the program ends anyway. */
    if (is_local && is_measured)
        pthread_join(thread, NULL);

    json_t *result = is_measured ? describe(plan, &measurement) : NULL;
    if (is_measured && !result)
        error_no_memory(error);
    free(measurement.round_trips);
    return result;
}
