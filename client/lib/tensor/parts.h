/* The tensors that a reader wants, and how each reaches its destination. Bytes move once, however
 * many parts name them, and no byte of a destination is written twice. Unless it says otherwise,
 * each function needs the client's lock. */
#pragma once

#include "client/lib/op/allocate.h"
#include "client/lib/tensor/manifest.h"

enum route {
    ROUTE_NONE,    /* it is empty, or its twin is in the same place */
    ROUTE_DIRECT,  /* moves to its destination */
    ROUTE_NEW,     /* moves to the result's block */
    ROUTE_COPY,    /* is copied from its twin, which has the same bytes */
    ROUTE_SCATTER, /* moves to scratch space, and is copied from there */
    ROUTE_COMPARE, /* moves to scratch space, and must equal its twin, which has the same place */
};

/* A hash that stands for some bytes at the source, or for a destination. */
struct identity {
    uint64_t low;
    uint64_t high;
};

struct part {
    struct tensord_tensor tensor;
    const struct origin *origin; /* the plan's */
    struct identity source;
    struct identity place;
    const struct tensord_range *ranges; /* the caller's destination; with none it gets a new one */
    size_t range_count;
    bool needs_one_piece; /* its destination is in pieces, and its shards interleave */

    enum route route;
    const struct part *twin;
    struct tensord_range space; /* in the result's block, or the scratch block */
};

struct parts {
    struct arena arena; /* for all that the parts point to, but their names */
    tensord_block *block;
    tensord_block *scratch;
    bool has_comparisons;
    uint64_t bytes_to_finish; /* what parts_finish copies and compares */

    /* The last index list that was copied: the buffers of a paged cache share one. */
    struct tensord_range last_indexed;
    const uint32_t *last_indexes;
    struct identity last_indexes_identity;

    size_t count;
    struct part *items;
};

/* It has no parts until parts_reserve, which gives it that many of all zeros. */
struct parts *parts_new(struct error *error);
bool parts_reserve(struct parts *parts, size_t count, struct error *error);
void parts_free(struct parts *parts); /* accepts NULL */

/* Every tensor of a group, where it lies in a new block for the whole payload. This and parts_route
 * may let go of the lock. */
struct parts *parts_of_payload(tensord_op *op, const struct manifest *manifest,
                               struct error *error);

void identity_add(struct identity *identity, const void *data, size_t size);

/* Checks and copies the caller's destination for a part whose tensor is known. */
bool part_set_destination(struct parts *parts, struct part *part, const struct tensord_part *wanted,
                          struct error *error);

/* For a part that has a destination, and is not empty. */
bool part_is_in_pieces(const struct part *part);

/* Numbers the parts' offsets as if they were packed, so that tied ones share one. */
bool parts_pack_offsets(struct parts *parts, struct error *error);

/* For parts_route. Refused memory must not be touched, and a GPU read would not notice in time. */
static inline enum block_purpose purpose_of_parts(const tensord_op *op)
{
    return op->fence ? BLOCK_FOR_CALLER | BLOCK_FOR_GPU : purpose_for(op, BLOCK_FOR_REQUEST);
}

/* Chooses each route, refuses destinations that overlap, and makes the blocks. */
bool parts_route(struct parts *parts, tensord_client *client, enum block_purpose purpose,
                 struct error *error);

/* Where the transfer puts a part, and in how many ranges: 0 if it does not move. */
size_t part_target(const struct part *part, const struct tensord_range **ranges);

/* Once the bytes have come, and any fence has passed: copies and compares. It may let go of the
 * lock. */
bool parts_finish(const struct parts *parts, tensord_op *op, struct error *error);

/* Makes the parts and their block the result of `op`. */
void parts_hand_over(struct parts *parts, tensord_op *op);
