/* Decodes .debug_pkl records:
 *
 *   pickle = ("FORMAT_WITH_STRING_TABLE", (string, ...), (record, ...)) | (record, ...)
 *   record = (offset, (source, start, end), tag)
 *   source = ([string index, ...], file's index, first line) | (text, file | None, first line) */
#include "common/callstack/loader.h"
#include "common/callstack/opcodes.h"

#include <inttypes.h>
#include <stdlib.h>

static bool expand(struct loader *loader, size_t size)
{
    if (size > loader->expansion_left)
        return error_set(loader->error, STATUS_INVALID_ARGUMENT,
                         "the source text expands to more than %d times the size of the records",
                         TABLE_EXPANSION_MAX);
    loader->expansion_left -= size;
    return true;
}

static const struct value *string_at(struct loader *loader, const struct value *strings,
                                     const struct value *index)
{
    if (index->type == VALUE_INTEGER && (uint64_t)index->integer < strings->size &&
        strings->sequence->items[index->integer].type == VALUE_STRING)
        return &strings->sequence->items[index->integer];
    loader_refuse(loader, "a source names a string that is not in the table");
    return NULL;
}

static bool join_strings(struct loader *loader, const struct value *strings,
                         const struct value *indexes, struct bytes *text)
{
    if (indexes->type != VALUE_INT_LIST)
        return loader_refuse(loader, "a source has no list of strings");
    const struct value *items = indexes->sequence->items;
    size_t size = 0;
    for (size_t i = 0; i < indexes->size; i++) {
        const struct value *string = string_at(loader, strings, &items[i]);
        if (!string || !expand(loader, string->size + 1U))
            return false;
        size += string->size;
        *text = value_text(string);
    }
    if (indexes->size < 2)
        return true;

    uint8_t *end = loader_allocate(loader, size);
    *text = (struct bytes){end, size};
    for (size_t i = 0; end && i < indexes->size; i++) {
        const struct value *string = &strings->sequence->items[items[i].integer];
        end = mempcpy(end, string->text, string->size);
    }
    return end != NULL;
}

/* `strings` is NULL in the format without a table. */
static bool read_text_and_file(struct loader *loader, const struct value *strings,
                               const struct value *fields, struct table_source *source)
{
    if (strings) {
        const struct value *file = string_at(loader, strings, &fields[1]);
        return file && loader_name(loader, file, &source->file) &&
               join_strings(loader, strings, &fields[0], &source->text);
    }
    if (fields[0].type != VALUE_STRING)
        return loader_refuse(loader, "a source has no text");
    source->text = value_text(&fields[0]);
    return expand(loader, source->text.size) &&
           (fields[1].type == VALUE_NONE || loader_name(loader, &fields[1], &source->file));
}

/* Counts them, and stores them too unless `breaks` is NULL. */
static size_t find_breaks(struct bytes text, uint32_t *breaks)
{
    size_t count = 0;
    for (size_t at = 0; at < text.size; at++, count++) {
        const uint8_t *found = memchr(text.data + at, '\n', text.size - at);
        if (!found)
            break;
        at = (size_t)(found - text.data);
        if (breaks)
            breaks[count] = (uint32_t)at;
    }
    return count;
}

static uint32_t clamp_number(const struct value *integer)
{
    return (uint32_t)MIN(MAX(integer->integer, 0), INT32_MAX);
}

static const struct table_source *read_source(struct loader *loader, const struct value *strings,
                                              const struct value *value)
{
    if (!value_is_tuple(value, 3) || value->sequence->items[2].type != VALUE_INTEGER) {
        loader_refuse(loader, "a source is not (text, file, line)");
        return NULL;
    }
    struct sequence *tuple = value->sequence;
    if (tuple->decoded_as == DECODED_SOURCE)
        return tuple->decoded;

    struct table_source head = {.text = bytes_of_string("")};
    if (!read_text_and_file(loader, strings, tuple->items, &head))
        return NULL;
    head.first_line = clamp_number(&tuple->items[2]);
    head.break_count = find_breaks(head.text, NULL);
    struct table_source *source =
        loader_allocate(loader, sizeof(head) + head.break_count * sizeof(head.breaks[0]));
    if (source) {
        *source = head;
        find_breaks(source->text, source->breaks);
        tuple->decoded = source;
        tuple->decoded_as = DECODED_SOURCE;
    }
    return source;
}

