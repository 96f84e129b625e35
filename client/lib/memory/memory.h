/* The books on a client's regions and blocks: who uses them, and when they go back to the system.
 * One thread at a time. */
#pragma once

#include "client/lib/memory/mapping.h"
#include "client/lib/memory/pool.h"
#include "client/lib/memory/spans.h"

struct memory {
    struct connection *connection;
    struct pool pool;
    struct pool gpu_pool; /* apart, so that our pins never meet those of the caller's tensors */
    struct gpus gpus;
    struct unpinner unpinner;
    struct region on_gpu; /* stands for all GPU memory that has not been exported */
    struct mappings mappings;
    size_t blocks;             /* that have a reference */
    TAILQ_HEAD(, region) idle; /* oldest first */
    uint64_t idle_bytes;
    uint64_t idle_limit;
    uint64_t guessed_bytes;
    bool is_closed;
    uint32_t last_number;
    struct tensord_memory_info info;
};

/* An `idle_limit` of 0 is the default. */
void memory_init(struct memory *memory, struct connection *connection, uint64_t idle_limit);

/* Takes over `fd` and, with `owns_mapping`, `pages`, even if it fails. The region has one reference
 * to its whole, which the caller drops. */
struct region *region_new(struct memory *memory, int fd, struct pages pages, bool owns_mapping,
                          struct error *error);

/* The same for the dma-buf of some GPU memory. */
struct region *region_of_gpu(struct memory *memory, int fd, struct pages addresses, struct gpu *gpu,
                             struct error *error);

static inline struct pool *memory_pool(struct memory *memory, bool for_gpu)
{
    return for_gpu ? &memory->gpu_pool : &memory->pool;
}

/* Adds a new region to a pool, and takes from it the block that it was made for. */
tensord_block *memory_add(struct region *region, size_t size, bool for_gpu, struct error *error);

/* NULL if no region has room. */
tensord_block *memory_take(struct memory *memory, size_t size, bool for_gpu);

void memory_shrink(tensord_block *block, size_t size);

/* Whether a block of `size` may be offered on a guess: guesses never take much more than is in use.
 */
bool memory_may_guess(const struct memory *memory, uint64_t size);
void memory_set_guess(tensord_block *block, bool is_guess);

/* The block that holds all these bytes, or NULL. */
tensord_block *memory_block_at(struct memory *memory, uintptr_t address, uint64_t size);

/* The block that `span` starts in, or NULL. Fails if it has no address, or leaves that block. */
bool memory_find(struct memory *memory, const struct span *span, tensord_block **block,
                 struct error *error);

/* Nothing more is carved from the region, and it goes with its last block. */
void memory_retire(struct region *region);

/* Gives back idle regions that are old or over the limit, and mappings that children have left. */
void memory_tidy(struct memory *memory);

/* When memory_tidy next has something to do, or TENSORD_FOREVER. */
int64_t memory_next_tidy(const struct memory *memory);

/* Gives back every idle region. */
void memory_trim(struct memory *memory);

/* From now on nothing is kept for reuse. */
void memory_close(struct memory *memory);

/* Once it has no blocks. It needs no lock, and may wait for a GPU. */
void memory_release(struct memory *memory);

tensord_block *block_ref(tensord_block *block);

/* Accepts NULL. */
void block_unref(tensord_block *block);
