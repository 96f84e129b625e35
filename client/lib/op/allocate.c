#include "client/lib/op/allocate.h"

#include "client/lib/op/request.h"
#include "client/lib/op/wait.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>

/* A fraction of what it takes to fill fresh memory. */
#define RELEASE_WAIT_PER_MIB (50 * MICROSECOND)

/* Other clients have been asked for their idle memory. Each pause is twice the one before. */
#define TRIM_PAUSE_FIRST (5 * MILLISECOND)
#define TRIM_PAUSE_LAST (160 * MILLISECOND)

/* Waits for the daemon's answer, and puts a refusal in the region. Without a daemon that answers,
 * the region counts as accepted, and is attached when it is first used. */
static bool ask_daemon(tensord_client *client, struct region *region, bool *others_may_yield,
                       struct error *error)
{
    struct connection *connection = &client->connection;
    if (connection->socket < 0 || connection_is_frozen(connection))
        return true;
    tensord_op *op = request_attach(region, error);
    if (!op)
        return false;
    connection_probe(connection);
    client_wait(client, &(struct wait){.is_over = wait_op_has_ended, .op = op, .skips_tasks = true},
                CONNECTION_PATIENCE);
    if (op->error && client->state == CLIENT_OPEN && connection_is(connection, op_epoch(op))) {
        region->refusal = api_error_copy(op->error);
        api_error_unwrap(op->error, error);
        *others_may_yield = op->result.count;
    }
    op_unref(op);
    return client_is_open(client, error);
}

bool allocate_ask_daemon(tensord_client *client, struct region *region, struct error *error)
{
    bool others_may_yield;
    return ask_daemon(client, region, &others_may_yield, error);
}

/* A new region, which may have been refused. The caller drops the reference to its whole. */
static struct region *propose(tensord_client *client, size_t size, bool *others_may_yield,
                              struct error *error)
{
    struct pages pages;
    *others_may_yield = false;
    int fd = pages_create(size, &pages, error);
    struct region *region = fd < 0 ? NULL : region_new(&client->memory, fd, pages, true, error);
    if (!region || ask_daemon(client, region, others_may_yield, error))
        return region;
    block_unref(&region->whole);
    return NULL;
}

struct room_wait {
    struct wait wait;
    struct pool *pool;
};

static bool has_room(const tensord_client *client, const struct wait *wait)
{
    return client->state != CLIENT_OPEN ||
           pool_has_room(CONTAINER_OF(wait, struct room_wait, wait)->pool, wait->amount);
}

static bool wait_for_room(tensord_client *client, uint64_t size, bool for_gpu, int64_t timeout)
{
    struct room_wait room = {{.is_over = has_room, .amount = size, .skips_tasks = true},
                             memory_pool(&client->memory, for_gpu)};
    return client_wait(client, &room.wait, timeout) == TENSORD_READY;
}

/* In a loop of publishing and receiving, the last snapshot's release is only a moment away. */
static void wait_for_release(tensord_client *client, uint64_t size, bool for_gpu)
{
    if (size < BLOCK_LARGE_BYTES || client->snapshot_bytes < size || !client->expects_releases)
        return;
    connection_probe(&client->connection);
    if (!wait_for_room(client, size, for_gpu, (int64_t)(size / MIB) * RELEASE_WAIT_PER_MIB))
        client->expects_releases = false;
}

/* Tries again while memory may come free: this client's idle regions, and then those of others. */
static struct region *insist(tensord_client *client, uint64_t size, bool for_gpu,
                             struct region *region, bool others_may_yield, struct error *error)
{
    size_t exact = roundup(pool_extent(size), pages_page_size());
    for (int64_t pause = TRIM_PAUSE_FIRST; region && region->refusal; pause *= 2) {
        bool can_save = region->pages.size > exact || client->memory.idle_bytes;
        if (error->status != STATUS_RESOURCE_EXHAUSTED || (!can_save && !others_may_yield) ||
            pause > TRIM_PAUSE_LAST)
            break;
        if (!can_save)
            wait_for_room(client, size, for_gpu, pause);
        block_unref(&region->whole);
        memory_trim(&client->memory);
        region = propose(client, exact, &others_may_yield, error);
    }
    return region;
}

static bool fill(tensord_client *client, struct region *region, struct error *error)
{
    client_unlock(client);
    bool ok = pages_fill(region->pages, error);
    client_relock(client);
    return ok && client_is_open(client, error);
}

static tensord_block *take_from_new_region(tensord_client *client, uint64_t size,
                                           enum block_purpose purpose, bool for_gpu,
                                           struct error *error)
{
    bool others_may_yield;
    struct region *region =
        propose(client, pool_region_size(memory_pool(&client->memory, for_gpu), size),
                &others_may_yield, error);
    if (purpose != BLOCK_FOR_GUESS)
        region = insist(client, size, for_gpu, region, others_may_yield, error);
    if (!region)
        return NULL;
    tensord_block *block = region->refusal ? memory_take(&client->memory, size, for_gpu) : NULL;
    if (!block && (region->refusal ? purpose == BLOCK_FOR_REQUEST : fill(client, region, error)))
        block = memory_add(region, size, for_gpu, error);
    block_unref(&region->whole);
    return block;
}

