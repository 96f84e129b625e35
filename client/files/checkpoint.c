#include "client/files/checkpoint.h"

#include "client/files/shard_index.h"

#include <limits.h>
#include <stdlib.h>

static const char *explain_unknown(struct bytes start)
{
    static const char *const known[][2] = {
        {"PK\3\4", "it is a zip archive, as .npz and .pt are; send it with --files"},
        {"\x1F\x8B", "it is compressed; pipe it through gunzip and read `-`"},
        {"version https://", "it is a Git LFS pointer, not the file itself; run `git lfs pull`"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(known); i++)
        if (bytes_start_with(start, bytes_of_string(known[i][0])))
            return known[i][1];
    return start.size ? "it is neither .npy nor .safetensors; send it unchanged with --files, or "
                        "as raw bytes with --dtype and --shape"
                      : "it is empty";
}

static bool reserve_files(struct checkpoint *checkpoint, size_t count, struct error *error)
{
    checkpoint->files = calloc(count + 1, sizeof(*checkpoint->files));
    return checkpoint->files || error_no_memory(error);
}

/* Takes over `source`, and reads its header. */
static bool add_file(struct checkpoint *checkpoint, struct source *source, const char *label,
                     struct error *error)
{
    struct checkpoint_file *file = &checkpoint->files[checkpoint->file_count++];
    *file = (struct checkpoint_file){.label = strdup(label), .source = *source};
    *source = (struct source){0};
    if (!file->label)
        return error_no_memory(error);
    struct bytes start = source_start(&file->source);
    if (!safetensors_looks_like(start))
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s", explain_unknown(start));
    if (!safetensors_read_header(&file->source, &file->header, error))
        return false;
    file->end = file->source.position + file->header.data_size;
    return file->header.data_size > 0 || source_expect_end(&file->source, error);
}

static bool count_last_file(struct checkpoint *checkpoint, struct error *error)
{
    const struct safetensors_header *header = &checkpoint->files[checkpoint->file_count - 1].header;
    checkpoint->tensor_count += header->count;
    for (size_t i = 0; i < header->count; i++)
        if (__builtin_add_overflow(checkpoint->data_size, header->entries[i].meta.bytes,
                                   &checkpoint->data_size))
            return error_set(error, STATUS_INVALID_ARGUMENT, "the shards are too large");
    return true;
}

static bool set_metadata(struct checkpoint *checkpoint, const json_t *metadata, struct error *error)
{
    return !metadata || (checkpoint->metadata = json_dumps(metadata, JSON_COMPACT)) ||
           error_no_memory(error);
}

bool checkpoint_open_file(struct checkpoint *checkpoint, struct source *source, const char *label,
                          struct error *error)
{
    return (reserve_files(checkpoint, 1, error) && add_file(checkpoint, source, label, error) &&
            count_last_file(checkpoint, error) &&
            set_metadata(checkpoint, checkpoint->files[0].header.metadata, error)) ||
           error_prefix(error, "%s", label);
}

struct index_file {
    const char *path;
    const char *name; /* the end of that path */
    json_t *json;
    json_t *map;      /* the index's weight_map */
    json_t *metadata; /* of each shard, by its file; null where it has none */
};

static bool read_index(struct index_file *index, struct error *error)
{
    struct source source;
    size_t size;
    uint8_t *text = source_open(&source, index->path, NULL, error)
                        ? source_read_rest(&source, SHARD_INDEX_MAX, &size, error)
                        : NULL;
    source_close(&source);
    index->json = text ? shard_index_parse((struct bytes){text, size}, error) : NULL;
    free(text);
    if (!index->json)
        return false;

    index->map = json_object_get(index->json, "weight_map");
    index->metadata = json_object();
    const char *tensor;
    json_t *file;
    json_object_foreach (index->map, tensor, file)
        if (json_object_set(index->metadata, json_string_value(file), json_null()) != 0)
            return error_no_memory(error);
    return true;
}

/* A checkpoint may replace a tensor through its index, and leave the old copy in its shard. One
 * that the index does not know is taken, as loaders take it. */
static bool follow_index(const struct checkpoint *checkpoint, struct index_file *index,
                         const char *file, struct safetensors_header *header, struct error *error)
{
    size_t kept = 0;
    for (size_t i = 0; i < header->count; i++) {
        const char *name = header->entries[i].name;
        const char *expected = json_string_value(json_object_get(index->map, name));
        if (!expected && json_object_set_new(index->map, name, json_string(file)) != 0)
            return error_no_memory(error);
        if (!expected || strcmp(expected, file) == 0)
            header->entries[kept++] = header->entries[i];
    }
    if (kept < header->count)
        meter_warn(checkpoint->meter, "left out %zu tensors of %s that the index finds elsewhere",
                   header->count - kept, file);
    header->count = kept;
    return true;
}

static bool open_shard(struct checkpoint *checkpoint, struct index_file *index, const char *file,
                       struct error *error)
{
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof(path), "%.*s%s", (int)(index->name - index->path), index->path, file);
    struct safetensors_header *header = &checkpoint->files[checkpoint->file_count].header;
    struct source source;
    bool is_open = source_open(&source, path, checkpoint->meter, error) &&
                   add_file(checkpoint, &source, path, error) &&
                   follow_index(checkpoint, index, file, header, error) &&
                   count_last_file(checkpoint, error);
    source_close(&source);
    if (is_open && header->metadata)
        json_object_set(index->metadata, file, header->metadata);
    return is_open || error_prefix(error, "%s", path);
}

