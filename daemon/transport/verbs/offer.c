/* The rails that a channel's two ends offer each other. Paths and keys name a rail by its position,
 * so an offer only grows, and a rail that cannot be used is marked as down. */
#include "daemon/transport/verbs/rdma_channel.h"

/* A device that was removed and has come back gets a new position: the peer may still hold keys of
 * the old one, which could now open other memory. */
static size_t position_for(const struct rdma_channel *channel, const struct device *device,
                           uint8_t port)
{
    size_t at = 0;
    while (at < channel->own.count &&
           (channel->devices[at] != device || channel->own.rails[at].port != port))
        at++;
    return at;
}

static bool is_same(const struct rail *a, const struct rail *b)
{
    bool same = a->is_down == b->is_down && a->lid == b->lid && a->mtu == b->mtu &&
                a->address_count == b->address_count;
    for (size_t i = 0; same && i < a->address_count; i++)
        same = a->addresses[i].index == b->addresses[i].index &&
               memcmp(a->addresses[i].gid.raw, b->addresses[i].gid.raw, sizeof(union ibv_gid)) == 0;
    return same;
}

static bool update(struct rail *offered, struct rail latest)
{
    /* A proposal that crosses the new offer may name any address of the old one. */
    while (latest.address_count < offered->address_count)
        latest.addresses[latest.address_count++] = latest.addresses[0];
    bool has_changed = !is_same(offered, &latest);
    *offered = latest;
    return has_changed;
}

bool offer_refresh(struct rdma_channel *channel, const struct survey *survey)
{
    struct offer *own = &channel->own;
    bool has_changed = false;
    rail_set usable = 0;
    for (size_t i = 0; i < survey->used_count; i++) {
        const struct rail *rail = &survey->choices[survey->used[i]].rail;
        struct device *device = survey_adapter(survey, rail->device)->device;
        size_t at = position_for(channel, device, rail->port);
        if (at == RAILS_MAX)
            continue;
        if (at == own->count)
            channel->devices[own->count++] = device_ref(device);
        has_changed |= update(&own->rails[at], *rail);
        usable |= RAIL_BIT(at);
    }
    for (size_t at = 0; at < own->count; at++) {
        if (usable & RAIL_BIT(at))
            continue;
        has_changed |= !own->rails[at].is_down;
        own->rails[at].is_down = true;
        if (channel->devices[at] && channel->devices[at]->gone) {
            device_unref(channel->devices[at]);
            channel->devices[at] = NULL;
        }
    }
    return has_changed;
}

static void renumber_end(struct rdma_channel *channel, const struct rail_pair *chosen, size_t count,
                         bool is_leaders)
{
    bool is_own = is_leaders == channel->leads;
    struct offer *offer = is_own ? &channel->own : &channel->peer;
    const struct offer before = *offer;
    struct device *devices[RAILS_MAX];
    memcpy(devices, channel->devices, sizeof(devices));
    uint8_t moved_to[RAILS_MAX] = {0};
    rail_set placed = 0;
    for (size_t i = 0, next = 0; i < count + offer->count; i++) {
        size_t rail = i < count ? pair_rail(chosen[i], is_leaders) : i - count;
        if (placed & RAIL_BIT(rail))
            continue;
        placed |= RAIL_BIT(rail);
        offer->rails[next] = before.rails[rail];
        if (is_own)
            channel->devices[next] = devices[rail];
        moved_to[rail] = (uint8_t)next++;
    }
    struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link) {
        struct rail_pair *rails = &path->plan.rails;
        uint8_t *rail = is_leaders ? &rails->leader_rail : &rails->follower_rail;
        *rail = moved_to[*rail];
    }
}

void offers_renumber(struct rdma_channel *channel, const struct rail_pair *chosen, size_t count)
{
    renumber_end(channel, chosen, count, true);
    renumber_end(channel, chosen, count, false);
}
