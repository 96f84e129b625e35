/* Along the first dimension, the shards' edges cut the tensor into slabs. Each slab is cut along
 * the next dimension by the shards that span it, and so on. For shards on a grid that costs one
 * sort in each dimension. */
#include "client/lib/tensor/tiling.h"

#include "client/lib/base/api.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Boxes that are staggered in many dimensions make very many cells. This bounds the work. */
#define WORK_PER_SHARD 256
#define WORK_LEAST 65536

/* The cutting of one slab along one dimension. */
struct level {
    struct shard *shards; /* those that span the slab, by their start */
    size_t count;
    size_t next;          /* the first that has not begun yet */
    struct shard *active; /* those that span the present cut */
    size_t active_count;
};

struct cutter {
    const struct tensord_tensor *whole;
    struct arena *arena;
    size_t work_left;
    uint64_t bounds[2 * TENSOR_DIMS_MAX];
    struct level levels[TENSOR_DIMS_MAX];
    struct cell *cells;
    size_t cell_count;
    size_t cell_capacity;
};

static uint64_t start_of(const struct shard *shard, size_t dim)
{
    return shard->offset ? shard->offset[dim] : 0;
}

static uint64_t stop_of(const struct shard *shard, size_t dim)
{
    return start_of(shard, dim) + shard->dims[dim];
}

static int compare_starts(const void *a, const void *b, void *dim)
{
    uint64_t first = start_of(a, *(size_t *)dim);
    uint64_t second = start_of(b, *(size_t *)dim);
    return (first > second) - (first < second);
}

static void begin_level(struct cutter *cutter, size_t dim, const struct shard *shards, size_t count)
{
    struct level *level = &cutter->levels[dim];
    bool is_sorted = true;
    for (size_t i = 0; i < count; i++) {
        level->shards[i] = shards[i];
        is_sorted &= !i || start_of(&shards[i - 1], dim) <= start_of(&shards[i], dim);
    }
    if (!is_sorted)
        qsort_r(level->shards, count, sizeof(*shards), compare_starts, &dim);
    level->count = count;
    level->next = level->active_count = 0;
    cutter->bounds[2 * dim + 1] = 0;
}

/* Moves the bounds along `dim` to the next stretch that no edge crosses. False at the end. */
static bool cut_next(struct cutter *cutter, size_t dim)
{
    struct level *level = &cutter->levels[dim];
    uint64_t start = cutter->bounds[2 * dim + 1];
    uint64_t stop = cutter->whole->dims[dim];
    if (start == stop)
        return false;
    size_t kept = 0;
    for (size_t i = 0; i < level->active_count; i++)
        if (stop_of(&level->active[i], dim) > start)
            level->active[kept++] = level->active[i];
    while (level->next < level->count && start_of(&level->shards[level->next], dim) == start)
        level->active[kept++] = level->shards[level->next++];
    level->active_count = kept;
    if (level->next < level->count)
        stop = start_of(&level->shards[level->next], dim);
    for (size_t i = 0; i < kept; i++)
        stop = MIN(stop, stop_of(&level->active[i], dim));
    cutter->bounds[2 * dim] = start;
    cutter->bounds[2 * dim + 1] = stop;
    return true;
}

static void *keep(struct arena *arena, const void *data, size_t size)
{
    void *copy = arena_allocate(arena, size);
    return copy ? memcpy(copy, data, size) : NULL;
}

static bool add_cell(struct cutter *cutter, const struct level *level, struct error *error)
{
    if (!array_reserve(&cutter->cells, &cutter->cell_capacity, cutter->cell_count + 1,
                       sizeof(struct cell), error))
        return false;
    struct cell *cell = &cutter->cells[cutter->cell_count++];
    *cell = (struct cell){
        keep(cutter->arena, cutter->bounds, 2 * sizeof(uint64_t) * cutter->whole->rank),
        keep(cutter->arena, level->active, level->active_count * sizeof(struct shard)),
        level->active_count,
    };
    return (cell->bounds && cell->holders) || error_no_memory(error);
}

