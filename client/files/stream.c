/* The public calls that stream a checkpoint from a file, and into one. */
#include "client/files/api.h"
#include "client/files/input.h"
#include "client/files/store.h"
#include "client/tensor_meta.h"

#include <stdlib.h>

#define STOP_INTERVAL (100 * MILLISECOND)
#define LEAVING_TIMEOUT (10 * SECOND)

/* A failure of libtensord goes to the caller as it is, with its report. Ours is in `fault`. */
struct file_stream {
    tensord_client *client;
    struct meter *meter;
    tensord_op *op;
    tensord_error *failure;
    struct error fault;
};

static tensord_status end_stream(struct file_stream *stream, bool succeeded, tensord_error **error)
{
    /* The caller may disconnect at once, so the other end must have been told by then. */
    if (stream->op) {
        tensord_cancel(stream->op);
        tensord_wait(stream->op, LEAVING_TIMEOUT);
    }
    tensord_op_free(stream->op);
    if (succeeded)
        return TENSORD_OK;
    if (!stream->failure)
        return files_fail(&stream->fault, error);
    tensord_status status = tensord_error_status(stream->failure);
    if (error)
        *error = stream->failure;
    else
        tensord_error_free(stream->failure);
    return status;
}

/* Waits until a tensor of `bytes` can be written, or a piece read. */
static bool await_turn(struct file_stream *stream, uint64_t bytes)
{
    while (meter_check(stream->meter, &stream->fault))
        if (tensord_stream_wait(stream->op, bytes, STOP_INTERVAL) == TENSORD_READY)
            return true;
    return false;
}

/* ---- Publishing ---- */

/* Waits for room before it takes memory, so that the window bounds all that is held. */
static bool send_tensor(struct file_stream *stream, struct checkpoint_file *file,
                        const struct safetensors_entry *entry)
{
    if (!await_turn(stream, entry->meta.bytes))
        return false;
    tensord_block *block;
    tensord_error *refusal;
    if (tensord_alloc(stream->client, MAX(entry->meta.bytes, 1), &block, &refusal) != TENSORD_OK) {
        files_adopt_failure(refusal, &stream->fault);
        return error_prefix(&stream->fault, "tensor \"%.200s\"", entry->name);
    }
    void *data = tensord_block_data(block);
    struct tensord_item item = item_of_entry(entry, data);
    bool is_sent =
        checkpoint_read(file, data, entry->meta.bytes, &stream->fault) &&
        tensord_stream_write(stream->op, &item, TENSORD_HAND_OVER, &stream->failure) == TENSORD_OK;
    tensord_block_free(block);
    return is_sent;
}

static bool send_tensors(struct file_stream *stream, struct checkpoint *checkpoint)
{
    meter_start(stream->meter, checkpoint->data_size);
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        struct checkpoint_file *file = &checkpoint->files[i];
        for (size_t j = 0; j < file->header.count; j++)
            if (!send_tensor(stream, file, &file->header.entries[j]))
                return false;
    }
    return true;
}

/* Ends the stream, or gives its readers our fault, and waits until they have been told. */
static bool finish_sending(struct file_stream *stream, bool is_sent, struct tensord_site site)
{
    if (stream->failure)
        return false;
    struct tensord_fail_options *ending = TENSORD_OPTIONS(fail, .site = site);
    if (!is_sent) {
        ending->code = (tensord_status)stream->fault.status;
        ending->message = stream->fault.message;
    }
    tensord_error **failure = is_sent ? &stream->failure : NULL;
    if (tensord_finish(stream->op, ending, NULL, failure) != TENSORD_OK)
        return false;
    while (tensord_wait(stream->op, STOP_INTERVAL) != TENSORD_READY)
        if (is_sent && !meter_check(stream->meter, &stream->fault))
            return false;
    return is_sent && tensord_op_status(stream->op, failure) == TENSORD_OK;
}

