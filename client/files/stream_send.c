/* Streaming a checkpoint, or files. */
#include "client/files/input.h"
#include "client/files/stream.h"

/* Files are cut into parts of at most this, and at most this fraction of the window. */
#define PART_MAX (64 * MIB)
#define PARTS_PER_WINDOW 4

/* Waits for room before it takes memory, so that the window bounds all that is held. */
static tensord_block *take_room(struct file_stream *stream, const char *name, uint64_t size)
{
    tensord_block *block = NULL;
    tensord_error *refusal;
    if (file_stream_await_turn(stream, size) &&
        tensord_alloc(stream->client, MAX(size, 1), &block, &refusal) != TENSORD_OK) {
        files_adopt_failure(refusal, &stream->fault);
        error_prefix(&stream->fault, "tensor \"%.200s\"", name);
        return NULL;
    }
    return block;
}

static bool hand_over(struct file_stream *stream, struct tensord_item item)
{
    return tensord_stream_write(stream->op, &item, TENSORD_HAND_OVER, &stream->failure) ==
           TENSORD_OK;
}

static bool send_tensor(struct file_stream *stream, struct checkpoint_file *file,
                        const struct safetensors_entry *entry)
{
    tensord_block *block = take_room(stream, entry->name, entry->meta.bytes);
    bool is_sent = block &&
                   checkpoint_read(file, entry, tensord_block_data(block), &stream->fault) &&
                   hand_over(stream, item_of_entry(entry, tensord_block_data(block)));
    tensord_block_free(block);
    return is_sent;
}

static bool send_part(struct file_stream *stream, struct pack *pack, const struct listed *entry,
                      uint64_t size)
{
    tensord_block *block = take_room(stream, entry->name, size);
    bool is_sent = block &&
                   pack_read(pack, entry, tensord_block_data(block), size, &stream->fault) &&
                   hand_over(stream, item_of_listed(entry, &size, tensord_block_data(block)));
    tensord_block_free(block);
    return is_sent;
}

static bool send_files(struct file_stream *stream, struct pack *pack, uint64_t window)
{
    uint64_t most = window ? MIN(howmany(window, PARTS_PER_WINDOW), PART_MAX) : PART_MAX;
    meter_start(stream->meter, pack->listing.bytes);
    for (size_t i = 0; i < pack->listing.count; i++) {
        const struct listed *entry = &pack->listing.entries[i];
        for (uint64_t done = 0; done < entry->size; done += most)
            if (!send_part(stream, pack, entry, MIN(entry->size - done, most)))
                return false;
    }
    return true;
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

static bool open_input(struct file_input *input, const struct tensord_file_options *options,
                       struct tensord_stream_options *publish, struct error *error)
{
    if (!input_open(input, options, error))
        return false;
    if (input->kind == INPUT_TENSOR || input->kind == INPUT_NPZ)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s: it is %s, and a stream needs a .safetensors file, shards or --files",
                         input->label, input->kind == INPUT_NPZ ? ".npz" : "one tensor");
    bool is_files = input->kind == INPUT_FILES;
    if (is_files && publish->metadata)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a stream of files takes no metadata");
    publish->announces |= is_files;
    if (!publish->metadata) {
        publish->metadata = is_files ? input->pack.metadata : input->checkpoint.metadata;
        publish->metadata_size = bytes_of_string(publish->metadata).size;
    }
    return true;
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
    struct file_input opened = {.is_streamed = true};
    bool is_done = files_copy_options(&publish, sizeof(publish), options, &stream.fault) &&
                   files_read_options(&from, input, &stream.fault) &&
                   open_input(&opened, &from, &publish, &stream.fault) &&
                   tensord_publish_stream_at(file, line, function, client, &publish, &stream.op,
                                             &stream.failure) == TENSORD_OK;
    if (is_done) {
        stream.meter = &opened.meter;
        bool is_sent = opened.kind == INPUT_FILES
                           ? send_files(&stream, &opened.pack, publish.window)
                           : send_tensors(&stream, &opened.checkpoint);
        is_done = finish_sending(&stream, is_sent, publish.site);
    }
    input_close(&opened);
    return file_stream_end(&stream, is_done, error);
}
