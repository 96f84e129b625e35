#include "client/cli/commands.h"
#include "client/cli/destination.h"
#include "client/cli/gather.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/session.h"

static const struct flag peek_flag = {"peek", NULL, "do not count as a reader", 0};
static const struct flag relay_flag = {"relay", "HOSTS",
                                       "all its readers, which pass it on to each other", 0};
static const struct flag position_flag = {
    "position", "N", "this host's place in HOSTS, from 1; default: by its name", 0};
static const struct flag patience_flag = {"patience", "SECONDS",
                                          "how long to wait for the host before; default 10", 0};

#define STREAM_FLAGS (TENSORD_CHECKSUM | TENSORD_LOW_PRIORITY | TENSORD_WAIT_FOR_PEER)

struct get {
    struct tensord_receive_options options;
    struct destination destination;
    struct word_list sources;
    struct gather_request gather; /* without sources unless it is used */
    struct word_list relays;
    int64_t position;
    int64_t patience;
};

static bool check_combination(const struct invocation *call, const struct get *get,
                              struct error *error)
{
    const struct flag *const *not_for_flows =
        FLAGS(&key_flag, &slice_flag, &dim_flag, &newest_flag, &no_wait_flag, &peek_flag);
    bool is_stream = flag_is_set(call, &stream_flag);
    if (get->sources.count > 1 && (is_stream || flag_is_set(call, &relay_flag)))
        return error_set(error, STATUS_INVALID_ARGUMENT, "--%s takes one source",
                         is_stream ? "stream" : "relay");
    if (is_stream && call->argument_count == 1)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--stream needs PEER NAME: a stream has no reference");
    return flag_excludes_all(call, &stream_flag, not_for_flows, error) &&
           flag_excludes_all(call, &relay_flag, not_for_flows, error) &&
           flag_needs(call, &position_flag, &relay_flag, error) &&
           flag_needs(call, &patience_flag, &relay_flag, error);
}

static bool parse_relays(const struct invocation *call, struct get *get, struct error *error)
{
    if (!flag_is_set(call, &relay_flag))
        return true;
    if (!word_list_split(&get->relays, flag_value(call, &relay_flag), error))
        return false;
    for (size_t i = 0; i < get->relays.count; i++)
        if (!check_peer(get->relays.words[i], error))
            return error_prefix(error, "--relay");
    return flag_integer(call, &position_flag, 1, (int64_t)get->relays.count, &get->position,
                        error) &&
           flag_duration(call, &patience_flag, &get->patience, error);
}

