#include "client/lib/memory.h"

#include "client/lib/client.h"
#include "client/lib/mapping.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define IDLE_AGE_MAX (60 * SECOND)
#define SMALL_PAGE_BYTES (4 * KIB)

/* Takes over `fd` and, with `owns_mapping`, `pages`, even if it fails. */
static struct region *region_new(tensord_client *client, int fd, struct pages pages,
                                 bool owns_mapping, struct error *error)
{
    struct region *region = malloc(sizeof(*region));
    if (!region) {
        close(fd);
        if (owns_mapping)
            pages_unmap(pages);
        error_no_memory(error);
        return NULL;
    }
    *region = (struct region){
        .whole = {client, region, pages.base, pages.size, .kind = BLOCK_WHOLE},
        .pages = pages,
        .fd = fd,
        .number = ++client->memory.last_number,
        .owns_mapping = owns_mapping,
    };
    client->memory.info.regions++;
    client->memory.info.region_bytes += pages.size;
    return region;
}

static void region_free(struct region *region)
{
    tensord_client *client = region->whole.client;
    if (connection_is(client, region->epoch)) {
        Pb__Detach detach = PB__DETACH__INIT;
        detach.region = region->number;
        Pb__Request request = REQUEST(DETACH, .detach = &detach);
        connection_tell(client, &request, -1);
    }
    client->memory.info.regions--;
    client->memory.info.region_bytes -= region->pages.size;
    if (region->owns_mapping)
        pages_unmap(region->pages);
    close(region->fd);
    free(region);
}

static void set_idle(struct memory *memory, struct region *region, bool is_idle)
{
    if (region->is_idle == is_idle)
        return;
    region->is_idle = is_idle;
    if (is_idle) {
        region->idle_since = monotonic_now();
        memory->idle_bytes += region->pages.size;
        TAILQ_INSERT_TAIL(&memory->idle, region, idle_links);
    } else {
        memory->idle_bytes -= region->pages.size;
        TAILQ_REMOVE(&memory->idle, region, idle_links);
    }
}

static void trim_to(struct memory *memory, uint64_t limit)
{
    struct region *region;
    struct region *next;
    int64_t now = TAILQ_EMPTY(&memory->idle) ? 0 : monotonic_now();
    TAILQ_FOREACH_SAFE (region, &memory->idle, idle_links, next) {
        if (memory->idle_bytes <= limit && now - region->idle_since < IDLE_AGE_MAX)
            return;
        set_idle(memory, region, false);
        pool_remove(&memory->pool, region);
        region_free(region);
    }
}

void memory_trim(tensord_client *client)
{
    trim_to(&client->memory, client->closed ? 0 : client->memory.idle_limit);
}

tensord_block *block_ref(tensord_block *block)
{
    if (block->references++ == 0)
        block->client->users++;
    return block;
}

void block_unref(tensord_block *block)
{
    if (!block || --block->references)
        return;
    tensord_client *client = block->client;
    struct memory *memory = &client->memory;
    struct region *region = block->region;
    client->users--;
    if (block->kind == BLOCK_MAPPED) {
        mapping_free(block);
        return;
    }
    if (region->is_callers) {
        pool_unindex(&memory->pool, block);
        region_free(region);
        return;
    }
    if (block->kind == BLOCK_CARVED) {
        memory->info.used_bytes -= block->size;
        pool_give_back(&memory->pool, block);
    }
    if (region->carved || region->whole.references)
        return;
    if (region->is_retired) {
        pool_remove(&memory->pool, region);
        region_free(region);
    } else {
        set_idle(memory, region, true);
        memory_trim(client);
    }
}

void memory_retire(struct region *region)
{
    if (!region->is_callers)
        pool_retire(&region->whole.client->memory.pool, region);
}

void memory_shrink(tensord_block *block, size_t size)
{
    struct memory *memory = &block->client->memory;
    memory->info.used_bytes -= block->size - size;
    pool_shrink(&memory->pool, block, size);
}

static void on_attached(tensord_op *op, const Pb__Done *done)
{
    struct region *region = op->block->region;
    if (done->code) {
        region->epoch = 0;
        memory_retire(region);
    }
    block_unref(op->block);
    op->block = NULL;
    op_conclude(op, done);
}

/* Leaves *started alone if there was nothing to do. Until the daemon has answered, the operation
 * keeps the region alive. */
static bool announce(struct region *region, tensord_op **started, struct error *error)
{
    static const struct op_type type = {.name = "attach", .on_done = on_attached};
    tensord_client *client = region->whole.client;
    if (connection_is(client, region->epoch))
        return true;
    tensord_op *op = op_new(client, &type, &(struct op_key){0}, error);
    if (!op)
        return false;
    Pb__Attach attach = PB__ATTACH__INIT;
    attach.region = region->number;
    Pb__Request request = REQUEST(ATTACH, .attach = &attach);
    if (!op_queue(op, &request, region->fd, error)) {
        op_collect(op);
        return false;
    }
    op->block = block_ref(&region->whole);
    region->epoch = client->connection.epoch;
    *started = op;
    return true;
}

bool memory_announce(struct region *region, struct error *error)
{
    tensord_op *op;
    return announce(region, &op, error);
}

/* Brings a refusal, such as a quota's, to the call that made the region. Without a daemon that
 * answers, the region is attached when it is first used. */
