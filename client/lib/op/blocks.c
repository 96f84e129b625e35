/* What callers ask of blocks. */
#include "client/lib/op/exports.h"

static tensord_client *client_of(const tensord_block *block)
{
    return block ? CONTAINER_OF(block->memory, tensord_client, memory) : NULL;
}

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
    if (client_lock(client_of(block)))
        client_leave(client_of(block_ref(block)));
    return block;
}

void tensord_block_free(tensord_block *block)
{
    tensord_client *client = client_of(block);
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
    bool is_shared = memory_block_at(&client->memory, (uintptr_t)data, size);
    client_leave(client);
    return is_shared;
}

void tensord_memory_info(tensord_client *client, struct tensord_memory_info *info)
{
    *info = (struct tensord_memory_info){0};
    if (!client_lock(client))
        return;
    connection_read(&client->connection);
    *info = client->memory.info;
    client_leave(client);
}

void tensord_trim(tensord_client *client)
{
    if (!client_lock(client))
        return;
    connection_read(&client->connection);
    exports_forget(client);
    memory_trim(&client->memory);
    client_unlock(client);
    unpinner_wait(&client->memory.unpinner);
    client_relock(client);
    client_leave(client);
}
