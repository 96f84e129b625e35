#include "client/files/listing.h"

#include "common/json_members.h"
#include "common/percent.h"

#include <stdlib.h>

#define METADATA_KEY "tensord.files"

static bool stays_inside(const char *path)
{
    for (;; path++) {
        size_t size = strcspn(path, "/");
        if (size <= 2 && strspn(path, ".") >= size)
            return false;
        path += size;
        if (!*path)
            return true;
    }
}

static bool make_room(struct listing *listing, struct error *error)
{
    if (listing->count == LISTING_ENTRIES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "there are more than %d files; send a tar archive of them",
                         LISTING_ENTRIES_MAX);
    if (listing->count < listing->capacity)
        return true;
    size_t capacity = MAX(2 * listing->capacity, 64);
    struct listed *entries = reallocarray(listing->entries, capacity, sizeof(*entries));
    if (!entries)
        return error_no_memory(error);
    listing->entries = entries;
    listing->capacity = capacity;
    return true;
}

bool listing_add(struct listing *listing, const char *path, struct listed entry,
                 struct error *error)
{
    if (!stays_inside(path) || strlen(path) >= PATH_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "\"%.300s\" is no path inside a folder",
                         path);
    if (entry.size > INT64_MAX - listing->bytes)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the files are too large");
    if (!make_room(listing, error))
        return false;
    char name[3 * PATH_MAX];
    *percent_encode(name, path, "/ +,=@()") = '\0';
    entry.path = strdup(path);
    entry.name = strdup(name);
    listing->entries[listing->count++] = entry;
    listing->bytes += entry.size;
    return (entry.path && entry.name) || error_no_memory(error);
}

static json_t *describe(const struct listed *entry)
{
    return entry->is_folder
               ? json_pack("{ss sb}", "path", entry->name, "folder", true)
               : json_pack("{ss sI sb}", "path", entry->name, "size", (json_int_t)entry->size,
                           "executable", entry->is_executable);
}

char *listing_encode(const struct listing *listing)
{
    json_t *entries = json_array();
    for (size_t i = 0; i < listing->count; i++)
        json_array_append_new(entries, describe(&listing->entries[i]));
    bool is_whole = json_array_size(entries) == listing->count;
    json_t *all = json_pack("{s{sb sb so}}", METADATA_KEY, "streamed", listing->is_streamed,
                            "folder", listing->is_folder, "entries", entries);
    char *text = is_whole ? json_dumps(all, JSON_COMPACT) : NULL;
    json_decref(all);
    return text;
}

/* By its first bytes, since the metadata of another group may be large, and need not be JSON. */
static bool metadata_starts_with(const tensord_group *group, const char *start)
{
    struct bytes metadata = {0};
    metadata.data = tensord_group_metadata(group, &metadata.size);
    return bytes_start_with(metadata, bytes_of_string(start));
}

bool listing_is_in(const tensord_group *group)
{
    return metadata_starts_with(group, "{\"" METADATA_KEY "\":{");
}

bool listing_says_streamed(const tensord_group *group)
{
    return metadata_starts_with(group, "{\"" METADATA_KEY "\":{\"streamed\":true");
}

static bool decode_entry(const json_t *fields, struct listing *listing, struct error *error)
{
    const char *name = member_text(fields, "path");
    const char *at = name;
    char path[PATH_MAX];
    bool is_folder = member_is_true(fields, "folder");
    struct listed entry = {.size = is_folder ? 0 : (uint64_t)member_integer(fields, "size"),
                           .is_folder = is_folder,
                           .is_executable = member_is_true(fields, "executable")};
    return percent_decode(&at, '\0', path, sizeof(path))
               ? listing_add(listing, path, entry, error)
               : error_set(error, STATUS_INVALID_ARGUMENT, "\"%.300s\" is no path", name);
}

static bool decode_entries(const json_t *all, struct listing *listing, struct error *error)
{
    const json_t *entries = json_object_get(all, "entries");
    listing->is_folder = member_is_true(all, "folder");
    listing->is_streamed = member_is_true(all, "streamed");
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (!decode_entry(json_array_get(entries, i), listing, error))
            return false;
    return (json_is_array(entries) &&
            (listing->is_folder || (listing->count == 1 && !listing->entries->is_folder))) ||
           error_set(error, STATUS_INVALID_ARGUMENT, "it is damaged");
}

bool listing_decode(struct bytes metadata, struct listing *listing, struct error *error)
{
    json_t *json = json_loadb((const char *)metadata.data, metadata.size, 0, NULL);
    bool is_decoded = decode_entries(json_object_get(json, METADATA_KEY), listing, error);
    json_decref(json);
    return is_decoded || error_prefix(error, "the publisher's list of files");
}

void listing_release(struct listing *listing)
{
    for (size_t i = 0; i < listing->count; i++) {
        free(listing->entries[i].path);
        free(listing->entries[i].name);
    }
    free(listing->entries);
}
