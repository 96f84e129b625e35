#include "client/lib/sizes.h"

#include "client/lib/client.h"
#include "client/lib/hash.h"

#include <stdlib.h>

#define SIZES_MAX 16384

struct size {
    struct ordered_node node;
    uint64_t bytes;
};

uint64_t sizes_hash(const struct op_key *key)
{
    uint64_t hash = XXH64(key->peer, strlen(key->peer), 0);
    hash = XXH64(key->space, strlen(key->space), hash);
    return XXH64(key->name, strlen(key->name), hash);
}

static struct size *find(tensord_client *client, uint64_t hash)
{
    return ORDERED_OWNER(ordered_find(&client->sizes, 0, hash), struct size, node);
}

uint64_t sizes_recall(tensord_client *client, uint64_t hash)
{
    struct size *size = find(client, hash);
    return size ? size->bytes : 0;
}

/* When full, the next hash gives way, which is as good as a random one. */
static struct size *make_room(tensord_client *client, uint64_t hash)
{
    if (client->size_count < SIZES_MAX) {
        struct size *size = malloc(sizeof(*size));
        client->size_count += size != NULL;
        return size;
    }
    struct ordered_node *node = ordered_at_or_after(&client->sizes, 0, hash);
    if (!node)
        node = ordered_first(&client->sizes);
    ordered_remove(&client->sizes, node);
    return CONTAINER_OF(node, struct size, node);
}

void sizes_remember(tensord_client *client, uint64_t hash, uint64_t bytes)
{
    struct size *size = find(client, hash);
    if (!size && (size = make_room(client, hash)))
        ordered_insert(&client->sizes, &size->node, 0, hash);
    if (size)
        size->bytes = bytes;
}

void sizes_free(tensord_client *client)
{
    for (struct ordered_node *node; (node = ordered_first(&client->sizes));) {
        ordered_remove(&client->sizes, node);
        free(CONTAINER_OF(node, struct size, node));
    }
}
