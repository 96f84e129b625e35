/* The source text of a report: what a frame shows, and which lines of an origin are source. */
#pragma once

#include "common/arena.h"
#include "common/callstack/table.h"
#include "proto/error_status.pb-c.h"

#define SOURCE_MARGIN "      "
#define MORE_SOURCE_MARGIN "    | "

/* Sets the frame's source, underline and further lines, each within `limit` bytes. They point into
 * the table or the arena. */
void source_text_set(Pb__StackFrame *frame, const struct table_range *site, size_t limit,
                     struct arena *arena);

/* A copy in the arena, without the lines that are indented as source text is. */
struct bytes origin_without_source(struct bytes origin, struct arena *arena);

/* Takes the first line off `text`, and gives it without its line break. */
struct bytes text_take_line(struct bytes *text);
