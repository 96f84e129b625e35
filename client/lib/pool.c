#include "client/lib/pool.h"

#include <stdlib.h>

#define REGION_LEAST_BYTES (256 * KIB)
#define REGION_GROWTH_MAX GIB
#define LARGE_ALIGNMENT (4 * KIB)

size_t pool_extent(size_t size)
{
    return roundup(MAX(size, 1), size >= BLOCK_LARGE_BYTES ? LARGE_ALIGNMENT : BLOCK_ALIGNMENT);
}

size_t pool_region_size(const struct pool *pool, size_t size)
{
    /* Each region costs a descriptor and a registration, so their number grows as a logarithm. */
    bool is_large = size >= BLOCK_LARGE_BYTES;
    size_t extent = pool_extent(size);
    size_t growth = MIN(is_large ? pool->bytes[true] / 4 : pool->bytes[false], REGION_GROWTH_MAX);
    size_t chosen = MAX(growth / extent, 1) * extent;
    return roundup(chosen, chosen > MIB ? HUGE_PAGE_BYTES : REGION_LEAST_BYTES);
}

static struct ordered_set *free_set(struct pool *pool, const tensord_block *block)
{
    return block->region->is_retired ? &pool->retired : &pool->free[block->region->is_large];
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
            .client = region->whole.client, .region = region, .data = data, .extent = extent};
    return block;
}

bool pool_add(struct pool *pool, struct region *region)
{
    tensord_block *block = new_block(region, region->pages.base, region->pages.size);
    if (!block)
        return false;
    TAILQ_INIT(&region->blocks);
    TAILQ_INSERT_HEAD(&region->blocks, block, neighbours);
    list_as_free(pool, block);
    pool->bytes[region->is_large] += region->pages.size;
    return true;
}

void pool_remove(struct pool *pool, struct region *region)
{
    tensord_block *block = TAILQ_FIRST(&region->blocks);
    AUDIT(block->kind == BLOCK_FREE && block->extent == region->pages.size);
    ordered_remove(free_set(pool, block), &block->node);
    pool->bytes[region->is_large] -= region->pages.size;
    free(block);
}

void pool_retire(struct pool *pool, struct region *region)
{
    if (region->is_retired)
        return;
    region->is_retired = true;
    tensord_block *block;
    TAILQ_FOREACH (block, &region->blocks, neighbours) {
        if (block->kind == BLOCK_FREE) {
            ordered_remove(&pool->free[region->is_large], &block->node);
            list_as_free(pool, block);
        }
    }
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
        block->region->is_large ? roundup(MAX(size, 1), LARGE_ALIGNMENT) : pool_extent(size);
    block->size = size;
    if (extent >= block->extent)
        return;
    tensord_block *rest = new_block(block->region, block->data + extent, block->extent - extent);
    if (!rest)
        return;
    block->extent = extent;
    TAILQ_INSERT_AFTER(&block->region->blocks, block, rest, neighbours);
    absorb(pool, rest, TAILQ_NEXT(rest, neighbours));
    list_as_free(pool, rest);
}

tensord_block *pool_take(struct pool *pool, size_t size, struct region *region)
{
    struct ordered_set *set = &pool->free[size >= BLOCK_LARGE_BYTES];
    tensord_block *block =
        region ? TAILQ_FIRST(&region->blocks)
               : ORDERED_OWNER(ordered_at_or_after(set, (int64_t)pool_extent(size), 0),
                               tensord_block, node);
    if (!block)
        return NULL;
    ordered_remove(set, &block->node);
    block->kind = BLOCK_CARVED;
    block->region->carved++;
    pool_shrink(pool, block, size);
    pool_index(pool, block);
    return block;
}

void pool_give_back(struct pool *pool, tensord_block *block)
{
    pool_unindex(pool, block);
    block->region->carved--;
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
