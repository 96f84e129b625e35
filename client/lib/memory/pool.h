/* Carves blocks from regions: best fit, and neighbours merge when freed. It is only bookkeeping,
 * with no system call and no lock.
 *
 * One live block keeps its whole region from being given back. So small and large blocks never
 * share a region, a large block has a region to itself until the client has many, and even then it
 * shares only with blocks of about its own size. */
#pragma once

#include "client/lib/memory/pins.h"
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
    struct memory *memory;
    struct region *region;
    uint8_t *data;
    size_t size;   /* as asked for */
    size_t extent; /* as taken */
    size_t references;
    enum block_kind kind;
    unsigned forks; /* how often the process had forked when it was taken */
    bool
        is_private; /* the caller has not seen it yet, so only its reuse must wait for the daemon */
    bool is_guess;  /* offered for a tensor whose size is not known yet */
    struct ordered_node node; /* among the free by size, or among the used by address */
    TAILQ_ENTRY(tensord_block) neighbours;
};

enum region_place {
    REGION_NEW,
    REGION_POOLED,   /* blocks are carved from it */
    REGION_ATTACHED, /* the caller's own memfd, which is one block */
};

struct region {
    tensord_block whole; /* for pinning; the only block of a region that the caller attached */
    struct pages pages;
    int fd;
    uint32_t number;
    uint64_t epoch; /* of the connection that has it attached */

    tensord_error *refusal; /* not NULL: a limit refused it, so it was never filled */
    size_t least_extent;    /* of a block in it; 0 in a region for small blocks */
    enum region_place place;
    bool is_for_gpu; /* it is in the pool whose regions are pinned when a GPU first uses them */
    struct pin pin;
    struct gpu *gpu; /* not NULL: `pages` are addresses in it, and `fd` is their dma-buf */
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
    struct ordered_set free[2]; /* small, large */
    uint64_t taken_bytes[2];
    size_t large_regions;
    struct ordered_set unusable; /* free, but retired or too short for their region */
    struct ordered_set used;
};

/* The room that a block of `size` takes. */
size_t pool_extent(size_t size);

/* The size for a new region that suits the pool's growth, when a block of `size` has no room. */
size_t pool_region_size(const struct pool *pool, size_t size);

/* Adds a region that has `pages`, and was made for a block of `size`. False without memory. */
bool pool_add(struct pool *pool, struct region *region, size_t size);

/* Takes out a region with nothing carved from it. */
void pool_remove(struct pool *pool, struct region *region);

/* Takes no more blocks from a region. */
void pool_retire(struct pool *pool, struct region *region);

bool pool_has_room(struct pool *pool, size_t size);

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
