#include "client/lib/memory/spans.h"

#include "client/lib/base/api.h"
#include "common/ranges.h"

#include <inttypes.h>
#include <stdlib.h>

bool span_of(struct tensord_range *range, struct span *span, struct error *error)
{
    uint64_t bytes;
    uint64_t end;
    if (!range->indexes)
        range->count = MAX(range->count, 1);
    if (__builtin_mul_overflow(range->count, range->length, &bytes) || bytes > INT64_MAX)
        return error_set(error, STATUS_OUT_OF_RANGE, "a range's size overflows");
    if (!range->indexes && range->stride == range->length) {
        range->length = bytes;
        range->count = 1;
    }
    if (range->count > RANGE_LIST_PIECES_MAX && range->indexes)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "an index list may have at most %u entries", RANGE_LIST_PIECES_MAX);
    uint64_t first = range->indexes && range->count ? UINT32_MAX : 0;
    uint64_t last = range->indexes ? 0 : range->count - 1;
    for (uint64_t i = 0; range->indexes && i < range->count; i++) {
        first = MIN(first, range->indexes[i]);
        last = MAX(last, range->indexes[i]);
    }
    if (__builtin_mul_overflow(last, range->stride, &end) ||
        __builtin_add_overflow(end, range->offset, &end) ||
        __builtin_add_overflow(end, range->length, &end) || end > INT64_MAX)
        return error_set(error, STATUS_OUT_OF_RANGE, "a range's offsets overflow");
    uintptr_t base = (uintptr_t)range->base;
    *span = (struct span){range, base + range->offset + first * range->stride, base + end, bytes};
    return true;
}

struct interval {
    uintptr_t start;
    uintptr_t end;
};

static int compare_intervals(const void *a, const void *b)
{
    uintptr_t first = ((const struct interval *)a)->start;
    uintptr_t second = ((const struct interval *)b)->start;
    return (first > second) - (first < second);
}

static int compare_spans(const void *a, const void *b)
{
    uintptr_t first = ((const struct span *)a)->low;
    uintptr_t second = ((const struct span *)b)->low;
    return (first > second) - (first < second);
}

static bool intervals_are_apart(struct interval *intervals, size_t count)
{
    qsort(intervals, count, sizeof(*intervals), compare_intervals);
    for (size_t i = 1; i < count; i++)
        if (intervals[i].start < intervals[i - 1].end)
            return false;
    return true;
}

static bool check_indexes(const struct span *span, struct error *error)
{
    const struct tensord_range *range = span->range;
    uint64_t first = (span->low - (uintptr_t)range->base - range->offset) / range->stride;
    uint8_t *seen = calloc((span->high - span->low) / range->stride / NBBY + 1, 1);
    if (!seen)
        return error_no_memory(error);
    uint64_t i = 0;
    for (; i < range->count && isclr(seen, range->indexes[i] - first); i++)
        setbit(seen, range->indexes[i] - first);
    free(seen);
    return i == range->count ||
           error_set(error, STATUS_INVALID_ARGUMENT, "the destination has index %" PRIu32 " twice",
                     range->indexes[i]);
}

/* The buffers of a paged cache share one index list, which `before` may have had checked. */
static bool check_alone(const struct span *span, const struct tensord_range *before,
                        struct error *error)
{
    const struct tensord_range *range = span->range;
    if (range->count < 2)
        return true;
    if (range->stride < range->length)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the destination's pieces overlap: they have %" PRIu64
                         " bytes and a stride of %" PRIu64,
                         range->length, range->stride);
    return !range->indexes ||
           (before && before->indexes == range->indexes && before->count == range->count) ||
           check_indexes(span, error);
}

/* Ranges with one stride, such as columns of a matrix, are apart if they are so within a stride. */
static bool are_apart_within_stride(const struct span *spans, size_t count,
                                    struct interval *intervals)
{
    uint64_t stride = spans->range->stride;
    for (size_t i = 0; i < count; i++) {
        if (!stride || spans[i].range->stride != stride)
            return false;
        uintptr_t start = (spans[i].low - spans->low) % stride;
        intervals[i] = (struct interval){start, start + spans[i].range->length};
        if (intervals[i].end > stride)
            return false;
    }
    return intervals_are_apart(intervals, count);
}

