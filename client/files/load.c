#include "client/files/load.h"

#include "client/files/api.h"
#include "client/files/npy_strings.h"
#include "common/dtype.h"

#include <inttypes.h>
#include <stdlib.h>

#define PIPE_PIECE_MIN MIB

static void *add_block(struct payload *payload, uint64_t size, struct error *error)
{
    if (payload->block_count == PAYLOAD_BLOCKS_MAX) {
        error_no_memory(error);
        return NULL;
    }
    tensord_block **block = &payload->blocks[payload->block_count];
    tensord_error *failure;
    if (tensord_alloc(payload->client, MAX(size, 1), block, &failure) != TENSORD_OK) {
        files_adopt_failure(failure, error);
        return NULL;
    }
    payload->block_count++;
    return tensord_block_data(*block);
}

/* A block for the `size` bytes that `source` is about to give. */
static void *add_block_for(struct payload *payload, struct source *source, uint64_t size,
                           struct error *error)
{
    void *data = add_block(payload, size, error);
    meter_start(source->meter, size);
    return data;
}

static void *encode_strings(struct payload *payload, const struct npy_header *header,
                            uint8_t *items, struct error *error)
{
    struct tensor_meta *meta = &payload->meta;
    uint64_t count;
    tensor_meta_elements(meta, &count);
    struct tensord_string *strings = add_block(payload, count * sizeof(*strings), error);
    if (!strings || !npy_strings_unpad(header, items, strings, error))
        return NULL;
    meta->bytes = tensord_strings_encode(meta->dims, meta->rank, strings, NULL, 0);
    void *data = add_block(payload, meta->bytes, error);
    if (data)
        tensord_strings_encode(meta->dims, meta->rank, strings, data, meta->bytes);
    return data;
}

static bool load_npy(struct payload *payload, struct source *source,
                     struct tensord_publish_options *options, struct error *error)
{
    struct npy_header header;
    if (!npy_read_header(source, &header, error))
        return false;
    payload->meta = header.meta;
    void *data = add_block_for(payload, source, header.meta.bytes, error);
    if (!data || !npy_read_data(source, &header, data, error))
        return false;
    options->data =
        header.meta.dtype == DTYPE_STRING ? encode_strings(payload, &header, data, error) : data;
    if (header.kind == 'S' && options->user_data_size == 0) {
        options->user_data = NPY_BYTES_MARK;
        options->user_data_size = strlen(NPY_BYTES_MARK);
    }
    return options->data != NULL;
}

/* Completes the metadata from the size of the file, or checks it against that. */
static bool fit_size(struct tensor_meta *meta, bool has_shape, uint64_t size, struct error *error)
{
    unsigned bits = dtype_by_id(meta->dtype)->bits;
    if (!bits)
        meta->bytes = size;
    else if (!has_shape &&
             !tensor_meta_init(meta, meta->dtype, &(uint64_t){size * 8 / bits}, 1, 0, error))
        return false;
    return meta->bytes == size || error_set(error, STATUS_INVALID_ARGUMENT,
                                            "it has %" PRIu64 " bytes, but %s has %" PRIu64, size,
                                            tensor_meta_text(meta).text, meta->bytes);
}

/* A pipe's size is known only at its end, so it is read into pieces and published from those. */
static bool load_unsized(struct payload *payload, struct source *source,
                         struct tensord_publish_options *options, struct error *error)
{
    if (!(payload->ranges = calloc(PAYLOAD_BLOCKS_MAX, sizeof(*payload->ranges))))
        return error_no_memory(error);
    meter_start(source->meter, 0);
    while (source_has_more(source)) {
        uint64_t room = roundup(MAX(source->position / 8, 1), PIPE_PIECE_MIN);
        void *data = add_block(payload, room, error);
        if (!data)
            return false;
        payload->ranges[options->range_count++] =
            (struct tensord_range){.base = data, .length = source_read_some(source, data, room)};
    }
    options->ranges = options->range_count ? payload->ranges : NULL;
    return source_expect_end(source, error) &&
           fit_size(&payload->meta, options->dims != NULL, source->position, error);
}

static bool load_raw(struct payload *payload, struct source *source,
                     struct tensord_publish_options *options, struct error *error)
{
    struct tensor_meta *meta = &payload->meta;
    bool has_shape = options->dims != NULL;
    if (!tensor_meta_init(meta, options->dtype, options->dims, has_shape ? options->rank : 0, 0,
                          error))
        return false;
    bool is_serialised = dtype_by_id(meta->dtype)->bits == 0;
    if (!has_shape && is_serialised)
        return error_set(error, STATUS_INVALID_ARGUMENT, "raw strings need a shape");
    if (!has_shape && npy_has_magic(source_start(source)))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it is a .npy file, which has its own dtype; leave out --dtype, or add "
                         "--shape to send the file's own bytes");
    if (!source->has_size && (!has_shape || is_serialised))
        return load_unsized(payload, source, options, error);
    if (source->has_size && !fit_size(meta, has_shape, source->size, error))
        return false;
    void *data = add_block_for(payload, source, meta->bytes, error);
    options->data = data;
    return data && source_read(source, data, meta->bytes, error) &&
           source_expect_end(source, error);
}

static bool load_tensor(struct payload *payload, struct file_input *input,
                        struct tensord_publish_options *options, struct error *error)
{
    if (!(options->dtype ? load_raw : load_npy)(payload, &input->source, options, error))
        return error_prefix(error, "%s", input->label);
    options->dtype = payload->meta.dtype;
    options->rank = payload->meta.rank;
    options->dims = payload->meta.dims;
    options->bytes = payload->meta.bytes;
    return true;
}

static bool load_group(struct payload *payload, struct file_input *input,
                       struct tensord_publish_options *options, struct error *error)
{
    struct checkpoint *checkpoint = &input->checkpoint;
    if (!(payload->items = calloc(checkpoint->tensor_count + 1, sizeof(*payload->items))))
        return error_no_memory(error);
    uint8_t *data = add_block(payload, checkpoint->data_size, error);
    if (!data)
        return error_prefix(error, "%s", input->label);

    meter_start(&input->meter, checkpoint->data_size);
    struct tensord_item *item = payload->items;
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        const struct safetensors_header *header = &checkpoint->files[i].header;
        if (!checkpoint_read(&checkpoint->files[i], data, header->data_size, error))
            return false;
        for (size_t j = 0; j < header->count; j++)
            *item++ = item_of_entry(&header->entries[j], data + header->entries[j].offset);
        data += header->data_size;
    }
    options->flags |= TENSORD_GROUP;
    options->items = payload->items;
    options->item_count = checkpoint->tensor_count;
    options->metadata = checkpoint->metadata;
    options->metadata_size = bytes_of_string(checkpoint->metadata).size;
    return true;
}

bool payload_load(struct payload *payload, struct file_input *input,
                  struct tensord_publish_options *options, struct error *error)
{
    options->flags |= TENSORD_HAND_OVER; /* nothing here writes the memory again */
    return (input->is_group ? load_group : load_tensor)(payload, input, options, error);
}

void payload_release(struct payload *payload)
{
    for (size_t i = 0; i < payload->block_count; i++)
        tensord_block_free(payload->blocks[i]);
    free(payload->ranges);
    free(payload->items);
}