static bool read_record(struct loader *loader, const struct value *strings,
                        const struct value *record, struct table_range *range)
{
    if (value_is_tuple(record, 2)) /* from before there were tags */
        return true;
    const struct value *fields = value_is_tuple(record, 3) ? record->sequence->items : NULL;
    if (!fields || !value_is_tuple(&fields[1], 3) || fields[2].type != VALUE_INTEGER)
        return loader_refuse(loader, "a record is not (offset, range, tag)");
    const struct value *parts = fields[1].sequence->items;
    if (parts[1].type != VALUE_INTEGER || parts[2].type != VALUE_INTEGER)
        return loader_refuse(loader, "a range is not (source, start, end)");

    range->source = read_source(loader, strings, &parts[0]);
    range->start = clamp_number(&parts[1]);
    range->end = MAX(clamp_number(&parts[2]), range->start);
    loader->tags[loader->tag_count] =
        (struct tagged_range){fields[2].integer, range, loader->tag_count};
    loader->tag_count++;
    return range->source != NULL;
}

static bool reserve_tags(struct loader *loader, size_t more)
{
    if (more <= loader->tag_capacity - loader->tag_count)
        return true;
    size_t capacity = MAX(loader->tag_count + more, 2 * loader->tag_capacity);
    struct tagged_range *tags = reallocarray(loader->tags, capacity, sizeof(*tags));
    if (!tags)
        return error_no_memory(loader->error);
    loader->tags = tags;
    loader->tag_capacity = capacity;
    return true;
}

bool source_ranges_read(struct loader *loader, const struct value *pickle)
{
    const struct value *strings = NULL;
    const struct value *records = pickle;
    if (value_is_tuple(pickle, 3) && pickle->sequence->items[0].type == VALUE_STRING) {
        const struct value *fields = pickle->sequence->items;
        if (!bytes_equal(value_text(&fields[0]), bytes_of_string(STRING_TABLE_FORMAT)) ||
            fields[1].type != VALUE_TUPLE)
            return loader_refuse(loader, "the format is unknown");
        strings = &fields[1];
        records = &fields[2];
    }
    if (records->type != VALUE_TUPLE)
        return loader_refuse(loader, "the records are not a tuple");

    struct table_range *ranges = loader_allocate(loader, records->size * sizeof(*ranges));
    if (!ranges || !reserve_tags(loader, records->size))
        return false;
    for (size_t i = 0; i < records->size; i++)
        if (!read_record(loader, strings, &records->sequence->items[i], &ranges[i]))
            return false;
    return true;
}

static int compare_tags(const void *left, const void *right)
{
    const struct tagged_range *a = left;
    const struct tagged_range *b = right;
    return (a->tag > b->tag) - (a->tag < b->tag);
}

static int compare_tags_then_order(const void *left, const void *right)
{
    const struct tagged_range *a = left;
    const struct tagged_range *b = right;
    return a->tag != b->tag ? compare_tags(a, b) : (a->order > b->order) - (a->order < b->order);
}

/* Tags repeat, and the first record wins. */
void source_ranges_sort(struct loader *loader)
{
    if (loader->tag_count == 0)
        return;
    qsort(loader->tags, loader->tag_count, sizeof(*loader->tags), compare_tags_then_order);
    size_t kept = 1;
    for (size_t i = 1; i < loader->tag_count; i++)
        if (loader->tags[i].tag != loader->tags[kept - 1].tag)
            loader->tags[kept++] = loader->tags[i];
    loader->tag_count = kept;
}

bool source_ranges_find(struct loader *loader, const struct value *tag,
                        const struct table_range **range)
{
    *range = NULL;
    if (tag->type != VALUE_INTEGER)
        return loader_refuse(loader, "a tag is not an integer");
    if (tag->integer == TAG_NONE)
        return true;
    struct tagged_range key = {.tag = tag->integer};
    const struct tagged_range *found =
        loader->tag_count
            ? bsearch(&key, loader->tags, loader->tag_count, sizeof(key), compare_tags)
            : NULL;
    if (!found)
        return error_set(loader->error, STATUS_INVALID_ARGUMENT,
                         "tag %" PRId64 " has no source range", key.tag);
    *range = found->range;
    return true;
}
