/* A group as a .safetensors file, or as the folder of shards that it came from. Its metadata is the
 * publisher's word, and is trusted no further than a downloaded file. */
#include "client/cli/store.h"

#include "client/cli/formats/safetensors.h"
#include "client/cli/formats/shard_index.h"
#include "client/cli/output.h"
#include "client/cli/session.h"

#include <stdlib.h>
#include <sys/resource.h>

#define ONLY_SHARD "model.safetensors"

struct contents {
    struct safetensors_entry *entries;
    size_t count;
    json_t *metadata; /* a map of strings, or NULL */
    json_t *layout;   /* what SHARDS_METADATA_KEY held, or NULL */
};

/* .safetensors takes only strings, so anything else is kept as its JSON, and what is no JSON object
 * at all as the text of one key. */
static json_t *metadata_as_strings(struct bytes text)
{
    json_t *metadata = json_loadb((const char *)text.data, text.size, 0, NULL);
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

static bool list_contents(const tensord_group *group, const uint8_t *data,
                          struct contents *contents, struct error *error)
{
    contents->count = tensord_group_count(group);
    contents->entries = calloc(contents->count + 1, sizeof(contents->entries[0]));
    if (!contents->entries)
        return error_no_memory(error);
    for (size_t i = 0; i < contents->count; i++) {
        const struct tensord_tensor *tensor = tensord_group_at(group, i);
        contents->entries[i] = (struct safetensors_entry){tensor->name, meta_of_tensor(tensor),
                                                          .data = data + tensor->offset};
    }

    struct bytes text;
    text.data = tensord_group_metadata(group, &text.size);
    if (text.size == 0)
        return true;
    if (!(contents->metadata = metadata_as_strings(text)))
        return error_no_memory(error);
    contents->layout = json_loads(member_text(contents->metadata, SHARDS_METADATA_KEY), 0, NULL);
    if (json_object_del(contents->metadata, SHARDS_METADATA_KEY) == 0 &&
        json_object_size(contents->metadata) == 0) {
        json_decref(contents->metadata);
        contents->metadata = NULL;
    }
    return true;
}

static bool write_file(struct sink *sink, const struct contents *contents, struct error *error)
{
    return safetensors_write(sink, contents->entries, contents->count, contents->metadata, error) &&
           sinks_commit(&sink, 1, error);
}

static const char *file_of(const json_t *layout, const struct safetensors_entry *entry)
{
    return member_text(json_object_get(json_object_get(layout, "index"), "weight_map"),
                       entry->name);
}

/* Keeps the publisher's order within a file, which the offsets are made to hold. */
static int by_file(const void *left, const void *right, void *layout)
{
    const struct safetensors_entry *a = left;
    const struct safetensors_entry *b = right;
    int order = strcmp(file_of(layout, a), file_of(layout, b));
    return order ? order : (a->offset > b->offset) - (a->offset < b->offset);
}

static bool sort_into_shards(struct contents *contents, struct error *error)
{
    json_t *index = json_object_get(contents->layout, "index");
    if (!shard_name_check(member_text(contents->layout, "index_name"), SHARD_INDEX_SUFFIX, error) ||
        !shard_index_check(index, error))
        return false;
    if (json_object_size(json_object_get(index, "weight_map")) != contents->count)
        return error_set(error, STATUS_INVALID_ARGUMENT, "it does not list the group's %zu tensors",
                         contents->count);
    for (size_t i = 0; i < contents->count; i++) {
        contents->entries[i].offset = i;
        if (!*file_of(contents->layout, &contents->entries[i]))
            return error_set(error, STATUS_INVALID_ARGUMENT, "it names no file for \"%.200s\"",
                             contents->entries[i].name);
    }
    qsort_r(contents->entries, contents->count, sizeof(contents->entries[0]), by_file,
            contents->layout);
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
static bool write_shards(const char *folder, const struct contents *contents, struct sink **sinks,
                         struct error *error)
{
    const json_t *layout = contents->layout;
    size_t count = 0;
    for (size_t first = 0, end = 0; first < contents->count; first = end) {
        const char *file = file_of(layout, &contents->entries[first]);
        while (end < contents->count && strcmp(file_of(layout, &contents->entries[end]), file) == 0)
            end++;
        json_t *metadata = json_object_get(json_object_get(layout, "metadata"), file);
        struct sink *sink = sinks[count++] = sink_open_in(folder, file, error);
        if (!sink || !safetensors_write(sink, contents->entries + first, end - first,
                                        json_is_object(metadata) ? metadata : NULL, error))
            return false;
    }
    struct sink *sink = sinks[count++] =
        sink_open_in(folder, member_text(layout, "index_name"), error);
    return sink && write_index(sink, json_object_get(layout, "index"), error) &&
           sinks_commit(sinks, count, error);
}

/* Every shard stays open until all are whole. */
static void allow_many_files(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static bool write_folder(const char *folder, struct contents *contents, struct error *error)
{
    if (contents->layout && !sort_into_shards(contents, error))
        return error_prefix(error, "the publisher's index of shards");
    struct sink **sinks = calloc(contents->count + 2, sizeof(struct sink *));
    if (!sinks)
        return error_no_memory(error);

    allow_many_files();
    bool is_written = sink_enter_folder(folder, error) &&
                      (contents->layout ? write_shards(folder, contents, sinks, error)
                                        : (sinks[0] = sink_open_in(folder, ONLY_SHARD, error)) &&
                                              write_file(sinks[0], contents, error));
    for (struct sink **sink = sinks; *sink; sink++)
        sink_close(*sink);
    sink_leave_folder();
    free(sinks);
    return is_written;
}

static bool write_contents(const struct destination *destination, struct contents *contents,
                           struct error *error)
{
    enum format format = destination->format;
    if (format == FORMAT_NPY || format == FORMAT_RAW)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "it is a group of %zu tensors; name a .safetensors file or a folder",
                         contents->count);
    bool is_folder = format == FORMAT_SHARDS || (format == FORMAT_UNKNOWN && contents->layout &&
                                                 sink_is_new_file(destination->sink));
    return is_folder ? write_folder(destination->path, contents, error)
                     : write_file(destination->sink, contents, error);
}

bool store_group(const struct destination *destination, tensord_op *op, struct error *error)
{
    tensord_group *group;
    tensord_error *failure;
    if (tensord_op_group(op, &group, &failure) != TENSORD_OK)
        return adopt_failure(failure, error);
    struct contents contents = {0};
    bool is_stored = list_contents(group, tensord_op_result(op)->tensor->data, &contents, error) &&
                     write_contents(destination, &contents, error);
    json_decref(contents.layout);
    json_decref(contents.metadata);
    free(contents.entries);
    tensord_group_free(group);
    return is_stored;
}
