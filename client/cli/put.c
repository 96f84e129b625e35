#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/session.h"
#include "client/cli/shape.h"
#include "client/files/tensord_files.h"
#include "common/dtype.h"
#include "common/json_members.h"
#include "common/units.h"

static const struct flag readers_flag = {"readers", "N", "stay for N readers; default 1", 0};
static const struct flag keep_flag = {"keep", NULL, "stay for any number of readers", 0};
static const struct flag keep_last_flag = {"keep-last", "K",
                                           "drop all but the K highest steps of the name", 0};
static const struct flag dtype_flag = {"dtype", "TYPE", "FILE is raw elements of this type", 0};
static const struct flag shape_flag = {"shape", "DIMS", "their shape, as 2,3; default: one row", 0};
static const struct flag dead_flag = {"dead", NULL, "say that this step has no value; no FILE", 0};
static const struct flag window_flag = {"window", "SIZE",
                                        "the most memory that a stream holds; default 1G", 0};

static const struct flag files_flag = {"files", NULL, "FILE is any file or folder, sent verbatim",
                                       0};

#define DEFAULT_WINDOW GIB

struct put {
    struct tensord_file_options input;
    int64_t readers;
    int64_t keep_last;
    uint64_t window;
    struct tensor_meta raw; /* what --dtype and --shape say */
};

static bool refuse_dtype(const char *name, struct error *error)
{
    error_set(error, STATUS_INVALID_ARGUMENT, "unknown dtype \"%.100s\"; there are", name);
    for (size_t i = 0; dtype_at(i); i++)
        error_set(error, error->status, "%s%s %s", error->message, i ? "," : "", dtype_at(i)->name);
    return false;
}

static bool parse_raw_meta(const struct invocation *call, struct tensor_meta *meta,
                           struct error *error)
{
    const char *name = flag_value(call, &dtype_flag);
    const char *shape = flag_value(call, &shape_flag);
    if (!name)
        return !shape || error_set(error, STATUS_INVALID_ARGUMENT, "--shape needs --dtype");

    const struct dtype *type = dtype_by_name(name);
    if (!type && !(type = dtype_by_safetensors(name)) && !(type = dtype_by_numpy(name)))
        return refuse_dtype(name, error);
    if (!shape && !type->bits)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--dtype %s needs --shape", name);

    uint64_t dims[TENSOR_DIMS_MAX];
    size_t rank = 0;
    return ((!shape || shape_parse(shape, dims, &rank, error)) &&
            tensor_meta_init(meta, type->id, dims, rank, 0, error)) ||
           error_prefix(error, "--shape");
}

static bool parse_stream(const struct invocation *call, struct put *put, struct error *error)
{
    if (!flag_excludes_all(call, &stream_flag,
                           FLAGS(&keep_flag, &keep_last_flag, &ttl_flag, &dtype_flag, &dead_flag),
                           error) ||
        !flag_excludes_all(call, &files_flag, FLAGS(&dtype_flag, &dead_flag), error))
        return false;
    if (!flag_is_set(call, &files_flag) && (!flag_needs(call, &window_flag, &stream_flag, error) ||
                                            !flag_needs(call, &timeout_flag, &stream_flag, error)))
        return false;
    const char *window = flag_value(call, &window_flag);
    if (window && !units_parse_size(window, &put->window, error))
        return error_prefix(error, "--window");
    return !window || put->window > 0 ||
           error_set(error, STATUS_INVALID_ARGUMENT, "--window must be above 0");
}

static bool prepare(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    struct put *put = state;
    if (flag_is_set(call, &dead_flag) && call->arguments[1])
        return error_set(error, STATUS_INVALID_ARGUMENT, "--dead takes no FILE");
    if (!flag_is_set(call, &dead_flag) && !call->arguments[1])
        return error_set(error, STATUS_INVALID_ARGUMENT, "missing argument; put takes NAME FILE");
    put->input = *TENSORD_OPTIONS(file, .path = call->arguments[1], .on_progress = progress_of_file,
                                  .context = "reading", .on_warning = progress_warn);
    if (flag_is_set(call, &files_flag))
        put->input.format = TENSORD_FORMAT_FILES;
    return check_name(call->arguments[0], false, error) &&
           flags_exclude(call, &readers_flag, &keep_flag, error) &&
           flags_exclude(call, &dead_flag, &dtype_flag, error) &&
           flag_integer(call, &readers_flag, 1, INT32_MAX, &put->readers, error) &&
           flag_integer(call, &keep_last_flag, 1, INT32_MAX, &put->keep_last, error) &&
           parse_raw_meta(call, &put->raw, error) && parse_stream(call, put, error);
}

