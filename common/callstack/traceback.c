#include "common/callstack/traceback.h"

#include "common/callstack/places.h"
#include "common/json.h"
#include "common/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define CONTEXT_LINES 2

typedef void text_printer(FILE *stream, struct bytes text);

static void print_verbatim(FILE *stream, struct bytes text)
{
    if (text.size)
        fwrite(text.data, 1, text.size, stream);
}

static void print_hierarchy(FILE *stream, const struct debug_table *table,
                            const struct table_entry *entry, text_printer *print)
{
    fputs("top(", stream);
    print(stream, table->top_class);
    fputs(")::" UNKNOWN_FUNCTION ".", stream);
    for (const struct table_node *call = entry->calls; call; call = call->next) {
        const struct table_module *module = call->module;
        print(stream, module ? module->instance : bytes_of_string("UNKNOWN_INSTANCE"));
        fputc('(', stream);
        print(stream, module ? module->class_name : bytes_of_string("UNKNOWN_TYPE"));
        fputs(")::", stream);
        print(stream, call->function);
        fputc('.', stream);
    }
    print(stream, entry->operation);
}

/* Tabs are indentation here, so they stay. */
static void print_source_line(FILE *stream, struct bytes line)
{
    for (const uint8_t *tab; line.size && (tab = memchr(line.data, '\t', line.size));) {
        size_t before = (size_t)(tab - line.data);
        text_print_escaped(stream, (struct bytes){line.data, before});
        fputc('\t', stream);
        line = (struct bytes){tab + 1, line.size - before - 1};
    }
    text_print_escaped(stream, line);
    fputc('\n', stream);
}

/* The lines from `first` up to `end`, as far as the source has them. */
static void print_lines(FILE *stream, const struct table_source *source, size_t first, size_t end)
{
    bool has_last = source_line(source, source->break_count).size > 0;
    for (size_t i = first; i < MIN(end, source->break_count + has_last); i++)
        print_source_line(stream, source_line(source, i));
}

static void print_underline(FILE *stream, const struct table_range *range, struct bytes line)
{
    size_t offset = (size_t)(line.data - range->source->text.data);
    bool has_begun = false;
    for (size_t i = 0; i < line.size && offset + i < range->end; i++) {
        has_begun |= offset + i >= range->start && line.data[i] != ' ';
        fputc(has_begun ? '~' : line.data[i] == '\t' ? '\t' : ' ', stream);
    }
}

static void print_range(FILE *stream, const struct table_range *range)
{
    const struct table_source *source = range->source;
    size_t size = range_text(range).size;
    size_t first = source_line_index(source, range->start);
    size_t last = size ? source_line_index(source, range->start + size - 1) : first;
    print_lines(stream, source, first - MIN(first, CONTEXT_LINES), first);
    for (size_t i = first; size && i <= last; i++) {
        struct bytes line = source_line(source, i);
        print_source_line(stream, line);
        print_underline(stream, range, line);
        fputs(i == last ? " <--- HERE\n" : "\n", stream);
    }
    print_lines(stream, source, size ? last + 1 : last, last + 1 + CONTEXT_LINES);
}

static void print_frame(FILE *stream, const struct frame_walk *frame)
{
    if (!frame->site)
        return;
    if (range_is_whole_source(frame->site)) {
        print_lines(stream, frame->site->source, 0, SIZE_MAX);
        return;
    }
    fputs("  File \"", stream);
    text_print_escaped(stream, range_file(frame->site));
    fprintf(stream, "\", line %" PRId64 ", in ", range_line(frame->site));
    text_print_escaped(stream, frame->function);
    fputc('\n', stream);
    print_range(stream, frame->site);
}

void traceback_print(FILE *stream, const struct debug_table *table, const struct table_entry *entry)
{
    fputs("Module hierarchy:", stream);
    print_hierarchy(stream, table, entry, text_print_escaped);
    fputs("\nTraceback of TorchScript (most recent call last):\n", stream);
    struct frame_walk frame = frame_walk_start(entry);
    do
        print_frame(stream, &frame);
    while (frame_walk_next(&frame));
}

static json_t *hierarchy_json(const struct debug_table *table, const struct table_entry *entry)
{
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    print_hierarchy(stream, table, entry, print_verbatim);
    json_t *json = fclose(stream) ? NULL : json_of_bytes((struct bytes){(uint8_t *)text, size});
    free(text);
    return json;
}

static json_t *module_path_json(const struct debug_table *table, const struct table_entry *entry)
{
    size_t size = module_path(table, entry, NULL, 0);
    uint8_t *path = malloc(size + 1);
    if (!path)
        return NULL;
    json_t *json = json_of_bytes((struct bytes){path, module_path(table, entry, path, size)});
    free(path);
    return json;
}

static void keep_place(void *kept, struct place place)
{
    *(struct place *)kept = place;
}

/* Tracing records the calls of modules alone, so only its Python stack knows of a function that a
 * module calls. The model's own forward keeps PyTorch's name for it. */
static struct bytes function_of(const struct frame_walk *frame)
{
    if (frame->call)
        return frame->function;
    struct place innermost = {0};
    places_visit(frame->entry, keep_place, &innermost);
    bool is_traced = innermost.function.size && !innermost.site;
    bool is_the_models =
        !frame->entry->calls && bytes_equal(innermost.function, bytes_of_string("forward"));
    return is_traced && !is_the_models ? innermost.function : frame->function;
}

static json_t *frames_json(const struct table_entry *entry)
{
    json_t *frames = json_array();
    struct frame_walk frame = frame_walk_start(entry);
    do {
        json_t *item = json_pack("{so sI so so}", "file", json_of_bytes(range_file(frame.site)),
                                 "line", (json_int_t)range_line(frame.site), "function",
                                 json_of_bytes(function_of(&frame)), "text",
                                 json_of_bytes(range_text(frame.site)));
        if (json_array_append_new(frames, item) < 0) {
            json_decref(frames);
            return NULL;
        }
    } while (frame_walk_next(&frame));
    return frames;
}

json_t *traceback_json(const struct debug_table *table, const struct table_entry *entry)
{
    return json_pack("{sI so so so so}", "handle", (json_int_t)entry->handle, "op",
                     json_of_bytes(entry->operation), "module_path", module_path_json(table, entry),
                     "hierarchy", hierarchy_json(table, entry), "frames", frames_json(entry));
}
