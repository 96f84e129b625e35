/* What receiving a tensor, mapping one and reading a group share. These need the client's lock. */
#pragma once

#include "client/lib/manifest.h"
#include "client/lib/op.h"

struct reading {
    tensord_mode mode;
    int64_t deadline;   /* 0: the daemon's */
    uint64_t size_hash; /* not 0: remember the size under this */
    uint64_t needed;    /* by the last NeedBuffer */
    bool is_new;        /* the stage is the result */
    void *data;         /* the caller's destination, if it is in one piece */

    struct tensord_tensor tensor;
    struct group_mark mark;
    struct manifest *manifest; /* of a group that was opened, or is read from */
    struct parts *parts;       /* see group.h */
    bool is_fetching_manifest;
    struct tensor_meta meta;
};

/* Accepts NULL. */
void reading_free(struct reading *reading);

/* Makes the destination a new block. It may let go of the lock. */
bool receive_into_new(tensord_op *op, uint64_t bytes, struct error *error);

/* Sends a request for `op`'s key, into its layout. `receive` says the rest. */
bool receive_send(tensord_op *op, Pb__Receive *receive, struct error *error);

/* The same for chosen bytes. With `may_allocate`, they go to a new block. */
bool receive_selected(tensord_op *op, Pb__Receive *receive, const struct tensord_range *selection,
                      size_t count, bool may_allocate, struct error *error);
