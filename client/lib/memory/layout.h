/* Where an operation's bytes are: a list of segments, each either in a shared block, which the
 * daemon uses in place, or in the stage, one block that stands in for all other memory. GPU memory
 * that is not staged has an exported region as its block, or until then the memory's `on_gpu`.
 * Unless it says otherwise, each function needs the client's lock. */
#pragma once

#include "client/lib/memory/memory.h"
#include "common/arena.h"
#include "proto/tensor.pb-c.h"

struct segment {
    struct tensord_range range; /* with a true count; no base for space that is only in the stage */
    tensord_block *block;       /* NULL: staged */
    struct gpu *gpu;            /* NULL: the range is in the host's memory */
    uint64_t stage_offset;      /* rises through the list */
    bool owns_indexes;
};

/* All zeros is an empty layout. It cannot be moved. */
struct layout {
    struct segment *segments;
    size_t count;
    size_t capacity;
    uint64_t bytes;
    uint64_t stage_bytes;
    bool has_shared; /* memory that the caller can see, and the daemon uses in place */
    bool has_copies;
    bool stages_gpu;
    bool leaves_gpu;  /* some GPU memory is not staged, */
    bool is_exported; /* and the daemon has all of that */
    tensord_block *stage;
    struct segment first;
};

enum placement {
    PLACE_STAGED,
    PLACE_SHARED,      /* or fail */
    PLACE_DESTINATION, /* in place if it is shared, and otherwise staged */

    /* Added to any of those. GPU memory then counts as shared. */
    PLACE_MAY_BE_GPU = 1 << 2,
};

/* Adds the caller's memory: `ranges` if that is not NULL, and otherwise `bytes` at `data`. */
bool layout_add(struct layout *layout, struct memory *memory, const void *data, uint64_t bytes,
                const struct tensord_range *ranges, size_t count, enum placement placement,
                struct error *error);

/* Fails if the ranges that were added hold other than the tensor's bytes. */
bool layout_check_size(uint64_t added, uint64_t bytes, struct error *error);

/* Adds space in the stage, at a multiple of `alignment`. For a publish it holds zeros. */
bool layout_add_space(struct layout *layout, uint64_t bytes, size_t alignment, struct error *error);

struct region *layout_region(const struct layout *layout, size_t position);

/* Why a limit refused one of its regions, or NULL. Such memory must not be touched. */
const tensord_error *layout_refusal(const struct layout *layout);

/* These two give messages that live in `arena`, and point to the caller's index lists. */
bool layout_to_proto(const struct layout *layout, struct arena *arena, Pb__Range ***messages,
                     size_t *count, struct error *error);
bool selection_to_proto(const struct tensord_range *ranges, size_t range_count, struct arena *arena,
                        Pb__Range ***messages, size_t *count, uint64_t *bytes, struct error *error);

/* Leaves it empty. */
void layout_release(struct layout *layout);

/* The rest need no lock. */

static inline uint64_t segment_bytes(const struct segment *segment)
{
    return segment->range.count * segment->range.length;
}

/* Whether the daemon can use all of it. */
static inline bool layout_is_reachable(const struct layout *layout)
{
    return !layout->leaves_gpu || layout->is_exported;
}

/* Where a segment's bytes are once they have been staged. */
static inline struct tensord_range layout_shared_range(const struct layout *layout,
                                                       const struct segment *segment)
{
    return segment->block ? segment->range
                          : (struct tensord_range){layout->stage->data, segment->stage_offset,
                                                   segment_bytes(segment), .count = 1};
}

/* Fills the stage from the caller's memory, but for what is in GPUs. */
void layout_copy_in(const struct layout *layout);

/* The same between two offsets of the stage, on this thread, and leaves the bytes in its cache. */
void layout_copy_part_in(const struct layout *layout, uint64_t start, uint64_t end);

/* Gives the caller the staged part of the first `bytes`. */
void layout_copy_out(const struct layout *layout, uint64_t bytes);

/* XXH3 of the bytes that the daemon will read. */
uint64_t layout_checksum(const struct layout *layout);
