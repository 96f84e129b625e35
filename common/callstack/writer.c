/* Every string, source, range, module and node is interned as a part, and written where it is
 * first used. Later uses refer to it by its number.
 *
 * The format names a function only in the node that calls it. So N frames become N nodes, of which
 * the first has no call site: that keeps the name and the module of the outermost frame. */
#include "common/callstack/writer.h"

#include "common/callstack/pickler.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#define UNWRITTEN (-1)

enum part_kind {
    PART_HANDLE,
    PART_NAME,   /* a string in the handle map */
    PART_STRING, /* a string in the table of the source ranges */
    PART_SOURCE,
    PART_RANGE,
    PART_MODULE,
    PART_NODE,
};

/* The fields before `number` identify it. */
struct interned_part {
    enum part_kind kind;
    struct bytes text;
    struct interned_part *parts[4];
    int64_t values[2];
    int64_t number; /* its memo id, string index or tag; or UNWRITTEN */
};

enum {
    SOURCE_TEXT,
    SOURCE_FILE
};
enum {
    MODULE_CLASS,
    MODULE_INSTANCE
};
enum {
    NODE_MODULE,
    NODE_CALL_SITE,
    NODE_NEXT,
    NODE_FUNCTION
};

struct table_writer {
    void *parts; /* a tsearch tree */
    bool failed;
    struct pickler map;
    struct pickler strings; /* the .debug_pkl up to the end of its strings, */
    struct pickler records; /* and what follows */
    int64_t string_count;
    int64_t tag_count;
};

static int compare_parts(const void *left, const void *right)
{
    const struct interned_part *a = left;
    const struct interned_part *b = right;
    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    if (a->text.size != b->text.size)
        return a->text.size < b->text.size ? -1 : 1;
    if (a->text.size)
        return memcmp(a->text.data, b->text.data, a->text.size);
    int order = memcmp(a->parts, b->parts, sizeof(a->parts));
    return order ? order : memcmp(a->values, b->values, sizeof(a->values));
}

/* NULL, and the writer has failed, without memory. */
static struct interned_part *intern(struct table_writer *writer, struct interned_part key)
{
    struct interned_part **found = tfind(&key, &writer->parts, compare_parts);
    if (found)
        return *found;
    struct interned_part *part = malloc(sizeof(*part) + key.text.size);
    if (part) {
        *part = key;
        part->number = UNWRITTEN;
        if (key.text.size)
            part->text.data = memcpy(part + 1, key.text.data, key.text.size);
        if (tsearch(part, &writer->parts, compare_parts))
            return part;
    }
    free(part);
    writer->failed = true;
    return NULL;
}

static struct interned_part *intern_text(struct table_writer *writer, enum part_kind kind,
                                         struct bytes text)
{
    return intern(writer, (struct interned_part){.kind = kind, .text = text});
}

/* PyTorch shows no file or line for a range that is its whole source, so a source always ends in a
 * line break that lies outside the range. */
static struct interned_part *intern_source_text(struct table_writer *writer, struct bytes text)
{
    if (text.size && text.data[text.size - 1] == '\n')
        return intern_text(writer, PART_STRING, text);
    struct pickler copy = {0};
    pickler_append(&copy, text);
    pickler_append(&copy, bytes_of_string("\n"));
    writer->failed |= copy.failed;
    struct interned_part *part = intern_text(writer, PART_STRING, pickler_bytes(&copy));
    free(copy.data);
    return part;
}

