#include "common/callstack/frames.h"

#define ELLIPSIS "..."

static struct frame_walk frame_before(const struct table_entry *entry, struct bytes function,
                                      const struct table_node *call)
{
    return (struct frame_walk){function, call ? call->site : entry->site, call, entry};
}

struct frame_walk frame_walk_start(const struct table_entry *entry)
{
    return frame_before(entry, bytes_of_string(UNKNOWN_FUNCTION), entry->calls);
}

bool frame_walk_next(struct frame_walk *walk)
{
    if (!walk->call)
        return false;
    *walk = frame_before(walk->entry, walk->call->function, walk->call->next);
    return true;
}

size_t source_line_index(const struct table_source *source, size_t offset)
{
    size_t low = 0;
    for (size_t high = source->break_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (source->breaks[middle] < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct bytes source_line(const struct table_source *source, size_t index)
{
    size_t start = index ? source->breaks[index - 1] + 1 : 0;
    size_t end = index < source->break_count ? source->breaks[index] : source->text.size;
    if (end > start && source->text.data[end - 1] == '\r')
        end--;
    return (struct bytes){source->text.data + start, end - start};
}

struct bytes range_file(const struct table_range *range)
{
    return range ? range->source->file : (struct bytes){0};
}

int64_t range_line(const struct table_range *range)
{
    if (!range)
        return 0;
    return range->source->first_line + (int64_t)source_line_index(range->source, range->start);
}

struct bytes range_text(const struct table_range *range)
{
    if (!range || range->start >= range->source->text.size)
        return (struct bytes){0};
    struct bytes text = range->source->text;
    return (struct bytes){text.data + range->start, MIN(range->end, text.size) - range->start};
}

bool range_is_whole_source(const struct table_range *range)
{
    return range->end - range->start == range->source->text.size;
}

/* Keeps a range of a path's bytes while the path is printed. */
struct window {
    uint8_t *output;
    size_t from;
    size_t size;
    size_t position;
};

static void pass(struct window *window, struct bytes piece)
{
    size_t first = MAX(window->position, window->from);
    size_t end = MIN(window->position + piece.size, window->from + window->size);
    if (first < end)
        memcpy(window->output + (first - window->from), piece.data + (first - window->position),
               end - first);
    window->position += piece.size;
}

static void pass_module(struct window *window, struct bytes instance, struct bytes class_name)
{
    if (window->position)
        pass(window, bytes_of_string("."));
    pass(window, instance);
    pass(window, bytes_of_string("("));
    pass(window, class_name);
    pass(window, bytes_of_string(")"));
}

static size_t pass_path(const struct debug_table *table, const struct table_entry *entry,
                        struct window window)
{
    if (table->top_class.size)
        pass_module(&window, bytes_of_string("top"), table->top_class);
    for (const struct table_node *call = entry->calls; call; call = call->next)
        if (call->module && !bytes_equal(call->module->instance, bytes_of_string("SELF")))
            pass_module(&window, call->module->instance, call->module->class_name);
    return window.position;
}

size_t module_path(const struct debug_table *table, const struct table_entry *entry,
                   uint8_t *output, size_t capacity)
{
    size_t size = pass_path(table, entry, (struct window){.output = output, .size = capacity});
    size_t gap = strlen(ELLIPSIS);
    if (size > capacity && capacity > 2 * gap) {
        size_t tail = capacity / 2;
        memcpy(output + capacity - tail - gap, ELLIPSIS, gap);
        pass_path(table, entry, (struct window){output + capacity - tail, size - tail, tail, 0});
    }
    return size;
}
