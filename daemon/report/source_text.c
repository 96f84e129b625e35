#include "daemon/report/source_text.h"

#include "common/callstack/frames.h"
#include "common/proto_convert.h"
#include "common/text.h"

static struct bytes between(struct bytes text, size_t start, size_t end)
{
    return (struct bytes){text.data + start, end - start};
}

/* The nearest start of a character at or after `offset`. */
static size_t character_start(struct bytes text, size_t offset)
{
    for (int i = 0; i < 3 && offset < text.size && (text.data[offset] & 0xC0) == 0x80; i++)
        offset++;
    return offset;
}

static size_t indentation(struct bytes line, size_t most)
{
    size_t size = 0;
    while (size < MIN(line.size, most) && (line.data[size] == ' ' || line.data[size] == '\t'))
        size++;
    return size;
}

/* Returns the new size of `room`'s contents. */
static size_t append(uint8_t *room, size_t size, struct bytes text, size_t limit)
{
    text = text_shorten(text, limit, room + size);
    if (text.size)
        memmove(room + size, text.data, text.size);
    return size + text.size;
}

/* What is underlined, and what stands on either side, each lose their own middle. */
static void shorten(Pb__StackFrame *frame, size_t limit, struct arena *arena)
{
    struct bytes line = bytes_from_proto(frame->source);
    uint8_t *room = arena_allocate(arena, limit);
    size_t start = 0;
    size_t end = 0;
    frame->source.len = 0;
    if (room) {
        start = append(room, 0, between(line, 0, frame->start), limit / 3);
        end = append(room, start, between(line, frame->start, frame->end), limit / 3);
        frame->source.len = append(room, end, between(line, frame->end, line.size), limit / 3);
    }
    frame->source.data = room;
    frame->start = (uint32_t)start;
    frame->end = (uint32_t)end;
}

static struct bytes further_lines(const struct table_range *site, size_t first, size_t indent,
                                  size_t limit, struct arena *arena)
{
    const struct table_source *source = site->source;
    size_t last = source_line_index(source, MAX(site->end, site->start + 1) - 1);
    if (last <= first)
        return (struct bytes){0};
    struct bytes end = source_line(source, last);
    struct bytes lines = between(source->text, source->breaks[first] + 1,
                                 (size_t)(end.data - source->text.data) + end.size);
    uint8_t *room = arena_allocate(arena, 2 * limit + 1);
    if (!room)
        return (struct bytes){0};
    lines = text_shorten(lines, limit, room + limit + 1);
    size_t size = 0;
    while (lines.size) {
        struct bytes line = text_take_line(&lines);
        size = append(room, size, between(line, indentation(line, indent), line.size), limit);
        room[size++] = '\n';
    }
    return (struct bytes){room, size - (size > 0)};
}

void source_text_set(Pb__StackFrame *frame, const struct table_range *site, size_t limit,
                     struct arena *arena)
{
    const struct table_source *source = site->source;
    size_t index = source_line_index(source, site->start);
    struct bytes line = source_line(source, index);
    size_t offset = (size_t)(line.data - source->text.data);
    size_t first = indentation(line, limit);
    size_t start = character_start(line, MIN(site->start - offset, line.size));
    size_t end = character_start(line, MIN(site->end - offset, line.size));
    frame->source = bytes_to_proto(between(line, first, line.size));
    frame->start = (uint32_t)(start - MIN(start, first));
    frame->end = (uint32_t)MAX(end - MIN(end, first), frame->start);
    if (frame->source.len > limit)
        shorten(frame, limit, arena);
    frame->more = bytes_to_proto(further_lines(site, index, first, limit, arena));
}

struct bytes text_take_line(struct bytes *text)
{
    const uint8_t *end = memchr(text->data, '\n', text->size);
    struct bytes line = {text->data, end ? (size_t)(end - text->data) : text->size};
    *text = between(*text, line.size + (end != NULL), text->size);
    line.size -= line.size && line.data[line.size - 1] == '\r';
    return line;
}

struct bytes origin_without_source(struct bytes origin, struct arena *arena)
{
    uint8_t *room = arena_allocate(arena, origin.size + 1);
    size_t size = 0;
    while (room && origin.size) {
        struct bytes line = text_take_line(&origin);
        if (!bytes_start_with(line, bytes_of_string(SOURCE_MARGIN)) &&
            !bytes_start_with(line, bytes_of_string(MORE_SOURCE_MARGIN))) {
            size = append(room, size, line, line.size);
            room[size++] = '\n';
        }
    }
    return (struct bytes){room, size};
}
