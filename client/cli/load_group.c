/* A .safetensors file, or shards with their index, as one group. */
#include "client/cli/load.h"

#include "client/cli/formats/shard_index.h"

#include <limits.h>
#include <stdlib.h>

static bool reserve_shards(struct payload *payload, size_t count, struct error *error)
{
    payload->shards = calloc(count + 1, sizeof(payload->shards[0]));
    return payload->shards || error_no_memory(error);
}

static bool add_shard(struct payload *payload, struct source *source, struct error *error)
{
    if (!safetensors_looks_like(source_start(source)))
        return payload_refuse(source, error);
    struct shard *shard = &payload->shards[payload->shard_count++];
    if (!safetensors_read_header(source, &shard->header, error))
        return false;
    payload->item_count += shard->header.count;
    void *data = payload_allocate(payload, shard->header.data_size, &shard->block, error);
    return data && source_read(source, data, shard->header.data_size, error) &&
           source_expect_end(source, error);
}

static bool list_items(struct payload *payload, const json_t *metadata, struct error *error)
{
    struct tensord_item *item = calloc(payload->item_count + 1, sizeof(*item));
    payload->items = item;
    if (!item || (metadata && !(payload->metadata = json_dumps(metadata, JSON_COMPACT))))
        return error_no_memory(error);

    for (size_t i = 0; i < payload->shard_count; i++) {
        const struct shard *shard = &payload->shards[i];
        for (size_t j = 0; j < shard->header.count; j++) {
            const struct safetensors_entry *entry = &shard->header.entries[j];
            *item++ = (struct tensord_item){
                .name = entry->name,
                .dtype = entry->meta.dtype,
                .rank = entry->meta.rank,
                .dims = entry->meta.dims,
                .data = (uint8_t *)tensord_block_data(shard->block) + entry->offset,
            };
        }
    }
    return true;
}

bool payload_load_safetensors(struct payload *payload, struct source *source, struct error *error)
{
    return reserve_shards(payload, 1, error) && add_shard(payload, source, error) &&
           list_items(payload, payload->shards[0].header.metadata, error);
}

struct checkpoint {
    const char *index_path;
    const char *index_name; /* the end of that path */
    json_t *index;
    json_t *map;      /* the index's weight_map */
    json_t *metadata; /* of each shard, by its file; null where it has none */
};

static bool read_index(struct checkpoint *checkpoint, struct error *error)
{
    struct source source;
    size_t size;
    uint8_t *text = source_open(&source, checkpoint->index_path, error)
                        ? source_read_rest(&source, SHARD_INDEX_MAX, &size, error)
                        : NULL;
    source_close(&source);
    checkpoint->index = text ? shard_index_parse((struct bytes){text, size}, error) : NULL;
    free(text);
    if (!checkpoint->index)
        return false;

    checkpoint->map = json_object_get(checkpoint->index, "weight_map");
    checkpoint->metadata = json_object();
    const char *tensor;
    json_t *file;
    json_object_foreach (checkpoint->map, tensor, file)
        if (json_object_set(checkpoint->metadata, json_string_value(file), json_null()) != 0)
            return error_no_memory(error);
    return shard_name_check(checkpoint->index_name, SHARD_INDEX_SUFFIX, error);
}

static bool check_against_index(const struct checkpoint *checkpoint, const char *file,
                                const struct safetensors_header *header, struct error *error)
{
    for (size_t i = 0; i < header->count; i++) {
        const char *name = header->entries[i].name;
        const char *expected = json_string_value(json_object_get(checkpoint->map, name));
        if (!expected || strcmp(expected, file) != 0)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "it holds \"%.200s\", which the index puts in %s", name,
                             expected ? expected : "no file");
    }
    return true;
}

static bool load_shard(struct payload *payload, struct checkpoint *checkpoint, const char *file,
                       struct error *error)
{
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof(path), "%.*s%s", (int)(checkpoint->index_name - checkpoint->index_path),
             checkpoint->index_path, file);
    const struct safetensors_header *header = &payload->shards[payload->shard_count].header;
    struct source source;
    bool is_loaded = source_open(&source, path, error) && add_shard(payload, &source, error) &&
                     check_against_index(checkpoint, file, header, error);
    source_close(&source);
    if (is_loaded && header->metadata)
        json_object_set(checkpoint->metadata, file, header->metadata);
    return is_loaded || error_prefix(error, "%s", path);
}

/* Every tensor found is in the index, so the counts tell whether one of the index's is missing. */
static bool check_complete(const struct payload *payload, struct checkpoint *checkpoint,
                           struct error *error)
{
    if (payload->item_count == json_object_size(checkpoint->map))
        return true;
    for (size_t i = 0; i < payload->shard_count; i++)
        for (size_t j = 0; j < payload->shards[i].header.count; j++)
            json_object_del(checkpoint->map, payload->shards[i].header.entries[j].name);
    void *missing = json_object_iter(checkpoint->map);
    return error_set(error, STATUS_INVALID_ARGUMENT, "%s: \"%.200s\" is not in %s, as it says",
                     checkpoint->index_path, json_object_iter_key(missing),
                     json_string_value(json_object_iter_value(missing)));
}

/* Readers that know nothing of shards see the first one's metadata, and one more string. */
static bool describe_checkpoint(struct payload *payload, const struct checkpoint *checkpoint,
                                struct error *error)
{
    json_t *layout = json_pack("{ss sO sO}", "index_name", checkpoint->index_name, "index",
                               checkpoint->index, "metadata", checkpoint->metadata);
    char *text = json_dumps(layout, JSON_COMPACT);
    json_t *first = payload->shards[0].header.metadata;
    json_t *metadata = first ? json_copy(first) : json_object();
    bool is_listed = json_object_set_new(metadata, SHARDS_METADATA_KEY, json_string(text)) == 0
                         ? list_items(payload, metadata, error)
                         : error_set(error, STATUS_INVALID_ARGUMENT,
                                     "%s: cannot describe it as JSON", checkpoint->index_path);
    json_decref(metadata);
    free(text);
    json_decref(layout);
    return is_listed;
}

static bool load_checkpoint(struct payload *payload, struct checkpoint *checkpoint,
                            struct error *error)
{
    if (!read_index(checkpoint, error))
        return error_prefix(error, "%s", checkpoint->index_path);
    if (!reserve_shards(payload, json_object_size(checkpoint->metadata), error))
        return false;
    const char *file;
    json_t *unused;
    json_object_foreach (checkpoint->metadata, file, unused)
        if (!load_shard(payload, checkpoint, file, error))
            return false;
    return check_complete(payload, checkpoint, error) &&
           describe_checkpoint(payload, checkpoint, error);
}

bool payload_load_index(struct payload *payload, const char *path, struct error *error)
{
    const char *slash = strrchr(path, '/');
    struct checkpoint checkpoint = {.index_path = path, .index_name = slash ? slash + 1 : path};
    bool is_loaded = load_checkpoint(payload, &checkpoint, error);
    json_decref(checkpoint.metadata);
    json_decref(checkpoint.index);
    return is_loaded;
}