static bool cut(struct cutter *cutter, const struct shard *shards, size_t count,
                struct error *error)
{
    begin_level(cutter, 0, shards, count);
    for (size_t depth = 1; depth;) {
        const struct level *level = &cutter->levels[depth - 1];
        if (!cut_next(cutter, depth - 1)) {
            depth--;
            continue;
        }
        if (__builtin_sub_overflow(cutter->work_left, level->active_count + 1, &cutter->work_left))
            return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                             "its %zu shards are too irregular to be put together", count);
        if (depth < cutter->whole->rank)
            begin_level(cutter, depth++, level->active, level->active_count);
        else if (!add_cell(cutter, level, error))
            return false;
    }
    return true;
}

static bool make_cells(struct tiling *tiling, const struct shard *shards, size_t count,
                       struct arena *arena, struct error *error)
{
    size_t rank = tiling->whole.rank;
    struct cutter cutter = {&tiling->whole, arena,
                            .work_left = WORK_LEAST + WORK_PER_SHARD * count};
    struct shard *room = malloc((2 * rank * count + 1) * sizeof(*room));
    if (!room)
        return error_no_memory(error);
    for (size_t i = 0; i < rank; i++)
        cutter.levels[i] =
            (struct level){.shards = room + 2 * i * count, .active = room + (2 * i + 1) * count};
    bool ok = cut(&cutter, shards, count, error);
    tiling->cell_count = cutter.cell_count;
    if (ok && cutter.cells &&
        !(tiling->cells = keep(arena, cutter.cells, cutter.cell_count * sizeof(struct cell))))
        ok = error_no_memory(error);
    free(cutter.cells);
    free(room);
    return ok;
}

static void add_to_identity(struct identity *identity, const struct shard *shard, bool is_whole)
{
    const struct tensord_tensor *tensor = shard->tensor;
    uint64_t words[3 + 2 * TENSOR_DIMS_MAX];
    size_t count = 0;
    words[count++] = shard->source;
    words[count++] = tensor->offset;
    words[count++] = tensor->bytes;
    for (size_t i = 0; !is_whole && i < tensor->rank; i++) {
        words[count++] = start_of(shard, i);
        words[count++] = tensor->dims[i];
    }
    identity_add(identity, words, count * sizeof(*words));
}

static bool is_whole(const struct tiling *tiling, const struct shard *shard)
{
    size_t size = tiling->whole.rank * sizeof(uint64_t);
    return !size || memcmp(shard->dims, tiling->whole.dims, size) == 0;
}

bool tiling_make(struct tiling *tiling, struct shard *shards, size_t count, struct arena *arena,
                 struct error *error)
{
    bool are_whole = true;
    size_t kept = 0;
    *tiling = (struct tiling){.whole = tiling->whole};
    for (size_t i = 0; i < count; i++) {
        if (i + SHARDS_AHEAD < count)
            shard_prefetch(&shards[i + SHARDS_AHEAD]);
        /* Strings of one shape can differ in size, and are then no replicas. */
        bool has_all = is_whole(tiling, &shards[i]);
        if (has_all ? shards[i].tensor->bytes != tiling->whole.bytes : !shards[i].tensor->bytes)
            continue;
        are_whole &= has_all;
        add_to_identity(&tiling->identity, &shards[i], has_all);
        shards[kept++] = shards[i];
    }
    if (!tiling->whole.bytes)
        return true;
    if (!are_whole || !kept)
        return make_cells(tiling, shards, kept, arena, error);
    tiling->cell_count = 1;
    tiling->cells = keep(arena, &(struct cell){NULL, shards, kept}, sizeof(struct cell));
    return tiling->cells || error_no_memory(error);
}

struct bounds_text bounds_text(const uint64_t *bounds, size_t rank)
{
    struct bounds_text result = {"["};
    size_t used = 1;
    for (size_t i = 0; i < rank; i++)
        used += (size_t)snprintf(result.text + used, sizeof(result.text) - used,
                                 "%s%" PRIu64 ":%" PRIu64, i ? ", " : "", bounds[2 * i],
                                 bounds[2 * i + 1]);
    result.text[used] = ']';
    return result;
}

struct tensor_meta_text tensor_text(const struct tensord_tensor *tensor)
{
    struct tensor_meta meta;
    struct error ignored;
    tensor_meta_init(&meta, tensor->dtype, tensor->dims, tensor->rank, tensor->bytes, &ignored);
    return tensor_meta_text(&meta);
}
