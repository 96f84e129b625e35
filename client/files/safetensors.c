#include "client/files/safetensors.h"

#include "common/dtype.h"
#include "common/json_members.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>

#define METADATA_KEY "__metadata__"
#define DATA_ALIGNMENT 8

bool safetensors_looks_like(struct bytes start)
{
    /* The high bytes of the header's size, and what JSON may begin with. */
    return start.size > 8 && memcmp(start.data + 4, "\0\0\0\0", 4) == 0 && start.data[8] &&
           strchr("{ \t\r\n", start.data[8]);
}

/* Fails on anything but a list of at most `capacity` numbers from 0 up. */
static bool read_numbers(const json_t *list, uint64_t *numbers, size_t capacity)
{
    if (!json_is_array(list) || json_array_size(list) > capacity)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *number = json_array_get(list, i);
        if (!json_is_integer(number) || json_integer_value(number) < 0)
            return false;
        numbers[i] = (uint64_t)json_integer_value(number);
    }
    return true;
}

static bool read_entry(const json_t *fields, struct safetensors_entry *entry, struct error *error)
{
    const char *type_name = json_string_value(json_object_get(fields, "dtype"));
    if (!type_name)
        return error_set(error, STATUS_INVALID_ARGUMENT, "it has no dtype");
    const struct dtype *type = dtype_by_safetensors(type_name);
    if (!type)
        return error_set(error, STATUS_INVALID_ARGUMENT, "unknown dtype \"%.40s\"", type_name);

    const json_t *shape = json_object_get(fields, "shape");
    uint64_t dims[TENSOR_DIMS_MAX];
    if (!read_numbers(shape, dims, TENSOR_DIMS_MAX))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its shape is not a list of at most %d sizes", TENSOR_DIMS_MAX);
    if (!tensor_meta_init(&entry->meta, type->id, dims, json_array_size(shape), 0, error))
        return false;

    const json_t *offsets = json_object_get(fields, "data_offsets");
    uint64_t span[2] = {0};
    if (json_array_size(offsets) != 2 || !read_numbers(offsets, span, 2) || span[1] < span[0])
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its data_offsets are not a start and an end");
    if (span[1] - span[0] != entry->meta.bytes)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "%s has %" PRIu64 " bytes, but its data_offsets span %" PRIu64,
                         tensor_meta_text(&entry->meta).text, entry->meta.bytes, span[1] - span[0]);
    entry->offset = span[0];
    return true;
}

static bool check_metadata(json_t *metadata, struct error *error)
{
    bool is_valid = json_is_object(metadata);
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value)
        is_valid &= json_is_string(value);
    return is_valid ||
           error_set(error, STATUS_INVALID_ARGUMENT, METADATA_KEY " is not a map of strings");
}

static int by_position(const void *left, const void *right)
{
    const struct safetensors_entry *a = left;
    const struct safetensors_entry *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    if (a->meta.bytes != b->meta.bytes)
        return a->meta.bytes < b->meta.bytes ? -1 : 1;
    return strcmp(a->name, b->name);
}

static bool read_entries(struct safetensors_header *header, struct error *error)
{
    header->entries = calloc(json_object_size(header->json) + 1, sizeof(header->entries[0]));
    if (!header->entries)
        return error_no_memory(error);

    const char *name;
    json_t *fields;
    json_object_foreach (header->json, name, fields) {
        if (strcmp(name, METADATA_KEY) == 0) {
            header->metadata = json_is_null(fields) ? NULL : fields;
            continue;
        }
        struct safetensors_entry *entry = &header->entries[header->count++];
        entry->name = name;
        if (!read_entry(fields, entry, error))
            return error_prefix(error, "tensor \"%.200s\"", name);
    }

    qsort(header->entries, header->count, sizeof(header->entries[0]), by_position);
    for (size_t i = 0; i < header->count; i++) {
        const struct safetensors_entry *entry = &header->entries[i];
        if (entry->offset != header->data_size)
            return error_set(
                error, STATUS_INVALID_ARGUMENT,
                "tensor \"%.200s\" %s: it starts at byte %" PRIu64 ", not %" PRIu64, entry->name,
                entry->offset < header->data_size ? "overlaps another" : "follows a gap",
                entry->offset, header->data_size);
        header->data_size += entry->meta.bytes;
    }
    return !header->metadata || check_metadata(header->metadata, error);
}

static json_t *read_json(struct source *source, struct error *error)
{
    uint64_t size;
    if (!source_read(source, &size, sizeof(size), error))
        return NULL;
    size = le64toh(size);
    if (size > SAFETENSORS_HEADER_MAX) {
        error_set(error, STATUS_INVALID_ARGUMENT,
                  "it is not a .safetensors file: its header would have %" PRIu64
                  " bytes, and the limit is %d",
                  size, SAFETENSORS_HEADER_MAX);
        return NULL;
    }

    char *text = malloc(size + 1);
    json_t *json = NULL;
    json_error_t fault;
    if (!text)
        error_no_memory(error);
    else if (source_read(source, text, size, error) &&
             !(json = json_loadb(text, size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &fault)))
        error_set(error, STATUS_INVALID_ARGUMENT,
                  "its .safetensors header is damaged at character %d: %s", fault.position,
                  fault.text);
    free(text);
    return json;
}

