/* What names a tensor, and what describes one. */
#pragma once

#include "common/error.h"

#define TENSOR_NAME_MAX 512
#define TENSOR_SPACE_MAX 255
#define TENSOR_DIMS_MAX 32
#define TENSOR_USER_DATA_MAX 4096
#define TENSOR_FAILURE_MESSAGE_MAX 2048      /* a longer one is shortened */
#define TENSOR_FAILURE_ORIGIN_MAX (32 * KIB) /* likewise */

/* In the FAILED_PRECONDITION that answers a plain read of a name whose members have the data. */
#define TENSOR_IS_IN_SHARDS "is published in shards"

struct tensor_key {
    struct bytes space; /* the namespace */
    struct bytes name;
    int64_t step;
};

struct tensor_meta {
    uint32_t dtype; /* DTYPE_NONE: nothing is known */
    bool dead;
    uint8_t rank;
    uint64_t bytes;
    uint64_t dims[TENSOR_DIMS_MAX]; /* only the first `rank` are defined */
};

/* Names and namespaces are UTF-8 without NUL. Only a prefix may be empty. */
bool tensor_key_check(const struct tensor_key *key, bool is_prefix, struct error *error);

/* Fills `meta`. `serialised_bytes` counts only for types whose size the shape does not give. */
bool tensor_meta_init(struct tensor_meta *meta, uint32_t dtype, const uint64_t *dims, size_t rank,
                      uint64_t serialised_bytes, struct error *error);

/* Refuses an unknown dtype, and a size that disagrees with the shape. A dead tensor has 0 bytes. */
bool tensor_meta_check(const struct tensor_meta *meta, struct error *error);

/* False if the count passes INT64_MAX. */
bool tensor_meta_elements(const struct tensor_meta *meta, uint64_t *elements);

bool tensor_meta_equal(const struct tensor_meta *a, const struct tensor_meta *b);

/* The bytes of `meta` in use, for keeping or copying no more than that. */
static inline size_t tensor_meta_size(const struct tensor_meta *meta)
{
    return offsetof(struct tensor_meta, dims) + meta->rank * sizeof(meta->dims[0]);
}

/* "float16[2,32,4096]", or "dead". */
struct tensor_meta_text {
    char text[32 + 21 * TENSOR_DIMS_MAX];
};
struct tensor_meta_text tensor_meta_text(const struct tensor_meta *meta);
