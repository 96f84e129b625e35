#include "client/lib/tensor/delta_publish.h"

#include "client/lib/memory/parallel.h"
#include "client/lib/op/allocate.h"
#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/tile_codec.h"

#include <stdlib.h>

/* Where a tensor's snapshot lies. */
struct image {
    tensord_block *block;
    uint8_t *data; /* NULL if it was handed over in pieces */
    bool is_staged;
};

/* Some neighbouring tiles that are one run of bytes, and so are copied together. */
struct run {
    size_t tensor;
    uint64_t band;
    uint64_t first_strip;
    struct byte_queue packed;
};

struct snapshot {
    struct ordered_node node; /* in client->snapshots, by a hash of its name */
    tensord_op *op;
    int64_t step;
    struct delta_map *map;
    struct image *images;
    uint64_t annex; /* where it begins; 0 if there is none */

    /* Until the annex is made. */
    struct snapshot *base;
    struct tile_entry *entries;
    struct run *runs;
    size_t run_count;
    _Atomic size_t next_run;
};

static void free_comparison(struct snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->run_count; i++)
        byte_queue_release(&snapshot->runs[i].packed);
    free(snapshot->runs);
    free(snapshot->entries);
    snapshot->runs = NULL;
    snapshot->entries = NULL;
    snapshot->run_count = 0;
}

static void free_alone(struct snapshot *snapshot)
{
    if (!snapshot)
        return;
    free_comparison(snapshot);
    for (size_t i = 0; snapshot->images && i < snapshot->map->count; i++)
        block_unref(snapshot->images[i].block);
    free(snapshot->images);
    free(snapshot->map);
    free(snapshot);
}

void snapshot_free(struct snapshot *snapshot)
{
    free_alone(snapshot ? snapshot->base : NULL);
    free_alone(snapshot);
}

static struct snapshot *find_base(tensord_op *op)
{
    return ORDERED_OWNER(ordered_find(&op->client->snapshots, 0, cache_hash_name(&op->key)),
                         struct snapshot, node);
}

static struct snapshot *take_base(tensord_op *op)
{
    struct snapshot *base = find_base(op);
    if (base)
        ordered_remove(&op->client->snapshots, &base->node);
    return base;
}

void snapshot_keep(struct snapshot *snapshot)
{
    tensord_op *op = snapshot->op;
    snapshot_free(take_base(op));
    ordered_insert(&op->client->snapshots, &snapshot->node, 0, cache_hash_name(&op->key));
}

void snapshot_forget(tensord_op *op)
{
    const struct snapshot *base = find_base(op);
    if (base && base->op == op)
        snapshot_free(take_base(op));
}

static uint64_t bytes_of(const struct grid *grid)
{
    return grid->rows * grid->row_bytes;
}

/* Each tensor begins a segment. */
static void find_images(struct snapshot *snapshot)
{
    const struct layout *layout = &snapshot->op->layout;
    const struct segment *segment = layout->segments;
    uint64_t offset = 0;
    for (size_t i = 0; i < snapshot->map->count; i++) {
        const struct mapped_tensor *tensor = &snapshot->map->tensors[i];
        for (; offset < tensor->offset; segment++)
            offset += segment_bytes(segment);
        if (!segment->block)
            snapshot->images[i] = (struct image){block_ref(layout->stage),
                                                 layout->stage->data + segment->stage_offset, true};
        else if (segment->range.length == bytes_of(&tensor->grid))
            snapshot->images[i] =
                (struct image){block_ref(segment->block), range_piece(&segment->range, 0), false};
    }
}

static bool plan_runs(struct snapshot *snapshot)
{
    const struct delta_map *map = snapshot->map;
    snapshot->entries = calloc(map->tile_count + 1, sizeof(*snapshot->entries));
    snapshot->runs = calloc(map->tile_count + 1, sizeof(*snapshot->runs));
    if (!snapshot->entries || !snapshot->runs)
        return false;
    for (size_t i = 0; i < map->count; i++)
        for (uint64_t band = 0; band < map->tensors[i].grid.bands; band++)
            for (uint64_t strip = 0; strip < map->tensors[i].grid.strips;
                 strip += STRIPS_USUALLY_MAX)
                snapshot->runs[snapshot->run_count++] =
                    (struct run){.tensor = i, .band = band, .first_strip = strip};
    return true;
}

static struct tile_entry compare_tile(struct tile_codec *codec, const struct tile *tile,
                                      uintptr_t distance, struct byte_queue *output)
{
    struct bytes packed;
    if (!tile_pack(codec, tile, distance, &packed) || !byte_queue_append(output, packed))
        return (struct tile_entry){.size = TILE_IS_WHOLE};
    return (struct tile_entry){tile_digest(codec, tile), (uint32_t)packed.size};
}

/* The copy comes first, and leaves the bytes in the cache. So the delta is that of the snapshot
 * even if the caller's memory is changing. */
