/* Where every element of a sharded group is: a tiling for each tensor, made from the ranks'
 * manifests. It is the slow part of a plan, and serves every step that has the same layout. It does
 * no I/O, and never changes. Any thread, but counting references needs the client's lock. */
#pragma once

#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/tiling.h"

struct atlas_entry {
    struct tiling tiling; /* `whole.offset` is from the first tensor, as if all were packed */
    struct shard *shards;
    size_t shard_count;
    const struct shard *dissenter; /* NULL, or one whose whole tensor is not the first shard's */
};

struct atlas {
    struct memo memo;
    struct arena arena;
    struct manifest **manifests; /* by source */
    size_t source_count;
    struct atlas_entry *entries; /* in the order in which their names first appear */
    size_t count;
    size_t capacity;
    uint32_t *slots; /* a hash table of positions in `entries`, from 1 */
    size_t slot_count;
    uint64_t packed_size;
};

/* Each manifest must be a rank's. The atlas has one reference, and no hash yet. */
struct atlas *atlas_new(struct manifest *const *manifests, size_t count, struct error *error);

/* Whether these manifests are of the run, and have the layouts, that it was made from. */
bool atlas_fits(const struct atlas *atlas, struct manifest *const *manifests, size_t count);

const struct atlas_entry *atlas_find(const struct atlas *atlas, const char *name);

/* Fails if the ranks disagree about the tensor's dtype or shape. */
bool atlas_check_agreement(const struct atlas *atlas, const struct atlas_entry *entry,
                           struct error *error);

/* Fails unless the tensor is there and whole, or for NULL unless all are. The message names what is
 * missing, as in: "w"[0:4, 8:16]. */
bool atlas_check_coverage(const struct atlas *atlas, const char *name, struct error *error);

/* A manifest of the whole tensors, with the metadata and the tree of `notes`. */
struct manifest *atlas_describe(const struct atlas *atlas, const struct manifest_notes *notes,
                                struct error *error);
