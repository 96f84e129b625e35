#include "daemon/rendezvous/cache.h"

#include <stdlib.h>
#include <xxhash.h>

struct cached {
    struct ordered_node node;
    TAILQ_ENTRY(cached) link;
    bool has_details;
    struct tensor_meta meta;
};

uint64_t cache_key(const struct rendezvous *rv, const char *user, const struct tensor_key *key)
{
    uint64_t hash = XXH3_64bits_withSeed(user, strlen(user), rv->boot);
    hash = XXH3_64bits_withSeed(key->space.data, key->space.size, hash);
    return XXH3_64bits_withSeed(key->name.data, key->name.size, hash);
}

static struct cached *use(struct rv_peer *peer, uint64_t key)
{
    struct rendezvous *rv = peer->rv;
    struct cached *entry =
        ORDERED_OWNER(ordered_find(&rv->cache, (int64_t)peer->boot, key), struct cached, node);
    if (entry) {
        TAILQ_REMOVE(&rv->cache_by_use, entry, link);
        TAILQ_INSERT_TAIL(&rv->cache_by_use, entry, link);
    }
    return entry;
}

bool cache_find(struct rv_peer *peer, uint64_t key, struct tensor_meta *meta, bool *has_details)
{
    const struct cached *entry = use(peer, key);
    if (entry) {
        memcpy(meta, &entry->meta, tensor_meta_size(&entry->meta));
        *has_details = entry->has_details;
    }
    return entry != NULL;
}

void cache_store(struct rv_peer *peer, uint64_t key, const struct tensor_meta *meta,
                 bool has_details)
{
    struct rendezvous *rv = peer->rv;
    struct cached *entry = use(peer, key);
    if (!entry) {
        entry = malloc(sizeof(*entry));
        if (!entry)
            return;
        ordered_insert(&rv->cache, &entry->node, (int64_t)peer->boot, key);
        TAILQ_INSERT_TAIL(&rv->cache_by_use, entry, link);
        rv->cache_size++;
    }
    memcpy(&entry->meta, meta, tensor_meta_size(meta));
    entry->has_details = has_details;
    cache_trim(rv, (size_t)rv->settings->limits.metadata_cache, 2);
}

void cache_trim(struct rendezvous *rv, size_t entries, size_t most)
{
    struct cached *next = TAILQ_FIRST(&rv->cache_by_use);
    for (; rv->cache_size > entries && most; rv->cache_size--, most--) {
        struct cached *entry = next;
        next = TAILQ_NEXT(entry, link);
        TAILQ_REMOVE(&rv->cache_by_use, entry, link);
        ordered_remove(&rv->cache, &entry->node);
        free(entry);
    }
}
