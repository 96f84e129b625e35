/* Copies between one block and pieces of GPU or host memory. Any thread, with no lock.
 *
 * Long pieces go to the GPU's copy engine, and short ones to one kernel. Nothing is still queued
 * once copier_finish returns, whatever has failed, so to its caller this is a memcpy. The caller's
 * own work on the pieces must be over: see op/fence.h. */
#pragma once

#include "client/lib/memory/memory.h"

enum copy_direction {
    INTO_BLOCK,
    OUT_OF_BLOCK,
};

struct copier {
    struct region *region;
    enum copy_direction direction;
    struct gpu_finder finder;
    struct error failure;  /* with STATUS_OK while there is none */
    struct error slowdown; /* the same, for what only made it slow */

    /* The GPU that the thread has entered, or NULL. */
    struct gpu *gpu;
    int saved;
    struct gpu_lane *lane;
    bool is_pinned;
    size_t listed; /* in the lane's table */
};

/* The block must have been made with BLOCK_FOR_GPU. */
void copier_begin(struct copier *copier, const tensord_block *block, enum copy_direction direction);

/* One piece at `address`, in `gpu` or with NULL in the host, and its place in the block. */
void copier_add(struct copier *copier, struct gpu *gpu, uint8_t *address, uint8_t *in_block,
                uint64_t bytes);

/* The same for each piece of a range that has a true count, one after another in the block. */
void copier_add_range(struct copier *copier, struct gpu *gpu, const struct tensord_range *range,
                      uint8_t *in_block);

/* The same for the cursor's next bytes, wherever they are. */
void copier_add_next(struct copier *copier, struct range_cursor *cursor, uint8_t *in_block,
                     uint64_t bytes);

/* The GPU that has these bytes, or NULL. A failure is the copier's. */
struct gpu *copier_find(struct copier *copier, const uint8_t *address, uint64_t bytes);

bool copier_finish(struct copier *copier, struct error *error);
