#include "client/cli/output.h"

#include "common/dtype.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

bool print_json(json_t *value, struct error *error)
{
    if (!value)
        return error_no_memory(error);

    size_t style = isatty(STDOUT_FILENO) ? JSON_INDENT(2) : 0;
    bool is_printed =
        json_print(stdout, value, style | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) &&
        putchar('\n') != EOF;
    if (!is_printed)
        error_set_errno(error, errno, "cannot write to standard output");
    json_decref(value);
    return is_printed;
}

void print_line(FILE *stream, const char *format, ...)
{
    char *line = NULL;
    va_list arguments;
    va_start(arguments, format);
    int size = vasprintf(&line, format, arguments);
    va_end(arguments);

    text_print_escaped(stream, bytes_of_string(size < 0 ? "(out of memory)" : line));
    fputc('\n', stream);
    if (size >= 0)
        free(line);
}

void print_lines(FILE *stream, const char *text)
{
    while (*text) {
        size_t size = strcspn(text, "\n");
        text_print_escaped(stream, (struct bytes){(const uint8_t *)text, size});
        fputc('\n', stream);
        text += size + (text[size] == '\n');
    }
}

struct short_text member_size(const json_t *object, const char *key)
{
    return text_of_size((uint64_t)MAX(member_integer(object, key), 0));
}

struct short_text member_duration(const json_t *object, const char *key)
{
    double nanoseconds = MAX(member_number(object, key) * SECOND, 0);
    return text_of_duration((int64_t)MIN(nanoseconds, (double)DURATION_MAX));
}

struct tensor_meta_text member_meta(const json_t *object)
{
    const struct dtype *type = dtype_by_name(member_text(object, "dtype"));
    const json_t *shape = json_object_get(object, "shape");
    struct tensor_meta meta = {.dtype = type ? type->id : DTYPE_NONE,
                               .dead = member_is_true(object, "dead")};
    for (; meta.rank < MIN(json_array_size(shape), TENSOR_DIMS_MAX); meta.rank++)
        meta.dims[meta.rank] = (uint64_t)json_integer_value(json_array_get(shape, meta.rank));
    return tensor_meta_text(&meta);
}
