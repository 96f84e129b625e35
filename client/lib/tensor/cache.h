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

/* Until when a peer is not worth waiting for, or 0. */
int64_t cache_recall_silence(struct cache *cache, const char *peer);
void cache_keep_silence(struct cache *cache, const char *peer, int64_t until);

/* How the larger things that flows keep between calls begin. The most recent of each kind stay. */
struct memo {
    uint64_t hash;
    size_t references;
    void (*destroy)(struct memo *memo);
};

enum memo_kind {
    MEMO_ATLAS,
    MEMO_CONSUMER,
    MEMO_KINDS,
};

/* Recalling lends one, or gives NULL. Keeping takes its own reference, and replaces any memo with
 * the same hash. */
struct memo *cache_recall_memo(struct cache *cache, enum memo_kind kind, uint64_t hash);
void cache_keep_memo(struct cache *cache, enum memo_kind kind, struct memo *memo);
void memo_unref(struct memo *memo); /* accepts NULL */
