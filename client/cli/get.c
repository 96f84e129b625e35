#include "client/cli/commands.h"
#include "client/cli/destination.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/session.h"

static const struct flag peek_flag = {"peek", NULL, "do not count as a reader", 0};

struct get {
    struct tensord_receive_options options;
    struct destination destination;
};

static bool prepare(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    struct get *get = state;
    if (!session_parse_source(session, &get->options, error))
        return false;
    if (flag_is_set(call, &peek_flag))
        get->options.mode = TENSORD_PEEK;
    else
        get->options.flags |= TENSORD_CONFIRM_LATER;
    return destination_parse(&get->destination, call, error);
}

static bool store(struct session *session, const struct get *get, const char *name,
                  struct error *error)
{
    const struct tensord_result *result = tensord_op_result(session->op);
    if (result->dead) {
        print_line(stderr, "tensorctl: \"%s\" is dead at step %lld, so nothing was written", name,
                   (long long)result->step);
        return true;
    }
    tensord_error *failure;
    bool is_stored =
        tensord_output_store(get->destination.output, session->op, name, &failure) == TENSORD_OK ||
        adopt_failure(failure, error);
    progress_end();
    return is_stored;
}

/* Only now does the reader count, or with a failure give its share back. */
static bool settle(struct session *session, bool is_stored, struct error *error)
{
    struct tensord_fail_options *options = TENSORD_OPTIONS(fail, .site = session->site);
    if (!is_stored) {
        options->code = (tensord_status)error->status;
        options->message = error->message;
    }
    tensord_error *failure;
    if (tensord_finish(session->op, options, NULL, is_stored ? &failure : NULL) == TENSORD_OK ||
        !is_stored)
        return is_stored;

    /* The file is whole, so this costs at most one more delivery. */
    print_line(stderr, "tensorctl: warning: the file is whole, but its delivery is unconfirmed: %s",
               tensord_error_message(failure));
    tensord_error_free(failure);
    return true;
}

static bool deliver(struct session *session, const struct get *get, int64_t elapsed,
                    struct error *error)
{
    json_t *summary = session_describe_result(session, &get->options);
    bool is_done =
        summary ? store(session, get, member_text(summary, "name"), error) : error_no_memory(error);
    if (get->options.flags & TENSORD_CONFIRM_LATER)
        is_done = settle(session, is_done, error);
    if (is_done && flag_is_set(session->call, &json_flag)) {
        json_object_set_new(summary, "seconds", json_real((double)elapsed / SECOND));
        is_done = print_json(json_incref(summary), error);
    }
    json_decref(summary);
    return is_done;
}

static bool receive_and_store(struct session *session, void *state, struct error *error)
{
    struct get *get = state;
    if (!destination_open(&get->destination, error))
        return false;
    int64_t started = monotonic_now();
    bool is_done = session_receive(session, &get->options, error) &&
                   deliver(session, get, monotonic_now() - started, error);
    destination_close(&get->destination);
    return is_done;
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare, receive_and_store, &(struct get){0}, error);
}

const struct command get_command = {
    .name = "get",
    .arguments = "(PEER NAME | REFERENCE) -o FILE",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Receive a tensor or a group into a file",
    .details =
        "It waits for the publish, and counts as a reader only once FILE is whole and in place.\n"
        "FILE's ending picks the format: .npy, .safetensors, raw for .bin, .raw and .dat, and\n"
        "shards for a folder. With any other, a tensor is .npy and a group .safetensors.\n",
    .flags = FLAGS(&output_flag, &format_flag, &step_flag, &newest_flag, &timeout_flag,
                   &no_wait_flag, &peek_flag, &checksum_flag, &namespace_flag, &debug_info_flag,
                   &handle_flag, &json_flag),
    .run = run,
};
