#include "client/cli/session.h"

#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "common/address.h"
#include "common/socket_path.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <strings.h>
#include <unistd.h>

#define REPORT_MAX (64 * KIB)
#define WAIT_STEP (200 * MILLISECOND)

const struct flag namespace_flag = {"namespace", "NAME", "the namespace; default: your user name",
                                    0};
const struct flag step_flag = {"step", "N", "the step; default 0", 0};
const struct flag ttl_flag = {"ttl", "SECONDS", "the time to live; default: the daemon's", 0};
const struct flag timeout_flag = {"timeout", "SECONDS", "how long to wait at most", 0};
const struct flag checksum_flag = {"checksum", NULL, "verify the bytes from end to end", 0};
const struct flag newest_flag = {"newest", NULL, "take the highest step at or after --step", 0};
const struct flag no_wait_flag = {"no-wait", NULL, "fail at once if it is not published yet", 0};
const struct flag priority_flag = {"priority", "LEVEL",
                                   "low lets this host's other receives go first", 0};
const struct flag wait_for_peer_flag = {"wait-for-peer", NULL,
                                        "keep trying a peer that refuses connections", 0};
const struct flag stream_flag = {"stream", NULL, "move a checkpoint that need not fit in memory",
                                 0};
const struct flag debug_info_flag = {
    "debug-info", "MODEL", "report the call stack of --handle in this PyTorch archive", 0};
const struct flag handle_flag = {"handle", "H", "a debug handle of --debug-info", 0};

static _Thread_local char failure_report[REPORT_MAX];

bool adopt_failure(tensord_error *failure, struct error *error)
{
    snprintf(failure_report, sizeof(failure_report), "%s", tensord_error_report(failure));
    error_set(error, status_of_failure(tensord_error_status(failure)), "%s",
              tensord_error_message(failure));
    tensord_error_free(failure);
    return false;
}

const char *session_failure_report(void)
{
    return failure_report;
}

bool check_name(const char *name, bool is_prefix, struct error *error)
{
    return tensor_key_check(&(struct tensor_key){.name = bytes_of_string(name)}, is_prefix, error);
}

bool check_peer(const char *peer, struct error *error)
{
    /* Only the daemon knows the names in [peers], but none of them looks like an address. */
    struct address address;
    if (peer[0] == '\0')
        return error_set(error, STATUS_INVALID_ARGUMENT, "the peer is empty; this host is `local`");
    return !strpbrk(peer, ":[") ||
           address_parse(bytes_of_string(peer), ADDRESS_DEFAULT_PORT, &address, error);
}

bool session_init(struct session *session, const struct invocation *call, struct error *error)
{
    *session = (struct session){.call = call};
    struct session_settings *settings = &session->settings;
    settings->socket = flag_value(call, &socket_flag);
    settings->space = flag_value(call, &namespace_flag);
    settings->debug_info = flag_value(call, &debug_info_flag);
    if (flag_is_set(call, &debug_info_flag) != flag_is_set(call, &handle_flag))
        return error_set(error, STATUS_INVALID_ARGUMENT, "--debug-info and --handle go together");

    struct socket_path path;
    struct tensor_key key = {.space = bytes_of_string(settings->space)};
    return (!settings->socket || socket_path_set(&path, settings->socket, error)) &&
           tensor_key_check(&key, true, error) &&
           flag_integer(call, &step_flag, INT64_MIN, INT64_MAX, &settings->step, error) &&
           flag_integer(call, &handle_flag, INT64_MIN, INT64_MAX, &settings->handle, error) &&
           flag_duration(call, &ttl_flag, &settings->ttl, error) &&
           flag_duration(call, &timeout_flag, &settings->timeout, error);
}

