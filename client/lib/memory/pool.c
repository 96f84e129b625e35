#include "client/lib/memory/pool.h"

#include "common/aligned_map.h"

#include <stdlib.h>

#define REGION_LEAST_BYTES (256 * KIB)
#define REGION_GROWTH_MAX GIB
#define LARGE_ALIGNMENT (4 * KIB)

/* Each region costs a descriptor and a registration, so past this their number grows as a
 * logarithm. */
#define UNSHARED_REGIONS_MAX 64

/* How many free blocks a search passes over before it gives up. */
#define CANDIDATES_MAX 128

size_t pool_extent(size_t size)
{
    return roundup(MAX(size, 1), size >= BLOCK_LARGE_BYTES ? LARGE_ALIGNMENT : BLOCK_ALIGNMENT);
}

static bool is_large(const struct region *region)
{
    return region->least_extent != 0;
}

size_t pool_region_size(const struct pool *pool, size_t size)
{
    size_t extent = pool_extent(size);
    size_t growth = size < BLOCK_LARGE_BYTES                      ? pool->taken_bytes[false]
                    : pool->large_regions >= UNSHARED_REGIONS_MAX ? pool->taken_bytes[true] / 4
                                                                  : 0;
    size_t chosen = MAX(MIN(growth, REGION_GROWTH_MAX) / extent, 1) * extent;
    return roundup(chosen, chosen > MIB ? HUGE_PAGE_SIZE : REGION_LEAST_BYTES);
}

static struct ordered_set *free_set(struct pool *pool, const tensord_block *block)
{
    const struct region *region = block->region;
    return region->is_retired || block->extent < region->least_extent
               ? &pool->unusable
               : &pool->free[is_large(region)];
}

static void list_as_free(struct pool *pool, tensord_block *block)
{
    block->kind = BLOCK_FREE;
    ordered_insert(free_set(pool, block), &block->node, (int64_t)block->extent,
                   (uintptr_t)block->data);
}

static tensord_block *new_block(struct region *region, uint8_t *data, size_t extent)
{
    tensord_block *block = malloc(sizeof(*block));
    if (block)
        *block = (tensord_block){
            .memory = region->whole.memory, .region = region, .data = data, .extent = extent};
    return block;
}

bool pool_add(struct pool *pool, struct region *region, size_t size)
{
    tensord_block *block = new_block(region, region->pages.base, region->pages.size);
    if (!block)
        return false;
    size_t slots = region->pages.size / pool_extent(size);
    region->least_extent = size >= BLOCK_LARGE_BYTES ? region->pages.size / slots / 2 : 0;
    TAILQ_INIT(&region->blocks);
    TAILQ_INSERT_HEAD(&region->blocks, block, neighbours);
    list_as_free(pool, block);
    pool->large_regions += is_large(region);
    return true;
}

void pool_remove(struct pool *pool, struct region *region)
{
    tensord_block *block = TAILQ_FIRST(&region->blocks);
    AUDIT(block->kind == BLOCK_FREE && block->extent == region->pages.size);
    ordered_remove(free_set(pool, block), &block->node);
    pool->large_regions -= is_large(region);
    free(block);
}

void pool_retire(struct pool *pool, struct region *region)
{
    tensord_block *block;
    if (region->is_retired)
        return;
    TAILQ_FOREACH (block, &region->blocks, neighbours)
        if (block->kind == BLOCK_FREE)
            ordered_remove(free_set(pool, block), &block->node);
    region->is_retired = true;
    TAILQ_FOREACH (block, &region->blocks, neighbours)
        if (block->kind == BLOCK_FREE)
            list_as_free(pool, block);
}

/* Makes `block` larger by a neighbour, if that is free. */
static void absorb(struct pool *pool, tensord_block *block, tensord_block *neighbour)
{
    if (!neighbour || neighbour->kind != BLOCK_FREE)
        return;
    block->data = MIN(block->data, neighbour->data);
    block->extent += neighbour->extent;
    ordered_remove(free_set(pool, neighbour), &neighbour->node);
    TAILQ_REMOVE(&block->region->blocks, neighbour, neighbours);
    free(neighbour);
}

void pool_shrink(struct pool *pool, tensord_block *block, size_t size)
{
    size_t extent =
        is_large(block->region) ? roundup(MAX(size, 1), LARGE_ALIGNMENT) : pool_extent(size);
    block->size = size;
    if (extent >= block->extent)
        return;
    tensord_block *rest = new_block(block->region, block->data + extent, block->extent - extent);
    if (!rest)
        return;
    pool->taken_bytes[is_large(block->region)] -= rest->extent;
    block->extent = extent;
    TAILQ_INSERT_AFTER(&block->region->blocks, block, rest, neighbours);
    absorb(pool, rest, TAILQ_NEXT(rest, neighbours));
    list_as_free(pool, rest);
}

static tensord_block *best_fit(struct pool *pool, size_t size)
{
    size_t extent = pool_extent(size);
    struct ordered_node *node =
        ordered_at_or_after(&pool->free[size >= BLOCK_LARGE_BYTES], (int64_t)extent, 0);
    for (int i = 0; node && i < CANDIDATES_MAX; i++, node = ordered_next(node)) {
        tensord_block *block = CONTAINER_OF(node, tensord_block, node);
        if (extent >= block->region->least_extent)
            return block;
    }
    return NULL;
}

bool pool_has_room(struct pool *pool, size_t size)
{
    return best_fit(pool, size);
}

tensord_block *pool_take(struct pool *pool, size_t size, struct region *region)
{
    tensord_block *block = region ? TAILQ_FIRST(&region->blocks) : best_fit(pool, size);
    if (!block)
        return NULL;
    ordered_remove(free_set(pool, block), &block->node);
    block->kind = BLOCK_CARVED;
    block->region->carved++;
    pool->taken_bytes[is_large(block->region)] += block->extent;
    pool_shrink(pool, block, size);
    pool_index(pool, block);
    return block;
}

void pool_give_back(struct pool *pool, tensord_block *block)
{
    pool_unindex(pool, block);
    block->region->carved--;
    pool->taken_bytes[is_large(block->region)] -= block->extent;
    absorb(pool, block, TAILQ_NEXT(block, neighbours));
    absorb(pool, block, TAILQ_PREV(block, block_list, neighbours));
    list_as_free(pool, block);
}

/* Addresses are inverted, so that "at or after" finds the block that starts at or below one. */
bool pool_index(struct pool *pool, tensord_block *block)
{
    return ordered_insert(&pool->used, &block->node, 0, ~(uint64_t)(uintptr_t)block->data);
}

void pool_unindex(struct pool *pool, tensord_block *block)
{
    ordered_remove(&pool->used, &block->node);
}

tensord_block *pool_find(struct pool *pool, uintptr_t address, uint64_t size)
{
    tensord_block *block =
        ORDERED_OWNER(ordered_at_or_after(&pool->used, 0, ~(uint64_t)address), tensord_block, node);
    if (!block)
        return NULL;
    size_t offset = address - (uintptr_t)block->data;
    return offset <= block->size && size <= block->size - offset ? block : NULL;
}
