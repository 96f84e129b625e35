/* drain and upgrade: for whoever runs the daemon. */
#include "client/cli/commands.h"
#include "client/cli/ls.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/session.h"

#define DRAIN_TIMEOUT (60 * SECOND)
#define DRAIN_POLL (100 * MILLISECOND)
#define UPGRADE_TIMEOUT (120 * SECOND)

static const struct flag cancel_flag = {"cancel", NULL, "accept publishes again", 0};

static bool prepare_drain(struct session *session, void *state, struct error *error)
{
    (void)state;
    return flags_exclude(session->call, &cancel_flag, &timeout_flag, error);
}

/* The answer of "drain", made from the status. Asking "drain" again would start a new drain after
 * somebody else's --cancel, or after a restart. */
static json_t *look_at_drain(struct session *session, struct error *error)
{
    json_t *status = session_query(session, "status", NULL, NULL, error);
    if (!status)
        return NULL;
    json_int_t tensors = 0;
    json_int_t bytes = 0;
    size_t i;
    json_t *user;
    json_array_foreach (json_object_get(status, "users"), i, user) {
        tensors += member_integer(user, "tensors");
        bytes += member_integer(user, "tensor_bytes");
    }
    json_t *answer = json_pack("{sb sI sI}", "draining", member_is_true(status, "draining"),
                               "tensors", tensors, "bytes", bytes);
    json_decref(status);
    if (!answer)
        error_no_memory(error);
    return answer;
}

static bool is_still_draining(const json_t *answer)
{
    return member_is_true(answer, "draining") && member_integer(answer, "tensors") > 0;
}

/* The last answer, with what is left under "namespaces". */
static json_t *await_empty_table(struct session *session, int64_t timeout, struct error *error)
{
    int64_t deadline = monotonic_now() + timeout;
    json_t *answer = session_query(session, "drain", NULL, "", error);
    progress_start("draining", 0);
    while (is_still_draining(answer) && monotonic_now() < deadline) {
        nanosleep(&(struct timespec){0, DRAIN_POLL}, NULL);
        progress_advance(0);
        json_decref(answer);
        answer = look_at_drain(session, error);
    }
    progress_end();
    json_t *left =
        answer ? session_query_pages(session, "namespaces", NULL, "namespaces", error) : NULL;
    if (left)
        json_object_update(left, answer);
    json_decref(answer);
    return left;
}

static void print_drain(const json_t *answer)
{
    if (!member_is_true(answer, "draining"))
        puts("publishes are accepted");
    else if (member_integer(answer, "tensors") == 0)
        puts("drained: the table is empty, and publishes are refused until `drain --cancel` or a "
             "restart");
    else
        print_namespaces("Left", json_object_get(answer, "namespaces"));
}

static bool drain(struct session *session, void *state, struct error *error)
{
    (void)state;
    if (flag_is_set(session->call, &cancel_flag))
        return session_show(session, session_query(session, "drain", NULL, "cancel", error),
                            print_drain, error);

    int64_t timeout = session->settings.timeout ? session->settings.timeout : DRAIN_TIMEOUT;
    session->settings.timeout = 0; /* it is for the whole drain, not for each query */
    json_t *answer = await_empty_table(session, timeout, error);
    bool is_done = session_show(session, json_incref(answer), print_drain, error);
    if (is_done && is_still_draining(answer))
        is_done =
            error_set(error, STATUS_DEADLINE_EXCEEDED,
                      "after %s, tensors left: %lld, of %s; publishes stay refused. `ls --all` "
                      "lists them, and `clear --user` frees them",
                      text_of_duration(timeout).text, member_integer(answer, "tensors"),
                      member_size(answer, "bytes").text);
    else if (is_done && !member_is_true(answer, "draining"))
        is_done = error_set(error, STATUS_ABORTED,
                            "the drain was cancelled, or the daemon has restarted");
    json_decref(answer);
    return is_done;
}

static enum exit_code run_drain(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare_drain, drain, NULL, error);
}

static void print_upgrade(const json_t *answer)
{
    print_line(stdout, "upgraded from %s to %s (%s); tensors kept: %lld; clients paused for %s",
               member_text(answer, "from"), member_text(answer, "to"),
               member_text(answer, "program"), member_integer(answer, "tensors"),
               member_duration(answer, "pause_s").text);
}

static bool upgrade(struct session *session, void *state, struct error *error)
{
    (void)state;
    if (!session->settings.timeout)
        session->settings.timeout = UPGRADE_TIMEOUT;
    return session_show(session, session_query(session, "upgrade", NULL, NULL, error),
                        print_upgrade, error);
}

static enum exit_code run_upgrade(const struct invocation *call, struct error *error)
{
    return session_run(call, NULL, upgrade, NULL, error);
}

const struct command drain_command = {
    .name = "drain",
    .arguments = "",
    .summary = "Refuse new publishes, and wait until the table is empty",
    .details =
        "Only root or the daemon's user may. After --timeout, by default 60 s, it says what\n"
        "is left. Publishes stay refused until --cancel or a restart.\n",
    .flags = FLAGS(&timeout_flag, &cancel_flag, &json_flag),
    .run = run_drain,
};

const struct command upgrade_command = {
    .name = "upgrade",
    .arguments = "",
    .summary = "Let the installed tensord take over from the running one, and keep the table",
    .details =
        "Only root or the daemon's user may. If the new program cannot take over, the old one\n"
        "carries on, and this says why.\n",
    .flags = FLAGS(&timeout_flag, &json_flag),
    .run = run_upgrade,
};
