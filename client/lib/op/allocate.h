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
};

/* The block is private, until somebody hands it to the caller. */
tensord_block *allocate_block(tensord_client *client, uint64_t size, enum block_purpose purpose,
                              struct error *error);

/* Gives the operation's layout its stage, if it needs one. */
bool allocate_stage(tensord_op *op, struct error *error);