static bool publish(struct session *session, void *state, struct error *error)
{
    const struct put *put = state;
    const struct invocation *call = session->call;
    struct tensord_publish_options *options = TENSORD_OPTIONS(
        publish, .site = session->site, .name = call->arguments[0], .step = session->settings.step,
        .flags = (flag_is_set(call, &keep_flag) ? TENSORD_KEEP : 0) |
                 (flag_is_set(call, &dead_flag) ? TENSORD_DEAD : 0) |
                 (flag_is_set(call, &checksum_flag) ? TENSORD_CHECKSUM : 0),
        .readers = (uint32_t)put->readers, .keep_last = (uint32_t)put->keep_last,
        .ttl_ns = session->settings.ttl, .dtype = put->raw.dtype, .rank = put->raw.rank,
        .dims = flag_is_set(call, &shape_flag) ? put->raw.dims : NULL);

    tensord_error *failure;
    tensord_status status =
        options->flags & TENSORD_DEAD
            ? tensord_publish(session->client, options, &session->op, &failure)
            : tensord_publish_file(session->client, options, &put->input, &session->op, &failure);
    progress_end();
    if (status != TENSORD_OK)
        return adopt_failure(failure, error);
    const char *warning = tensord_op_result(session->op)->warning;
    if (warning)
        print_line(stderr, "tensorctl: warning: %s", warning);
    const char *reference = tensord_op_reference(session->op);
    if (!reference)
        return error_no_memory(error);
    if (flag_is_set(call, &json_flag))
        return print_json(json_pack("{ss sI ss}", "name", options->name, "step",
                                    (json_int_t)options->step, "reference", reference),
                          error);
    print_line(stdout, "%s", reference);
    return true;
}

static bool publish_stream(struct session *session, void *state, struct error *error)
{
    const struct put *put = state;
    const struct invocation *call = session->call;
    int64_t started = monotonic_now();
    tensord_error *failure;
    tensord_status status = tensord_publish_file_stream(
        session->client,
        TENSORD_OPTIONS(stream, .flags = flag_is_set(call, &checksum_flag) ? TENSORD_CHECKSUM : 0,
                        .site = session->site, .name = call->arguments[0],
                        .step = session->settings.step, .timeout_ns = session->settings.timeout,
                        .window = put->window, .readers = (uint32_t)put->readers),
        &put->input, &failure);
    progress_end();
    return status == TENSORD_OK ? session_show_stream(session, call->arguments[0], started, error)
                                : adopt_failure(failure, error);
}

/* A quarter of the memory that is free for this user, so that a reader on this host has room too.
 */
static bool choose_window(struct session *session, struct put *put, struct error *error)
{
    json_t *status = session_query(session, "status", NULL, NULL, error);
    const json_t *limits = json_object_get(status, "limits");
    const json_t *all = json_object_get(limits, "memory");
    int64_t room = MIN(member_integer(all, "limit") - member_integer(all, "used"),
                       member_integer(json_object_get(limits, "memory_per_user"), "limit"));
    put->window = MIN((uint64_t)MAX(room / 4, (int64_t)MIB), DEFAULT_WINDOW);
    json_decref(status);
    return status != NULL;
}

static bool stream_files(struct session *session, void *state, struct error *error)
{
    struct put *put = state;
    return (put->window || choose_window(session, put, error)) &&
           publish_stream(session, put, error);
}

/* The memory is refused before any file is read, so a first try costs little. */
static bool publish_or_stream_files(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    if (publish(session, state, error))
        return true;
    if (error->status != STATUS_RESOURCE_EXHAUSTED || flag_is_set(call, &keep_flag) ||
        flag_is_set(call, &keep_last_flag) || flag_is_set(call, &ttl_flag))
        return false;
    print_line(stderr, "tensorctl: streaming, and waiting for its readers, since %s",
               error->message);
    return stream_files(session, state, error);
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    bool is_stream = flag_is_set(call, &stream_flag);
    session_step *act = is_stream ? publish_stream : publish;
    if (flag_is_set(call, &files_flag))
        act = is_stream || flag_is_set(call, &window_flag) ? stream_files : publish_or_stream_files;
    return session_run(call, prepare, act, &(struct put){0}, error);
}

const struct command put_command = {
    .name = "put",
    .arguments = "NAME FILE",
    .least_arguments = 1,
    .most_arguments = 2,
    .summary = "Publish a file on this host, and print its reference",
    .details = "FILE is .npy, .npz, .safetensors, a folder of shards with its index, or raw bytes\n"
               "with --dtype and --shape. `-` is standard input.\n"
               "With --files it is anything, and is streamed if it does not fit in memory.\n"
               "With --stream it prints nothing, and waits until the readers have it all.\n",
    .flags = FLAGS(&step_flag, &readers_flag, &keep_flag, &keep_last_flag, &ttl_flag, &dtype_flag,
                   &shape_flag, &dead_flag, &files_flag, &stream_flag, &window_flag, &timeout_flag,
                   &checksum_flag, &namespace_flag, &debug_info_flag, &handle_flag, &json_flag),
    .run = run,
};