static bool is_space(uint8_t byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

static struct interned_part *intern_range(struct table_writer *writer,
                                          const struct stack_frame *frame)
{
    struct interned_part source = {.kind = PART_SOURCE, .values = {frame->line}};
    source.parts[SOURCE_TEXT] = intern_source_text(writer, frame->text);
    source.parts[SOURCE_FILE] = intern_text(writer, PART_STRING, frame->file);
    if (writer->failed)
        return NULL;

    struct bytes text = source.parts[SOURCE_TEXT]->text;
    size_t end = MIN(frame->end, text.size - 1);
    size_t start = MIN(frame->start, end);
    if (frame->start == 0 && frame->end == 0) {
        for (end = text.size; end > 0 && is_space(text.data[end - 1]);)
            end--;
        while (start < end && is_space(text.data[start]))
            start++;
    }
    return intern(writer, (struct interned_part){.kind = PART_RANGE,
                                                 .parts = {intern(writer, source)},
                                                 .values = {(int64_t)start, (int64_t)end}});
}

/* PyTorch refuses a class name with an empty part, so only what follows the last of those stays. */
static struct bytes usable_class_name(struct bytes name)
{
    while (name.size && name.data[name.size - 1] == '.')
        name.size--;
    size_t first = 0;
    for (size_t i = 0; i < name.size; i++)
        if (name.data[i] == '.' && (i == 0 || name.data[i - 1] == '.'))
            first = i + 1;
    return name.size ? (struct bytes){name.data + first, name.size - first}
                     : bytes_of_string("Scope");
}

static struct interned_part *intern_module(struct table_writer *writer,
                                           const struct stack_frame *frame)
{
    struct bytes instance = frame->module_instance;
    if (frame->module_class.size == 0 && instance.size == 0)
        return NULL;
    struct interned_part module = {.kind = PART_MODULE};
    module.parts[MODULE_CLASS] =
        intern_text(writer, PART_NAME, usable_class_name(frame->module_class));
    module.parts[MODULE_INSTANCE] =
        intern_text(writer, PART_NAME, instance.size ? instance : bytes_of_string("top"));
    return intern(writer, module);
}

static void intern_nodes(struct table_writer *writer, const struct stack_frame *frames,
                         size_t count, struct interned_part **nodes)
{
    for (size_t i = count; i-- > 0;) {
        struct interned_part node = {.kind = PART_NODE};
        node.parts[NODE_MODULE] = intern_module(writer, &frames[i]);
        node.parts[NODE_CALL_SITE] = i ? intern_range(writer, &frames[i - 1]) : NULL;
        node.parts[NODE_NEXT] = nodes[i + 1];
        node.parts[NODE_FUNCTION] = intern_text(writer, PART_NAME, frames[i].function);
        nodes[i] = intern(writer, node);
    }
}

/* Writes None for no part, or the memo id of a known one. False if it must be written in full. */
static bool write_reference(struct pickler *output, const struct interned_part *part)
{
    if (!part)
        pickler_opcode(output, PICKLE_NONE);
    else if (part->number != UNWRITTEN)
        pickler_recall(output, (uint32_t)part->number);
    return !part || part->number != UNWRITTEN;
}

static int64_t string_index(struct table_writer *writer, struct interned_part *string)
{
    if (string->number == UNWRITTEN) {
        pickler_string(&writer->strings, string->text);
        string->number = writer->string_count++;
    }
    return string->number;
}

static void write_index_list(struct pickler *output, int64_t index)
{
    if (output->memo_count == 0) {
        pickler_opcode(output, PICKLE_GLOBAL);
        pickler_append(output, bytes_of_string(PICKLE_INT_LIST_GLOBAL));
        pickler_remember(output);
    } else {
        pickler_recall(output, 0);
    }
    pickler_opcode(output, PICKLE_MARK);
    pickler_opcode(output, PICKLE_EMPTY_LIST);
    pickler_opcode(output, PICKLE_MARK);
    pickler_integer(output, index);
    pickler_opcode(output, PICKLE_APPENDS);
    pickler_opcode(output, PICKLE_TUPLE);
    pickler_opcode(output, PICKLE_REDUCE);
}

static void write_source(struct table_writer *writer, struct interned_part *source)
{
    struct pickler *output = &writer->records;
    if (write_reference(output, source))
        return;
    write_index_list(output, string_index(writer, source->parts[SOURCE_TEXT]));
    pickler_integer(output, string_index(writer, source->parts[SOURCE_FILE]));
    pickler_integer(output, source->values[0]);
    pickler_opcode(output, PICKLE_TUPLE3);
    source->number = pickler_remember(output);
}

/* Writes the range's record if it has none yet. */
static int64_t tag_of(struct table_writer *writer, struct interned_part *range)
{
    if (!range)
        return TAG_NONE;
    if (range->number == UNWRITTEN) {
        struct pickler *output = &writer->records;
        range->number = writer->tag_count++;
        pickler_integer(output, 0);
        write_source(writer, range->parts[0]);
        pickler_integer(output, range->values[0]);
        pickler_integer(output, range->values[1]);
        pickler_opcode(output, PICKLE_TUPLE3);
        pickler_integer(output, range->number);
        pickler_opcode(output, PICKLE_TUPLE3);
    }
    return range->number;
}

static void write_name(struct pickler *output, struct interned_part *name)
{
    if (write_reference(output, name))
        return;
    pickler_string(output, name->text);
    name->number = pickler_remember(output);
}

static void write_module(struct pickler *output, struct interned_part *module)
{
    if (write_reference(output, module))
        return;
    write_name(output, module->parts[MODULE_CLASS]);
    write_name(output, module->parts[MODULE_INSTANCE]);
    pickler_opcode(output, PICKLE_TUPLE2);
    module->number = pickler_remember(output);
}

/* Each node holds the next: open them going inwards, and close them coming back. `nodes` ends in
 * NULL. */
static void write_nodes(struct table_writer *writer, struct interned_part **nodes)
{
    struct pickler *output = &writer->map;
    size_t open = 0;
    for (; !write_reference(output, nodes[open]); open++) {
        pickler_opcode(output, PICKLE_MARK);
        write_module(output, nodes[open]->parts[NODE_MODULE]);
        pickler_integer(output, tag_of(writer, nodes[open]->parts[NODE_CALL_SITE]));
    }
    while (open-- > 0) {
        write_name(output, nodes[open]->parts[NODE_FUNCTION]);
        pickler_opcode(output, PICKLE_TUPLE);
        nodes[open]->number = pickler_remember(output);
    }
}

static bool check_memory(const struct table_writer *writer, struct error *error)
{
    if (writer->failed || writer->map.failed || writer->strings.failed || writer->records.failed)
        return error_no_memory(error);
    return true;
}

bool table_writer_add(struct table_writer *writer, int64_t handle, struct bytes operation,
                      const struct stack_frame *frames, size_t count, struct error *error)
{
    static const struct stack_frame nowhere;
    if (count > STACK_FRAMES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a stack has %zu frames; the limit is %d",
                         count, STACK_FRAMES_MAX);
    struct interned_part *entry =
        intern(writer, (struct interned_part){.kind = PART_HANDLE, .values = {handle}});
    if (entry && entry->number != UNWRITTEN)
        return error_set(error, STATUS_ALREADY_EXISTS, "handle %" PRId64 " is already in the table",
                         handle);
    struct interned_part **nodes = entry ? calloc(count + 1, sizeof(struct interned_part *)) : NULL;
    if (!nodes)
        return error_no_memory(error);

    intern_nodes(writer, frames, count, nodes);
    struct interned_part *range = intern_range(writer, count ? &frames[count - 1] : &nowhere);
    struct interned_part *name = intern_text(writer, PART_NAME, operation);
    if (!writer->failed) {
        entry->number = 0;
        pickler_opcode(&writer->map, PICKLE_MARK);
        pickler_integer(&writer->map, handle);
        pickler_integer(&writer->map, tag_of(writer, range));
        write_name(&writer->map, name);
        write_nodes(writer, nodes);
        pickler_opcode(&writer->map, PICKLE_TUPLE);
    }
    free(nodes);
    return check_memory(writer, error);
}

bool table_writer_finish(struct table_writer *writer, struct bytes *handle_map,
                         struct bytes *source_ranges, struct error *error)
{
    pickler_opcode(&writer->map, PICKLE_TUPLE);
    pickler_opcode(&writer->map, PICKLE_STOP);
    *handle_map = pickler_bytes(&writer->map);

    struct pickler *ranges = &writer->strings;
    pickler_opcode(ranges, PICKLE_TUPLE);
    pickler_opcode(ranges, PICKLE_MARK);
    pickler_append(ranges, pickler_bytes(&writer->records));
    pickler_opcode(ranges, PICKLE_TUPLE);
    pickler_opcode(ranges, PICKLE_TUPLE3);
    pickler_opcode(ranges, PICKLE_STOP);
    *source_ranges = pickler_bytes(ranges);
    return check_memory(writer, error);
}

struct table_writer *table_writer_new(void)
{
    static const uint8_t header[] = {PICKLE_PROTO, PICKLE_PROTOCOL};
    struct table_writer *writer = calloc(1, sizeof(*writer));
    if (!writer)
        return NULL;
    pickler_append(&writer->map, (struct bytes){header, sizeof(header)});
    pickler_opcode(&writer->map, PICKLE_MARK);
    pickler_append(&writer->strings, (struct bytes){header, sizeof(header)});
    pickler_string(&writer->strings, bytes_of_string(STRING_TABLE_FORMAT));
    pickler_opcode(&writer->strings, PICKLE_MARK);
    return writer;
}

void table_writer_free(struct table_writer *writer)
{
    if (!writer)
        return;
    tdestroy(writer->parts, free);
    free(writer->map.data);
    free(writer->strings.data);
    free(writer->records.data);
    free(writer);
}
