/* Decodes the handle map:
 *
 *   pickle = (entry, ...)
 *   entry  = (handle, tag, operation, node | None)
 *   node   = (module | None, tag, next node | None, function)
 *   module = (qualified class name, instance name) */
#include "common/callstack/loader.h"

#include "common/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define MALLOC_OVERHEAD 16

enum {
    ENTRY_HANDLE,
    ENTRY_TAG,
    ENTRY_OPERATION,
    ENTRY_NODE,
    ENTRY_FIELDS
};
enum {
    NODE_MODULE,
    NODE_TAG,
    NODE_NEXT,
    NODE_FUNCTION,
    NODE_FIELDS
};

struct table_block {
    struct table_block *next;
    uint8_t data[];
};

static bool charge(struct loader *loader, size_t size)
{
    if (size > loader->size_limit - loader->table->size)
        return error_set(loader->error, STATUS_RESOURCE_EXHAUSTED, "the table takes more than %s",
                         text_of_size(loader->size_limit).text);
    loader->table->size += size;
    return true;
}

void *loader_allocate(struct loader *loader, size_t size)
{
    if (!charge(loader, sizeof(struct table_block) + size + MALLOC_OVERHEAD))
        return NULL;
    struct table_block *block = calloc(1, sizeof(*block) + size);
    if (!block) {
        error_no_memory(loader->error);
        return NULL;
    }
    block->next = loader->table->blocks;
    loader->table->blocks = block;
    return block->data;
}

bool loader_refuse(struct loader *loader, const char *cause)
{
    error_set(loader->error, STATUS_INVALID_ARGUMENT, "%s", cause);
    return false;
}

bool loader_name(struct loader *loader, const struct value *value, struct bytes *name)
{
    if (value->type != VALUE_STRING)
        return loader_refuse(loader, "a name is not a string");
    if (value->size > TABLE_NAME_MAX)
        return error_set(loader->error, STATUS_INVALID_ARGUMENT, "a name is longer than %d bytes",
                         TABLE_NAME_MAX);
    *name = value_text(value);
    return true;
}

static struct bytes unqualified(struct bytes name)
{
    const uint8_t *dot = name.size ? memrchr(name.data, '.', name.size) : NULL;
    return dot ? (struct bytes){dot + 1, (size_t)(name.data + name.size - dot - 1)} : name;
}

static bool read_module(struct loader *loader, const struct value *value,
                        const struct table_module **result)
{
    if (value->type == VALUE_NONE)
        return true;
    if (!value_is_tuple(value, 2))
        return loader_refuse(loader, "a module is not (class, instance)");
    struct sequence *tuple = value->sequence;
    if (tuple->decoded_as != DECODED_MODULE) {
        struct table_module *module = loader_allocate(loader, sizeof(*module));
        if (!module || !loader_name(loader, &tuple->items[0], &module->class_name) ||
            !loader_name(loader, &tuple->items[1], &module->instance))
            return false;
        module->class_name = unqualified(module->class_name);
        tuple->decoded = module;
        tuple->decoded_as = DECODED_MODULE;
    }
    *result = tuple->decoded;
    return true;
}

static size_t range_text_size(const struct table_range *range)
{
    if (!range)
        return 0;
    return range->source->file.size + MIN(range->end - range->start, range->source->text.size);
}

static bool read_node(struct loader *loader, struct sequence *tuple, struct table_node *node)
{
    if (!read_module(loader, &tuple->items[NODE_MODULE], &node->module) ||
        !source_ranges_find(loader, &tuple->items[NODE_TAG], &node->site) ||
        !loader_name(loader, &tuple->items[NODE_FUNCTION], &node->function))
        return false;
    node->text_size = node->function.size + range_text_size(node->site);
    if (node->module)
        node->text_size += node->module->class_name.size + node->module->instance.size;
    tuple->decoded = node;
    tuple->decoded_as = DECODED_NODE;
    return true;
}

/* Decodes the calls up to the first that is already known, and links them to that one. */
static bool read_calls(struct loader *loader, const struct value *value,
                       const struct table_node **result)
{
    size_t count = 0;
    const struct value *rest = value;
    for (; value_is_tuple(rest, NODE_FIELDS) && rest->sequence->decoded_as != DECODED_NODE; count++)
        rest = &rest->sequence->items[NODE_NEXT];
    if (rest->type != VALUE_NONE && !value_is_tuple(rest, NODE_FIELDS))
        return loader_refuse(loader, "a call is not (module, tag, next call, function)");
    const struct table_node *inner = rest->type == VALUE_NONE ? NULL : rest->sequence->decoded;

    struct table_node *nodes = count ? loader_allocate(loader, count * sizeof(*nodes)) : NULL;
    for (size_t i = 0; i < count; i++, value = &value->sequence->items[NODE_NEXT])
        if (!nodes || !read_node(loader, value->sequence, &nodes[i]))
            return false;
    while (count-- > 0) {
        nodes[count].next = inner;
        nodes[count].text_size += inner ? inner->text_size : 0;
        inner = &nodes[count];
    }
    *result = inner;
    return true;
}

