#include "client/lib/tensor/slice.h"

#include "client/lib/base/api.h"
#include "common/ranges.h"
#include "common/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

/* A slice as nested loops around one piece. All is in bits, for types narrower than a byte. */
struct loops {
    uint64_t start;
    uint64_t length;
    size_t depth;
    struct loop {
        uint64_t count;
        uint64_t stride;
    } loops[TENSOR_DIMS_MAX]; /* innermost first */
};

/* A dimension joins the piece, or the loop inside it, wherever that leaves no gap. */
static void find_loops(const struct tensord_tensor *tensor, unsigned bits, const uint64_t *starts,
                       const uint64_t *extents, struct loops *loops)
{
    uint64_t stride = bits;
    loops->start = loops->depth = 0;
    loops->length = bits;
    for (size_t i = tensor->rank; i--; stride *= tensor->dims[i]) {
        struct loop *inner = loops->depth ? &loops->loops[loops->depth - 1] : NULL;
        loops->start += starts[i] * stride;
        if (!inner && loops->length == stride)
            loops->length *= extents[i];
        else if (inner && inner->count * inner->stride == stride)
            inner->count *= extents[i];
        else if (extents[i] != 1)
            loops->loops[loops->depth++] = (struct loop){extents[i], stride};
    }
}

bool range_array_append(struct range_array *ranges, struct tensord_range range, struct error *error)
{
    if (ranges->count == RANGE_LIST_RANGES_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the slices take more than %u ranges: slice fewer dimensions at once",
                         RANGE_LIST_RANGES_MAX);
    if (!array_reserve(&ranges->items, &ranges->capacity, ranges->count + 1, sizeof(range), error))
        return false;
    ranges->items[ranges->count++] = range;
    return true;
}

/* The innermost loop is each range's stride, and the others are unrolled. */
static bool unroll(const struct loops *loops, uint64_t offset, struct range_array *ranges,
                   uint64_t *bytes, struct error *error)
{
    uint64_t all_bits = loops->start | loops->length;
    uint64_t count = 1;
    for (size_t i = 0; i < loops->depth; i++) {
        all_bits |= loops->loops[i].stride;
        count *= i ? loops->loops[i].count : 1;
    }
    if (all_bits % 8)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the slice would split a byte");
    struct loop first = loops->depth ? loops->loops[0] : (struct loop){1, 0};
    *bytes = count * first.count * (loops->length / 8);
    for (uint64_t n = 0; n < count; n++) {
        uint64_t start = loops->start;
        for (uint64_t i = 1, rest = n; i < loops->depth; rest /= loops->loops[i++].count)
            start += rest % loops->loops[i].count * loops->loops[i].stride;
        struct tensord_range range = {NULL,        offset + start / 8, loops->length / 8,
                                      first.count, first.stride / 8,   NULL};
        if (!range_array_append(ranges, range, error))
            return false;
    }
    return true;
}

bool slice_box(const struct tensord_tensor *tensor, const struct tensord_slice *slices,
               size_t count, struct box *box, struct error *error)
{
    uint64_t seen = 0;
    for (size_t i = 0; i < tensor->rank; i++) {
        box->starts[i] = 0;
        box->extents[i] = tensor->dims[i];
    }
    for (size_t i = 0; i < count; i++) {
        struct tensord_slice slice = slices[i];
        if (slice.dim >= tensor->rank)
            return error_set(error, STATUS_OUT_OF_RANGE,
                             "a tensor of rank %" PRIu32 " has no dimension %" PRIu64, tensor->rank,
                             slice.dim);
        if (seen & UINT64_C(1) << slice.dim)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "dimension %" PRIu64 " is sliced twice", slice.dim);
        if (slice.start > slice.stop || slice.stop > tensor->dims[slice.dim])
            return error_set(error, STATUS_OUT_OF_RANGE,
                             "%" PRIu64 ":%" PRIu64 " is not within dimension %" PRIu64
                             ", of size %" PRIu64,
                             slice.start, slice.stop, slice.dim, tensor->dims[slice.dim]);
        seen |= UINT64_C(1) << slice.dim;
        box->starts[slice.dim] = slice.start;
        box->extents[slice.dim] = slice.stop - slice.start;
    }
    return true;
}

bool box_select(const struct tensord_tensor *tensor, const struct box *box,
                struct range_array *ranges, uint64_t *bytes, struct error *error)
{
    bool is_whole = true;
    bool is_empty = false;
    for (size_t i = 0; i < tensor->rank; i++) {
        is_whole &= box->extents[i] == tensor->dims[i];
        is_empty |= box->extents[i] == 0;
    }
    *bytes = is_whole ? tensor->bytes : 0;
    if (is_whole)
        return !*bytes ||
               range_array_append(
                   ranges, (struct tensord_range){NULL, tensor->offset, *bytes, 1, 0, NULL}, error);
    unsigned bits = tensord_dtype_bits(tensor->dtype);
    if (!bits)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a %s tensor cannot be sliced",
                         tensord_dtype_name(tensor->dtype));
    if (is_empty)
        return true;
    struct loops loops;
    find_loops(tensor, bits, box->starts, box->extents, &loops);
    return unroll(&loops, tensor->offset, ranges, bytes, error);
}

tensord_status tensord_slice_ranges(uint32_t dtype, const uint64_t *dims, size_t rank,
                                    const struct tensord_slice *slices, size_t slice_count,
                                    void *base, struct tensord_range **ranges_out,
                                    size_t *range_count, tensord_error **error_out)
{
    struct range_array ranges = {0};
    struct tensor_meta meta;
    struct error error;
    uint64_t bytes;
    *ranges_out = NULL;
    *range_count = 0;
    struct box box;
    if (!tensor_meta_init(&meta, dtype, dims, rank, 0, &error))
        return api_fail(&error, error_out);
    struct tensord_tensor tensor = {NULL, dtype, meta.rank, dims, meta.bytes, NULL, 0};
    /* Even an empty list has an address, because a selection of NULL means everything. */
    if (!array_reserve(&ranges.items, &ranges.capacity, 1, sizeof(*ranges.items), &error) ||
        !slice_box(&tensor, slices, slice_count, &box, &error) ||
        !box_select(&tensor, &box, &ranges, &bytes, &error)) {
        free(ranges.items);
        return api_fail(&error, error_out);
    }
    for (size_t i = 0; i < ranges.count; i++)
        ranges.items[i].base = base;
    *ranges_out = ranges.items;
    *range_count = ranges.count;
    return TENSORD_OK;
}
