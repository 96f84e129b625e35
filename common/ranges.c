#include "common/ranges.h"

#include <inttypes.h>
#include <stdlib.h>

static bool too_many_pieces(struct error *error)
{
    return error_set(error, STATUS_INVALID_ARGUMENT, "a range list may have at most %u pieces",
                     RANGE_LIST_PIECES_MAX);
}

static struct range_list *allocate(size_t ranges, size_t indexes, struct error *error)
{
    struct range_list *list =
        malloc(sizeof(*list) + ranges * sizeof(struct range) + indexes * sizeof(uint32_t));
    if (!list) {
        error_no_memory(error);
        return NULL;
    }
    *list = (struct range_list){.spare_indexes = (uint32_t *)(list->ranges + ranges)};
    return list;
}

struct range_list *range_list_new(size_t ranges, size_t indexes, struct error *error)
{
    if (ranges > RANGE_LIST_RANGES_MAX) {
        error_set(error, STATUS_INVALID_ARGUMENT,
                  "the list has %zu ranges and the limit is %u: use strides or index lists", ranges,
                  RANGE_LIST_RANGES_MAX);
        return NULL;
    }
    if (indexes > RANGE_LIST_PIECES_MAX) {
        too_many_pieces(error);
        return NULL;
    }
    return allocate(ranges, indexes, error);
}

static bool find_end(const struct range *range, uint64_t *end)
{
    uint64_t highest = range->indexes ? 0 : range->count - 1;
    for (uint64_t i = 0; range->indexes && i < range->count; i++)
        highest = MAX(highest, range->indexes[i]);
    return !__builtin_mul_overflow(highest, range->stride, end) &&
           !__builtin_add_overflow(*end, range->offset, end) &&
           !__builtin_add_overflow(*end, range->length, end);
}

bool range_list_add(struct range_list *list, const struct range *range, uint64_t limit,
                    struct error *error)
{
    if (range->count == 0 || range->length == 0)
        return true;
    struct range added = *range;
    uint64_t bytes;
    uint64_t total;
    if (__builtin_mul_overflow(range->count, range->length, &bytes) ||
        __builtin_add_overflow(list->bytes, bytes, &total) || total > INT64_MAX ||
        !find_end(range, &added.end))
        return error_set(error, STATUS_OUT_OF_RANGE, "a range's offsets overflow");
    if (added.end > limit)
        return error_set(error, STATUS_OUT_OF_RANGE,
                         "a range ends at byte %" PRIu64 ", past the end at %" PRIu64, added.end,
                         limit);
    if (!added.indexes && added.stride == added.length) {
        added.length = bytes;
        added.count = 1;
    }
    if (added.count > RANGE_LIST_PIECES_MAX - list->pieces)
        return too_many_pieces(error);

    if (added.indexes) {
        added.indexes = memcpy(list->spare_indexes, range->indexes, added.count * sizeof(uint32_t));
        list->spare_indexes += added.count;
    }
    added.start = list->bytes;
    list->ranges[list->count++] = added;
    list->bytes = total;
    list->pieces += added.count;
    list->end = MAX(list->end, added.end);
    return true;
}

struct range_list *range_list_copy(const struct range_list *list, struct error *error)
{
    size_t indexes = 0;
    for (size_t i = 0; i < list->count; i++)
        indexes += list->ranges[i].indexes ? list->ranges[i].count : 0;
    struct range_list *copy = range_list_new(list->count, indexes, error);
    for (size_t i = 0; copy && i < list->count; i++)
        range_list_add(copy, &list->ranges[i], UINT64_MAX, error);
    return copy;
}

static bool holds(const struct range_list *list, size_t at, uint64_t position)
{
    return at < list->count && list->ranges[at].start <= position &&
           (at + 1 == list->count || position < list->ranges[at + 1].start);
}

static size_t find_range(const struct range_list *list, size_t hint, uint64_t position)
{
    if (holds(list, hint, position))
        return hint;
    if (holds(list, hint + 1, position))
        return hint + 1;
    size_t low = 0;
    for (size_t high = list->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        if (list->ranges[middle].start <= position)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* The longest run from `position` that one range can describe: whole pieces, or part of one. */
static struct range run_at(const struct range_list *list, size_t *hint, uint64_t position,
                           uint64_t limit)
{
    *hint = find_range(list, *hint, position);
    struct range run = list->ranges[*hint];
    uint64_t skipped = (position - run.start) / run.length;
    uint64_t inside = (position - run.start) % run.length;
    if (run.indexes)
        run.indexes += skipped;
    else
        run.offset += skipped * run.stride;
    run.count = inside ? 0 : MIN(run.count - skipped, limit / run.length);
    if (run.count == 0) {
        run.offset += inside;
        run.length = MIN(run.length - inside, limit);
        run.count = 1;
    }
    return run;
}

struct range_list *range_list_slice(const struct range_list *list, uint64_t start, uint64_t bytes,
                                    struct error *error)
{
    size_t hint = 0;
    size_t ranges = 0;
    size_t indexes = 0;
    for (uint64_t done = 0; done < bytes; ranges++) {
        struct range run = run_at(list, &hint, start + done, bytes - done);
        indexes += run.indexes ? run.count : 0;
        done += run.count * run.length;
    }
    struct range_list *slice = allocate(ranges, indexes, error);
    while (slice && slice->bytes < bytes) {
        struct range run = run_at(list, &hint, start + slice->bytes, bytes - slice->bytes);
        range_list_add(slice, &run, UINT64_MAX, error);
        slice->is_on_gpu = list->is_on_gpu;
    }
    return slice;
}

static inline struct piece piece_at(const struct range_list *list, size_t *hint, uint64_t position,
                                    uint64_t limit)
{
    AUDIT(position < list->bytes);
    *hint = list->count == 1 ? 0 : find_range(list, *hint, position);
    const struct range *range = &list->ranges[*hint];
    uint64_t inside = position - range->start;
    uint64_t number = range->count == 1 ? 0 : quick_quotient(inside, range->length);
    inside -= number * range->length;
    uint64_t slot = range->indexes ? range->indexes[number] : number;
    return (struct piece){range->memory, range->offset + slot * range->stride + inside,
                          MIN(range->length - inside, limit)};
}

struct piece range_walk_at(struct range_walk *walk, uint64_t position, uint64_t limit)
{
    if (walk->selection) {
        struct piece chosen = piece_at(walk->selection, &walk->selection_hint, position, limit);
        position = chosen.offset;
        limit = chosen.length;
    }
    return piece_at(walk->layout, &walk->layout_hint, position, limit);
}
