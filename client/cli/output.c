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

    /* JSON leaves C1 controls and direction overrides as they are, which a terminal would obey. */
    size_t style = isatty(STDOUT_FILENO) ? JSON_INDENT(2) | JSON_ENSURE_ASCII : 0;
    bool printed =
        json_dumpf(value, stdout, style | JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) == 0 &&
        putchar('\n') != EOF;
    if (!printed)
        error_set_errno(error, errno, "cannot write to standard output");
    json_decref(value);
    return printed;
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

const char *member_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

double member_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

long long member_integer(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

json_t *json_of_shape(const struct tensor_meta *meta)
{
    json_t *shape = json_array();
    for (size_t i = 0; i < meta->rank; i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)meta->dims[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return shape;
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
                               .dead = json_is_true(json_object_get(object, "dead"))};
    for (; meta.rank < MIN(json_array_size(shape), TENSOR_DIMS_MAX); meta.rank++)
        meta.dims[meta.rank] = (uint64_t)json_integer_value(json_array_get(shape, meta.rank));
    return tensor_meta_text(&meta);
}
