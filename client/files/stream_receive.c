/* Storing a stream of tensors, or of files. */
#include "client/files/store.h"
#include "client/files/stream.h"
#include "client/tensor_meta.h"

#include <stdlib.h>

/* What has come so far. The tensors' bytes are in the backlog. */
struct arrivals {
    struct backlog backlog;
    struct group_contents contents;
    size_t capacity;
    json_t *names; /* a set, which owns the entries' names */
    void *metadata;
};

/* NULL, with `error` filled, if the output could not hold another tensor of that name. */
static const char *keep_name(struct arrivals *arrivals, const char *name, struct error *error)
{
    if (!json_object_get(arrivals->names, name) &&
        json_object_set(arrivals->names, name, json_null()) == 0)
        return json_object_iter_key(json_object_iter_at(arrivals->names, name));
    error_set(error, STATUS_FAILED_PRECONDITION,
              ".safetensors cannot hold \"%.200s\": the name has come before, or is not UTF-8",
              name);
    return NULL;
}

static bool keep_tensor(struct arrivals *arrivals, const struct tensord_tensor *tensor,
                        const uint8_t *payload, struct error *error)
{
    struct group_contents *contents = &arrivals->contents;
    if (contents->count == arrivals->capacity) {
        size_t capacity = MAX(2 * arrivals->capacity, 64);
        void *entries = reallocarray(contents->entries, capacity, sizeof(*contents->entries));
        if (!entries)
            return error_no_memory(error);
        contents->entries = entries;
        arrivals->capacity = capacity;
    }
    struct safetensors_entry *entry = &contents->entries[contents->count++];
    *entry = (struct safetensors_entry){.name = keep_name(arrivals, tensor->name, error),
                                        .meta = meta_of_tensor(tensor),
                                        .backlog = &arrivals->backlog,
                                        .backlog_offset = arrivals->backlog.size};
    return entry->name && safetensors_check_dtype(entry, error) &&
           (tensor->bytes == 0 ||
            backlog_append(&arrivals->backlog, payload + tensor->offset, tensor->bytes, error));
}

static bool keep_metadata(struct arrivals *arrivals, const tensord_group *group,
                          struct error *error)
{
    size_t size;
    const void *metadata = tensord_group_metadata(group, &size);
    if (size == 0 || arrivals->metadata)
        return true;
    if (!(arrivals->metadata = malloc(size)))
        return error_no_memory(error);
    arrivals->contents.metadata = (struct bytes){memcpy(arrivals->metadata, metadata, size), size};
    return true;
}

static bool keep_tensors(struct arrivals *arrivals, const tensord_group *group,
                         const uint8_t *payload, struct meter *meter, struct error *error)
{
    bool is_kept = keep_metadata(arrivals, group, error);
    for (size_t i = 0; is_kept && i < tensord_group_count(group); i++)
        is_kept = keep_tensor(arrivals, tensord_group_at(group, i), payload, error);
    meter_advance(meter, arrivals->backlog.size - meter->done);
    return is_kept;
}

/* With `arrivals` NULL, the pieces are files. */
static bool keep_piece(struct file_stream *stream, tensord_op *piece, tensord_output *output,
                       struct arrivals *arrivals)
{
    tensord_group *group;
    if (tensord_op_group(piece, &group, &stream->failure) != TENSORD_OK)
        return false;
    const struct tensord_result *result = tensord_op_result(piece);
    const uint8_t *payload = result->tensor->data;
    if (result->warning)
        meter_warn(stream->meter, "%s", result->warning);
    bool is_kept = arrivals ? keep_tensors(arrivals, group, payload, stream->meter, &stream->fault)
                            : unpack_group(output, group, payload, &stream->fault);
    tensord_group_free(group);
    return is_kept;
}

static bool keep_pieces(struct file_stream *stream, tensord_output *output,
                        struct arrivals *arrivals)
{
    while (file_stream_await_turn(stream, 0)) {
        tensord_op *piece;
        if (tensord_stream_read(stream->op, &piece, &stream->failure) != TENSORD_OK)
            return false;
        if (!piece)
            return true;
        bool is_kept = keep_piece(stream, piece, output, arrivals);
        tensord_op_free(piece);
        if (!is_kept)
            return false;
    }
    return false;
}

