#include "common/tensor.h"

#include "common/dtype.h"
#include "common/text.h"

#include <inttypes.h>

/* The fast path of every request's name check, a word at a time. */
static bool is_plain_ascii(struct bytes text)
{
    const uint64_t ones = UINT64_MAX / 0xFF;
    uint64_t seen = 0; /* a byte's top bit ends up set if it is 0 or above 127 */
    size_t at = 0;
    /* The last word overlaps the one before it. */
    for (uint64_t word; text.size >= sizeof(word) && at < text.size; at += sizeof(word)) {
        memcpy(&word, text.data + MIN(at, text.size - sizeof(word)), sizeof(word));
        seen |= word | (word - ones);
    }
    for (; at < text.size; at++)
        seen |= text.data[at] | (uint8_t)(text.data[at] - 1);
    return (seen & ones << 7) == 0;
}

static bool check_text(const char *what, struct bytes text, size_t least, size_t most,
                       struct error *error)
{
    if (text.size < least)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the %s is empty", what);
    if (text.size > most)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the %s has %zu bytes; the limit is %zu",
                         what, text.size, most);
    if (is_plain_ascii(text))
        return true;
    if (memchr(text.data, 0, text.size))
        return error_set(error, STATUS_INVALID_ARGUMENT, "the %s contains a NUL byte", what);
    if (!utf8_is_valid(text))
        return error_set(error, STATUS_INVALID_ARGUMENT, "the %s is not valid UTF-8", what);
    return true;
}

bool tensor_key_check(const struct tensor_key *key, bool is_prefix, struct error *error)
{
    return check_text("namespace", key->space, 0, TENSOR_SPACE_MAX, error) &&
           check_text(is_prefix ? "prefix" : "name", key->name, !is_prefix, TENSOR_NAME_MAX, error);
}

bool tensor_meta_elements(const struct tensor_meta *meta, uint64_t *elements)
{
    bool overflowed = false;
    bool is_empty = false;
    uint64_t count = 1;
    for (size_t i = 0; i < meta->rank; i++) {
        if (meta->dims[i] > INT64_MAX)
            return false;
        is_empty |= meta->dims[i] == 0;
        overflowed |= __builtin_mul_overflow(count, meta->dims[i], &count);
    }
    *elements = count;
    return is_empty || (!overflowed && count <= INT64_MAX);
}

static bool size_from_shape(const struct tensor_meta *meta, uint64_t *bytes, struct error *error)
{
    const struct dtype *type = dtype_by_id(meta->dtype);
    if (!type)
        return error_set(error, STATUS_INVALID_ARGUMENT, "unknown dtype %" PRIu32, meta->dtype);
    uint64_t elements;
    uint64_t bits;
    if (!tensor_meta_elements(meta, &elements) ||
        __builtin_mul_overflow(elements, type->bits, &bits))
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is too large",
                         tensor_meta_text(meta).text);
    *bytes = meta->dead ? 0 : type->bits ? bits / 8 + (bits % 8 != 0) : meta->bytes;
    return true;
}

bool tensor_meta_init(struct tensor_meta *meta, uint32_t dtype, const uint64_t *dims, size_t rank,
                      uint64_t serialised_bytes, struct error *error)
{
    if (rank > TENSOR_DIMS_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the shape has %zu dimensions; the limit is %d", rank, TENSOR_DIMS_MAX);
    meta->dtype = dtype;
    meta->dead = false;
    meta->rank = (uint8_t)rank;
    meta->bytes = serialised_bytes;
    for (size_t i = 0; i < rank; i++)
        meta->dims[i] = dims[i];
    return size_from_shape(meta, &meta->bytes, error);
}

bool tensor_meta_check(const struct tensor_meta *meta, struct error *error)
{
    uint64_t bytes = 0;
    if (!size_from_shape(meta, &bytes, error))
        return false;
    if (bytes != meta->bytes)
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s has %" PRIu64 " bytes, not %" PRIu64,
                         tensor_meta_text(meta).text, bytes, meta->bytes);
    return true;
}

bool tensor_meta_equal(const struct tensor_meta *a, const struct tensor_meta *b)
{
    return a->dtype == b->dtype && a->dead == b->dead && a->rank == b->rank &&
           a->bytes == b->bytes && memcmp(a->dims, b->dims, a->rank * sizeof(a->dims[0])) == 0;
}

struct tensor_meta_text tensor_meta_text(const struct tensor_meta *meta)
{
    struct tensor_meta_text result = {"dead"};
    if (meta->dead)
        return result;
    const struct dtype *type = dtype_by_id(meta->dtype);
    char *end = stpcpy(stpcpy(result.text, type ? type->name : "unknown"), "[");
    for (size_t i = 0; i < meta->rank; i++)
        end += sprintf(end, "%s%" PRIu64, i ? "," : "", meta->dims[i]);
    stpcpy(end, "]");
    return result;
}