static bool use_archive(struct session *session, struct error *error)
{
    int fd = open(session->settings.debug_info, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_set_errno(error, errno, "cannot open it");
    tensord_error *failure;
    tensord_status status =
        tensord_add_archive(session->client, fd, NULL, 0, &session->site.table, &failure);
    close(fd);
    session->site.handle = session->settings.handle;
    return status == TENSORD_OK || adopt_failure(failure, error);
}

/* The user's code is the command line; a line of tensorctl's source would tell them nothing. */
static void use_command_line(struct session *session)
{
    const struct invocation *call = session->call;
    char line[512];
    size_t size = (size_t)snprintf(line, sizeof(line), "tensorctl %s", call->command->name);
    for (size_t i = 0; i < call->argument_count && size < sizeof(line); i++)
        size += (size_t)snprintf(line + size, sizeof(line) - size, " %s", call->arguments[i]);
    struct tensord_frame frame = {
        .file = "<command line>", .function = call->command->name, .source = line, .line = 1};
    if (tensord_intern_stack(session->client, &frame, 1, &session->site, NULL) != TENSORD_OK)
        session->site = (struct tensord_site){0};
}

bool session_connect(struct session *session, struct error *error)
{
    tensord_error *failure;
    if (tensord_connect(TENSORD_OPTIONS(connect, .socket = session->settings.socket,
                                        .space = session->settings.space,
                                        .idle_bytes = session->idle_bytes),
                        &session->client, &failure) != TENSORD_OK)
        return adopt_failure(failure, error);

    if (session->settings.debug_info) {
        /* A damaged archive must not hide the failure that it was meant to explain. */
        struct error warning;
        if (use_archive(session, &warning))
            return true;
        print_line(stderr, "tensorctl: warning: going on without the call stack: %s: %s",
                   session->settings.debug_info, warning.message);
    }
    use_command_line(session);
    return true;
}

void session_close(struct session *session)
{
    tensord_op_free(session->op);
    tensord_close(session->client);
    session->op = NULL;
    session->client = NULL;
}

enum exit_code session_run(const struct invocation *call, session_step *prepare, session_step *act,
                           void *state, struct error *error)
{
    struct session session;
    if (!session_init(&session, call, error) || (prepare && !prepare(&session, state, error)))
        return EXIT_USAGE;
    bool succeeded = session_connect(&session, error) && act(&session, state, error);
    session_close(&session);
    return exit_code_of(succeeded);
}

static bool check_reference(const struct invocation *call, const char *text, struct error *error)
{
    struct tensord_reference reference;
    if (tensord_reference_parse(text, &reference, NULL) != TENSORD_OK)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s takes PEER NAME, or a reference as put prints it, and \"%.100s\" is "
                         "not one",
                         call->command->name, text);
    if (flag_is_set(call, &step_flag) || flag_is_set(call, &newest_flag) ||
        flag_is_set(call, &namespace_flag))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "a reference is exact: it takes no --step, --newest or --namespace");
    return true;
}

static bool parse_receive_flags(const struct invocation *call, uint64_t *flags, struct error *error)
{
    const char *priority = flag_value(call, &priority_flag);
    bool is_low = priority && strcasecmp(priority, "low") == 0;
    if (priority && !is_low && strcasecmp(priority, "normal") != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--priority is low or normal, not \"%.100s\"", priority);
    *flags |= (flag_is_set(call, &newest_flag) ? TENSORD_NEWEST : 0) |
              (flag_is_set(call, &no_wait_flag) ? TENSORD_NO_WAIT | TENSORD_FAIL_FAST : 0) |
              (flag_is_set(call, &checksum_flag) ? TENSORD_CHECKSUM : 0) |
              (flag_is_set(call, &wait_for_peer_flag) ? TENSORD_WAIT_FOR_PEER : 0) |
              (is_low ? TENSORD_LOW_PRIORITY : 0);
    return flags_exclude(call, &no_wait_flag, &wait_for_peer_flag, error);
}

bool session_parse_source(struct session *session, const char *source,
                          struct tensord_receive_options *options, struct error *error)
{
    const struct invocation *call = session->call;
    options->size = sizeof(*options);
    options->timeout_ns = session->settings.timeout;
    if (!parse_receive_flags(call, &options->flags, error))
        return false;
    if (call->argument_count == 1) {
        options->reference = source;
        return check_reference(call, source, error);
    }
    options->peer = source;
    options->name = call->arguments[1];
    options->step = session->settings.step;
    return check_peer(options->peer, error) && check_name(options->name, false, error);
}