/* The backlog goes on the output's own file system, which must have room for it anyway. */
static bool open_backlog(tensord_output *output, struct backlog *backlog, struct error *error)
{
    if (!output->file)
        return sink_set_make_folder(&output->sinks, output->path, error) &&
               backlog_open(backlog, output->path, error);
    const char *folder = sink_folder(output->file);
    if (!folder)
        folder = secure_getenv("TMPDIR");
    return backlog_open(backlog, folder && *folder ? folder : "/var/tmp", error);
}

/* The stream's caller, and its options. */
struct request {
    const char *file;
    int line;
    const char *function;
    struct tensord_stream_options options;
};

static bool join(struct file_stream *stream, const struct request *request)
{
    return tensord_receive_stream_at(request->file, request->line, request->function,
                                     stream->client, &request->options, &stream->op,
                                     &stream->failure) == TENSORD_OK;
}

static bool receive_tensors(struct file_stream *stream, const struct request *request,
                            tensord_output *output)
{
    struct arrivals arrivals = {
        .backlog.fd = -1, .contents.is_whole = true, .names = json_object()};
    meter_start(stream->meter, 0);
    bool is_done = (arrivals.names || error_no_memory(&stream->fault)) &&
                   store_check_takes_group(output, &stream->fault) &&
                   open_backlog(output, &arrivals.backlog, &stream->fault) &&
                   join(stream, request) && keep_pieces(stream, output, &arrivals) &&
                   store_group(output, &arrivals.contents, &stream->fault);
    backlog_close(&arrivals.backlog);
    free(arrivals.contents.entries);
    free(arrivals.metadata);
    json_decref(arrivals.names);
    return is_done;
}

static bool receive_files(struct file_stream *stream, const struct request *request,
                          tensord_output *output, const tensord_group *first)
{
    return unpack_begin(output, first, &stream->fault) && join(stream, request) &&
           keep_pieces(stream, output, NULL) && unpack_commit(output, &stream->fault);
}

/* Looks at the first piece, so that an output which cannot hold the stream uses none of it up.
 * `first` stays NULL if that is no group. */
static bool look_ahead(struct file_stream *stream, const struct request *request,
                       tensord_group **first)
{
    const struct tensord_stream_options *given = &request->options;
    char name[TENSORD_NAME_MAX + 8];
    snprintf(name, sizeof(name), "%s/0", given->name ? given->name : "");
    struct tensord_receive_options *options =
        TENSORD_OPTIONS(receive, .flags = given->flags | TENSORD_ASYNC, .site = given->site,
                        .space = given->space, .name = name, .step = given->step,
                        .peer = given->peer, .mode = TENSORD_OPEN, .timeout_ns = given->timeout_ns);
    tensord_op *look;
    if (tensord_receive_at(request->file, request->line, request->function, stream->client, options,
                           &look, &stream->failure) != TENSORD_OK)
        return false;
    while (tensord_wait(look, STOP_INTERVAL) != TENSORD_READY && !meter_is_stopped(stream->meter))
        continue;
    bool has_seen = meter_check(stream->meter, &stream->fault) &&
                    tensord_op_status(look, &stream->failure) == TENSORD_OK &&
                    (!tensord_op_result(look)->is_group ||
                     tensord_op_group(look, first, &stream->failure) == TENSORD_OK);
    tensord_op_free(look);
    return has_seen;
}

tensord_status tensord_receive_file_stream_at(const char *file, int line, const char *function,
                                              tensord_client *client,
                                              const struct tensord_stream_options *options,
                                              tensord_output *output, tensord_error **error)
{
    struct file_stream stream = {.client = client, .meter = &output->sinks.meter};
    struct request request = {.file = file, .line = line, .function = function};
    tensord_group *first = NULL;
    bool is_done =
        files_copy_options(&request.options, sizeof(request.options), options, &stream.fault) &&
        output_begin(output, &stream.fault) && look_ahead(&stream, &request, &first) &&
        (first && listing_is_in(first) ? receive_files(&stream, &request, output, first)
                                       : receive_tensors(&stream, &request, output));
    tensord_group_free(first);
    return file_stream_end(&stream, is_done, error);
}

bool tensord_is_file_stream(tensord_op *op)
{
    const struct tensord_result *result = tensord_op_result(op);
    tensord_group *group = NULL;
    bool is_stream = result && result->is_group &&
                     tensord_op_group(op, &group, NULL) == TENSORD_OK &&
                     tensord_group_count(group) == 0 && listing_says_streamed(group);
    tensord_group_free(group);
    return is_stream;
}
