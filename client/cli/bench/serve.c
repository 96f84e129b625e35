#include "client/cli/bench/bench.h"

#include "client/cli/output.h"

#include <stdlib.h>

#define LOOK_INTERVAL (50 * MILLISECOND)
#define PLAN_TIMEOUT (10 * SECOND)
#define EVENTS_AT_ONCE 256
/* Copying a larger snapshot takes longer than the write that it would save by waiting. */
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

/* Frees the publishes that end while `credit` is awaited, and passes on those that failed. */
static void collect_until(struct runner *runner, tensord_op *credit, uint64_t *unfinished)
{
    while (*unfinished > 0 || !tensord_op_done(credit)) {
        struct tensord_event events[EVENTS_AT_ONCE];
        size_t count = tensord_poll(runner->client, events, EVENTS_AT_ONCE, TENSORD_FOREVER);
        for (const struct tensord_event *event = events; event < events + count; event++) {
            if (event->kind != TENSORD_EVENT_DONE || event->op == credit)
                continue;
            tensord_error *failure;
            if (event->status != TENSORD_OK &&
                tensord_op_status(event->op, &failure) != TENSORD_OK) {
                struct error error;
                adopt_failure(failure, &error);
                pass_on(runner, runner->source_name, event->tag, &error);
            }
            tensord_op_free(event->op);
            (*unfinished)--;
        }
    }
}

static bool serve_stream(struct runner *runner, struct error *error)
{
    const struct plan *plan = &runner->plan;
    const struct bench_name name = runner_name(runner, "credit");
    uint64_t flags =
        TENSORD_NOTIFY | (!plan->copies || plan->size <= BATCHED_COPY_MAX ? TENSORD_MORE : 0);
    uint64_t step = 0;
    uint64_t limit = 0;
    for (int64_t credits = 0; limit != BENCH_NO_MORE; credits++) {
        tensord_op *credit;
        if (!runner_listen(runner, name.text, credits, &credit, error))
            return false;
        uint64_t unfinished = 0;
        for (tensord_op *op; step < limit && runner_publish(runner, step, flags, &op, error);
             step++)
            unfinished++;
        if (step < limit)
            pass_on(runner, runner->source_name, step, error);
        collect_until(runner, credit, &unfinished);
        if (step < limit) {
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

/* Where the address begins in a knock, or NULL if the name is none. */
static const char *address_in(const char *name)
{
    const size_t id_end = strlen(BENCH_PREFIX) + BENCH_ID_SIZE;
    bool is_knock = strncmp(name, BENCH_PREFIX, strlen(BENCH_PREFIX)) == 0 &&
                    strlen(name) > id_end &&
                    strncmp(name + id_end, BENCH_KNOCK, strlen(BENCH_KNOCK)) == 0;
    return is_knock ? name + id_end + strlen(BENCH_KNOCK) : NULL;
}

bool bench_answer(struct session *session, const char *knock, const char *peer, struct error *error)
{
    struct runner runner = {.client = session->client,
                            .site = session->site,
                            .plan = {.timeout = PLAN_TIMEOUT},
                            .peer = peer ? peer : address_in(knock)};
    memcpy(runner.prefix, knock, strlen(BENCH_PREFIX) + BENCH_ID_SIZE + 1);

    tensord_op *op;
    bool is_ready = ((runner_listen(&runner, runner_name(&runner, "plan").text, 0, &op, error) &&
                      runner_hear(op, &runner.plan, sizeof(runner.plan), error)) ||
                     error_prefix(error,
                                  "the serving end cannot fetch the plan from %s (`bench "
                                  "--serve PEER` names another way back)",
                                  runner.peer)) &&
                    plan_check(&runner.plan, error) && runner_set_up(&runner, true, error);
    if (!is_ready)
        pass_on(&runner, knock, 0, error);
    bool is_served = is_ready &&
                     runner_say(&runner, knock, 0, &runner.plan.version, sizeof(uint64_t), error) &&
                     (runner.plan.is_round_trip ? serve_round_trips(&runner, error)
                                                : serve_stream(&runner, error));
    runner_release(&runner, is_ready && !is_served);
    tensord_trim(session->client);
    return is_served;
}

/* Leaves `knock` alone unless there is a new one. */
static bool look_for_knock(struct session *session, char knock[static TENSORD_NAME_MAX + 1],
                           bool *is_new, struct error *error)
{
    struct tensord_daemon_info info;
    tensord_daemon_info(session->client, &info);
    const char *space = session->settings.space ? session->settings.space : info.user;
    json_t *waits = session_query(session, "waits", NULL, NULL, error);
    *is_new = false;
    size_t i;
    json_t *request;
    json_array_foreach (json_object_get(waits, "parked"), i, request) {
        const char *name = member_text(request, "name");
        if (!*is_new && address_in(name) && strcmp(name, knock) != 0 &&
            strcmp(member_text(request, "namespace"), space) == 0) {
            snprintf(knock, TENSORD_NAME_MAX + 1, "%s", name);
            *is_new = true;
        }
    }
    bool has_looked = waits != NULL;
    json_decref(waits);
    return has_looked;
}

bool bench_serve(struct session *session, const char *peer, struct error *error)
{
    char knock[TENSORD_NAME_MAX + 1] = "";
    print_line(stderr, "tensorctl: serving `tensorctl bench` until interrupted");
    for (bool is_new; look_for_knock(session, knock, &is_new, error);) {
        if (!is_new)
            nanosleep(&(struct timespec){.tv_nsec = LOOK_INTERVAL}, NULL);
        else if (!bench_answer(session, knock, peer, error))
            print_line(stderr, "tensorctl: a run failed: %s: %s", status_name(error->status),
                       error->message);
    }
    return false;
}
