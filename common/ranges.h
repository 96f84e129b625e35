/* Range lists. A list's pieces, one after another, make a stream of bytes.
 *
 * A publication's list says where its stream lies in memory. A reader's selection is a list over
 * that stream, and the reader's own list says where the selected bytes go. */
#pragma once

#include "common/error.h"

#define RANGE_LIST_RANGES_MAX (1U << 18)
#define RANGE_LIST_PIECES_MAX (1U << 24)

/* `count` pieces of `length` bytes. Piece i is at offset + stride * (indexes ? indexes[i] : i). */
struct range {
    void *memory; /* what the offsets are in: a struct memory in the daemon; NULL in a selection */
    uint64_t offset;
    uint64_t length;
    uint64_t count;
    uint64_t stride;
    const uint32_t *indexes;
    uint64_t start; /* where it begins in the stream; the list sets this */
    uint64_t end;   /* one past the highest offset that it touches; the list sets this */
};

/* One allocation, with its index lists: free() frees it. It never changes once it is in use. */
struct range_list {
    size_t count;
    uint64_t bytes;
    uint64_t pieces;
    uint64_t end;   /* the highest of the ranges' ends */
    bool is_on_gpu; /* the daemon's note that some memory may be a dma-buf; slices inherit it */
    uint32_t *spare_indexes;
    struct range ranges[];
};

/* An empty list with room for that many ranges and indexes. */
struct range_list *range_list_new(size_t ranges, size_t indexes, struct error *error);

/* Appends a copy of `range`, which must lie below offset `limit`. An empty range is left out. */
bool range_list_add(struct range_list *list, const struct range *range, uint64_t limit,
                    struct error *error);

struct range_list *range_list_copy(const struct range_list *list, struct error *error);

/* A list for `bytes` bytes of the stream from `start` on, which must lie in it and not be none. */
struct range_list *range_list_slice(const struct range_list *list, uint64_t start, uint64_t bytes,
                                    struct error *error);

/* The memory that the list itself takes. 0 for NULL. */
static inline size_t range_list_footprint(const struct range_list *list)
{
    return list ? (size_t)((const char *)list->spare_indexes - (const char *)list) : 0;
}

struct piece {
    void *memory;
    uint64_t offset;
    uint64_t length;
};

/* Finds the pieces of a stream, in any order, and fastest in rising order. Each thread needs its
 * own. Set the two lists and leave the rest zero. */
struct range_walk {
    const struct range_list *layout;
    const struct range_list *selection; /* NULL: the whole layout */
    size_t layout_hint;
    size_t selection_hint;
};

/* The contiguous bytes at `position`, at most `limit` of them. `position` must be in the stream. */
struct piece range_walk_at(struct range_walk *walk, uint64_t position, uint64_t limit);
