/* What callers ask of blocks. */
#include "client/lib/client.h"

void *tensord_block_data(const tensord_block *block)
{
    return block->data;
}

size_t tensord_block_size(const tensord_block *block)
{
    return block->size;
}

tensord_block *tensord_block_ref(tensord_block *block)
{
    if (block && client_lock(block->client))
        client_leave(block_ref(block)->client);
    return block;
}

void tensord_block_free(tensord_block *block)
{
    tensord_client *client = block ? block->client : NULL;
    if (!client_lock(client))
        return;
    block_unref(block);
    client_leave(client);
}

tensord_block *tensord_block_region(tensord_block *block)
{
    return tensord_block_ref(block->region ? &block->region->whole : block);
}

bool tensord_is_shared(tensord_client *client, const void *data, size_t size)
{
    if (!client_lock(client))
        return false;
    bool is_shared = pool_find(&client->memory.pool, (uintptr_t)data, size);
    client_leave(client);
    return is_shared;
}

void tensord_memory_info(tensord_client *client, struct tensord_memory_info *info)
{
    *info = (struct tensord_memory_info){0};
    if (!client_lock(client))
        return;
    connection_read(client);
    *info = client->memory.info;
    client_leave(client);
}