static bool read_entry(struct loader *loader, const struct value *value, struct table_entry *entry)
{
    if (!value_is_tuple(value, ENTRY_FIELDS) ||
        value->sequence->items[ENTRY_HANDLE].type != VALUE_INTEGER)
        return loader_refuse(loader, "an entry is not (handle, tag, operation, call)");
    const struct value *fields = value->sequence->items;
    entry->handle = fields[ENTRY_HANDLE].integer;
    if (!source_ranges_find(loader, &fields[ENTRY_TAG], &entry->site) ||
        !loader_name(loader, &fields[ENTRY_OPERATION], &entry->operation) ||
        !read_calls(loader, &fields[ENTRY_NODE], &entry->calls))
        return false;
    size_t text_size = range_text_size(entry->site) + (entry->calls ? entry->calls->text_size : 0);
    if (text_size > TABLE_STACK_TEXT_MAX)
        return error_set(loader->error, STATUS_INVALID_ARGUMENT,
                         "the stack of handle %" PRId64 " expands to more than %llu MiB",
                         entry->handle, TABLE_STACK_TEXT_MAX / MIB);
    return true;
}

static int compare_handles(const void *left, const void *right)
{
    const struct table_entry *a = left;
    const struct table_entry *b = right;
    return (a->handle > b->handle) - (a->handle < b->handle);
}

static bool read_handle_map(struct loader *loader, const struct value *pickle)
{
    if (pickle->type != VALUE_TUPLE)
        return loader_refuse(loader, "the entries are not a tuple");
    struct table_entry *entries = loader_allocate(loader, pickle->size * sizeof(*entries));
    if (!entries)
        return false;
    for (size_t i = 0; i < pickle->size; i++)
        if (!read_entry(loader, &pickle->sequence->items[i], &entries[i]))
            return false;

    qsort(entries, pickle->size, sizeof(*entries), compare_handles);
    for (size_t i = 1; i < pickle->size; i++)
        if (entries[i].handle == entries[i - 1].handle)
            return error_set(loader->error, STATUS_INVALID_ARGUMENT,
                             "handle %" PRId64 " occurs twice", entries[i].handle);
    loader->table->entries = entries;
    loader->table->entry_count = pickle->size;
    return true;
}

static bool read_pickle(struct loader *loader, const struct archive_record *record)
{
    bool is_map = record->kind == RECORD_HANDLE_MAP;
    struct arena arena;
    arena_init(&arena, PICKLE_MEMORY_MAX);
    struct value pickle;
    bool done = pickle_read(record_bytes(record), &arena, &pickle, loader->error) &&
                (is_map ? read_handle_map(loader, &pickle) : source_ranges_read(loader, &pickle));
    arena_release(&arena);
    if (!done && loader->error->status == STATUS_INVALID_ARGUMENT)
        error_prefix(loader->error, is_map ? "damaged handle map" : "damaged source ranges");
    return done;
}

static bool read_records(struct loader *loader, const struct records *records)
{
    const struct archive_record *map = NULL;
    for (const struct archive_record *record = records->first; record; record = record->next) {
        if (record->kind == RECORD_TOP_CLASS)
            loader->table->top_class = unqualified(utf8_cut(record_bytes(record), TABLE_NAME_MAX));
        else if (record->kind == RECORD_HANDLE_MAP)
            map = record;
        else if (!read_pickle(loader, record))
            return false;
    }
    source_ranges_sort(loader);
    return map ? read_pickle(loader, map) : loader_refuse(loader, "the table has no handle map");
}

struct debug_table *debug_table_load(struct records *records, size_t size_limit,
                                     struct error *error)
{
    struct loader loader = {
        .table = calloc(1, sizeof(struct debug_table)),
        .size_limit = MIN(size_limit, TABLE_SIZE_MAX),
        .expansion_left = MIN(TABLE_EXPANSION_MAX * records->size, TABLE_SIZE_MAX),
        .error = error,
    };
    if (!loader.table) {
        error_no_memory(error);
        return NULL;
    }
    bool done =
        charge(&loader, sizeof(*loader.table) + records->size) && read_records(&loader, records);
    free(loader.tags);
    if (!done) {
        debug_table_free(loader.table);
        return NULL;
    }
    loader.table->records = *records;
    *records = (struct records){0};
    return loader.table;
}

void debug_table_free(struct debug_table *table)
{
    if (!table)
        return;
    for (struct table_block *block = table->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    records_release(&table->records);
    free(table);
}

const struct table_entry *debug_table_find(const struct debug_table *table, int64_t handle)
{
    struct table_entry key = {.handle = handle};
    return bsearch(&key, table->entries, table->entry_count, sizeof(key), compare_handles);
}
