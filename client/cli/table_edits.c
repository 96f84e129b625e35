/* fail, abort, drop and clear: changes to this host's table. */
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/session.h"

#include <pwd.h>

static const struct flag code_flag = {"code", "CODE", "the status, as RESOURCE_EXHAUSTED or 8", 0};
static const struct flag message_flag = {"message", "TEXT", "what readers are told", 0};
static const struct flag all_steps_flag = {"all-steps", NULL, "every step of the name", 0};
static const struct flag user_flag = {"user", "USER",
                                      "what this user has published, in every namespace", 0};

static bool prepare_failure(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    struct tensord_fail_options *options = state;
    options->name = call->arguments[0];
    options->step = session->settings.step;
    options->ttl_ns = session->settings.ttl;
    if (flag_is_set(call, &message_flag))
        options->message = flag_value(call, &message_flag);

    const char *code = flag_value(call, &code_flag);
    enum status status = (enum status)options->code;
    if (code && (!status_parse(code, &status) || status == STATUS_OK)) {
        error_set(error, STATUS_INVALID_ARGUMENT, "--code \"%.100s\" is no failure; there are",
                  code);
        for (status = STATUS_CANCELLED; status < STATUS_COUNT; status++)
            error_set(error, error->status, "%s%s %s", error->message,
                      status == STATUS_CANCELLED ? "" : ",", status_name(status));
        return false;
    }
    options->code = (tensord_status)status;
    if (status == STATUS_OK || !options->message)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "fail needs --code CODE and --message TEXT");
    return check_name(options->name, options->flags & TENSORD_PREFIX, error);
}

static bool post_failure(struct session *session, void *state, struct error *error)
{
    struct tensord_fail_options *options = state;
    options->site = session->site;
    tensord_error *failure;
    return tensord_fail(session->client, options, NULL, &failure) == TENSORD_OK ||
           adopt_failure(failure, error);
}

static enum exit_code run_fail(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare_failure, post_failure, TENSORD_OPTIONS(fail, .flags = 0),
                       error);
}

static enum exit_code run_abort(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare_failure, post_failure,
                       TENSORD_OPTIONS(fail, .flags = TENSORD_PREFIX, .code = TENSORD_ABORTED,
                                       .message = "the step was aborted with tensorctl"),
                       error);
}

static bool prepare_removal(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    struct tensord_key_options *options = state;
    options->name = call->arguments[0];
    options->step = session->settings.step;
    options->flags |= flag_is_set(call, &all_steps_flag) ? TENSORD_ALL_STEPS : 0;
    return flags_exclude(call, &step_flag, &all_steps_flag, error) &&
           check_name(options->name, options->flags & TENSORD_PREFIX, error);
}

static bool remove_keys(struct session *session, void *state, struct error *error)
{
    struct tensord_key_options *options = state;
    options->site = session->site;
    tensord_error *failure;
    if (tensord_remove(session->client, options, &session->op, &failure) != TENSORD_OK)
        return adopt_failure(failure, error);

    json_int_t count = (json_int_t)tensord_op_result(session->op)->count;
    if (flag_is_set(session->call, &json_flag))
        return print_json(json_pack("{sI}", "removed", count), error);
    if (options->flags)
        printf("removed %lld\n", count);
    return true;
}

static enum exit_code run_drop(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare_removal, remove_keys, TENSORD_OPTIONS(key, .flags = 0), error);
}

static void print_removed(const json_t *answer)
{
    printf("removed %lld\n", member_integer(answer, "removed"));
}

static bool clear_user(struct session *session, void *state, struct error *error)
{
    (void)state;
    const struct invocation *call = session->call;
    const char *user = flag_value(call, &user_flag);
    json_t *answer = session_query(session, "clear_user", call->arguments[0], user, error);
    /* To the daemon, a mistyped name is just a user who has nothing. */
    bool is_number = user[strspn(user, "0123456789")] == '\0';
    if (answer && member_integer(answer, "removed") == 0 && !is_number && !getpwnam(user)) {
        json_decref(answer);
        return error_set(error, STATUS_NOT_FOUND, "there is no user \"%.100s\"", user);
    }
    return session_show(session, answer, print_removed, error);
}

static enum exit_code run_clear(const struct invocation *call, struct error *error)
{
    const char *user = flag_value(call, &user_flag);
    if (user && !*user)
        return usage_error(error, "--user is empty");
    if (user)
        return flags_exclude(call, &user_flag, &namespace_flag, error) &&
                       check_name(call->arguments[0], true, error)
                   ? session_run(call, NULL, clear_user, NULL, error)
                   : EXIT_USAGE;
    if (!call->arguments[0])
        return usage_error(error, "missing argument; clear takes PREFIX, or --user USER");
    return session_run(call, prepare_removal, remove_keys,
                       TENSORD_OPTIONS(key, .flags = TENSORD_PREFIX), error);
}

const struct command fail_command = {
    .name = "fail",
    .arguments = "NAME --code CODE --message TEXT",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "Answer present and future readers of a key with a failure",
    .flags = FLAGS(&step_flag, &code_flag, &message_flag, &ttl_flag, &namespace_flag,
                   &debug_info_flag, &handle_flag),
    .run = run_fail,
};

const struct command abort_command = {
    .name = "abort",
    .arguments = "PREFIX",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "Fail one step of every name under a prefix, and free its tensors",
    .details = "The code is ABORTED unless --code says otherwise.\n",
    .flags = FLAGS(&step_flag, &code_flag, &message_flag, &ttl_flag, &namespace_flag,
                   &debug_info_flag, &handle_flag),
    .run = run_abort,
};

const struct command drop_command = {
    .name = "drop",
    .arguments = "NAME",
    .least_arguments = 1,
    .most_arguments = 1,
    .summary = "Remove a key from this host's table",
    .flags = FLAGS(&step_flag, &all_steps_flag, &namespace_flag, &json_flag),
    .run = run_drop,
};

const struct command clear_command = {
    .name = "clear",
    .arguments = "(PREFIX | --user USER [PREFIX])",
    .most_arguments = 1,
    .summary = "Forget every tensor and failure under a prefix, at all steps",
    .details = "This is for a job that restarts. The prefix \"\" is the whole namespace.\n"
               "--user is for a job's epilog. Only root and the daemon's user may name another.\n",
    .flags = FLAGS(&namespace_flag, &user_flag, &json_flag),
    .run = run_clear,
};