tensord_block *allocate_block(tensord_client *client, uint64_t size, enum block_purpose purpose,
                              struct error *error)
{
    bool for_gpu = purpose & BLOCK_FOR_GPU;
    purpose &= ~BLOCK_FOR_GPU;
    /* After a close, free space may be a snapshot that the daemon still serves. */
    if (!client_is_open(client, error))
        return NULL;
    tensord_block *block =
        size <= INT64_MAX / 2 ? memory_take(&client->memory, size, for_gpu) : NULL;
    if (block)
        return block;
    if (size > pages_physical_bytes()) {
        error_set(error, STATUS_RESOURCE_EXHAUSTED, "cannot allocate %s on a host with %s",
                  text_of_size(size).text, text_of_size(pages_physical_bytes()).text);
        return NULL;
    }
    connection_read(&client->connection); /* releases may be waiting there */
    if (purpose != BLOCK_FOR_GUESS)
        wait_for_release(client, size, for_gpu);
    if (!client_is_open(client, error))
        return NULL;
    block = memory_take(&client->memory, size, for_gpu);
    return block ? block : take_from_new_region(client, size, purpose, for_gpu, error);
}

bool allocate_stage(tensord_op *op, struct error *error)
{
    struct layout *layout = &op->layout;
    /* The daemon would never hear of the stage of an unexported loan, nor so of its refusal. */
    enum block_purpose purpose = (layout->leaves_gpu ? BLOCK_FOR_CALLER : BLOCK_FOR_REQUEST) |
                                 (layout->stages_gpu ? BLOCK_FOR_GPU : 0);
    return !layout->stage_bytes ||
           (layout->stage = allocate_block(op->client, layout->stage_bytes, purpose, error));
}

static tensord_status allocate_for_caller(tensord_client *client, size_t size, bool is_private,
                                          tensord_block **block, tensord_error **error_out)
{
    struct error error;
    *block = NULL;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    *block =
        allocate_block(client, size, BLOCK_FOR_CALLER | (is_private ? BLOCK_FOR_GPU : 0), &error);
    if (*block)
        (*block)->is_private = is_private;
    client_leave(client);
    return *block ? TENSORD_OK : api_fail(&error, error_out);
}

tensord_status tensord_alloc(tensord_client *client, size_t size, tensord_block **block,
                             tensord_error **error)
{
    return allocate_for_caller(client, size, false, block, error);
}

tensord_status tensord_alloc_stage(tensord_client *client, size_t size, tensord_block **block,
                                   tensord_error **error)
{
    return allocate_for_caller(client, size, true, block, error);
}

static struct region *region_of_memfd(tensord_client *client, int fd, void *mapping,
                                      struct error *error)
{
    struct pages pages = {.base = mapping};
    if (!pages_measure(fd, &pages.size, error))
        return NULL;
    if (pages.size > pages_physical_bytes()) {
        error_set(error, STATUS_RESOURCE_EXHAUSTED, "a memfd of %s is more than this host has",
                  text_of_size(pages.size).text);
        return NULL;
    }
    if (!mapping && !pages_map(fd, pages.size, PROT_READ | PROT_WRITE, &pages, error))
        return NULL;
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy >= 0)
        return region_new(&client->memory, copy, pages, !mapping, error);
    error_set_errno(error, errno, "cannot keep the memfd");
    if (!mapping)
        pages_unmap(pages);
    return NULL;
}

static bool accept_memfd(tensord_client *client, struct region *region, struct error *error)
{
    if (!pool_index(&client->memory.pool, &region->whole))
        return error_set(error, STATUS_ALREADY_EXISTS,
                         "that mapping is attached already, or still in use");
    region->place = REGION_ATTACHED;
    for (int64_t pause = TRIM_PAUSE_FIRST;; pause *= 2) {
        bool others_may_yield = false;
        if (!ask_daemon(client, region, &others_may_yield, error))
            return false;
        if (!region->refusal)
            break;
        if ((!others_may_yield && !client->memory.idle_bytes) || pause > TRIM_PAUSE_LAST)
            return false;
        if (!client->memory.idle_bytes)
            wait_for_room(client, region->pages.size, false, pause);
        memory_trim(&client->memory);
        tensord_error_free(region->refusal);
        region->refusal = NULL;
    }
    client_unlock(client);
    bool ok = pages_touch(region->pages, error);
    client_relock(client);
    return ok;
}

tensord_status tensord_attach(tensord_client *client, int fd, void *mapping, tensord_block **block,
                              tensord_error **error_out)
{
    struct error error;
    *block = NULL;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    struct region *region = region_of_memfd(client, fd, mapping, &error);
    if (region && accept_memfd(client, region, &error))
        *block = &region->whole;
    else if (region)
        block_unref(&region->whole);
    client_leave(client);
    return *block ? TENSORD_OK : api_fail(&error, error_out);
}
