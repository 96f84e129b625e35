/* A client's regions, and the quotas that they count against. A region is charged until its last
 * user lets go, which may be long after its client has gone. */
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/local/client.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* However often others are refused, a client gets Trim no more often than this. */
#define TRIM_INTERVAL (100 * MILLISECOND)

struct account {
    struct ordered_node node;
    uint64_t bytes;
};

struct region {
    struct ordered_node in_client;
    struct local *local;
    struct account *account;
    uint64_t size;
    struct memory *memory;
};

static struct account *account_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct account, node);
}

static struct region *region_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct region, in_client);
}

uint64_t local_largest_account(const struct local *local)
{
    uint64_t largest = 0;
    struct ordered_node *node = ordered_first(&local->accounts);
    for (; node; node = ordered_next(node))
        largest = MAX(largest, account_of(node)->bytes);
    return largest;
}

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

static bool check_limits(const struct client *client, const struct account *account, uint64_t size,
                         struct error *error)
{
    const struct context *context = client_context(client);
    const struct limit_settings *limits = &context->settings->limits;
    return limit_check(context->counters.regions, limits->regions, "regions", error) &&
           limit_check(client->region_count, limits->descriptors, "descriptors", error) &&
           check_memory(context->counters.memory_bytes, size, limits->memory, "memory", error) &&
           check_memory(account ? account->bytes : 0, size, limits->memory_per_user,
                        "memory_per_user", error);
}

/* Asks for the idle regions that stand in the way of a new one. Returns how many clients were
 * asked, now or a moment ago. */
static uint64_t trim_others(struct client *refused, uint64_t user_bytes, uint64_t size)
{
    const struct context *context = client_context(refused);
    const struct limit_settings *limits = &context->settings->limits;
    bool is_host_full = !fits(context->counters.memory_bytes, size, limits->memory);
    bool is_user_full = !fits(user_bytes, size, limits->memory_per_user);
    if ((!is_host_full && !is_user_full) ||
        !fits(refused->region_bytes, size, MIN(limits->memory, limits->memory_per_user)))
        return 0;

    Pb__Trim trim = PB__TRIM__INIT;
    Pb__Event event = PB__EVENT__INIT;
    event.kind_case = PB__EVENT__KIND_TRIM;
    event.trim = &trim;
    int64_t time = monotonic_now();
    uint64_t asked = 0;
    struct client *other;
    LIST_FOREACH (other, &refused->local->clients, link) {
        if (other == refused || !(other->features & LOCAL_FEATURE_TRIM) || !other->region_count ||
            (is_user_full && strcmp(other->caller.user, refused->caller.user) != 0))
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

static struct region *charge(struct client *client, uint64_t size, uint64_t *trimmed,
                             struct error *error)
{
    struct local *local = client->local;
    uid_t uid = client->identity.credentials.uid;
    struct account *account = account_of(ordered_find(&local->accounts, 0, uid));
    if (!check_limits(client, account, size, error)) {
        *trimmed = trim_others(client, account ? account->bytes : 0, size);
        return NULL;
    }
    struct region *region = malloc(sizeof(*region));
    if (region && !account && (account = calloc(1, sizeof(*account))))
        ordered_insert(&local->accounts, &account->node, 0, uid);
    if (!region || !account) {
        free(region);
        error_no_memory(error);
        return NULL;
    }
    *region = (struct region){.local = local, .account = account, .size = size};
    account->bytes += size;
    local->services.context->counters.regions++;
    local->services.context->counters.memory_bytes += size;
    return region;
}

static void refund(void *owner)
{
    struct region *region = owner;
    struct counters *counters = &region->local->services.context->counters;
    counters->regions--;
    counters->memory_bytes -= region->size;
    region->account->bytes -= region->size;
    if (region->account->bytes == 0) {
        ordered_remove(&region->local->accounts, &region->account->node);
        free(region->account);
    }
    free(region);
}

static bool open_region(struct client *client, const Pb__Attach *attach, int fd, uint64_t *trimmed,
                        struct error *error)
{
    if (attach->kind != MEMORY_MEMFD)
        return error_set(error, STATUS_UNIMPLEMENTED, "unknown kind of region %" PRIu32,
                         attach->kind);
    if (attach->region == 0 || ordered_find(&client->regions, 0, attach->region))
        return error_set(error, STATUS_INVALID_ARGUMENT, "region number %" PRIu32 " is not free",
                         attach->region);
    uint64_t size;
    struct region *region =
        memory_measure(fd, &size, error) ? charge(client, size, trimmed, error) : NULL;
    if (!region)
        return false;
    region->memory = memory_open(client_context(client), fd, size, refund, region, error);
    if (!region->memory) {
        refund(region);
        return false;
    }
    ordered_insert(&client->regions, &region->in_client, 0, attach->region);
    client->region_count++;
    client->region_bytes += size;
    return true;
}

bool client_attach(struct client *client, const Pb__Attach *attach, uint64_t *trimmed,
                   struct error *error)
{
    int fd = stream_take_descriptor(&client->stream, error);
    if (fd >= 0 && open_region(client, attach, fd, trimmed, error))
        return true;
    if (fd >= 0)
        close(fd);
    /* Requests that use the region may already be on their way, and deserve the real cause. */
    client_remember_refusal(client, attach->region, error);
    return false;
}

static void detach(struct client *client, struct region *region)
{
    ordered_remove(&client->regions, &region->in_client);
    client->region_count--;
    client->region_bytes -= region->size;
    memory_unref(region->memory);
}

static struct region *find_region(struct client *client, uint32_t id, struct error *error)
{
    struct region *region = region_of(ordered_find(&client->regions, 0, id));
    if (!region && client->refusal && client->refused_region == id)
        *error = *client->refusal;
    else if (!region)
        error_set(error, STATUS_INVALID_ARGUMENT, "region %" PRIu32 " is not attached", id);
    return region;
}

bool client_detach(struct client *client, uint32_t id, struct error *error)
{
    struct region *region = find_region(client, id, error);
    if (region)
        detach(client, region);
    return region != NULL;
}

void client_detach_all(struct client *client)
{
    for (struct region *region; (region = region_of(ordered_first(&client->regions)));)
        detach(client, region);
}

static bool find_memory(void *client, uint32_t id, void **memory, uint64_t *size,
                        struct error *error)
{
    const struct region *region = find_region(client, id, error);
    if (region) {
        *memory = region->memory;
        *size = region->size;
    }
    return region != NULL;
}

struct range_list *client_ranges(struct client *client, Pb__Range *const *ranges, size_t count,
                                 struct error *error)
{
    struct range_list *list = ranges_from_proto(ranges, count, find_memory, client, error);
    for (size_t i = 0; list && i < list->count; i++)
        memory_ref(list->ranges[i].memory);
    return list;
}

void local_free_ranges(struct range_list *ranges)
{
    for (size_t i = 0; ranges && i < ranges->count; i++)
        memory_unref(ranges->ranges[i].memory);
    free(ranges);
}
