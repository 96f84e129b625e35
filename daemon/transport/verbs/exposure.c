/* Opening a buffer to the peer: choosing its rails, registering it on them, and describing it. */
#include "daemon/transport/verbs/rdma_channel.h"
#include "daemon/transport/verbs/target.h"

#include <stdlib.h>

#define INDEXES_ROOM_MIN 64

struct exposing {
    struct rdma_channel *channel;
    struct inbound *inbound;
    struct pin_wait wait;
    LIST_ENTRY(exposing) link;
};

struct channel_keys {
    struct target_keys keys;
    struct device *const *devices;
};

static const struct inbound *open_inbound(const struct rdma_channel *channel, uint32_t index)
{
    return channel->base.events->find_inbound(channel->base.owner, index);
}

static struct pin_wait wait_for(const struct rdma_channel *channel, const struct inbound *inbound,
                                rail_set rails)
{
    return (struct pin_wait){.ranges = inbound->ranges,
                             .end = inbound->bytes,
                             .bytes = inbound->bytes,
                             .devices = channel->devices,
                             .rails = rails};
}

void exposures_mark_pins(const struct rdma_channel *channel)
{
    const struct exposures *exposures = &channel->exposures;
    const struct exposing *exposing;
    LIST_FOREACH (exposing, &exposures->pending, link)
        pins_mark(&exposing->wait);
    for (size_t i = 0; i < exposures->count; i++) {
        const struct inbound *inbound = open_inbound(channel, exposures->indexes[i]);
        if (inbound) {
            struct pin_wait wait = wait_for(channel, inbound, inbound->rails);
            pins_mark(&wait);
        }
    }
}

/* When the list is full, the buffers that have closed leave it. It is then made half empty. */
static bool note_exposed(struct rdma_channel *channel, uint32_t index, struct error *error)
{
    struct exposures *exposures = &channel->exposures;
    if (exposures->count == exposures->room) {
        size_t kept = 0;
        for (size_t i = 0; i < exposures->count; i++)
            if (open_inbound(channel, exposures->indexes[i]))
                exposures->indexes[kept++] = exposures->indexes[i];
        exposures->count = kept;
        size_t room = MAX(2 * kept, INDEXES_ROOM_MIN);
        uint32_t *indexes = reallocarray(exposures->indexes, room, sizeof(*indexes));
        if (!indexes)
            return error_no_memory(error);
        exposures->indexes = indexes;
        exposures->room = room;
    }
    exposures->indexes[exposures->count++] = index;
    return true;
}

static const struct pin *pin_on_rail(const struct target_keys *keys, const void *memory,
                                     size_t rail)
{
    return pin_find(memory, CONTAINER_OF(keys, struct channel_keys, keys)->devices[rail]);
}

/* Devices may have different limits, and the setting may have changed between two pins. */
static uint64_t common_part_size(const struct target_keys *keys, const void *memory)
{
    uint64_t divisor = 0;
    for (rail_set left = keys->rails; left; left &= left - 1) {
        uint64_t other = pin_on_rail(keys, memory, first_rail(left))->part_size;
        while (other && other != divisor) {
            uint64_t rest = divisor % other;
            divisor = other;
            other = rest;
        }
    }
    return divisor;
}

static uint32_t key_at(const struct target_keys *keys, const void *memory, uint64_t offset,
                       size_t rail)
{
    const struct pin *pin = pin_on_rail(keys, memory, rail);
    /* A part that lies between two ranges may not be registered, and is not written. */
    const struct ibv_mr *registration = pin_part_at(pin, offset)->registration;
    return registration ? registration->rkey : 0;
}

/* Release 0.1.0 takes keys for all the rails, or for the first alone. */
static rail_set describable(const struct rdma_channel *channel, rail_set rails)
{
    return channel_has_paths(channel) || rails == channel->rails ? rails : RAIL_BIT(0);
}

static bool describe(struct rdma_channel *channel, struct inbound *inbound, rail_set rails,
                     struct error *error)
{
    inbound->rails = describable(channel, rails);
    struct channel_keys keys = {
        {inbound->rails, channel_has_paths(channel), common_part_size, key_at}, channel->devices};
    return note_exposed(channel, inbound->index, error) &&
           target_describe(inbound->ranges, inbound->bytes, &keys.keys, &inbound->target, error);
}

static void on_pinned(struct pin_wait *wait, const struct error *failure);

static enum pin_result start_wait(const struct rdma_channel *channel, const struct inbound *inbound,
                                  struct pin_wait *wait, struct error *error)
{
    bool is_on_gpu = inbound->ranges->is_on_gpu;
    rail_set usable = is_on_gpu ? rails_proven_for(channel, inbound->ranges) : channel->rails;
    if (!usable)
        return refuse_for_no_rail(error);
    rail_set ordered = channel->ordered ? RAIL_BIT(channel->ordered->own_rail) : 0;
    if (inbound->bytes <= SMALL_CONTENT)
        usable =
            ordered && (!is_on_gpu || usable & ordered) ? ordered : RAIL_BIT(first_rail(usable));
    rail_set rails = rails_for_memory(channel, inbound->ranges, inbound->bytes, usable);
    *wait = wait_for(channel, inbound, describable(channel, rails));
    wait->needed = channel_has_paths(channel) ? 0 : RAIL_BIT(0);
    wait->done = on_pinned;
    return pins_acquire(wait, error);
}

static void on_pinned(struct pin_wait *wait, const struct error *failure)
{
    struct exposing *exposing = CONTAINER_OF(wait, struct exposing, wait);
    struct rdma_channel *channel = exposing->channel;
    struct inbound *inbound = exposing->inbound;
    struct error error;
    bool ready = channel->state == CHANNEL_READY;
    /* Its devices have all gone, but the channel has others. */
    if (ready && !wait->rails) {
        enum pin_result result = start_wait(channel, inbound, wait, &error);
        if (result == PINS_PENDING)
            return;
        failure = result == PINS_FAILED ? &error : NULL;
    }
    if (ready && !failure && !describe(channel, inbound, wait->rails, &error))
        failure = &error;
    LIST_REMOVE(exposing, link);
    free(exposing);
    if (ready)
        channel->base.events->exposed(channel->base.owner, inbound, failure);
}

enum exposure exposures_add(struct rdma_channel *channel, struct inbound *inbound,
                            struct error *error)
{
    inbound->target = (struct wire_target){0};
    if (!inbound->bytes)
        return EXPOSURE_READY;
    struct pin_wait wait;
    enum pin_result result = start_wait(channel, inbound, &wait, error);
    if (result != PINS_PENDING)
        return result == PINS_READY && describe(channel, inbound, wait.rails, error)
                   ? EXPOSURE_READY
                   : EXPOSURE_FAILED;
    /* Only a wait needs to be allocated. */
    pins_cancel(&wait);
    struct exposing *exposing = malloc(sizeof(*exposing));
    if (!exposing) {
        error_no_memory(error);
        return EXPOSURE_FAILED;
    }
    *exposing = (struct exposing){.channel = channel, .inbound = inbound, .wait = wait};
    LIST_INSERT_HEAD(&channel->exposures.pending, exposing, link);
    result = pins_acquire(&exposing->wait, error);
    AUDIT(result == PINS_PENDING);
    return EXPOSURE_PENDING;
}

void exposures_release(struct exposures *exposures)
{
    struct exposing *exposing;
    struct exposing *next;
    LIST_FOREACH_SAFE (exposing, &exposures->pending, link, next) {
        pins_cancel(&exposing->wait);
        free(exposing);
    }
    free(exposures->indexes);
    *exposures = (struct exposures){0};
}
