/* A group is one uint8 tensor: a manifest, then each tensor's bytes at a multiple of 64. Its user
 * data begins with a mark, which says how long the manifest is and what its hash is.
 * docs/c-api.md has the layout. Any thread, with no lock: a manifest never changes. */
#pragma once

#include "client/lib/tensord.h"
#include "common/error.h"

#define MANIFEST_BYTES_MAX (256 * MIB)
#define GROUP_ALIGNMENT 64

struct group_mark {
    char magic[16];
    uint64_t manifest_size;
    uint64_t hash;
};

/* What a manifest says besides its tensors. With only metadata, it stays at version 1. */
struct manifest_notes {
    struct bytes metadata;
    struct bytes tree;
    uint32_t rank;
    uint32_t ranks; /* 0: the group is no rank's, and has no run and no boxes */
    const char *run;
};

struct manifest_draft {
    const struct tensord_tensor *tensors;
    const struct tensord_shard *shards; /* may be NULL */
    size_t count;
    struct manifest_notes notes;
};

struct manifest {
    _Atomic size_t references;
    struct group_mark mark;
    uint64_t payload_size;
    uint64_t layout_hash; /* of all that it says about its tensors */
    struct manifest_notes notes;
    uint8_t *bytes;
    const struct tensord_tensor **by_name;
    size_t count;
    struct tensord_tensor tensors[];
};

struct group_mark group_mark_of(struct bytes manifest);

/* False if the user data is not a group's. */
bool group_mark_read(struct bytes user_data, struct group_mark *mark);

/* The size of a manifest depends on neither offsets nor sizes. */
size_t manifest_size(const struct manifest_draft *draft);
void manifest_write(const struct manifest_draft *draft, uint8_t *output);

/* Checks everything, against a payload of that size. It keeps a copy of `input`. */
struct manifest *manifest_parse(struct bytes input, uint64_t payload_size, struct error *error);

/* A rank may have several boxes of one tensor, and then this gives one of them. */
const struct tensord_tensor *manifest_find(const struct manifest *manifest, const char *name);

/* Only for a tensor in a rank's manifest. */
static inline struct tensord_shard manifest_shard(const struct tensord_tensor *tensor)
{
    return (struct tensord_shard){tensor->dims + tensor->rank,
                                  tensor->dims + 2 * (size_t)tensor->rank};
}

struct manifest *manifest_ref(struct manifest *manifest);
void manifest_unref(struct manifest *manifest); /* accepts NULL */
