/* Reading a table's entry as frames, lines and a module path. */
#pragma once

#include "common/callstack/table.h"

#define UNKNOWN_FUNCTION "<unknown>"

/* One frame, and the way to the next. N calls make N + 1 frames. */
struct frame_walk {
    struct bytes function;
    const struct table_range *site; /* or NULL */
    const struct table_node *call;  /* the one that this frame makes; NULL in the innermost */
    const struct table_entry *entry;
};

struct frame_walk frame_walk_start(const struct table_entry *entry);

/* Moves inwards. False at the innermost frame. */
bool frame_walk_next(struct frame_walk *walk);

/* Which of the source's lines, counting from 0, holds the byte at `offset`. */
size_t source_line_index(const struct table_source *source, size_t offset);

/* That line without its line break. `index` is at most the source's break_count. */
struct bytes source_line(const struct table_source *source, size_t index);

/* For NULL these give nothing, 0 and nothing. The text is cut at the end of the source. */
struct bytes range_file(const struct table_range *range);
int64_t range_line(const struct table_range *range);
struct bytes range_text(const struct table_range *range);

/* As in a traced model, where the source of an operation is a Python stack. */
bool range_is_whole_source(const struct table_range *range);

/* Writes "top(Model).layers.3(Block)", unterminated, and returns its size. If that is more than
 * `capacity`, the middle gives way to "..." and the result fills `output`. */
size_t module_path(const struct debug_table *table, const struct table_entry *entry,
                   uint8_t *output, size_t capacity);