bool safetensors_read_header(struct source *source, struct safetensors_header *header,
                             struct error *error)
{
    *header = (struct safetensors_header){.json = read_json(source, error)};
    if (!header->json)
        return false;
    if (!json_is_object(header->json))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "its .safetensors header is not a JSON object");
    return read_entries(header, error) && source_expect(source, header->data_size, error);
}

void safetensors_header_release(struct safetensors_header *header)
{
    json_decref(header->json);
    free(header->entries);
    *header = (struct safetensors_header){0};
}

bool safetensors_check_dtype(const struct safetensors_entry *entry, struct error *error)
{
    const struct dtype *type = dtype_by_id(entry->meta.dtype);
    return (type && type->safetensors) ||
           error_set(error, STATUS_FAILED_PRECONDITION,
                     ".safetensors cannot hold \"%.200s\", which is %s", entry->name,
                     tensor_meta_text(&entry->meta).text);
}

static bool add_entry(json_t *header, const struct safetensors_entry *entry, uint64_t offset,
                      struct error *error)
{
    if (!safetensors_check_dtype(entry, error))
        return false;
    if (strcmp(entry->name, METADATA_KEY) == 0 || json_object_get(header, entry->name))
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         ".safetensors cannot hold another entry named \"%.200s\"", entry->name);

    const struct dtype *type = dtype_by_id(entry->meta.dtype);
    json_t *fields = json_pack("{ss so s[II]}", "dtype", type->safetensors, "shape",
                               json_of_shape(&entry->meta), "data_offsets", (json_int_t)offset,
                               (json_int_t)offset + (json_int_t)entry->meta.bytes);
    return json_object_set_new(header, entry->name, fields) == 0 ||
           error_set(error, STATUS_FAILED_PRECONDITION,
                     ".safetensors cannot hold the name \"%.200s\"", entry->name);
}

static bool write_header(struct sink *sink, const json_t *header, struct error *error)
{
    char *text = json_dumps(header, JSON_COMPACT);
    if (!text)
        return error_no_memory(error);
    size_t size = strlen(text);
    size_t padded = roundup(size, DATA_ALIGNMENT);
    uint64_t prefix = htole64(padded);
    bool is_written = sink_write(sink, &prefix, sizeof(prefix), error) &&
                      sink_write(sink, text, size, error) &&
                      sink_write(sink, "        ", padded - size, error);
    free(text);
    return is_written;
}

static unsigned alignment_of(const struct safetensors_entry *entry)
{
    const struct dtype *type = dtype_by_id(entry->meta.dtype);
    return type ? MAX(type->bits / 8, 1) : 1;
}

static int widest_first(const void *left, const void *right)
{
    const struct safetensors_entry *a = left;
    const struct safetensors_entry *b = right;
    if (alignment_of(a) != alignment_of(b))
        return alignment_of(a) > alignment_of(b) ? -1 : 1;
    return by_position(a, b);
}

/* Loaders map the file and view it in place, and the format allows no padding. */
static void align_entries(struct safetensors_entry *entries, size_t count)
{
    bool are_aligned = true;
    uint64_t offset = 0;
    for (size_t i = 0; i < count; offset += entries[i++].meta.bytes) {
        entries[i].offset = offset;
        are_aligned &= entries[i].meta.bytes == 0 || offset % alignment_of(&entries[i]) == 0;
    }
    if (!are_aligned)
        qsort(entries, count, sizeof(entries[0]), widest_first);
}

bool safetensors_write(struct sink *sink, struct safetensors_entry *entries, size_t count,
                       json_t *metadata, struct error *error)
{
    if (metadata && !check_metadata(metadata, error))
        return false;
    align_entries(entries, count);
    json_t *header = json_pack("{sO*}", METADATA_KEY, metadata);
    bool is_fine = header || error_no_memory(error);
    uint64_t offset = 0;
    for (size_t i = 0; is_fine && i < count; offset += entries[i++].meta.bytes)
        is_fine = add_entry(header, &entries[i], offset, error);
    is_fine = is_fine && write_header(sink, header, error);
    json_decref(header);

    for (const struct safetensors_entry *entry = entries; is_fine && entry < entries + count;
         entry++)
        is_fine = entry->backlog ? backlog_move(entry->backlog, entry->backlog_offset,
                                                entry->meta.bytes, sink, error)
                                 : sink_write(sink, entry->data, entry->meta.bytes, error);
    return is_fine;
}
