/* What a client remembers so as to save a round trip. It is bounded. One thread at a time. */
#pragma once

#include "client/lib/op/key.h"
#include "client/lib/tensor/manifest.h"

struct cache;

struct cache *cache_new(void);
void cache_free(struct cache *cache); /* accepts NULL */

/* How large each name's tensor was last time, or 0, so that a receive can offer a buffer before it
 * is asked for one. A peer, a namespace and a name are known by their hash. */
uint64_t cache_hash_name(const struct op_key *key);
uint64_t cache_recall_size(struct cache *cache, uint64_t hash);
void cache_keep_size(struct cache *cache, uint64_t hash, uint64_t bytes);

/* Recent manifests: a state dict's is the same at every step. Recalling lends one, or gives NULL.
 * Keeping takes over a reference. */
struct manifest *cache_recall_manifest(struct cache *cache, const struct group_mark *mark,
                                       uint64_t payload_size);
void cache_keep_manifest(struct cache *cache, struct manifest *manifest);
