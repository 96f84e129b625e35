#include "client/files/load.h"

#include "client/files/api.h"
#include "client/files/npy_strings.h"
#include "client/files/paths.h"
#include "common/dtype.h"

#include <inttypes.h>
#include <stdlib.h>

#define PIPE_PIECE_MIN MIB
#define FILE_ALIGNMENT 64

/* A pipe's pieces grow by an eighth each, so this many hold more than any memory. */
#define PIPE_PIECES_MAX 192

static void *add_block(struct payload *payload, uint64_t size, struct error *error)
{
    tensord_block *block;
    tensord_error *failure;
    if (tensord_alloc(payload->client, MAX(size, 1), &block, &failure) != TENSORD_OK) {
        files_adopt_failure(failure, error);
        return NULL;
    }
    if (byte_queue_append(&payload->blocks, (struct bytes){(uint8_t *)&block, sizeof(block)}))
        return tensord_block_data(block);
    tensord_block_free(block);
    error_no_memory(error);
    return NULL;
}

static void *add_array(struct payload *payload, size_t count, size_t size, struct error *error)
{
    void *array = arena_allocate(&payload->arena, (count + 1) * size);
    if (!array)
        error_no_memory(error);
    return array;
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
    struct tensord_range *ranges = add_array(payload, PIPE_PIECES_MAX, sizeof(*ranges), error);
    if (!ranges)
        return false;
    meter_start(source->meter, 0);
    while (options->range_count < PIPE_PIECES_MAX && source_has_more(source)) {
        uint64_t room = roundup(MAX(source->position / 8, 1), PIPE_PIECE_MIN);
        void *data = add_block(payload, room, error);
        if (!data)
            return false;
        ranges[options->range_count++] =
            (struct tensord_range){.base = data, .length = source_read_some(source, data, room)};
    }
    options->ranges = options->range_count ? ranges : NULL;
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

static struct tensord_item *begin_group(struct payload *payload, size_t count, const char *metadata,
                                        struct tensord_publish_options *options,
                                        struct error *error)
{
    struct tensord_item *items = add_array(payload, count, sizeof(*items), error);
    options->flags |= TENSORD_GROUP;
    options->items = items;
    options->item_count = 0;
    options->metadata = metadata;
    options->metadata_size = bytes_of_string(metadata).size;
    return items;
}

static bool load_checkpoint(struct payload *payload, struct file_input *input,
                            struct tensord_publish_options *options, struct error *error)
{
    struct checkpoint *checkpoint = &input->checkpoint;
    struct tensord_item *items =
        begin_group(payload, checkpoint->tensor_count, checkpoint->metadata, options, error);
    uint8_t *data = items ? add_block(payload, checkpoint->data_size, error) : NULL;
    if (!data)
        return error_prefix(error, "%s", input->label);

    meter_start(&input->meter, checkpoint->data_size);
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        struct checkpoint_file *file = &checkpoint->files[i];
        for (size_t j = 0; j < file->header.count; j++) {
            const struct safetensors_entry *entry = &file->header.entries[j];
            if (!checkpoint_read(file, entry, data, error))
                return false;
            items[options->item_count++] = item_of_entry(entry, data);
            data += entry->meta.bytes;
        }
    }
    return true;
}

static bool load_array(struct payload *payload, struct source *source, const char *name,
                       struct tensord_item *item, struct error *error)
{
    struct tensord_publish_options loaded = {0};
    if (!load_npy(payload, source, &loaded, error))
        return false;
    const struct tensor_meta *meta = &payload->meta;
    size_t size = strlen(name) - (has_suffix(name, ".npy") ? strlen(".npy") : 0);
    char *key = add_array(payload, size, 1, error);
    uint64_t *dims = add_array(payload, meta->rank, sizeof(*dims), error);
    if (!key || !dims)
        return false;
    *(char *)mempcpy(key, name, size) = '\0';
    *item = (struct tensord_item){.name = key,
                                  .dtype = meta->dtype,
                                  .rank = meta->rank,
                                  .dims = memcpy(dims, meta->dims, meta->rank * sizeof(*dims)),
                                  .data = loaded.data,
                                  .bytes = meta->bytes};
    return true;
}

static bool load_npz(struct payload *payload, struct file_input *input,
                     struct tensord_publish_options *options, struct error *error)
{
    struct npz *npz = &input->npz;
    struct tensord_item *items = begin_group(payload, npz->count, NULL, options, error);
    for (size_t i = 0; items && i < npz->count; i++) {
        const char *name = "";
        struct source member;
        bool is_loaded = npz_open_member(npz, i, &name, &member, &input->meter, error);
        if (is_loaded && npy_has_magic(source_start(&member)))
            is_loaded = load_array(payload, &member, name, &items[options->item_count++], error);
        else if (is_loaded && !has_suffix(name, "/"))
            meter_warn(&input->meter, "left out %s of %s, which is no array", name, input->label);
        source_close(&member);
        if (!is_loaded)
            return npz_explain(npz, error) || error_prefix(error, "%s: %.200s", input->label, name);
    }
    return items && (options->item_count || !npz->count ||
                     error_set(error, STATUS_INVALID_ARGUMENT,
                               "%s: this zip archive has no array, as .npz would; send it with "
                               "--files",
                               input->label));
}

static bool load_files(struct payload *payload, struct file_input *input,
                       struct tensord_publish_options *options, struct error *error)
{
    struct pack *pack = &input->pack;
    const struct listing *listing = &pack->listing;
    struct tensord_item *items =
        begin_group(payload, listing->count, pack->metadata, options, error);
    uint8_t *data =
        items ? add_block(payload, listing->bytes + listing->count * FILE_ALIGNMENT, error) : NULL;
    if (!data)
        return error_prefix(error, "%s", pack->root);

    meter_start(&input->meter, listing->bytes);
    for (size_t i = 0; i < listing->count; i++) {
        const struct listed *entry = &listing->entries[i];
        if (!entry->size)
            continue;
        if (!pack_read(pack, entry, data, entry->size, error))
            return false;
        items[options->item_count++] = item_of_listed(entry, &entry->size, data);
        /* The gaps may travel too, and the block may have held other tensors. */
        memset(data + entry->size, 0, roundup(entry->size, FILE_ALIGNMENT) - entry->size);
        data += roundup(entry->size, FILE_ALIGNMENT);
    }
    return true;
}

bool payload_load(struct payload *payload, struct file_input *input,
                  struct tensord_publish_options *options, struct error *error)
{
    static bool (*const loaders[])(struct payload *, struct file_input *,
                                   struct tensord_publish_options *, struct error *) = {
        [INPUT_TENSOR] = load_tensor,
        [INPUT_CHECKPOINT] = load_checkpoint,
        [INPUT_NPZ] = load_npz,
        [INPUT_FILES] = load_files,
    };
    arena_init(&payload->arena, SIZE_MAX);
    options->flags |= TENSORD_HAND_OVER; /* nothing here writes the memory again */
    return loaders[input->kind](payload, input, options, error);
}

void payload_release(struct payload *payload)
{
    tensord_block *const *blocks = (tensord_block *const *)byte_queue_peek(&payload->blocks).data;
    for (size_t i = 0; i < byte_queue_size(&payload->blocks) / sizeof(*blocks); i++)
        tensord_block_free(blocks[i]);
    byte_queue_release(&payload->blocks);
    arena_release(&payload->arena);
}
