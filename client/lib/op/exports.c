#include "client/lib/op/exports.h"

#include "client/lib/op/allocate.h"
#include "client/lib/op/wait.h"

#include <stdlib.h>

#define EXPORTS_MAX 512
#define CHECK_INTERVAL SECOND
#define ROOM_PAUSE_FIRST (5 * MILLISECOND)
#define ROOM_PAUSE_LAST (32 * ROOM_PAUSE_FIRST)

/* The details of an operation that is never sent, and has the region as its block. */
struct gpu_export {
    tensord_op *op;
    struct gpu *gpu;
    struct extent {
        uintptr_t start;
        uintptr_t end;
        uint64_t id;
    } * extents; /* neighbours, by address */
    size_t count;
    size_t capacity;
    TAILQ_ENTRY(gpu_export) links; /* the latest to be used comes first */
};

static void free_export(tensord_op *op)
{
    free(((struct gpu_export *)op_details(op))->extents);
}

static void forget(struct gpu_export *entry)
{
    tensord_client *client = entry->op->client;
    TAILQ_REMOVE(&client->exports, entry, links);
    client->export_count--;
    op_unref(entry->op);
}

void exports_forget(tensord_client *client)
{
    while (!TAILQ_EMPTY(&client->exports))
        forget(TAILQ_FIRST(&client->exports));
}

/* Freed addresses come back, but with another id. */
static bool is_current(const struct gpu_export *entry, uintptr_t low, uintptr_t high)
{
    for (const struct extent *extent = entry->extents; extent < entry->extents + entry->count;
         extent++) {
        struct gpu_allocation now;
        struct error ignored;
        if (extent->start < high && extent->end > low &&
            !(entry->gpu->driver->locate(extent->start, &now, &ignored) && now.is_on_gpu &&
              now.id == extent->id))
            return false;
    }
    return true;
}

static void check_on_timer(tensord_op *op)
{
    if (is_current(op_details(op), 0, UINTPTR_MAX))
        op_set_timer(op, monotonic_now() + CHECK_INTERVAL, check_on_timer);
    else
        forget(op_details(op));
}

static struct gpu_export *recall(tensord_client *client, uintptr_t low, uintptr_t high)
{
    struct gpu_export *entry;
    struct gpu_export *next;
    TAILQ_FOREACH_SAFE (entry, &client->exports, links, next) {
        if (low < entry->extents->start || high > entry->extents[entry->count - 1].end)
            continue;
        if (is_current(entry, low, high) &&
            connection_is(&client->connection, entry->op->block->region->epoch)) {
            TAILQ_REMOVE(&client->exports, entry, links);
            TAILQ_INSERT_HEAD(&client->exports, entry, links);
            return entry;
        }
        forget(entry);
    }
    return NULL;
}

/* Frameworks carve many tensors from one extent, so whole extents are exported. */
static bool find_extents(struct gpu_export *entry, uintptr_t low, uintptr_t high,
                         struct error *error)
{
    const struct gpu_driver *driver = entry->gpu->driver;
    for (uintptr_t at = low; at < high; at = entry->extents[entry->count - 1].end) {
        struct gpu_allocation allocation;
        uintptr_t start;
        size_t size;
        if (!driver->locate(at, &allocation, error))
            return false;
        if (allocation.is_managed)
            return error_set(error, STATUS_UNIMPLEMENTED, "managed memory cannot be exported");
        if (!driver->find_extent(at, &start, &size, error) ||
            !array_reserve(&entry->extents, &entry->capacity, entry->count + 1,
                           sizeof(struct extent), error))
            return false;
        entry->extents[entry->count++] = (struct extent){start, start + size, allocation.id};
    }
    return true;
}

/* Needs no lock. Gives the descriptor, or -1. */
static int export_extents(struct gpu_export *entry, uintptr_t low, uintptr_t high,
                          struct pages *pages, struct error *error)
{
    const struct gpu_driver *driver = entry->gpu->driver;
    int fd = -1;
    int saved;
    if (!gpu_enter(entry->gpu, &saved, error))
        return -1;
    if (find_extents(entry, low, high, error)) {
        size_t page = pages_page_size();
        uintptr_t start = entry->extents->start / page * page;
        uintptr_t end = roundup(entry->extents[entry->count - 1].end, page);
        *pages = (struct pages){(uint8_t *)start, end - start};
        if (!driver->export_pages(start, pages->size, &fd, error))
            fd = -1;
    }
    driver->leave(saved);
    return fd;
}

static bool is_closing(const tensord_client *client, const struct wait *wait)
{
    (void)wait;
    return client->state != CLIENT_OPEN;
}

/* What is only kept for later must not use up the quota. The daemon counts it until its adapters
 * have let go of it, and does not say when that is. */
static bool attach(tensord_client *client, struct region *region, struct error *error)
{
    for (int64_t pause = 0; allocate_ask_daemon(client, region, error);) {
        if (tensord_error_status(region->refusal) != TENSORD_RESOURCE_EXHAUSTED ||
            (pause ? pause == ROOM_PAUSE_LAST : !client->export_count))
            return !region->refusal;
        exports_forget(client);
        pause = pause ? 2 * pause : ROOM_PAUSE_FIRST;
        client_wait(client, &(struct wait){.is_over = is_closing, .skips_tasks = true}, pause);
        tensord_error_free(region->refusal);
        region->refusal = NULL;
    }
    return false;
}

static bool make(struct gpu_export *entry, uintptr_t low, uintptr_t high, struct error *error)
{
    tensord_client *client = entry->op->client;
    struct pages pages;
    client_unlock(client);
    int fd = export_extents(entry, low, high, &pages, error);
    client_relock(client);
    struct region *region =
        fd < 0 ? NULL : region_of_gpu(&client->memory, fd, pages, entry->gpu, error);
    if (!region)
        return false;
    entry->op->block = &region->whole;
    return attach(client, region, error);
}

tensord_block *exports_get(tensord_client *client, struct gpu *gpu, uintptr_t low, uintptr_t high,
                           struct error *error)
{
    static const struct op_type type = {
        .name = "export", .details_size = sizeof(struct gpu_export), .free_details = free_export};
    struct gpu_export *entry = recall(client, low, high);
    if (entry)
        return block_ref(entry->op->block);
    tensord_op *op = op_new(client, &type, &(struct op_key){0}, error);
    if (!op)
        return NULL;
    entry = op_details(op);
    *entry = (struct gpu_export){.op = op, .gpu = gpu};
    if (!make(entry, low, high, error) || !client_is_open(client, error)) {
        op_unref(op);
        return NULL;
    }
    TAILQ_INSERT_HEAD(&client->exports, entry, links);
    if (++client->export_count > EXPORTS_MAX)
        forget(TAILQ_LAST(&client->exports, export_list));
    op_set_timer(op, monotonic_now() + CHECK_INTERVAL, check_on_timer);
    return block_ref(op->block);
}