static bool open_checkpoint(struct file_input *input, const struct tensord_file_options *options,
                            struct error *error)
{
    return input_open(input, options, false, error) &&
           (input->is_group ||
            error_set(error, STATUS_INVALID_ARGUMENT,
                      "%s: it is one tensor, and a stream needs a .safetensors file or shards",
                      input->label));
}

tensord_status tensord_publish_file_stream_at(const char *file, int line, const char *function,
                                              tensord_client *client,
                                              const struct tensord_stream_options *options,
                                              const struct tensord_file_options *input,
                                              tensord_error **error)
{
    struct file_stream stream = {.client = client};
    struct tensord_stream_options publish;
    struct tensord_file_options from;
    struct file_input opened = {0};
    bool is_done = files_copy_options(&publish, sizeof(publish), options, &stream.fault) &&
                   files_read_options(&from, input, &stream.fault) &&
                   open_checkpoint(&opened, &from, &stream.fault);
    if (is_done && !publish.metadata) {
        publish.metadata = opened.checkpoint.metadata;
        publish.metadata_size = bytes_of_string(opened.checkpoint.metadata).size;
    }
    is_done = is_done && tensord_publish_stream_at(file, line, function, client, &publish,
                                                   &stream.op, &stream.failure) == TENSORD_OK;
    if (is_done) {
        stream.meter = &opened.meter;
        bool is_sent = send_tensors(&stream, &opened.checkpoint);
        is_done = finish_sending(&stream, is_sent, publish.site);
    }
    input_close(&opened);
    return end_stream(&stream, is_done, error);
}

/* ---- Receiving ---- */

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

static bool keep_piece(struct file_stream *stream, tensord_op *piece, struct arrivals *arrivals)
{
    tensord_group *group;
    if (tensord_op_group(piece, &group, &stream->failure) != TENSORD_OK)
        return false;
    const uint8_t *payload = tensord_op_result(piece)->tensor->data;
    bool is_kept = keep_metadata(arrivals, group, &stream->fault);
    for (size_t i = 0; is_kept && i < tensord_group_count(group); i++)
        is_kept = keep_tensor(arrivals, tensord_group_at(group, i), payload, &stream->fault);
    tensord_group_free(group);
    return is_kept;
}

static bool keep_pieces(struct file_stream *stream, struct arrivals *arrivals)
{
    meter_start(stream->meter, 0);
    while (await_turn(stream, 0)) {
        tensord_op *piece;
        if (tensord_stream_read(stream->op, &piece, &stream->failure) != TENSORD_OK)
            return false;
        if (!piece)
            return true;
        bool is_kept = keep_piece(stream, piece, arrivals);
        tensord_op_free(piece);
        if (!is_kept)
            return false;
        meter_advance(stream->meter, arrivals->backlog.size - stream->meter->done);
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

tensord_status tensord_receive_file_stream_at(const char *file, int line, const char *function,
                                              tensord_client *client,
                                              const struct tensord_stream_options *options,
                                              tensord_output *output, tensord_error **error)
{
    struct file_stream stream = {.client = client, .meter = &output->sinks.meter};
    struct arrivals arrivals = {
        .backlog.fd = -1, .contents.is_whole = true, .names = json_object()};
    bool is_done =
        (arrivals.names || error_no_memory(&stream.fault)) && output_begin(output, &stream.fault) &&
        store_check_takes_group(output, &stream.fault) &&
        open_backlog(output, &arrivals.backlog, &stream.fault) &&
        tensord_receive_stream_at(file, line, function, client, options, &stream.op,
                                  &stream.failure) == TENSORD_OK &&
        keep_pieces(&stream, &arrivals) && store_group(output, &arrivals.contents, &stream.fault);
    backlog_close(&arrivals.backlog);
    free(arrivals.contents.entries);
    free(arrivals.metadata);
    json_decref(arrivals.names);
    return end_stream(&stream, is_done, error);
}