bool session_await(struct session *session, struct error *error)
{
    progress_start("receiving", 0);
    while (tensord_wait(session->op, WAIT_STEP) != TENSORD_READY)
        progress_advance(0);
    progress_end();
    tensord_error *failure;
    return tensord_op_status(session->op, &failure) == TENSORD_OK || adopt_failure(failure, error);
}

bool session_receive(struct session *session, struct tensord_receive_options *options,
                     struct error *error)
{
    tensord_error *failure;
    options->flags |= TENSORD_ASYNC;
    options->site = session->site;
    return tensord_receive(session->client, options, &session->op, &failure) == TENSORD_OK
               ? session_await(session, error)
               : adopt_failure(failure, error);
}

json_t *session_query(struct session *session, const char *topic, const char *name,
                      const char *argument, struct error *error)
{
    tensord_op *op;
    tensord_error *failure;
    if (tensord_query(session->client,
                      TENSORD_OPTIONS(query, .topic = topic, .name = name, .argument = argument,
                                      .peer = session->settings.queried_peer,
                                      .timeout_ns = session->settings.timeout),
                      &op, &failure) != TENSORD_OK) {
        adopt_failure(failure, error);
        /* Release 0.1 says only this much. Later ones name the remedy themselves. */
        if (strstr(error->message, "does not know the topic") &&
            !strstr(error->message, ": upgrade"))
            error_set(error, error->status,
                      "the running tensord is too old for this: upgrade it, and restart it");
        return NULL;
    }
    json_error_t fault;
    json_t *answer = json_loads(tensord_op_result(op)->json, JSON_ALLOW_NUL, &fault);
    tensord_op_free(op);
    if (!answer)
        error_set(error, STATUS_INTERNAL, "the daemon's answer is not JSON: %s", fault.text);
    return answer;
}

json_t *session_query_pages(struct session *session, const char *topic, const char *name,
                            const char *list, struct error *error)
{
    json_t *whole = session_query(session, topic, name, NULL, error);
    while (*member_text(whole, "next")) {
        json_t *page = session_query(session, topic, name, member_text(whole, "next"), error);
        bool is_added =
            page &&
            ((json_array_extend(json_object_get(whole, list), json_object_get(page, list)) == 0 &&
              json_object_set_new(whole, "next", json_string(member_text(page, "next"))) == 0) ||
             error_no_memory(error));
        json_decref(page);
        if (!is_added) {
            json_decref(whole);
            return NULL;
        }
    }
    json_object_del(whole, "next");
    return whole;
}

bool session_show(const struct session *session, json_t *answer, void (*print)(const json_t *),
                  struct error *error)
{
    if (!answer)
        return false;
    if (flag_is_set(session->call, &json_flag))
        return print_json(answer, error);
    print(answer);
    json_decref(answer);
    return true;
}

json_t *session_describe_result(struct session *session,
                                const struct tensord_receive_options *options)
{
    struct tensord_reference reference = {0};
    if (options->reference)
        tensord_reference_parse(options->reference, &reference, NULL);
    const struct tensord_result *result = tensord_op_result(session->op);
    const struct tensord_tensor *part = tensord_op_part(session->op, 0);
    struct tensor_meta meta = meta_of_tensor(part && !result->is_group ? part : result->tensor);
    if (part && result->is_group) {
        meta.bytes = 0;
        for (size_t i = 0; (part = tensord_op_part(session->op, i)); i++)
            meta.bytes += part->bytes;
        meta.dims[0] = meta.bytes;
    }
    return json_pack("{so sI ss? so sI sb sb so}", "name",
                     json_of_string(options->reference ? reference.name : options->name), "step",
                     (json_int_t)result->step, "dtype", tensord_dtype_name(meta.dtype), "shape",
                     json_of_shape(&meta), "bytes", (json_int_t)meta.bytes, "dead", result->dead,
                     "group", result->is_group, "reference",
                     json_of_string(tensord_op_reference(session->op)));
}

bool session_show_stream(const struct session *session, const char *name, int64_t started,
                         struct error *error)
{
    return !flag_is_set(session->call, &json_flag) ||
           print_json(json_pack("{so sI sf}", "name", json_of_string(name), "step",
                                (json_int_t)session->settings.step, "seconds",
                                (double)(monotonic_now() - started) / SECOND),
                      error);
}