static void copy_and_compare(struct snapshot *snapshot, struct tile_codec *codec, struct run *run)
{
    const struct layout *layout = &snapshot->op->layout;
    const struct mapped_tensor *tensor = &snapshot->map->tensors[run->tensor];
    const struct grid *grid = &tensor->grid;
    const struct image *image = &snapshot->images[run->tensor];
    const uint8_t *old = snapshot->base->images[run->tensor].data;
    uint64_t first_row = grid_band_start(grid, run->band);
    uint64_t row_count = grid_band_start(grid, run->band + 1) - first_row;
    uint64_t end_strip = MIN(run->first_strip + STRIPS_USUALLY_MAX, grid->strips);
    if (image->is_staged) {
        uint64_t start =
            (uint64_t)(image->data - layout->stage->data) + first_row * grid->row_bytes;
        layout_copy_part_in(layout, start + grid_strip_start(grid, run->first_strip),
                            start + (row_count - 1) * grid->row_bytes +
                                grid_strip_start(grid, end_strip));
    }
    for (uint64_t strip = run->first_strip; strip < end_strip; strip++) {
        struct tile_entry *entry =
            &snapshot->entries[tensor->first_tile + run->band * grid->strips + strip];
        *entry = (struct tile_entry){.size = TILE_IS_WHOLE};
        if (!codec || !image->data || !old)
            continue;
        uint8_t *rows[TILE_ROWS_MAX];
        uint64_t column = grid_strip_start(grid, strip);
        for (size_t row = 0; row < row_count; row++)
            rows[row] = image->data + (first_row + row) * grid->row_bytes + column;
        struct tile tile = {rows, row_count, grid_strip_start(grid, strip + 1) - column,
                            grid->unit};
        *entry = compare_tile(codec, &tile, (uintptr_t)old - (uintptr_t)image->data, &run->packed);
    }
}

static void *work(void *argument)
{
    struct snapshot *snapshot = argument;
    struct tile_codec *codec = tile_codec_new(scanner_best());
    for (size_t i; (i = snapshot->next_run++) < snapshot->run_count;)
        copy_and_compare(snapshot, codec, &snapshot->runs[i]);
    tile_codec_free(codec);
    return NULL;
}

/* The manifest, and the padding. */
static void copy_between_tensors(const struct snapshot *snapshot)
{
    const struct layout *layout = &snapshot->op->layout;
    uint64_t start = 0;
    for (size_t i = 0; i < snapshot->map->count; i++) {
        if (!snapshot->images[i].is_staged)
            continue;
        uint64_t end = (uint64_t)(snapshot->images[i].data - layout->stage->data);
        layout_copy_part_in(layout, start, end);
        start = end + bytes_of(&snapshot->map->tensors[i].grid);
    }
    layout_copy_part_in(layout, start, layout->stage_bytes);
}

struct snapshot *snapshot_take(tensord_op *op, const struct tensord_tensor *tensors, size_t count,
                               struct error *error)
{
    struct snapshot *snapshot = calloc(1, sizeof(*snapshot));
    if (!snapshot || !(snapshot->map = delta_map_new(tensors, count, error)) ||
        !(snapshot->images = calloc(snapshot->map->count + 1, sizeof(*snapshot->images)))) {
        snapshot_free(snapshot);
        error_no_memory(error);
        return NULL;
    }
    snapshot->op = op;
    snapshot->step = op->key.step;
    find_images(snapshot);
    const struct snapshot *base = snapshot->base = take_base(op);
    client_unlock(op->client);
    if (base && base->map->shapes == snapshot->map->shapes &&
        base->map->count == snapshot->map->count && plan_runs(snapshot)) {
        copy_between_tensors(snapshot);
        run_in_parallel(op->layout.bytes, work, snapshot);
    } else {
        layout_copy_in(&op->layout);
    }
    client_relock(op->client);
    return snapshot;
}

/* 0 if no tile has a delta. */
static uint64_t annex_size(const struct snapshot *snapshot)
{
    bool has_delta = false;
    for (uint64_t i = 0; snapshot->run_count && i < snapshot->map->tile_count; i++)
        has_delta |= snapshot->entries[i].size != TILE_IS_WHOLE;
    uint64_t size = delta_index_bytes(snapshot->map);
    for (size_t i = 0; i < snapshot->run_count; i++)
        size += byte_queue_size(&snapshot->runs[i].packed);
    return has_delta ? size : 0;
}

static void write_annex(const struct snapshot *snapshot, uint8_t *output)
{
    struct delta_header header = {DELTA_VERSION, snapshot->map->shapes, snapshot->base->step,
                                  snapshot->base->annex};
    output = mempcpy(output, &header, sizeof(header));
    output =
        mempcpy(output, snapshot->entries, snapshot->map->tile_count * sizeof(struct tile_entry));
    for (size_t i = 0; i < snapshot->run_count; i++) {
        struct bytes packed = byte_queue_peek(&snapshot->runs[i].packed);
        if (packed.size)
            output = mempcpy(output, packed.data, packed.size);
    }
}

uint64_t snapshot_add_annex(struct snapshot *snapshot)
{
    tensord_op *op = snapshot->op;
    struct error ignored;
    uint64_t start = op->layout.bytes;
    uint64_t size = annex_size(snapshot);
    tensord_block *block =
        size ? allocate_block(op->client, size, BLOCK_FOR_GUESS, &ignored) : NULL;
    if (block) {
        client_unlock(op->client);
        write_annex(snapshot, block->data);
        client_relock(op->client);
        if (layout_add(&op->layout, &op->client->memory, block->data, size, NULL, 0, PLACE_SHARED,
                       &ignored))
            snapshot->annex = start;
        block_unref(block);
    }
    free_comparison(snapshot);
    free_alone(snapshot->base);
    snapshot->base = NULL;
    return op->layout.bytes - start;
}
