#include "client/lib/tensor/cache.h"

#include "client/lib/base/hash.h"
#include "common/ordered.h"

#include <stdlib.h>

#define SIZES_MAX 16384
#define MANIFESTS_MAX 16
#define MEMOS_MAX 64

static const size_t memos_kept[MEMO_KINDS] = {[MEMO_ATLAS] = 8, [MEMO_CONSUMER] = MEMOS_MAX};

struct known_size {
    struct ordered_node node;
    uint64_t bytes;
};

struct cache {
    struct ordered_set sizes;
    size_t size_count;
    struct manifest *manifests[MANIFESTS_MAX]; /* most recently used first */
    struct memo *memos[MEMO_KINDS][MEMOS_MAX]; /* likewise */
};

struct cache *cache_new(void)
{
    return calloc(1, sizeof(struct cache));
}

uint64_t cache_hash_name(const struct op_key *key)
{
    uint64_t hash = XXH64(key->peer, strlen(key->peer), 0);
    hash = XXH64(key->space, strlen(key->space), hash);
    return XXH64(key->name, strlen(key->name), hash);
}

static struct known_size *find(struct cache *cache, uint64_t hash)
{
    return ORDERED_OWNER(ordered_find(&cache->sizes, 0, hash), struct known_size, node);
}

uint64_t cache_recall_size(struct cache *cache, uint64_t hash)
{
    struct known_size *size = find(cache, hash);
    return size ? size->bytes : 0;
}

/* When full, the next hash gives way, which is as good as a random one. */
static struct known_size *make_room(struct cache *cache, uint64_t hash)
{
    if (cache->size_count < SIZES_MAX) {
        struct known_size *size = malloc(sizeof(*size));
        cache->size_count += size != NULL;
        return size;
    }
    struct ordered_node *node = ordered_at_or_after(&cache->sizes, 0, hash);
    if (!node)
        node = ordered_first(&cache->sizes);
    ordered_remove(&cache->sizes, node);
    return CONTAINER_OF(node, struct known_size, node);
}

void cache_keep_size(struct cache *cache, uint64_t hash, uint64_t bytes)
{
    struct known_size *size = find(cache, hash);
    if (!size && (size = make_room(cache, hash)))
        ordered_insert(&cache->sizes, &size->node, 0, hash);
    if (size)
        size->bytes = bytes;
}

static void move_to_front(struct cache *cache, size_t position, struct manifest *manifest)
{
    memmove(cache->manifests + 1, cache->manifests, position * sizeof(struct manifest *));
    cache->manifests[0] = manifest;
}

struct manifest *cache_recall_manifest(struct cache *cache, const struct group_mark *mark,
                                       uint64_t payload_size)
{
    for (size_t i = 0; i < MANIFESTS_MAX && cache->manifests[i]; i++) {
        struct manifest *manifest = cache->manifests[i];
        if (memcmp(&manifest->mark, mark, sizeof(*mark)) == 0 &&
            manifest->payload_size == payload_size) {
            move_to_front(cache, i, manifest);
            return manifest;
        }
    }
    return NULL;
}

void cache_keep_manifest(struct cache *cache, struct manifest *manifest)
{
    manifest_unref(cache->manifests[MANIFESTS_MAX - 1]);
    move_to_front(cache, MANIFESTS_MAX - 1, manifest);
}

/* No tensor has an empty name, so these times share the table of sizes. */
int64_t cache_recall_silence(struct cache *cache, const char *peer)
{
    return (int64_t)cache_recall_size(cache,
                                      cache_hash_name(&(struct op_key){peer, "", "", 0, 0, 0}));
}

void cache_keep_silence(struct cache *cache, const char *peer, int64_t until)
{
    cache_keep_size(cache, cache_hash_name(&(struct op_key){peer, "", "", 0, 0, 0}),
                    (uint64_t)until);
}

void memo_unref(struct memo *memo)
{
    if (memo && --memo->references == 0)
        memo->destroy(memo);
}

/* Where the memo with this hash is, or else the place that is next to be given up. */
static size_t place_of(const struct cache *cache, enum memo_kind kind, uint64_t hash)
{
    struct memo *const *memos = cache->memos[kind];
    size_t position = 0;
    while (position + 1 < memos_kept[kind] && memos[position] && memos[position]->hash != hash)
        position++;
    return position;
}

void cache_keep_memo(struct cache *cache, enum memo_kind kind, struct memo *memo)
{
    struct memo **memos = cache->memos[kind];
    size_t position = place_of(cache, kind, memo->hash);
    memo->references++;
    memo_unref(memos[position]);
    memmove(memos + 1, memos, position * sizeof(struct memo *));
    memos[0] = memo;
}

struct memo *cache_recall_memo(struct cache *cache, enum memo_kind kind, uint64_t hash)
{
    struct memo *memo = cache->memos[kind][place_of(cache, kind, hash)];
    if (!memo || memo->hash != hash)
        return NULL;
    cache_keep_memo(cache, kind, memo);
    return memo;
}

void cache_free(struct cache *cache)
{
    if (!cache)
        return;
    for (size_t i = 0; i < MANIFESTS_MAX; i++)
        manifest_unref(cache->manifests[i]);
    for (size_t kind = 0; kind < MEMO_KINDS; kind++)
        for (size_t i = 0; i < MEMOS_MAX; i++)
            memo_unref(cache->memos[kind][i]);
    for (struct ordered_node *node; (node = ordered_first(&cache->sizes));) {
        ordered_remove(&cache->sizes, node);
        free(CONTAINER_OF(node, struct known_size, node));
    }
    free(cache);
}
