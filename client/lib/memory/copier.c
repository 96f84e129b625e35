#include "client/lib/memory/copier.h"

/* From here on, moving a piece takes longer than the call that queues it. */
#define LONG_PIECE (256 * KIB)

/* One warp moves each entry of the table, so longer pieces are shared among several. */
#define ENTRY_BYTES_MAX (8 * KIB)

/* Up to this many entries are not worth a kernel. */
#define FEW_ENTRIES 8

void copier_begin(struct copier *copier, const tensord_block *block, enum copy_direction direction)
{
    AUDIT(block->region->is_for_gpu);
    copier->region = block->region;
    copier->direction = direction;
    copier->finder = (struct gpu_finder){.gpus = &block->memory->gpus};
    copier->failure.status = copier->slowdown.status = STATUS_OK;
    copier->gpu = NULL;
}

static void copy_plainly(struct copier *copier, struct gpu_piece piece)
{
    if (!copier->failure.status)
        copier->gpu->driver->copy(copier->lane->stream, piece, &copier->failure);
}

static void move_block_side(struct copier *copier, uint64_t distance)
{
    for (size_t i = 0; distance && i < copier->listed; i++) {
        struct gpu_piece *piece = &copier->lane->table[i];
        *(copier->direction == INTO_BLOCK ? &piece->to : &piece->from) += distance;
    }
}

/* A kernel may see pinned memory at another address than the host does. */
static bool launch_kernel(struct copier *copier)
{
    struct gpu *gpu = copier->gpu;
    struct gpu_lane *lane = copier->lane;
    uint8_t *base = copier->region->pages.base;
    uint64_t on_gpu;
    if (gpu_prepare_kernel(gpu, lane, &copier->slowdown) &&
        gpu->driver->pinned_address(base, &on_gpu, &copier->slowdown)) {
        move_block_side(copier, on_gpu - (uintptr_t)base);
        if (gpu->driver->launch(lane->stream, &gpu->kernel, lane->table_on_gpu, copier->listed,
                                &copier->slowdown))
            return true;
        move_block_side(copier, (uintptr_t)base - on_gpu);
    }
    return error_prefix(&copier->slowdown, "small pieces of GPU memory are copied one by one");
}

static void run_table(struct copier *copier)
{
    struct error error;
    if (!copier->failure.status && (copier->listed <= FEW_ENTRIES || !launch_kernel(copier)))
        for (size_t i = 0; i < copier->listed; i++)
            copy_plainly(copier, copier->lane->table[i]);
    copier->listed = 0;
    if (!copier->gpu->driver->drain(copier->lane->stream, &error) && !copier->failure.status)
        copier->failure = error;
}

static void leave(struct copier *copier)
{
    if (!copier->gpu)
        return;
    run_table(copier);
    gpu_return_lane(copier->gpu, copier->lane);
    copier->gpu->driver->leave(copier->saved);
    copier->gpu = NULL;
}

static bool enter(struct copier *copier, struct gpu *gpu)
{
    struct region *region = copier->region;
    leave(copier);
    if (copier->failure.status || !gpu_enter(gpu, &copier->saved, &copier->failure))
        return false;
    if (!(copier->lane = gpu_take_lane(gpu, &copier->failure))) {
        gpu->driver->leave(copier->saved);
        return false;
    }
    copier->gpu = gpu;
    copier->listed = 0;
    copier->is_pinned =
        pin_ensure(&region->pin, region->pages, gpu, &copier->slowdown) ||
        error_prefix(&copier->slowdown,
                     "GPU memory is staged slowly, since %zu bytes cannot be pinned",
                     region->pages.size);
    return true;
}

void copier_add(struct copier *copier, struct gpu *gpu, uint8_t *address, uint8_t *in_block,
                uint64_t bytes)
{
    uint8_t *to = copier->direction == INTO_BLOCK ? in_block : address;
    uint8_t *from = copier->direction == INTO_BLOCK ? address : in_block;
    if (copier->failure.status || (gpu && gpu != copier->gpu && !enter(copier, gpu)))
        return;
    if (!gpu) {
        memcpy(to, from, bytes);
        return;
    }
    if (bytes >= LONG_PIECE || !copier->is_pinned) {
        copy_plainly(copier, (struct gpu_piece){(uintptr_t)to, (uintptr_t)from, bytes});
        return;
    }
    for (uint64_t at = 0; at < bytes; at += ENTRY_BYTES_MAX) {
        if (copier->listed == GPU_TABLE_PIECES)
            run_table(copier);
        copier->lane->table[copier->listed++] = (struct gpu_piece){
            (uintptr_t)to + at, (uintptr_t)from + at, MIN(bytes - at, ENTRY_BYTES_MAX)};
    }
}

void copier_add_range(struct copier *copier, struct gpu *gpu, const struct tensord_range *range,
                      uint8_t *in_block)
{
    for (uint64_t i = 0; i < range->count; i++)
        copier_add(copier, gpu, range_piece(range, i), in_block + i * range->length, range->length);
}

struct gpu *copier_find(struct copier *copier, const uint8_t *address, uint64_t bytes)
{
    struct gpu *gpu = NULL;
    if (!copier->failure.status)
        gpu_find(&copier->finder, (uintptr_t)address, (uintptr_t)address + bytes, &gpu,
                 &copier->failure);
    return gpu;
}

void copier_add_next(struct copier *copier, struct range_cursor *cursor, uint8_t *in_block,
                     uint64_t bytes)
{
    for (uint8_t *end = in_block + bytes; in_block < end;) {
        struct tensord_range range = range_cursor_take(cursor, (uint64_t)(end - in_block));
        copier_add_range(copier, copier_find(copier, range_piece(&range, 0), range.length), &range,
                         in_block);
        in_block += range.count * range.length;
    }
}

bool copier_finish(struct copier *copier, struct error *error)
{
    leave(copier);
    if (!copier->failure.status)
        return true;
    *error = copier->failure;
    return error_prefix(error, "cannot copy %s the GPU",
                        copier->direction == INTO_BLOCK ? "from" : "to");
}
