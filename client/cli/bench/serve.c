/* The serving end of one run. */
#include "client/cli/bench/bench.h"

#include <stdlib.h>

#define PLAN_TIMEOUT (10 * SECOND)
#define EVENTS_AT_ONCE 256
/* Larger snapshots are sent one by one: copying the next takes longer than a write would. */
#define BATCHED_COPY_MAX (64 * KIB)

/* Tells the measuring end, which would otherwise wait until its timeout. */
static void pass_on(struct runner *runner, const char *name, uint64_t step,
                    const struct error *error)
{
    tensord_fail(runner->client,
                 TENSORD_OPTIONS(fail, .site = runner->site, .name = name, .step = (int64_t)step,
                                 .code = (tensord_status)error->status, .message = error->message,
                                 .ttl_ns = PLAN_TIMEOUT),
                 NULL, NULL);
}

/* Frees the publishes as they end, and passes on their failures. Then it waits for `credit`. */
static bool collect(struct runner *runner, uint64_t unfinished, tensord_op *credit,
                    struct error *error)
{
    bool are_published = true;
    while (unfinished > 0 || (are_published && !tensord_op_done(credit))) {
        struct tensord_event events[EVENTS_AT_ONCE];
        size_t count = tensord_poll(runner->client, events, EVENTS_AT_ONCE, TENSORD_FOREVER);
        for (const struct tensord_event *event = events; event < events + count; event++) {
            if (event->kind != TENSORD_EVENT_DONE || event->op == credit)
                continue;
            tensord_error *failure;
            if (tensord_op_status(event->op, &failure) != TENSORD_OK) {
                are_published = adopt_failure(failure, error);
                pass_on(runner, runner->source_name, event->tag, error);
            }
            tensord_op_free(event->op);
            unfinished--;
        }
    }
    return are_published;
}

bool bench_serve_stream(struct runner *runner, struct error *error)
{
    const struct bench_plan *plan = &runner->plan;
    const struct bench_name name = runner_name(runner, "credit");
    uint64_t flags =
        TENSORD_NOTIFY | (!plan->copies || plan->size <= BATCHED_COPY_MAX ? TENSORD_MORE : 0);
    uint64_t step = 0;
    uint64_t limit = 0;
    for (int64_t credits = 0; limit != BENCH_NO_MORE; credits++) {
        tensord_op *credit;
        if (!runner_listen(runner, name.text, credits, &credit, error))
            return false;
        uint64_t first = step;
        tensord_op *op;
        while (step < limit && runner_publish(runner, step, flags, &op, error))
            step++;
        if (step < limit) {
            pass_on(runner, runner->source_name, step, error);
            tensord_cancel(credit);
        }
        if (!collect(runner, step - first, credit, error) || step < limit) {
            tensord_op_free(credit);
            return false;
        }
        if (!runner_hear(credit, &limit, sizeof(limit), error))
            return false;
    }
    return true;
}

static bool serve_round_trips(struct runner *runner, struct error *error)
{
    if (!runner_post(runner, 0, error) || !runner_post(runner, 1, error))
        return false;
    for (uint64_t step = 0;; step++) {
        const struct tensord_result *ping = runner_await(runner, step, error);
        if (ping && ping->dead)
            return runner_await(runner, step + 1, error) &&
                   runner_publish(runner, step, TENSORD_DEAD, NULL, error);
        if (!ping || !runner_verify(runner, step, false, error) ||
            !runner_publish(runner, step, TENSORD_MORE, NULL, error) ||
            !runner_post(runner, step + BENCH_PINGS_AHEAD, error)) {
            pass_on(runner, runner->source_name, step, error);
            return false;
        }
    }
}

/* The other end waits for the next credit, so that is where a failure goes. */
static bool measure_for_peer(struct runner *runner, struct error *error)
{
    struct measurement measurement = {0};
    if (!bench_measure(runner, &measurement, error)) {
        struct bench_name credit = runner_name(runner, "credit");
        pass_on(runner, credit.text, (uint64_t)runner->credits, error);
        pass_on(runner, runner_name(runner, "result").text, 0, error);
        return false;
    }
    const uint64_t result[] = {measurement.count, (uint64_t)measurement.elapsed};
    return runner_say(runner, runner_name(runner, "result").text, 0, result, sizeof(result), error);
}

/* As JSON, with zeros up to a whole word. */
static bool tell_facts(struct session *session, struct runner *runner, const char *knock,
                       struct error *error)
{
    json_t *facts = host_facts(session, error);
    char *text = facts ? calloc(1, BENCH_FACTS_MAX) : NULL;
    size_t size = text ? json_dumpb(facts, text, BENCH_FACTS_MAX, JSON_COMPACT) : 0;
    bool is_told = size && size < BENCH_FACTS_MAX
                       ? runner_say(runner, knock, 0, text, roundup(size, sizeof(uint64_t)), error)
                       : facts && error_no_memory(error);
    if (!is_told)
        pass_on(runner, knock, 0, error);
    free(text);
    json_decref(facts);
    return is_told;
}

static bool run_task(struct runner *runner, struct error *error)
{
    if (runner->plan.task == TASK_PUSH)
        return measure_for_peer(runner, error);
    return runner->plan.is_round_trip ? serve_round_trips(runner, error)
                                      : bench_serve_stream(runner, error);
}

bool bench_answer(struct session *session, const char *knock, const char *peer, struct error *error)
{
    struct runner runner = {.client = session->client,
                            .site = session->site,
                            .plan = {.timeout = PLAN_TIMEOUT},
                            .peer = peer};
    memcpy(runner.prefix, knock, strlen(BENCH_PREFIX) + BENCH_ID_SIZE + 1);

    tensord_op *op;
    bool is_ready = ((runner_listen(&runner, runner_name(&runner, "plan").text, 0, &op, error) &&
                      runner_hear(op, &runner.plan, sizeof(runner.plan), error)) ||
                     error_prefix(error,
                                  "the serving end cannot fetch the plan from %s (`bench "
                                  "--serve PEER` names another way back)",
                                  runner.peer)) &&
                    plan_check(&runner.plan, error);
    if (is_ready && runner.plan.task == TASK_FACTS)
        return tell_facts(session, &runner, knock, error);
    is_ready = is_ready && runner_set_up(&runner, runner.plan.task == TASK_PULL, error);
    if (!is_ready)
        pass_on(&runner, knock, 0, error);
    bool is_served = is_ready &&
                     runner_say(&runner, knock, 0, &runner.plan.version, sizeof(uint64_t), error) &&
                     run_task(&runner, error);
    /* Clear only after a timeout: other failures were posted for the measuring end to read. */
    runner_release(&runner, is_ready && !is_served && error->status == STATUS_DEADLINE_EXCEEDED);
    return is_served;
}
