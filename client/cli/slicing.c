#include "client/cli/slicing.h"

#include <inttypes.h>
#include <stdlib.h>

static void skip_spaces(const char **at)
{
    *at += strspn(*at, " \t\r\n");
}

/* Moves past `word` and the spaces around it, if it comes next. */
static bool take(const char **at, const char *word)
{
    skip_spaces(at);
    if (strncmp(*at, word, strlen(word)) != 0)
        return false;
    *at += strlen(word);
    skip_spaces(at);
    return true;
}

/* A number that is too large saturates, and is then outside any tensor. */
static bool take_number(const char **at, int64_t *number)
{
    char *end;
    *number = strtoll(*at, &end, 10);
    bool is_there = end != *at;
    *at = end;
    return is_there;
}

static bool take_span(const char **at, struct slicing *slicing)
{
    if (slicing->count == TENSOR_DIMS_MAX)
        return false;
    size_t i = slicing->count++;
    take_number(at, &slicing->spans[i].start);
    if (!take(at, ":"))
        return false;
    slicing->spans[i].has_stop = take_number(at, &slicing->spans[i].stop);
    return true;
}

bool slicing_parse(const char *text, struct slicing *slicing, struct error *error)
{
    *slicing = (struct slicing){.leading = SIZE_MAX};
    const char *at = text;
    const char *closer = take(&at, "[") ? "]" : "";
    bool is_valid = true;
    do {
        if (slicing->leading == SIZE_MAX && take(&at, "..."))
            slicing->leading = slicing->count;
        else
            is_valid = take_span(&at, slicing);
    } while (is_valid && take(&at, ","));
    return (is_valid && take(&at, closer) && *at == '\0') ||
           error_set(error, STATUS_INVALID_ARGUMENT,
                     "\"%.100s\" is not START:STOP for each dimension, such as 0:2,:,-4:", text);
}

static bool resolve_end(int64_t end, uint64_t dim, uint64_t size, uint64_t *position,
                        struct error *error)
{
    uint64_t distance = end < 0 ? -(uint64_t)end : (uint64_t)end;
    *position = end < 0 ? size - distance : distance;
    return distance <= size ||
           error_set(error, STATUS_OUT_OF_RANGE,
                     "%" PRId64 " is outside dimension %" PRIu64 ", which has %" PRIu64, end, dim,
                     size);
}

bool slicing_resolve(const struct slicing *slicing, const struct tensord_tensor *tensor,
                     struct tensord_slice *slices, struct error *error)
{
    if (slicing->count > tensor->rank)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the slice has %zu dimensions, and the tensor only %" PRIu32,
                         slicing->count, tensor->rank);
    for (size_t i = 0; i < slicing->count; i++) {
        struct tensord_slice *slice = &slices[i];
        slice->dim = i < slicing->leading ? i : i + tensor->rank - slicing->count;
        uint64_t size = slice->stop = tensor->dims[slice->dim];
        if (!resolve_end(slicing->spans[i].start, slice->dim, size, &slice->start, error) ||
            (slicing->spans[i].has_stop &&
             !resolve_end(slicing->spans[i].stop, slice->dim, size, &slice->stop, error)))
            return false;
        slice->stop = MAX(slice->start, slice->stop);
    }
    return true;
}
