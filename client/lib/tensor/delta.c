#include "client/lib/tensor/delta.h"

#include "client/lib/base/hash.h"

#include <stdlib.h>

/* Below this, a tile's entry would be a good part of its delta. */
#define TILE_BYTES_MIN (4 * KIB)

static uint64_t largest_tile(const struct grid *grid)
{
    return howmany(grid->rows, grid->bands) * howmany(grid->row_bytes / grid->unit, grid->strips) *
           grid->unit;
}

static void cut_for_slices(struct grid *grid)
{
    for (uint64_t parts = 2; parts <= STRIPS_USUALLY_MAX; parts *= 2) {
        if (grid->rows >= parts && largest_tile(grid) >= 2 * TILE_BYTES_MIN)
            grid->bands = parts;
        if (grid->row_bytes >= parts * STRIP_BYTES_MIN && largest_tile(grid) >= 2 * TILE_BYTES_MIN)
            grid->strips = parts;
    }
}

struct grid grid_of(const struct tensord_tensor *tensor)
{
    unsigned bits = tensord_dtype_bits(tensor->dtype);
    struct grid grid = {.row_bytes = tensor->bytes, .bands = 1, .strips = 1, .unit = 1};
    if (bits && bits % 8 == 0) {
        grid.unit = MIN(bits / 8, sizeof(uint32_t));
        grid.row_bytes = bits / 8;
        for (grid.row_dim = tensor->rank; grid.row_dim && grid.row_bytes < STRIP_BYTES_MIN;)
            grid.row_bytes *= tensor->dims[--grid.row_dim];
    }
    grid.rows = tensor->bytes / grid.row_bytes;
    cut_for_slices(&grid);
    while (largest_tile(&grid) > TILE_BYTES_MAX) {
        if (grid.bands < grid.rows)
            grid.bands = MIN(2 * grid.bands, grid.rows);
        else
            grid.strips *= 2;
    }
    return grid;
}

uint64_t grid_band_start(const struct grid *grid, uint64_t band)
{
    return (uint64_t)((unsigned __int128)band * grid->rows / grid->bands);
}

uint64_t grid_strip_start(const struct grid *grid, uint64_t strip)
{
    uint64_t units = grid->row_bytes / grid->unit;
    return (uint64_t)((unsigned __int128)strip * units / grid->strips) * grid->unit;
}

struct delta_map *delta_map_new(const struct tensord_tensor *tensors, size_t count,
                                struct error *error)
{
    struct delta_map *map = calloc(1, sizeof(*map) + count * sizeof(*map->tensors));
    if (!map) {
        error_no_memory(error);
        return NULL;
    }
    uint64_t end = 0;
    for (const struct tensord_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (!tensor->bytes || tensor->offset < end)
            continue;
        struct grid grid = grid_of(tensor);
        map->tensors[map->count++] = (struct mapped_tensor){tensor->offset, grid, map->tile_count};
        map->tile_count += grid.bands * grid.strips;
        map->shapes = XXH3_64bits_withSeed(&grid, sizeof(grid), map->shapes);
        end = tensor->offset + tensor->bytes;
    }
    return map;
}

static int compare_offsets(const void *offset, const void *mapped)
{
    uint64_t first = *(const uint64_t *)offset;
    uint64_t second = ((const struct mapped_tensor *)mapped)->offset;
    return (first > second) - (first < second);
}

const struct mapped_tensor *delta_map_find(const struct delta_map *map,
                                           const struct tensord_tensor *tensor)
{
    struct grid grid = grid_of(tensor);
    const struct mapped_tensor *mapped =
        bsearch(&tensor->offset, map->tensors, map->count, sizeof(*mapped), compare_offsets);
    return mapped && memcmp(&mapped->grid, &grid, sizeof(grid)) == 0 ? mapped : NULL;
}
