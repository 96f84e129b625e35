/* Cuts a tensor into cells that do not overlap, so that each shard has all of a cell or none of it.
 * A cell with several holders is replicated, and one with none is missing. It does no I/O. Any
 * thread. */
#pragma once

#include "client/lib/tensor/parts.h"
#include "common/tensor.h"

/* One source's box of a tensor. */
struct shard {
    const struct tensord_tensor *tensor;
    const uint64_t *dims;   /* the tensor's, at hand */
    const uint64_t *offset; /* in the whole tensor; NULL: all zeros */
    size_t source;
};

/* One tensor's shards lie in different manifests, so each is a cache miss unless asked for early.
 */
#define SHARDS_AHEAD 8
static inline void shard_prefetch(const struct shard *shard)
{
    __builtin_prefetch(shard->tensor);
    __builtin_prefetch(&shard->tensor->offset);
    __builtin_prefetch(shard->offset);
    __builtin_prefetch(shard->dims);
}

struct cell {
    const uint64_t *bounds; /* start and stop along each dimension; NULL: the whole tensor */
    const struct shard *holders;
    size_t holder_count;
};

struct tiling {
    struct tensord_tensor whole;
    struct identity identity; /* the same for tied tensors */
    const struct cell *cells; /* in the row-major order of their first elements */
    size_t cell_count;
};

/* Fills all but `whole`, in which every shard must lie. It reorders the shards, and they must last
 * as long as the tiling. */
bool tiling_make(struct tiling *tiling, struct shard *shards, size_t count, struct arena *arena,
                 struct error *error);

/* "[0:4, 8:16]" */
struct bounds_text {
    char text[3 + 44 * TENSOR_DIMS_MAX];
};
struct bounds_text bounds_text(const uint64_t *bounds, size_t rank);

/* "float16[2,32]" */
struct tensor_meta_text tensor_text(const struct tensord_tensor *tensor);