static bool prepare(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    struct get *get = state;
    if (!word_list_split(&get->sources, call->arguments[0], error) ||
        !check_combination(call, get, error))
        return false;
    if (flag_is_set(call, &peek_flag))
        get->options.mode = TENSORD_PEEK;
    else if (!flag_is_set(call, &stream_flag))
        get->options.flags |= TENSORD_CONFIRM_LATER;
    bool is_gather = get->sources.count > 1 || flag_is_set(call, &key_flag) ||
                     flag_is_set(call, &slice_flag) || flag_is_set(call, &dim_flag);
    return (is_gather
                ? gather_parse(&get->gather, session, &get->sources, &get->options, error)
                : session_parse_source(session, get->sources.words[0], &get->options, error)) &&
           parse_relays(call, get, error) && destination_parse(&get->destination, call, error);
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

static bool receive_broadcast(struct session *session, const struct get *get, struct error *error)
{
    const struct tensord_receive_options *common = &get->options;
    tensord_error *failure;
    if (tensord_receive_broadcast(
            session->client,
            TENSORD_OPTIONS(broadcast, .flags = common->flags | TENSORD_ASYNC,
                            .site = session->site, .name = common->name, .step = common->step,
                            .peer = common->peer, .reference = common->reference,
                            .hosts = get->relays.words, .host_count = get->relays.count,
                            .position = (size_t)get->position, .timeout_ns = common->timeout_ns,
                            .patience_ns = get->patience),
            &session->op, &failure) != TENSORD_OK)
        return adopt_failure(failure, error);
    if (!session_await(session, error))
        return false;
    const char *warning = tensord_op_result(session->op)->warning;
    if (warning)
        print_line(stderr, "tensorctl: warning: %s", warning);
    return true;
}

static bool store_stream(struct session *session, struct get *get, int64_t step,
                         struct error *error)
{
    const struct tensord_receive_options *common = &get->options;
    int64_t started = monotonic_now();
    get->destination.defers_signals = true;
    tensord_error *failure;
    tensord_status status = tensord_receive_file_stream(
        session->client,
        TENSORD_OPTIONS(stream, .flags = common->flags & STREAM_FLAGS, .site = session->site,
                        .name = common->name, .step = step, .timeout_ns = common->timeout_ns,
                        .peer = common->peer, .hosts = get->relays.words,
                        .host_count = get->relays.count, .position = (size_t)get->position,
                        .patience_ns = get->patience),
        get->destination.output, &failure);
    progress_end();
    return status == TENSORD_OK ? session_show_stream(session, common->name, started, error)
                                : adopt_failure(failure, error);
}

static bool follow_announcement(struct session *session, struct get *get, struct error *error)
{
    const struct tensord_receive_options *common = &get->options;
    if (common->mode == TENSORD_PEEK || common->reference)
        return error_set(
            error, STATUS_FAILED_PRECONDITION,
            "these files are being streamed, so get them by PEER NAME, without --peek");
    tensord_confirm(session->op);
    return store_stream(session, get, tensord_op_result(session->op)->step, error);
}

static bool receive_and_store(struct session *session, struct get *get, struct error *error)
{
    int64_t started = monotonic_now();
    bool is_received = get->gather.sources
                           ? gather_receive(&get->gather, session, &get->options, error)
                       : get->relays.count ? receive_broadcast(session, get, error)
                                           : session_receive(session, &get->options, error);
    if (!is_received && !get->gather.sources && !get->relays.count && is_in_shards(error))
        is_received = gather_parse(&get->gather, session, &get->sources, &get->options, error) &&
                      gather_receive(&get->gather, session, &get->options, error);
    if (is_received && !get->gather.sources && tensord_is_file_stream(session->op))
        return follow_announcement(session, get, error);
    return is_received && deliver(session, get, monotonic_now() - started, error);
}

static bool act(struct session *session, void *state, struct error *error)
{
    struct get *get = state;
    if (!destination_open(&get->destination, error))
        return false;
    bool is_done = flag_is_set(session->call, &stream_flag)
                       ? store_stream(session, get, get->options.step, error)
                       : receive_and_store(session, get, error);
    destination_close(&get->destination);
    return is_done;
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    struct get get = {0};
    enum exit_code code = session_run(call, prepare, act, &get, error);
    destination_raise_deferred_signal();
    word_list_release(&get.relays);
    gather_release(&get.gather);
    word_list_release(&get.sources);
    return code;
}

const struct command get_command = {
    .name = "get",
    .arguments = "(PEER NAME | REFERENCE) -o FILE",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Receive a tensor, a group or files",
    .details =
        "It waits for the publish, and counts as a reader only once FILE is whole and in place.\n"
        "FILE's ending picks the format: .npy, .safetensors, raw for .bin, .raw and .dat, and\n"
        "shards for a folder. With any other, a tensor is .npy and a group .safetensors.\n"
        "What was put with --files is written as it was.\n"
        "Several peers or references, with commas between them, are shards to gather.\n"
        "For what ranks have published with its layout, name their hosts in any order.\n",
    .flags =
        FLAGS(&output_flag, &format_flag, &step_flag, &newest_flag, &timeout_flag, &no_wait_flag,
              &wait_for_peer_flag, &priority_flag, &peek_flag, &key_flag, &slice_flag, &dim_flag,
              &relay_flag, &position_flag, &patience_flag, &stream_flag, &checksum_flag,
              &namespace_flag, &debug_info_flag, &handle_flag, &json_flag),
    .run = run,
};
