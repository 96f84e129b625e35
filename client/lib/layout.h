/* Where an operation's bytes are: a list of segments, each either in a shared block, which the
 * daemon uses in place, or in the stage, one block that stands in for all other memory.
 * Unless it says otherwise, each function needs the client's lock. */
#pragma once

#include "client/lib/pool.h"
#include "common/arena.h"
#include "proto/tensor.pb-c.h"

struct segment {
    struct tensord_range range; /* with a true count; no base for space that is only in the stage */
    tensord_block *block;       /* NULL: staged */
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
    bool has_shared;
    bool has_copies;
    tensord_block *stage;
    struct segment first;
};

enum placement {
    PLACE_STAGED,
    PLACE_SHARED,      /* or fail */
    PLACE_DESTINATION, /* in place if it is shared, and otherwise staged */
};

/* Adds the caller's memory: `ranges` if that is not NULL, and otherwise `bytes` at `data`. */
bool layout_add(struct layout *layout, tensord_client *client, const void *data, uint64_t bytes,
                const struct tensord_range *ranges, size_t count, enum placement placement,
                struct error *error);

/* Adds space in the stage, at a multiple of `alignment`. For a publish it holds zeros. */
bool layout_add_space(struct layout *layout, uint64_t bytes, size_t alignment, struct error *error);

/* Gets the stage, once all is added. It may let go of the lock. */
bool layout_allocate(struct layout *layout, tensord_client *client, struct error *error);

/* Attaches the regions to the present connection. */
bool layout_announce(const struct layout *layout, struct error *error);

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

static inline uint8_t *segment_piece(const struct segment *segment, uint64_t number)
{
    const struct tensord_range *range = &segment->range;
    return (uint8_t *)range->base + range->offset +
           range->stride * (range->indexes ? range->indexes[number] : number);
}

/* Fills the stage from the caller's memory. */
void layout_copy_in(const struct layout *layout);

/* Gives the caller the staged part of the first `bytes`. */
void layout_copy_out(const struct layout *layout, uint64_t bytes);

/* XXH3 of the bytes that the daemon will read. */
uint64_t layout_checksum(const struct layout *layout);