/* For ranges whose spans meet, and whose pieces may yet lie between each other's. */
static bool check_interleaved(const struct span *spans, size_t count, struct error *error)
{
    struct interval *intervals = calloc(count, sizeof(*intervals));
    bool is_apart = intervals && are_apart_within_stride(spans, count, intervals);
    free(intervals);
    if (is_apart)
        return true;

    uint64_t pieces = 0;
    for (size_t i = 0; i < count && pieces <= RANGE_LIST_PIECES_MAX; i++)
        pieces += spans[i].range->count;
    if (pieces > RANGE_LIST_PIECES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the destination's ranges overlap, or interleave in more than %u pieces",
                         RANGE_LIST_PIECES_MAX);
    struct interval *next = intervals = calloc(pieces, sizeof(*intervals));
    if (!intervals)
        return error_no_memory(error);
    for (const struct span *span = spans; span < spans + count; span++) {
        const struct tensord_range *range = span->range;
        for (uint64_t i = 0; i < range->count; i++) {
            uintptr_t start = (uintptr_t)range->base + range->offset +
                              range->stride * (range->indexes ? range->indexes[i] : i);
            *next++ = (struct interval){start, start + range->length};
        }
    }
    is_apart = intervals_are_apart(intervals, pieces);
    free(intervals);
    return is_apart ||
           error_set(error, STATUS_INVALID_ARGUMENT, "two parts of the destination overlap");
}

static bool check_spans(struct span *spans, size_t count, struct error *error)
{
    qsort(spans, count, sizeof(*spans), compare_spans);
    for (size_t first = 0, next; first < count; first = next) {
        uintptr_t high = spans[first].high;
        for (next = first + 1; next < count && spans[next].low < high; next++)
            high = MAX(high, spans[next].high);
        if (next - first > 1 && !check_interleaved(spans + first, next - first, error))
            return false;
    }
    return true;
}

bool ranges_check_apart(const struct tensord_range *ranges, size_t count, struct error *error)
{
    struct tensord_range *copies = reallocarray(NULL, count + 1, sizeof(*copies));
    struct span *spans = reallocarray(NULL, count + 1, sizeof(*spans));
    bool ok = (copies && spans) || error_no_memory(error);
    size_t kept = 0;
    for (size_t i = 0; ok && i < count; i++) {
        copies[kept] = ranges[i];
        ok = span_of(&copies[kept], &spans[kept], error);
        if (ok && spans[kept].bytes) {
            ok = check_alone(&spans[kept], kept ? &copies[kept - 1] : NULL, error);
            kept++;
        }
    }
    ok = ok && check_spans(spans, kept, error);
    free(copies);
    free(spans);
    return ok;
}

tensord_status tensord_ranges_apart(const struct tensord_range *ranges, size_t count,
                                    tensord_error **error_out)
{
    struct error error;
    return ranges_check_apart(ranges, count, &error) ? TENSORD_OK : api_fail(&error, error_out);
}

static void pass(struct range_cursor *cursor, uint64_t bytes)
{
    cursor->passed += bytes;
    if (cursor->passed == cursor->range->count * cursor->range->length)
        *cursor = (struct range_cursor){cursor->range + 1, 0};
}

/* What is left of the present piece. */
static struct tensord_range rest_of_piece(const struct range_cursor *cursor)
{
    const struct tensord_range *range = cursor->range;
    uint64_t inside = cursor->passed % range->length;
    return (struct tensord_range){range->base,
                                  range_offset(range, cursor->passed / range->length) + inside,
                                  range->length - inside, .count = 1};
}

struct tensord_range range_cursor_take(struct range_cursor *cursor, uint64_t limit)
{
    struct tensord_range taken = *cursor->range;
    uint64_t number = cursor->passed / taken.length;
    if (cursor->passed % taken.length || limit < taken.length) {
        taken = rest_of_piece(cursor);
        taken.length = MIN(taken.length, limit);
    } else {
        taken.count = MIN(taken.count - number, limit / taken.length);
        if (taken.indexes)
            taken.indexes += number;
        else
            taken.offset += number * taken.stride;
    }
    pass(cursor, taken.count * taken.length);
    return taken;
}

static bool walk_together(struct range_cursor *first, struct range_cursor *second, uint64_t bytes,
                          bool copies)
{
    while (bytes) {
        struct tensord_range one = rest_of_piece(first);
        struct tensord_range other = rest_of_piece(second);
        uint64_t size = MIN(bytes, MIN(one.length, other.length));
        if (copies)
            memcpy(range_piece(&one, 0), range_piece(&other, 0), size);
        else if (memcmp(range_piece(&one, 0), range_piece(&other, 0), size) != 0)
            return false;
        pass(first, size);
        pass(second, size);
        bytes -= size;
    }
    return true;
}

void range_cursor_copy(struct range_cursor *to, struct range_cursor *from, uint64_t bytes)
{
    walk_together(to, from, bytes, true);
}

bool range_cursor_equal(struct range_cursor *first, struct range_cursor *second, uint64_t bytes)
{
    return walk_together(first, second, bytes, false);
}
