/* The tiles of one source that lie in a reader's destinations: where their rows are, and which of
 * their bytes must move after all. It does no I/O. Any thread. */
#pragma once

#include "client/lib/tensor/plan.h"
#include "client/lib/tensor/tile_codec.h"

struct patch_tile {
    const struct patch_piece *piece;
    uint64_t band;
    uint64_t strip;
    uint64_t number; /* among the source's */
    bool is_done;    /* its destination has the published bytes */
};

/* Start from zeros, with `map` set. */
struct patch {
    struct delta_map *map;
    struct patch_tile *tiles; /* piece by piece, and band by band */
    size_t count;
    size_t capacity;
    uint64_t bytes; /* of its pieces */
};

void patch_release(struct patch *patch);

/* False if the piece's rows do not stay whole in its destination, or without memory. */
bool patch_add(struct patch *patch, const struct plan_piece *piece, struct arena *arena);

/* Fills `tile`, whose `rows` has room for the most. False if the reader has only part of it, which
 * no digest could check. */
bool patch_locate(const struct patch_tile *wanted, struct tile *tile);

/* Adds what the tiles that are not done have of their pieces to the source's request. */
bool patch_select_rest(const struct patch *patch, struct plan_source *source, uint64_t *bytes,
                       struct error *error);
