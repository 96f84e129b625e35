/* A client's regions, and the quotas that they count against. A region is charged until its last
 * user lets go, which may be long after its client has gone. */
#include "daemon/local/region.h"

#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/rendezvous/sweep.h"

#include <inttypes.h>
#include <stdlib.h>

/* However often others are refused, a client gets Trim no more often than this. */
#define TRIM_INTERVAL (100 * MILLISECOND)

static bool fits(uint64_t used, uint64_t size, uint64_t limit)
{
    return size <= limit && used <= limit - size;
}

static bool check_memory(uint64_t used, uint64_t size, uint64_t limit, const char *key,
                         struct error *error)
{
    return fits(used, size, limit) ||
           error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "a region of %s would pass limits.%s (%s, with %s in use)",
                     text_of_size(size).text, key, text_of_size(limit).text,
                     text_of_size(used).text);
}

static bool check_limits(const struct client *client, enum memory_kind kind, uint64_t size,
                         struct error *error)
{
    const struct context *context = client_context(client);
    const struct limit_settings *limits = &context->settings->limits;
    const struct account *account = client->caller.account;
    struct limit_use use = {"regions", limits->regions, context->counters.regions,
                            account->regions};
    if (!share_check(limits, use, error) ||
        !limit_check(client->region_count, limits->descriptors, "descriptors", error))
        return false;
    struct limit_use gpu_use = {"gpu_memory", limits->gpu_memory,
                                context->counters.gpu_memory_bytes, account->gpu_memory_bytes};
    if (kind == MEMORY_DMA_BUF)
        return share_check_bytes(limits, gpu_use, size, error);
    return check_memory(context->counters.memory_bytes, size, limits->memory, "memory", error) &&
           check_memory(account->memory_bytes, size, limits->memory_per_user, "memory_per_user",
                        error);
}

/* Asks for the idle regions that stand in the way of a new one. Returns how many clients were
 * asked, now or a moment ago. Compaction counts as one, since it too is about to free memory. */
static uint64_t trim_others(struct client *refused, uint64_t size)
{
    const struct context *context = client_context(refused);
    const struct limit_settings *limits = &context->settings->limits;
    bool is_host_full = !fits(context->counters.memory_bytes, size, limits->memory);
    bool is_user_full = !fits(refused->caller.account->memory_bytes, size, limits->memory_per_user);
    if ((!is_host_full && !is_user_full) ||
        !fits(refused->region_bytes, size, MIN(limits->memory, limits->memory_per_user)))
        return 0;

    Pb__Trim trim = PB__TRIM__INIT;
    Pb__Event event = PB__EVENT__INIT;
    event.kind_case = PB__EVENT__KIND_TRIM;
    event.trim = &trim;
    int64_t time = monotonic_now();
    uint64_t asked = compaction_hurry(refused->local);
    struct client *other;
    LIST_FOREACH (other, &refused->local->clients, link) {
        if (other == refused || !(other->features & LOCAL_FEATURE_TRIM) || !other->region_count ||
            (is_user_full && other->caller.account != refused->caller.account))
            continue;
        asked++;
        /* Nor does Trim pile up behind events that the client is not reading. */
        if (time - other->trimmed_at >= TRIM_INTERVAL && !other->is_write_blocked) {
            other->trimmed_at = time;
            client_send(other, &event, true);
        }
    }
    return asked;
}

/* `sign` is 1 or -1. */
static void charge(const struct client_region *region, int sign)
{
    struct counters *counters = &client_context(region->owner)->counters;
    struct account *account = region->owner->caller.account;
    bool is_on_gpu = region->memory->kind == MEMORY_DMA_BUF;
    counters->regions += sign;
    account->regions += sign;
    *(is_on_gpu ? &counters->gpu_memory_bytes : &counters->memory_bytes) += sign * region->size;
    *(is_on_gpu ? &account->gpu_memory_bytes : &account->memory_bytes) += sign * region->size;
}

static void refund(void *argument)
{
    struct client_region *region = argument;
    charge(region, -1);
    LIST_REMOVE(region, in_local);
    caller_unref(&region->owner->caller);
    free(region);
}

struct client_region *region_new(struct client *owner, int fd, uint64_t size, struct gpu *gpu,
                                 struct error *error)
{
    struct context *context = client_context(owner);
    struct client_region *region = malloc(sizeof(*region));
    if (!region) {
        error_no_memory(error);
        return NULL;
    }
    *region = (struct client_region){.owner = owner, .size = size};
    if (!(region->memory = memory_open(context, fd, size, gpu, refund, region, error))) {
        free(region);
        return NULL;
    }
    LIST_INSERT_HEAD(&owner->local->regions, region, in_local);
    owner->caller.references++;
    charge(region, 1);
    return region;
}

