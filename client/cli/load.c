#include "client/cli/load.h"

#include "client/cli/formats/format.h"
#include "client/cli/formats/npy_strings.h"
#include "client/cli/formats/shard_index.h"
#include "client/cli/progress.h"
#include "client/cli/session.h"
#include "common/dtype.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

void *payload_allocate(struct payload *payload, uint64_t size, tensord_block **block,
                       struct error *error)
{
    tensord_error *failure;
    if (tensord_alloc(payload->client, MAX(size, 1), block, &failure) != TENSORD_OK) {
        adopt_failure(failure, error);
        return NULL;
    }
    progress_start("reading", size);
    return tensord_block_data(*block);
}

static bool encode_strings(struct payload *payload, const struct tensord_string *strings,
                           struct error *error)
{
    struct tensor_meta *meta = &payload->meta;
    meta->bytes = tensord_strings_encode(meta->dims, meta->rank, strings, NULL, 0);
    void *data = payload_allocate(payload, meta->bytes, &payload->block, error);
    if (data)
        tensord_strings_encode(meta->dims, meta->rank, strings, data, meta->bytes);
    return data != NULL;
}

static bool load_strings(struct payload *payload, struct source *source,
                         const struct npy_header *header, struct error *error)
{
    uint8_t *items = malloc(header->meta.bytes + 1);
    if (!items)
        return error_no_memory(error);
    struct tensord_string *strings = NULL;
    bool is_loaded = npy_read_data(source, header, items, error) &&
                     (strings = npy_strings_unpad(header, items, error)) &&
                     encode_strings(payload, strings, error);
    payload->user_data = header->kind == 'S' ? NPY_BYTES_MARK : NULL;
    free(strings);
    free(items);
    return is_loaded;
}

static bool load_npy(struct payload *payload, struct source *source, struct error *error)
{
    struct npy_header header;
    if (!npy_read_header(source, &header, error))
        return false;
    payload->meta = header.meta;
    if (header.meta.dtype == DTYPE_STRING)
        return load_strings(payload, source, &header, error);
    void *data = payload_allocate(payload, header.meta.bytes, &payload->block, error);
    return data && npy_read_data(source, &header, data, error);
}

static const char *explain_unknown(struct bytes start)
{
    static const char *const known[][2] = {
        {"PK\3\4", "it is a zip archive, as .npz and .pt are; save it as .npy or .safetensors"},
        {"\x1F\x8B", "it is compressed; pipe it through gunzip and read `-`"},
        {"version https://", "it is a Git LFS pointer, not the file itself; run `git lfs pull`"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (bytes_start_with(start, bytes_of_string(known[i][0])))
            return known[i][1];
    return start.size
               ? "it is neither .npy nor .safetensors; for raw bytes give --dtype and --shape"
               : "it is empty";
}

bool payload_refuse(const struct source *source, struct error *error)
{
    return error_set(error, STATUS_INVALID_ARGUMENT, "%s", explain_unknown(source_start(source)));
}

static const char *label_of(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

static bool load_file(struct payload *payload, const char *path, struct error *error)
{
    struct source source;
    bool is_loaded =
        source_open(&source, path, error) &&
        (npy_has_magic(source_start(&source)) ? load_npy(payload, &source, error)
                                              : payload_load_safetensors(payload, &source, error));
    source_close(&source);
    return is_loaded || error_prefix(error, "%s", label_of(path));
}

/* Counts the visible files with that ending, and gives the path of the last. */
static size_t find_files(DIR *entries, const char *folder, const char *suffix, char path[PATH_MAX])
{
    size_t count = 0;
    rewinddir(entries);
    for (const struct dirent *entry; (entry = readdir(entries));) {
        if (entry->d_name[0] != '.' && has_suffix(entry->d_name, suffix)) {
            snprintf(path, PATH_MAX, "%s%s%s", folder, has_suffix(folder, "/") ? "" : "/",
                     entry->d_name);
            count++;
        }
    }
    return count;
}

static bool load_folder(struct payload *payload, const char *folder, struct error *error)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return error_set_errno(error, errno, "%s: cannot open it", folder);
    char path[PATH_MAX];
    size_t indexes = find_files(entries, folder, SHARD_INDEX_SUFFIX, path);
    size_t files = indexes ? 0 : find_files(entries, folder, ".safetensors", path);
    closedir(entries);

    if (indexes == 1)
        return payload_load_index(payload, path, error);
    if (files == 1)
        return load_file(payload, path, error);
    if (indexes > 1)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s: it has %zu indexes; name one of them, such as %s", folder, indexes,
                         path);
    return error_set(error, STATUS_INVALID_ARGUMENT,
                     "%s: it has %zu .safetensors files and no *" SHARD_INDEX_SUFFIX, folder,
                     files);
}

bool payload_load(struct payload *payload, const char *path, struct error *error)
{
    if (format_of_path(path) == FORMAT_SHARDS)
        return load_folder(payload, path, error);
    return has_suffix(path, SHARD_INDEX_SUFFIX) ? payload_load_index(payload, path, error)
                                                : load_file(payload, path, error);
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

/* How much a pipe holds is known only at its end, so it cannot go straight to its place. */
static bool load_unsized(struct payload *payload, struct source *source, bool has_shape,
                         struct error *error)
{
    size_t size;
    progress_start("reading", 0);
    uint8_t *bytes = source_read_rest(source, SSIZE_MAX, &size, error);
    void *data = bytes && fit_size(&payload->meta, has_shape, size, error)
                     ? payload_allocate(payload, size, &payload->block, error)
                     : NULL;
    if (data)
        memcpy(data, bytes, size);
    free(bytes);
    return data != NULL;
}

static bool load_raw(struct payload *payload, struct source *source, bool has_shape,
                     struct error *error)
{
    struct tensor_meta *meta = &payload->meta;
    if (!has_shape && npy_has_magic(source_start(source)))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "it is a .npy file, which has its own dtype; leave out --dtype, or add "
                         "--shape to send the file's own bytes");
    if (!source->has_size && !(has_shape && dtype_by_id(meta->dtype)->bits))
        return load_unsized(payload, source, has_shape, error);
    if (source->has_size && !fit_size(meta, has_shape, source->size, error))
        return false;
    void *data = payload_allocate(payload, meta->bytes, &payload->block, error);
    return data && source_read(source, data, meta->bytes, error) &&
           source_expect_end(source, error);
}

bool payload_load_raw(struct payload *payload, const char *path, bool has_shape,
                      struct error *error)
{
    struct source source;
    bool is_loaded =
        source_open(&source, path, error) && load_raw(payload, &source, has_shape, error);
    source_close(&source);
    return is_loaded || error_prefix(error, "%s", label_of(path));
}

void payload_release(struct payload *payload)
{
    for (size_t i = 0; i < payload->shard_count; i++) {
        safetensors_header_release(&payload->shards[i].header);
        tensord_block_free(payload->shards[i].block);
    }
    tensord_block_free(payload->block);
    free(payload->shards);
    free(payload->items);
    free(payload->metadata);
}
