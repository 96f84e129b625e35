/* Packs what has changed in one tile, and applies that. One thread at a time uses a codec. */
#pragma once

#include "client/lib/memory/scan.h"
#include "client/lib/tensor/delta.h"

/* A tile in memory: at most TILE_ROWS_MAX rows, and TILE_BYTES_MAX in all. */
struct tile {
    uint8_t **rows;
    size_t row_count;
    size_t row_bytes; /* a multiple of the unit */
    unsigned unit;
};

struct tile_codec;

/* NULL without memory. */
struct tile_codec *tile_codec_new(const struct scanner *scanner);
void tile_codec_free(struct tile_codec *codec); /* accepts NULL */

uint64_t tile_digest(const struct tile_codec *codec, const struct tile *tile);

/* Each row of the base lies `distance` bytes after the tile's own. False if too much has changed.
 * `packed` lasts until the codec's next use, and is empty if nothing has changed. */
bool tile_pack(struct tile_codec *codec, const struct tile *tile, uintptr_t distance,
               struct bytes *packed);

/* Whatever `packed` holds, it writes only to the tile. False if it is damaged. */
bool tile_apply(struct tile_codec *codec, const struct tile *tile, struct bytes packed);