void region_attach(struct client_region *region, uint32_t number)
{
    struct client *owner = region->owner;
    ordered_insert(&owner->regions, &region->in_client, 0, number);
    owner->region_count++;
    owner->region_bytes += region->memory->gpu ? 0 : region->size;
}

static bool open_region(struct client *client, const Pb__Attach *attach, int fd, uint64_t *trimmed,
                        struct error *error)
{
    if (attach->kind > MEMORY_DMA_BUF)
        return error_set(error, STATUS_UNIMPLEMENTED, "unknown kind of region %" PRIu32,
                         attach->kind);
    if (attach->region == 0 || ordered_find(&client->regions, 0, attach->region))
        return error_set(error, STATUS_INVALID_ARGUMENT, "region number %" PRIu32 " is not free",
                         attach->region);
    enum memory_kind kind = attach->kind;
    if (kind == MEMORY_DMA_BUF && client_context(client)->settings->gpu.direct == GPU_DIRECT_NO)
        return error_set(error, STATUS_FAILED_PRECONDITION, "a dma-buf needs gpu.direct = yes");
    uint64_t size;
    if (!memory_measure(fd, kind, &size, error))
        return false;
    if (!check_limits(client, kind, size, error)) {
        *trimmed = kind == MEMORY_MEMFD ? trim_others(client, size) : 0;
        return false;
    }
    struct gpu *gpu = NULL;
    if (kind == MEMORY_DMA_BUF && !(gpu = client_gpu(client, bytes_from_proto(attach->gpu), error)))
        return false;
    struct client_region *region = region_new(client, fd, size, gpu, error);
    if (region)
        region_attach(region, attach->region);
    return region != NULL;
}

bool client_attach(struct client *client, const Pb__Attach *attach, uint64_t *trimmed,
                   struct error *error)
{
    int fd = stream_take_descriptor(&client->stream, error);
    if (fd >= 0 && open_region(client, attach, fd, trimmed, error))
        return true;
    if (fd >= 0)
        login_close(client->stream.login, fd);
    /* Requests that use the region may already be on their way, and deserve the real cause. */
    client_remember_refusal(client, attach->region, error);
    return false;
}

static void detach(struct client *client, struct client_region *region)
{
    ordered_remove(&client->regions, &region->in_client);
    client->region_count--;
    client->region_bytes -= region->memory->gpu ? 0 : region->size;
    compaction_consider(region, true);
    memory_unref(region->memory);
}

struct client_region *client_find_region(struct client *client, uint32_t id, struct error *error)
{
    struct client_region *region = region_in_client(ordered_find(&client->regions, 0, id));
    if (!region && client->refusal && client->refused_region == id)
        *error = *client->refusal;
    else if (!region)
        error_set(error, STATUS_INVALID_ARGUMENT, "region %" PRIu32 " is not attached", id);
    return region;
}

bool client_detach(struct client *client, uint32_t id, struct error *error)
{
    struct client_region *region = client_find_region(client, id, error);
    if (region)
        detach(client, region);
    return region != NULL;
}

struct detachment {
    struct sweep sweep;
    struct client *client;
};

static bool detach_one(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct client *client = ((struct detachment *)sweep)->client;
    struct client_region *region = region_in_client(ordered_first(&client->regions));
    if (region)
        detach(client, region);
    else
        caller_unref(&client->caller);
    return region != NULL;
}

void client_detach_all(struct client *client)
{
    client->caller.references++;
    struct detachment detachment = {{.step = detach_one}, client};
    sweep_run_copy(client->local->services.rv, &detachment.sweep, sizeof(detachment));
}

static bool find_memory(void *client, uint32_t id, void **memory, uint64_t *size,
                        struct error *error)
{
    const struct client_region *region = client_find_region(client, id, error);
    if (region) {
        *memory = region->memory;
        *size = region->size;
    }
    return region != NULL;
}

void ranges_hold(struct range_list *ranges)
{
    for (size_t i = 0; i < ranges->count; i++) {
        const struct range *range = &ranges->ranges[i];
        const struct memory *memory = memory_ref(range->memory);
        region_of_memory(memory)->used += range_room(range);
        ranges->is_on_gpu |= memory->kind == MEMORY_DMA_BUF;
    }
}

struct range_list *client_ranges(struct client *client, Pb__Range *const *ranges, size_t count,
                                 struct error *error)
{
    struct range_list *list = ranges_from_proto(ranges, count, find_memory, client, error);
    if (list)
        ranges_hold(list);
    return list;
}

void local_free_ranges(struct range_list *ranges)
{
    for (size_t i = 0; ranges && i < ranges->count; i++) {
        const struct range *range = &ranges->ranges[i];
        struct client_region *region = region_of_memory(range->memory);
        region->used -= range_room(range);
        compaction_consider(region, false);
        memory_unref(range->memory);
    }
    free(ranges);
}
