/* A decoded debug table: handles and their call stacks. What the records share, it shares. It never
 * changes, so any thread may read it. */
#pragma once

#include "common/callstack/records.h"

#define TABLE_NAME_MAX 4096             /* of a class, instance, function, operation or file */
#define TABLE_EXPANSION_MAX 256         /* all the source text, as a multiple of the records */
#define TABLE_STACK_TEXT_MAX (16 * MIB) /* the names and ranges of one stack, written out */
#define TABLE_SIZE_MAX GIB

struct table_source {
    struct bytes text;
    struct bytes file;
    int64_t first_line;
    size_t break_count;
    uint32_t breaks[]; /* the offset of each '\n' */
};

/* As PyTorch wrote it: it may split a character, or pass the end of the text. */
struct table_range {
    const struct table_source *source;
    uint32_t start;
    uint32_t end;
};

struct table_module {
    struct bytes class_name; /* without its qualifiers */
    struct bytes instance;
};

/* A call. The site is in the caller; the module and the function are the callee's. */
struct table_node {
    const struct table_module *module; /* NULL for a free function */
    const struct table_range *site;    /* or NULL */
    const struct table_node *next;     /* the call inside this one, or NULL */
    struct bytes function;
    size_t text_size; /* from here inwards; see TABLE_STACK_TEXT_MAX */
};

struct table_entry {
    int64_t handle;
    struct bytes operation;
    const struct table_node *calls; /* the outermost, or NULL */
    const struct table_range *site; /* the innermost frame, or NULL */
};

struct debug_table {
    struct bytes top_class;      /* without its qualifiers; empty if there is none */
    struct table_entry *entries; /* sorted by handle */
    size_t entry_count;
    size_t size; /* of all its memory */
    struct records records;
    struct table_block *blocks;
};

/* On success it has taken over `records`, and leaves them empty. A table that would take more than
 * `size_limit` bytes fails with RESOURCE_EXHAUSTED. */
struct debug_table *debug_table_load(struct records *records, size_t size_limit,
                                     struct error *error);

/* Accepts NULL. */
void debug_table_free(struct debug_table *table);

/* NULL for an unknown handle. */
const struct table_entry *debug_table_find(const struct debug_table *table, int64_t handle);
