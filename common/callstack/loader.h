/* What table.c and source_ranges.c share while they decode a table. */
#pragma once

#include "common/callstack/pickle.h"
#include "common/callstack/table.h"

/* For sequence.decoded_as. */
enum decoded_as {
    DECODED_SOURCE = 1,
    DECODED_MODULE,
    DECODED_NODE,
};

struct tagged_range {
    int64_t tag;
    const struct table_range *range;
    size_t order;
};

struct loader {
    struct debug_table *table;
    size_t size_limit;
    size_t expansion_left;
    struct tagged_range *tags;
    size_t tag_count;
    size_t tag_capacity;
    struct error *error;
};

/* Zeroed memory that lasts as long as the table. Each of these fills loader->error if it fails. */
void *loader_allocate(struct loader *loader, size_t size);
bool loader_refuse(struct loader *loader, const char *cause);
bool loader_name(struct loader *loader, const struct value *value, struct bytes *name);

/* Adds the ranges of one .debug_pkl. After the last, sort them; then they can be found. */
bool source_ranges_read(struct loader *loader, const struct value *pickle);
void source_ranges_sort(struct loader *loader);
bool source_ranges_find(struct loader *loader, const struct value *tag,
                        const struct table_range **range);
