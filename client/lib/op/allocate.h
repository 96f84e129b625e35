/* Getting shared memory that the daemon has accepted. A limit refuses a region before any of its
 * pages is taken. These need the client's lock, and may let go of it. */
#pragma once

#include "client/lib/op/client.h"

enum block_purpose {
    /* It fails if a limit refuses it. */
    BLOCK_FOR_CALLER,
    /* A refused block is returned, but must not be touched: see layout_refusal. The request that
     * names it then fails in the daemon, which reports the key and the call stack. */
    BLOCK_FOR_REQUEST,
    /* It is of no use unless it comes easily. */
    BLOCK_FOR_GUESS,

    /* Added to any of those: it comes from regions that may be pinned. */
    BLOCK_FOR_GPU = 1 << 2,
};

static inline enum block_purpose purpose_for(const tensord_op *op, enum block_purpose purpose)
{
    return purpose | (op->flags & TENSORD_GPU ? BLOCK_FOR_GPU : 0);
}

/* The block is private, until somebody hands it to the caller. */
tensord_block *allocate_block(tensord_client *client, uint64_t size, enum block_purpose purpose,
                              struct error *error);

/* For what an operation receives. */
static inline tensord_block *allocate_for(const tensord_op *op, uint64_t size,
                                          enum block_purpose purpose, struct error *error)
{
    return allocate_block(op->client, size, purpose_for(op, purpose), error);
}

/* Attaches a region and waits for the answer. A refusal is put in the region, and in `error`, but
 * is no failure. */
bool allocate_ask_daemon(tensord_client *client, struct region *region, struct error *error);

/* Gives the operation's layout its stage, if it needs one. */
bool allocate_stage(tensord_op *op, struct error *error);
