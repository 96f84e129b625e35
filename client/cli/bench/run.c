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

static bool knock_and_wait(struct runner *runner, const char *knock, void *answer, size_t size,
                           struct error *error)
{
    tensord_op *op;
    if (runner_say(runner, runner_name(runner, "plan").text, 0, &runner->plan, sizeof(runner->plan),
                   error) &&
        runner_listen(runner, knock, 0, &op, error) && runner_hear(op, answer, size, error))
        return true;
    if (error->status == STATUS_DEADLINE_EXCEEDED)
        error_set(error, error->status,
                  "%s did not answer; run `tensorctl bench --serve` there, in the same namespace",
                  runner->peer);
    else if (error->status == STATUS_FAILED_PRECONDITION && runner->plan.task != TASK_PULL &&
             strstr(error->message, "different versions"))
        error_set(
            error, STATUS_UNIMPLEMENTED,
            "the `tensorctl bench --serve` on %s is too old for this: upgrade tensorctl there",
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

static bool push(struct runner *runner, struct measurement *measurement, struct error *error)
{
    tensord_op *op;
    uint64_t result[2];
    if (!bench_serve_stream(runner, error) ||
        !runner_listen(runner, runner_name(runner, "result").text, 0, &op, error) ||
        !runner_hear(op, result, sizeof(result), error))
        return false;
    *measurement = (struct measurement){.count = result[0], .elapsed = MAX((int64_t)result[1], 1)};
    return true;
}

/* The knock's answer goes to `answer`. With TASK_FACTS that is all, and nothing is measured. */
static bool carry_out(struct session *session, struct runner *runner, void *answer, size_t size,
                      struct measurement *measurement, struct error *error)
{
    char knock[TENSORD_NAME_MAX + 1];
    pthread_t thread;
    bool is_local = strcmp(runner->peer, "local") == 0;
    uint64_t task = runner->plan.task;
    runner->client = session->client;
    runner->site = session->site;
    if (!name_run(runner, knock, error))
        return false;

    bool is_done = (task == TASK_FACTS || runner_set_up(runner, task == TASK_PUSH, error)) &&
                   (!is_local || bench_start_answer(session->call, knock, &thread, error)) &&
                   knock_and_wait(runner, knock, answer, size, error) &&
                   (task == TASK_FACTS ||
                    (task == TASK_PUSH ? push : bench_measure)(runner, measurement, error));
    runner_release(runner, !is_done);
    tensord_trim(session->client);
    /* After a failure the thread may wait until its timeout, and the program ends anyway. */
    if (is_local && is_done)
        pthread_join(thread, NULL);
    return is_done;
}

json_t *bench_run(struct session *session, const char *peer, const char *rail,
                  const struct bench_plan *plan, struct error *error)
{
    struct runner runner = {.plan = *plan, .peer = peer, .rail = rail};
    struct measurement measurement = {0};
    uint64_t version;
    bool is_measured = carry_out(session, &runner, &version, sizeof(version), &measurement, error);
    json_t *result = is_measured ? describe(plan, &measurement) : NULL;
    if (is_measured && !result)
        error_no_memory(error);
    free(measurement.round_trips);
    return result;
}

json_t *bench_ask_facts(struct session *session, const char *peer, struct error *error)
{
    struct runner runner = {
        .plan = {.task = TASK_FACTS, .size = 1, .timeout = (uint64_t)session->settings.timeout},
        .peer = peer};
    plan_fill_defaults(&runner.plan, 1);
    char *text = malloc(BENCH_FACTS_MAX);
    json_t *facts = NULL;
    if (!text) {
        error_no_memory(error);
    } else if (carry_out(session, &runner, text, BENCH_FACTS_MAX, NULL, error)) {
        facts = json_loadb(text, strnlen(text, BENCH_FACTS_MAX), 0, NULL);
        if (!facts)
            error_set(error, STATUS_DATA_LOSS, "the facts that %s sent are not JSON", peer);
    }
    free(text);
    return facts;
}
