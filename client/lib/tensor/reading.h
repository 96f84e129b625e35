/* What every kind of receive shares: its request, its buffer and its result. These need the
 * client's lock. */
#pragma once

#include "client/lib/tensor/parts.h"
#include "common/tensor.h"

/* A receive's details. */
struct reading {
    tensord_mode mode;
    int64_t deadline;   /* for fetching a manifest; 0: the daemon's */
    uint64_t name_hash; /* not 0: remember the size under this */
    uint64_t needed;    /* by the last NeedBuffer */
    bool is_new;        /* the stage is the result */
    bool is_fetching_manifest;
    bool wants_staging; /* it has failed only because no adapter can write its GPU memory */
    void *data;         /* the caller's destination, if it is in one piece */

    struct tensord_tensor tensor;
    struct group_mark mark;
    struct manifest *manifest; /* of a group that was opened, or is read from */
    struct parts *parts;
    struct tensor_meta meta;
};

static inline struct reading *reading_of(const tensord_op *op)
{
    return op_details(op);
}

static inline bool mode_moves_bytes(tensord_mode mode)
{
    return mode == TENSORD_READ || mode == TENSORD_PEEK;
}

/* Makes an empty layout one new block, which it takes over. NULL is a failed allocation. */
bool reading_use_block(tensord_op *op, tensord_block *block, struct error *error);

/* Sends a request for `op`'s key, into its layout. `receive` says the rest. */
bool reading_send(tensord_op *op, Pb__Receive *receive, struct error *error);

/* The same for chosen bytes. With reading->is_new it first makes a block for them, which may let go
 * of the lock. */
bool reading_send_selection(tensord_op *op, Pb__Receive *receive,
                            const struct tensord_range *selection, size_t count,
                            struct error *error);

void reading_on_need_buffer(tensord_op *op, const Pb__NeedBuffer *need);

/* Fills the result from a successful answer. */
bool reading_accept(tensord_op *op, const Pb__Done *done, struct error *error);

/* Puts the bytes where they belong and ends the operation, or leaves that to a task. */
void reading_deliver(tensord_op *op);
