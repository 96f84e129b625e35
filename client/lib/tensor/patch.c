#include "client/lib/tensor/patch.h"

#include "client/lib/base/api.h"

#include <stdlib.h>

/* Along a dimension that counts rows. */
struct patch_axis {
    uint64_t size; /* in the source's tensor, */
    uint64_t start;
    uint64_t stop;
    uint64_t start_in_part;
    uint64_t part_stride; /* in bytes */
};

struct patch_piece {
    const struct mapped_tensor *mapped;
    struct tensord_range target;
    uint64_t first_column; /* these count bytes of a row */
    uint64_t end_column;
    uint64_t column_in_part;
    struct patch_axis axes[];
};

void patch_release(struct patch *patch)
{
    free(patch->map);
    free(patch->tiles);
}

/* Where the piece's part of a row goes, as an offset from the target's base. */
static bool place_row(const struct patch_piece *piece, uint64_t row, uint64_t *place)
{
    uint64_t offset = piece->column_in_part;
    for (size_t i = piece->mapped->grid.row_dim; i--;) {
        const struct patch_axis *axis = &piece->axes[i];
        uint64_t index = i ? row % axis->size : row;
        if (index < axis->start || index >= axis->stop)
            return false;
        offset += (index - axis->start + axis->start_in_part) * axis->part_stride;
        row = i ? row / axis->size : 0;
    }
    const struct tensord_range *target = &piece->target;
    if (target->count > 1)
        offset = offset / target->length * target->stride + offset % target->length;
    *place = target->offset + offset;
    return true;
}

/* Gives the bytes of one of the part's rows, or 0 if the piece is not one run of each. */
static uint64_t set_columns(struct patch_piece *piece, const struct plan_piece *given)
{
    const struct grid *grid = &piece->mapped->grid;
    const struct tensord_tensor *tensor = given->holder->tensor;
    const struct tensord_tensor *part = &given->part->tensor;
    unsigned bits = tensord_dtype_bits(tensor->dtype);
    size_t dim = grid->row_dim;
    if (!bits || bits % 8 || !tensor->rank) {
        piece->end_column = tensor->bytes;
        return given->bytes == tensor->bytes && given->bytes == part->bytes ? given->bytes : 0;
    }
    for (size_t i = dim + 1; i < tensor->rank; i++)
        if (given->in_holder->extents[i] != tensor->dims[i] || part->dims[i] != tensor->dims[i])
            return 0;
    uint64_t step = grid->row_bytes / tensor->dims[dim];
    piece->first_column = given->in_holder->starts[dim] * step;
    piece->end_column = piece->first_column + given->in_holder->extents[dim] * step;
    piece->column_in_part = given->in_part->starts[dim] * step;
    return part->dims[dim] * step;
}

static struct patch_piece *describe(const struct mapped_tensor *mapped,
                                    const struct plan_piece *given, struct arena *arena)
{
    size_t rank = mapped->grid.row_dim;
    struct patch_piece *piece = arena_allocate(arena, sizeof(*piece) + rank * sizeof(*piece->axes));
    if (!piece)
        return NULL;
    *piece = (struct patch_piece){.mapped = mapped, .target = *given->part->ranges};
    uint64_t stride = set_columns(piece, given);
    if (!stride || given->part->range_count != 1 || piece->target.indexes ||
        piece->target.length % stride)
        return NULL;
    for (size_t i = rank; i--; stride *= given->part->tensor.dims[i]) {
        uint64_t start = given->in_holder->starts[i];
        piece->axes[i] = (struct patch_axis){given->holder->tensor->dims[i], start,
                                             start + given->in_holder->extents[i],
                                             given->in_part->starts[i], stride};
    }
    return piece;
}

/* The band that has this row: the inverse of grid_band_start. */
static uint64_t band_of(const struct grid *grid, uint64_t row)
{
    return (uint64_t)(((unsigned __int128)(row + 1) * grid->bands - 1) / grid->rows);
}

static bool add_band(struct patch *patch, const struct patch_piece *piece, uint64_t band)
{
    const struct grid *grid = &piece->mapped->grid;
    struct error ignored;
    for (uint64_t strip = 0; strip < grid->strips; strip++) {
        if (grid_strip_start(grid, strip + 1) <= piece->first_column ||
            grid_strip_start(grid, strip) >= piece->end_column)
            continue;
        if (!array_reserve(&patch->tiles, &patch->capacity, patch->count + 1, sizeof(*patch->tiles),
                           &ignored))
            return false;
        patch->tiles[patch->count++] = (struct patch_tile){
            piece, band, strip, piece->mapped->first_tile + band * grid->strips + strip, false};
    }
    return true;
}