/* Every tensor found is in the index, so the counts tell whether one of the index's is missing. */
static bool check_complete(const struct checkpoint *checkpoint, struct index_file *index,
                           struct error *error)
{
    if (checkpoint->tensor_count == json_object_size(index->map))
        return true;
    for (size_t i = 0; i < checkpoint->file_count; i++)
        for (size_t j = 0; j < checkpoint->files[i].header.count; j++)
            json_object_del(index->map, checkpoint->files[i].header.entries[j].name);
    void *missing = json_object_iter(index->map);
    return error_set(error, STATUS_INVALID_ARGUMENT, "%s: \"%.200s\" is not in %s, as it says",
                     index->path, json_object_iter_key(missing),
                     json_string_value(json_object_iter_value(missing)));
}

/* Readers that know nothing of shards see the first one's metadata, and one more string. */
static bool describe_shards(struct checkpoint *checkpoint, const struct index_file *index,
                            struct error *error)
{
    struct error ignored;
    const char *name =
        shard_index_name_check(index->name, &ignored) ? index->name : USUAL_SHARD_INDEX;
    json_t *layout = json_pack("{ss sO sO}", "index_name", name, "index", index->json, "metadata",
                               index->metadata);
    char *text = json_dumps(layout, JSON_COMPACT);
    json_t *first = checkpoint->files[0].header.metadata;
    json_t *metadata = first ? json_copy(first) : json_object();
    bool is_described = json_object_set_new(metadata, SHARDS_METADATA_KEY, json_string(text)) == 0
                            ? set_metadata(checkpoint, metadata, error)
                            : error_set(error, STATUS_INVALID_ARGUMENT,
                                        "%s: cannot describe it as JSON", index->path);
    json_decref(metadata);
    free(text);
    json_decref(layout);
    return is_described;
}

static bool open_shards(struct checkpoint *checkpoint, struct index_file *index,
                        struct error *error)
{
    if (!read_index(index, error))
        return error_prefix(error, "%s", index->path);
    if (!reserve_files(checkpoint, json_object_size(index->metadata), error))
        return false;
    const char *file;
    json_t *unused;
    json_object_foreach (index->metadata, file, unused)
        if (!open_shard(checkpoint, index, file, error))
            return false;
    return check_complete(checkpoint, index, error) && describe_shards(checkpoint, index, error);
}

bool checkpoint_open_index(struct checkpoint *checkpoint, const char *path, struct error *error)
{
    const char *slash = strrchr(path, '/');
    struct index_file index = {.path = path, .name = slash ? slash + 1 : path};
    bool is_open = open_shards(checkpoint, &index, error);
    json_decref(index.metadata);
    json_decref(index.json);
    return is_open;
}

/* Passes over tensors that were left out. */
static bool skip_to(struct checkpoint_file *file, uint64_t position, struct error *error)
{
    uint8_t passed[16 * KIB];
    struct meter *meter = file->source.meter;
    file->source.meter = NULL;
    bool is_read = true;
    while (is_read && file->source.position < position)
        is_read = source_read(&file->source, passed,
                              MIN(position - file->source.position, sizeof(passed)), error);
    file->source.meter = meter;
    return is_read;
}

bool checkpoint_read(struct checkpoint_file *file, const struct safetensors_entry *entry,
                     void *into, struct error *error)
{
    return (skip_to(file, file->end - file->header.data_size + entry->offset, error) &&
            source_read(&file->source, into, entry->meta.bytes, error) &&
            (file->source.position < file->end || source_expect_end(&file->source, error))) ||
           error_prefix(error, "%s", file->label);
}

bool checkpoint_has_file(const struct checkpoint *checkpoint, const char *name)
{
    for (size_t i = 0; i < checkpoint->file_count; i++)
        if (strcmp(basename(checkpoint->files[i].label), name) == 0)
            return true;
    return false;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        safetensors_header_release(&checkpoint->files[i].header);
        source_close(&checkpoint->files[i].source);
        free(checkpoint->files[i].label);
    }
    free(checkpoint->files);
    free(checkpoint->metadata);
}
