/* What the pickle and archive targets do with the records that they get. */
#pragma once

#include "common/callstack/places.h"
#include "common/callstack/traceback.h"

#include <stdlib.h>

#define ENTRIES_CHECKED 8

static inline void use_entry(const struct debug_table *table, const struct table_entry *entry)
{
    assert(debug_table_find(table, entry->handle) == entry);
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    traceback_print(stream, table, entry);
    fclose(stream);
    for (size_t i = 0; i < size; i++)
        assert((uint8_t)text[i] >= ' ' || text[i] == '\n' || text[i] == '\t');
    free(text);
    json_t *json = traceback_json(table, entry);
    assert(json);
    json_decref(json);
    struct places places;
    places_collect(&places, entry);
}

/* Releases `records`. */
static inline void load_and_use(struct records *records)
{
    struct error error;
    struct debug_table *table = debug_table_load(records, 16 * MIB, &error);
    for (size_t i = 0; table && i < MIN(table->entry_count, ENTRIES_CHECKED); i++)
        use_entry(table, &table->entries[i]);
    debug_table_free(table);
    records_release(records);
}