bool patch_add(struct patch *patch, const struct plan_piece *given, struct arena *arena)
{
    const struct mapped_tensor *mapped = delta_map_find(patch->map, given->holder->tensor);
    const struct patch_piece *piece = mapped ? describe(mapped, given, arena) : NULL;
    if (!piece)
        return false;
    uint64_t first_row = 0;
    uint64_t last_row = 0;
    for (const struct patch_axis *axis = piece->axes; axis < piece->axes + mapped->grid.row_dim;
         axis++) {
        first_row = first_row * axis->size + axis->start;
        last_row = last_row * axis->size + axis->stop - 1;
    }
    size_t count = patch->count;
    for (uint64_t band = band_of(&mapped->grid, first_row);
         band <= band_of(&mapped->grid, last_row); band++) {
        if (!add_band(patch, piece, band)) {
            patch->count = count;
            return false;
        }
    }
    patch->bytes += given->bytes;
    return true;
}

bool patch_locate(const struct patch_tile *wanted, struct tile *tile)
{
    const struct patch_piece *piece = wanted->piece;
    const struct grid *grid = &piece->mapped->grid;
    uint64_t column = grid_strip_start(grid, wanted->strip);
    uint64_t first_row = grid_band_start(grid, wanted->band);
    tile->row_count = grid_band_start(grid, wanted->band + 1) - first_row;
    tile->row_bytes = grid_strip_start(grid, wanted->strip + 1) - column;
    tile->unit = grid->unit;
    if (column < piece->first_column || column + tile->row_bytes > piece->end_column)
        return false;
    for (size_t row = 0; row < tile->row_count; row++) {
        uint64_t place;
        if (!place_row(piece, first_row + row, &place))
            return false;
        tile->rows[row] = (uint8_t *)piece->target.base + place + (column - piece->first_column);
    }
    return true;
}

/* Rows at even distances become one range. */
static bool add_run(struct range_array *ranges, void *base, uint64_t offset, uint64_t length,
                    struct error *error)
{
    struct tensord_range *last = ranges->count ? &ranges->items[ranges->count - 1] : NULL;
    if (last && last->base == base && !last->indexes && offset >= last->offset + last->length) {
        if (last->count == 1 && offset == last->offset + last->length) {
            last->length += length;
            return true;
        }
        if (last->count == 1 && last->length == length)
            last->stride = offset - last->offset;
        if (last->length == length && offset == last->offset + last->count * last->stride) {
            last->count++;
            return true;
        }
    }
    return range_array_append(ranges, (struct tensord_range){base, offset, length, 1, 0, NULL},
                              error);
}

/* From `first` to `last`, which are neighbours in one band. */
static bool select_tiles(const struct patch_tile *first, const struct patch_tile *last,
                         struct plan_source *source, uint64_t *bytes, struct error *error)
{
    const struct patch_piece *piece = first->piece;
    const struct grid *grid = &piece->mapped->grid;
    uint64_t column = MAX(grid_strip_start(grid, first->strip), piece->first_column);
    uint64_t length = MIN(grid_strip_start(grid, last->strip + 1), piece->end_column) - column;
    uint64_t end = grid_band_start(grid, first->band + 1);
    for (uint64_t row = grid_band_start(grid, first->band), place; row < end; row++) {
        if (!place_row(piece, row, &place))
            continue;
        if (!add_run(&source->selection, NULL,
                     piece->mapped->offset + row * grid->row_bytes + column, length, error) ||
            !add_run(&source->destination, piece->target.base, place + column - piece->first_column,
                     length, error))
            return false;
        *bytes += length;
    }
    return true;
}

bool patch_select_rest(const struct patch *patch, struct plan_source *source, uint64_t *bytes,
                       struct error *error)
{
    for (size_t i = 0; i < patch->count; i++) {
        const struct patch_tile *first = &patch->tiles[i];
        if (first->is_done)
            continue;
        while (i + 1 < patch->count && !patch->tiles[i + 1].is_done &&
               patch->tiles[i + 1].piece == first->piece && patch->tiles[i + 1].band == first->band)
            i++;
        if (!select_tiles(first, &patch->tiles[i], source, bytes, error))
            return false;
    }
    return true;
}
