/* A group as a .safetensors file, or as the folder of shards that it came from. The metadata comes
 * from the publisher, so its file names are checked like those of any downloaded index. */
#include "client/files/store.h"

#include "client/files/shard_index.h"
#include "common/json.h"
#include "common/json_members.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#define ONLY_SHARD "model.safetensors"

/* What is to be written. */
struct group_files {
    struct safetensors_entry *entries;
    size_t count;
    json_t *metadata; /* a map of strings, or NULL */
    json_t *layout;   /* what SHARDS_METADATA_KEY held, or NULL */
};

/* .safetensors takes only strings, so anything else is kept as its JSON, and what is no JSON object
 * at all as the text of one key. */
static json_t *metadata_as_strings(struct bytes text)
{
    json_t *metadata = json_loadb((const char *)text.data, text.size, JSON_ALLOW_NUL, NULL);
    if (!json_is_object(metadata)) {
        json_decref(metadata);
        return json_pack("{so}", "tensord.metadata", json_of_bytes(text));
    }
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value) {
        char *dump = json_is_string(value) ? NULL : json_dumps(value, JSON_ENCODE_ANY);
        if (dump)
            json_object_set_new(metadata, key, json_string(dump));
        free(dump);
    }
    return metadata;
}

static bool read_metadata(const struct group_contents *contents, struct group_files *files,
                          struct error *error)
{
    if (contents->metadata.size == 0)
        return true;
    if (!(files->metadata = metadata_as_strings(contents->metadata)))
        return error_no_memory(error);
    if (contents->is_whole)
        files->layout =
            json_loads(member_text(files->metadata, SHARDS_METADATA_KEY), JSON_ALLOW_NUL, NULL);
    if (json_object_del(files->metadata, SHARDS_METADATA_KEY) == 0 &&
        json_object_size(files->metadata) == 0) {
        json_decref(files->metadata);
        files->metadata = NULL;
    }
    return true;
}

static bool write_file(struct sink *sink, const struct group_files *files, struct error *error)
{
    return sink && safetensors_write(sink, files->entries, files->count, files->metadata, error);
}

static const char *file_of(const json_t *layout, const struct safetensors_entry *entry)
{
    return member_text(json_object_get(json_object_get(layout, "index"), "weight_map"),
                       entry->name);
}

/* Within a file the publisher's order stays: sort_into_shards puts each position into `offset`. */
static int by_file(const void *left, const void *right, void *layout)
{
    const struct safetensors_entry *a = left;
    const struct safetensors_entry *b = right;
    int order = strcmp(file_of(layout, a), file_of(layout, b));
    return order ? order : (a->offset > b->offset) - (a->offset < b->offset);
}

static bool sort_into_shards(struct group_files *files, struct error *error)
{
    json_t *index = json_object_get(files->layout, "index");
    if (!shard_index_name_check(member_text(files->layout, "index_name"), error) ||
        !shard_index_check(index, error))
        return false;
    if (json_object_size(json_object_get(index, "weight_map")) != files->count)
        return error_set(error, STATUS_INVALID_ARGUMENT, "it does not list the group's %zu tensors",
                         files->count);
    for (size_t i = 0; i < files->count; i++) {
        files->entries[i].offset = i;
        if (!*file_of(files->layout, &files->entries[i]))
            return error_set(error, STATUS_INVALID_ARGUMENT, "it names no file for \"%.200s\"",
                             files->entries[i].name);
    }
    qsort_r(files->entries, files->count, sizeof(files->entries[0]), by_file, files->layout);
    return true;
}

static bool write_index(struct sink *sink, const json_t *index, struct error *error)
{
    char *text = json_dumps(index, JSON_INDENT(2));
    bool is_written =
        text ? sink_write(sink, text, strlen(text), error) && sink_write(sink, "\n", 1, error)
             : error_no_memory(error);
    free(text);
    return is_written;
}

/* The index goes last, so that a loader never finds it without its shards. */
static bool write_shards(tensord_output *output, const struct group_files *files,
                         struct error *error)
{
    const json_t *layout = files->layout;
    for (size_t first = 0, end = 0; first < files->count; first = end) {
        const char *file = file_of(layout, &files->entries[first]);
        while (end < files->count && strcmp(file_of(layout, &files->entries[end]), file) == 0)
            end++;
        json_t *metadata = json_object_get(json_object_get(layout, "metadata"), file);
        struct group_files shard = {files->entries + first, end - first,
                                    json_is_object(metadata) ? metadata : NULL, NULL};
        if (!write_file(sink_open_in(&output->sinks, output->path, file, error), &shard, error))
            return false;
    }
    struct sink *sink =
        sink_open_in(&output->sinks, output->path, member_text(layout, "index_name"), error);
    return sink && write_index(sink, json_object_get(layout, "index"), error);
}

static bool check_no_stale_twin(const char *folder, const struct group_files *files,
                                struct error *error)
{
    char twin[2 * NAME_MAX];
    if (!shard_twin(files->layout ? member_text(files->layout, "index_name") : ONLY_SHARD, twin,
                    sizeof(twin)))
        return true;
    for (size_t i = 0; files->layout && i < files->count; i++)
        if (strcmp(file_of(files->layout, &files->entries[i]), twin) == 0)
            return true;
    char path[PATH_MAX + sizeof(twin)];
    snprintf(path, sizeof(path), "%s/%s", folder, twin);
    return access(path, F_OK) != 0 || shard_refuse_twin(folder, twin, error);
}

static bool write_folder(tensord_output *output, struct group_files *files, struct error *error)
{
    sink_close(output->file);
    output->file = NULL;
    if (files->layout && !sort_into_shards(files, error))
        return error_prefix(error, "the publisher's index of shards");
    if (!check_no_stale_twin(output->path, files, error) ||
        !sink_set_make_folder(&output->sinks, output->path, error))
        return false;
    return files->layout ? write_shards(output, files, error)
                         : write_file(sink_open_in(&output->sinks, output->path, ONLY_SHARD, error),
                                      files, error);
}

static bool write_files(tensord_output *output, struct group_files *files, struct error *error)
{
    uint64_t total = 0;
    for (size_t i = 0; i < files->count; i++)
        total += files->entries[i].meta.bytes;
    meter_start(&output->sinks.meter, total);

    bool is_folder =
        output->format == TENSORD_FORMAT_SHARDS ||
        (output->format == TENSORD_FORMAT_AUTO && files->layout && sink_is_new_file(output->file));
    if (!is_folder)
        output_warn_of_ending(output, ".safetensors");
    return is_folder ? write_folder(output, files, error) : write_file(output->file, files, error);
}

bool store_check_takes_group(const tensord_output *output, struct error *error)
{
    return !output_holds_one_tensor(output) ||
           error_set(error, STATUS_FAILED_PRECONDITION,
                     "it is a group of tensors; name a .safetensors file or a folder");
}

bool store_group(tensord_output *output, struct group_contents *contents, struct error *error)
{
    struct group_files files = {.entries = contents->entries, .count = contents->count};
    bool is_stored = store_check_takes_group(output, error) &&
                     read_metadata(contents, &files, error) && write_files(output, &files, error) &&
                     sink_set_commit(&output->sinks, error);
    json_decref(files.layout);
    json_decref(files.metadata);
    return is_stored;
}
