/* A client's regions and blocks: making them, telling the daemon, and giving them back.
 * All of these need the client's lock. */
#pragma once

#include "client/lib/pool.h"

struct memory {
    struct pool pool;
    TAILQ_HEAD(, region) idle; /* oldest first */
    uint64_t idle_bytes;
    uint64_t idle_limit;
    uint32_t last_number;
    struct tensord_memory_info info;
};

/* When the caller hears that a new region is over the daemon's quota. */
enum refusal {
    REFUSE_NOW,
    REFUSE_LATER, /* by the request that uses it, whose report then has the key and the stack */
};

/* Lets go of the lock while it makes a region. NULL on failure. */
tensord_block *memory_allocate(tensord_client *client, uint64_t size, enum refusal refusal,
                               struct error *error);

void memory_shrink(tensord_block *block, size_t size);

/* Nothing more is carved from the region, and it goes with its last block. */
void memory_retire(struct region *region);

/* Queues an Attach, unless the present connection has had one. */
bool memory_announce(struct region *region, struct error *error);

/* Gives back the idle regions that are over the limit or old; after a close, all of them. */
void memory_trim(tensord_client *client);

tensord_block *block_ref(tensord_block *block);

/* Accepts NULL. */
void block_unref(tensord_block *block);
