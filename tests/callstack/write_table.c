/* write_table MAP RANGES: writes the stacks on stdin as a table's two pickles. The input is
 * [{"handle", "op", "frames": [{"class", "instance", "function", "file", "line", "text", "start",
 * "end"}, ...]}, ...]. */
#include "common/callstack/writer.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>

static struct bytes text_in(const json_t *object, const char *key)
{
    const json_t *string = json_object_get(object, key);
    return (struct bytes){(const uint8_t *)json_string_value(string), json_string_length(string)};
}

static int64_t number_in(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static bool add_stack(struct table_writer *writer, const json_t *stack, struct error *error)
{
    static struct stack_frame frames[STACK_FRAMES_MAX];
    const json_t *list = json_object_get(stack, "frames");
    size_t count = MIN(json_array_size(list), STACK_FRAMES_MAX);
    for (size_t i = 0; i < count; i++) {
        const json_t *frame = json_array_get(list, i);
        frames[i] = (struct stack_frame){.module_class = text_in(frame, "class"),
                                         .module_instance = text_in(frame, "instance"),
                                         .function = text_in(frame, "function"),
                                         .file = text_in(frame, "file"),
                                         .line = number_in(frame, "line"),
                                         .text = text_in(frame, "text"),
                                         .start = (size_t)number_in(frame, "start"),
                                         .end = (size_t)number_in(frame, "end")};
    }
    return table_writer_add(writer, number_in(stack, "handle"), text_in(stack, "op"), frames, count,
                            error);
}

static bool save(const char *path, struct bytes content, struct error *error)
{
    FILE *file = fopen(path, "wb");
    if (file)
        fwrite(content.data, 1, content.size, file);
    return (file && fclose(file) == 0) || error_set_errno(error, errno, "cannot write %s", path);
}

int main(int argc, char **argv)
{
    struct error error = {.message = "usage: write_table MAP RANGES <STACKS.json"};
    json_t *stacks = argc == 3 ? json_loadf(stdin, JSON_ALLOW_NUL, NULL) : NULL;
    struct table_writer *writer = table_writer_new();
    bool done = stacks && writer;
    for (size_t i = 0; done && i < json_array_size(stacks); i++)
        done = add_stack(writer, json_array_get(stacks, i), &error);
    struct bytes map;
    struct bytes ranges;
    done = done && table_writer_finish(writer, &map, &ranges, &error) &&
           save(argv[1], map, &error) && save(argv[2], ranges, &error);
    if (!done)
        fprintf(stderr, "write_table: %s\n", error.message);
    table_writer_free(writer);
    json_decref(stacks);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}