static bool is_accepted(struct region *region, struct error *error)
{
    tensord_client *client = region->whole.client;
    tensord_op *op = NULL;
    if (client->connection.socket < 0)
        return true;
    if (!announce(region, &op, error))
        return false;
    op->is_owned = true;
    client_wait(client, &(struct wait){.is_over = op_has_ended, .op = op, .is_nested = true},
                CLIENT_PATIENCE);
    bool is_refused = op->error && connection_is(client, op_epoch(op));
    if (is_refused)
        error_set(error, (enum status)tensord_error_status(op->error), "%s",
                  tensord_error_message(op->error));
    op->is_owned = false;
    op_collect(op);
    return !is_refused;
}

static tensord_block *take(struct memory *memory, size_t size, struct region *region)
{
    tensord_block *block = pool_take(&memory->pool, size, region);
    if (!block)
        return NULL;
    set_idle(memory, block->region, false);
    memory->info.used_bytes += size;
    return block_ref(block);
}

static tensord_block *take_from_new_region(tensord_client *client, size_t size, size_t region_size,
                                           enum refusal refusal, struct error *error)
{
    struct pages pages;
    client_unlock(client);
    int fd = pages_create(region_size, &pages, error);
    client_relock(client);
    struct region *region = fd < 0 ? NULL : region_new(client, fd, pages, true, error);
    if (!region)
        return NULL;
    region->is_large = size >= BLOCK_LARGE_BYTES;
    if (!pool_add(&client->memory.pool, region)) {
        region_free(region);
        error_no_memory(error);
        return NULL;
    }
    client->memory.info.regions_made++;
    tensord_block *block = take(&client->memory, size, region);
    if (refusal == REFUSE_LATER || is_accepted(region, error))
        return block;
    block_unref(block);
    return NULL;
}

tensord_block *memory_allocate(tensord_client *client, uint64_t size, enum refusal refusal,
                               struct error *error)
{
    struct memory *memory = &client->memory;
    /* After a close, free space may be a snapshot that the daemon still serves. */
    if (!client_is_open(client, error))
        return NULL;
    tensord_block *block = size <= INT64_MAX / 2 ? take(memory, size, NULL) : NULL;
    if (block)
        return block;
    if (size > pages_physical_bytes()) {
        error_set(error, STATUS_RESOURCE_EXHAUSTED, "cannot allocate %s on a host with %s",
                  text_of_size(size).text, text_of_size(pages_physical_bytes()).text);
        return NULL;
    }

    connection_read(client); /* releases may be waiting there */
    block = take(memory, size, NULL);
    if (block)
        return block;
    size_t generous = pool_region_size(&memory->pool, size);
    size_t exact = roundup(pool_extent(size), SMALL_PAGE_BYTES);
    bool can_save = generous > exact || memory->idle_bytes;
    block = take_from_new_region(client, size, generous, can_save ? REFUSE_NOW : refusal, error);
    if (block || !can_save || error->status != STATUS_RESOURCE_EXHAUSTED)
        return block;
    trim_to(memory, 0);
    return take_from_new_region(client, size, exact, refusal, error);
}

tensord_status tensord_alloc(tensord_client *client, size_t size, tensord_block **block,
                             tensord_error **error_out)
{
    struct error error;
    *block = NULL;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    *block = memory_allocate(client, size, REFUSE_NOW, &error);
    client_leave(client);
    return *block ? TENSORD_OK : api_fail(&error, error_out);
}

/* Returns a descriptor of our own, or -1. */
static int open_callers(int fd, void *mapping, struct pages *pages, struct error *error)
{
    *pages = (struct pages){.base = mapping};
    if (!pages_measure(fd, &pages->size, error))
        return -1;
    if (pages->size > pages_physical_bytes()) {
        error_set(error, STATUS_RESOURCE_EXHAUSTED, "a memfd of %s is more than this host has",
                  text_of_size(pages->size).text);
        return -1;
    }
    if (!mapping && !pages_map(fd, pages->size, PROT_READ | PROT_WRITE, pages, error))
        return -1;
    int copy = -1;
    if (pages_touch(*pages, error) && (copy = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0)
        error_set_errno(error, errno, "cannot keep the memfd");
    if (copy < 0 && !mapping)
        pages_unmap(*pages);
    return copy;
}

static tensord_block *attach(tensord_client *client, int fd, void *mapping, struct error *error)
{
    struct pages pages;
    client_unlock(client);
    int copy = open_callers(fd, mapping, &pages, error);
    client_relock(client);
    struct region *region = copy < 0 ? NULL : region_new(client, copy, pages, !mapping, error);
    if (!region)
        return NULL;
    region->is_callers = true;
    if (!pool_index(&client->memory.pool, &region->whole)) {
        region_free(region);
        error_set(error, STATUS_ALREADY_EXISTS,
                  "that mapping is attached already, or still in use");
        return NULL;
    }
    tensord_block *block = block_ref(&region->whole);
    if (is_accepted(region, error))
        return block;
    block_unref(block);
    return NULL;
}

tensord_status tensord_attach(tensord_client *client, int fd, void *mapping, tensord_block **block,
                              tensord_error **error_out)
{
    struct error error;
    *block = NULL;
    if (!client_enter(client, &error))
        return api_fail(&error, error_out);
    *block = attach(client, fd, mapping, &error);
    client_leave(client);
    return *block ? TENSORD_OK : api_fail(&error, error_out);
}

void tensord_trim(tensord_client *client)
{
    if (!client_lock(client))
        return;
    connection_read(client);
    trim_to(&client->memory, 0);
    client_leave(client);
}
