/* Arithmetic on callers' ranges: how far they reach, whether they overlap, and their bytes as one
 * run. Any thread, with no lock. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"

/* The addresses that a range's pieces lie between. */
struct span {
    const struct tensord_range *range;
    uintptr_t low;
    uintptr_t high;
    uint64_t bytes;
};

/* Also gives the range a true count, and makes pieces that touch into one. */
bool span_of(struct tensord_range *range, struct span *span, struct error *error);

/* Transfers write their pieces in any order, so a byte that is named twice could end up as either.
 */
bool ranges_check_apart(const struct tensord_range *ranges, size_t count, struct error *error);

/* The rest take ranges with true counts. */

static inline uint64_t range_offset(const struct tensord_range *range, uint64_t number)
{
    return range->offset + range->stride * (range->indexes ? range->indexes[number] : number);
}

static inline uint8_t *range_piece(const struct tensord_range *range, uint64_t number)
{
    return (uint8_t *)range->base + range_offset(range, number);
}

/* A place in the bytes of a list, which has no empty range. Start it at the first range. */
struct range_cursor {
    const struct tensord_range *range;
    uint64_t passed; /* bytes of that range */
};

/* Passes at most `limit` bytes, which must be there, and gives them as one range. */
struct tensord_range range_cursor_take(struct range_cursor *cursor, uint64_t limit);

void range_cursor_copy(struct range_cursor *to, struct range_cursor *from, uint64_t bytes);
bool range_cursor_equal(struct range_cursor *first, struct range_cursor *second, uint64_t bytes);
