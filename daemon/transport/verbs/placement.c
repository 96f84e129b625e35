/* Which of a channel's rails a transfer's memory is registered on. */
#include "daemon/transport/gpu.h"
#include "daemon/transport/verbs/locality.h"
#include "daemon/transport/verbs/rdma_channel.h"

/* `usable` if that rail is not among them. */
static rail_set named_rail(const struct rdma_channel *channel, const char *name, rail_set usable)
{
    for (rail_set left = usable; left; left &= left - 1)
        if (strcmp(rail_name(&channel->own.rails[first_rail(left)]).text, name) == 0)
            return RAIL_BIT(first_rail(left));
    return usable;
}

/* One page stands for its whole region, which its client has usually filled from one thread. */
static uint64_t node_of(const struct range *range)
{
    struct memory *memory = range->memory;
    if (!memory->node)
        memory->node = locality_node_of(memory->base + range->offset);
    return memory->node;
}

static rail_set prefer_near(const struct rdma_channel *channel, const struct range *range,
                            rail_set usable)
{
    rail_set near = 0;
    for (rail_set left = usable; left; left &= left - 1) {
        uint64_t nodes = channel->devices[first_rail(left)]->near_nodes;
        if (nodes == ALL_NODES || (nodes & node_of(range)))
            near |= RAIL_BIT(first_rail(left));
    }
    return near ? near : usable;
}

/* Each rail counts the memory against the limit again. Further rails may take half of it, which
 * leaves room for other transfers to have one. */
static rail_set within_limit(const struct rdma_channel *channel, const struct memory *memory,
                             uint64_t bytes, rail_set rails)
{
    const struct device *device = channel->devices[first_rail(rails)];
    if (device->locking_limit == UINT64_MAX)
        return rails;
    uint64_t locked = MIN(MAX(bytes, pin_part_size(memory, device)), MAX(memory->size, bytes));
    rail_set kept = 0;
    for (uint64_t left = MAX(device->locking_limit / 2 / locked, 1); left && rails; left--) {
        kept |= RAIL_BIT(first_rail(rails));
        rails &= rails - 1;
    }
    return kept;
}

rail_set rails_proven_for(const struct rdma_channel *channel, const struct range_list *ranges)
{
    rail_set rails = channel->rails;
    const struct gpu *last = NULL;
    for (size_t i = 0; i < ranges->count && rails; i++) {
        const struct gpu *gpu = ((const struct memory *)ranges->ranges[i].memory)->gpu;
        if (!gpu || gpu == last)
            continue;
        last = gpu;
        for (rail_set left = rails; left; left &= left - 1)
            if (!gpu_is_proven_on(gpu, &channel->own.rails[first_rail(left)]))
                rails &= ~RAIL_BIT(first_rail(left));
    }
    return rails;
}

enum pin_result refuse_for_no_rail(struct error *error)
{
    error_set(error, REFUSED_FOR_NO_RAIL,
              "no adapter that has passed the GPU's proof has a path to the other end's memory");
    return PINS_FAILED;
}

rail_set rails_for_memory(const struct rdma_channel *channel, const struct range_list *ranges,
                          uint64_t bytes, rail_set usable)
{
    if (!(usable & (usable - 1)) || ranges->is_on_gpu)
        return usable;
    const struct range *first = &ranges->ranges[0];
    const struct memory *memory = first->memory;
    if (memory->only_rail)
        usable = named_rail(channel, memory->only_rail, usable);
    return within_limit(channel, memory, bytes, prefer_near(channel, first, usable));
}
