/* A delta lies in its publication's annex, so it lives as long as the whole, and costs other
 * readers nothing. docs/deltas.md has the format.
 *
 * Each tensor is seen as a matrix of bytes, and cut into tiles: bands of rows, and strips of
 * columns. Their counts are powers of two, so a tensor-parallel slice along either axis is whole
 * tiles. Any thread. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"

#define DELTA_VERSION 1
#define TILE_BYTES_MAX (256 * KIB)
#define STRIP_BYTES_MIN 256
#define TILE_ROWS_MAX (TILE_BYTES_MAX / STRIP_BYTES_MIN)
#define STRIPS_USUALLY_MAX 8 /* there are more only if each band is one row */

/* A tile_entry for each tile follows, and then the packed tiles. */
struct delta_header {
    uint64_t version;
    uint64_t shapes; /* as delta_map has it */
    int64_t base_step;
    uint64_t base_annex; /* where the base's own delta begins; 0 if it has none */
};

#define TILE_IS_WHOLE UINT32_MAX /* it has changed too much, and has no digest */

struct __attribute__((packed)) tile_entry {
    uint64_t digest; /* of its new bytes */
    uint32_t size;   /* when packed; 0 if it has not changed */
};

struct grid {
    uint64_t rows;
    uint64_t row_bytes;
    uint64_t bands;
    uint64_t strips;
    uint32_t row_dim; /* a row is this dimension and all after it */
    uint32_t unit;    /* the size of the numbers that are compared: 1, 2 or 4 */
};

/* The tensor must not be empty. */
struct grid grid_of(const struct tensord_tensor *tensor);

/* The first row of a band, and a strip's first byte in a row. One past the last gives the end. */
uint64_t grid_band_start(const struct grid *grid, uint64_t band);
uint64_t grid_strip_start(const struct grid *grid, uint64_t strip);

struct mapped_tensor {
    uint64_t offset; /* in the publication */
    struct grid grid;
    uint64_t first_tile; /* its own follow band by band */
};

/* The tiles of a publication. Empty tensors have none, and tied ones share theirs. */
struct delta_map {
    uint64_t shapes; /* a hash of all the grids */
    uint64_t tile_count;
    size_t count;
    struct mapped_tensor tensors[]; /* by offset */
};

/* The caller frees it. */
struct delta_map *delta_map_new(const struct tensord_tensor *tensors, size_t count,
                                struct error *error);

/* NULL if the tensor is tied to one with another grid. */
const struct mapped_tensor *delta_map_find(const struct delta_map *map,
                                           const struct tensord_tensor *tensor);

static inline uint64_t delta_index_bytes(const struct delta_map *map)
{
    return sizeof(struct delta_header) + map->tile_count * sizeof(struct tile_entry);
}
