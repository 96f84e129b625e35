/* Carves blocks from regions: best fit, and neighbours merge when freed. It is only bookkeeping,
 * with no system call and no lock.
 *
 * Small and large blocks never share a region, so that a small one that lives long cannot keep a
 * large region from being reused or given back. */
#pragma once

#include "client/lib/pages.h"
#include "client/lib/tensord.h"
#include "common/ordered.h"

#include <bsd/sys/queue.h>

#define BLOCK_ALIGNMENT 64
#define BLOCK_LARGE_BYTES MIB

enum block_kind {
    BLOCK_FREE,
    BLOCK_CARVED,
    BLOCK_WHOLE,  /* all of a region: see struct region */
    BLOCK_MAPPED, /* a publisher's memory: see mapping.h */
};

struct tensord_block {
    tensord_client *client;
    struct region *region;
    uint8_t *data;
    size_t size;   /* as asked for */
    size_t extent; /* as taken */
    size_t references;
    enum block_kind kind;
    struct ordered_node node; /* among the free by size, or among the used by address */
    TAILQ_ENTRY(tensord_block) neighbours;
};

struct region {
    tensord_block whole; /* for pinning; the only block of a region that the caller attached */
    struct pages pages;
    int fd;
    uint32_t number;
    uint64_t epoch; /* of the connection that has it attached */

    bool is_large;
    bool is_callers;
    bool owns_mapping;
    bool is_retired;
    bool is_idle;
    int64_t idle_since;
    size_t carved;
    TAILQ_HEAD(block_list, tensord_block) blocks; /* by address */
    TAILQ_ENTRY(region) idle_links;
};

/* All zeros is an empty pool. */
struct pool {
    struct ordered_set free[2]; /* by is_large */
    uint64_t bytes[2];
    struct ordered_set retired; /* free, and never taken */
    struct ordered_set used;
};

/* The least size of a region that holds `size`, and the size that suits the pool's growth. */
size_t pool_extent(size_t size);
size_t pool_region_size(const struct pool *pool, size_t size);

/* Adds a region with `pages` and `is_large` set. False without memory. */
bool pool_add(struct pool *pool, struct region *region);

/* Takes out a region with nothing carved from it. */
void pool_remove(struct pool *pool, struct region *region);

/* Takes no more blocks from a region. */
void pool_retire(struct pool *pool, struct region *region);

/* NULL if nothing fits. With `region`, which must be wholly free and large enough, from that. */
tensord_block *pool_take(struct pool *pool, size_t size, struct region *region);

/* Gives back the end of a block. */
void pool_shrink(struct pool *pool, tensord_block *block, size_t size);

void pool_give_back(struct pool *pool, tensord_block *block);

/* The used block that holds all these bytes, or NULL. */
tensord_block *pool_find(struct pool *pool, uintptr_t address, uint64_t size);

/* Lets pool_find see a block that was not carved. False if its address is taken. */
bool pool_index(struct pool *pool, tensord_block *block);
void pool_unindex(struct pool *pool, tensord_block *block);
