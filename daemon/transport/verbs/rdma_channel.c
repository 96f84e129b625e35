#include "daemon/transport/verbs/rdma_channel.h"

#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>

/* In timeouts.peer. Messages leave a stalled lane after two, well before the link counts as lost.
 */
#define WATCHDOG_CHECKS 10

static struct rdma_channel *channel_of(struct channel *base)
{
    return CONTAINER_OF(base, struct rdma_channel, base);
}

void channel_announce_later(struct rdma_channel *channel)
{
    event_active(channel->announcer, EV_TIMEOUT, 0);
}

void channel_fail(struct rdma_channel *channel, const struct error *error)
{
    if (!channel_works(channel))
        return;
    if (channel->state == CHANNEL_SETTING_UP) {
        struct setup_message message = {.kind = SETUP_FAILURE};
        memcpy(message.text, error->message, sizeof(message.text));
        channel_send_setup(channel, &message);
    }
    channel->state = CHANNEL_FAILING;
    channel->failure = *error;
    channel_announce_later(channel);
}

void channel_give_up(struct rdma_channel *channel, const char *why)
{
    struct error error;
    error_set(&error, STATUS_UNAVAILABLE, "%s", why);
    channel_fail(channel, &error);
}

void channel_list_lanes(struct rdma_channel *channel)
{
    bool has_message_lane = false;
    channel->ordered = NULL;
    channel->bulk_count = channel->bulk_path_count = channel->rails = 0;
    const struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link) {
        for (size_t i = 0; path->state == PATH_IN_USE && i < path->lane_count; i++) {
            struct lane *lane = path->lanes[i];
            lane->own_rail = pair_rail(path->plan.rails, channel->leads);
            lane->peer_rail = pair_rail(path->plan.rails, !channel->leads);
            has_message_lane |= lane == channel->messages.lane;
            if (lane->ordered) {
                channel->ordered = lane;
                continue;
            }
            channel->bulk[channel->bulk_count++] = lane;
            channel->bulk_path_count += i == 0;
            channel->rails |= RAIL_BIT(lane->own_rail);
        }
    }
    if (!has_message_lane)
        channel->messages.lane = NULL;
    if (!channel->bulk_count)
        channel_give_up(channel, "the peer has closed the last RDMA path");
    channel->is_pump_due = true;
    channel_announce_later(channel);
}

static void channel_free(struct rdma_channel *channel)
{
    if (channel->announcer)
        event_free(channel->announcer);
    if (channel->watchdog)
        event_free(channel->watchdog);
    for (size_t i = 0; i < channel->own.count; i++)
        if (channel->devices[i])
            device_unref(channel->devices[i]);
    setup_free(channel->setup);
    messages_release(&channel->messages, channel->context->workers);
    free(channel);
}

static void announce(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rdma_channel *channel = argument;
    struct channel base = channel->base;
    if (channel->state == CHANNEL_READY) {
        if (channel->is_pump_due)
            channel_pump(channel);
        payload_announce(channel);
    } else if (channel->state == CHANNEL_FAILING) {
        channel->state = CHANNEL_FAILED;
        base.events->failed(base.owner, &channel->failure);
    } else if (channel->state == CHANNEL_CLOSING && TAILQ_EMPTY(&channel->paths)) {
        channel_free(channel);
        base.events->closed(base.owner);
    }
}

static void start_watchdog(struct rdma_channel *channel)
{
    if (channel->watching || channel->state != CHANNEL_READY)
        return;
    struct timeval period = timeval_of(channel->context->settings->timeouts.peer / WATCHDOG_CHECKS);
    channel->watching = event_add(channel->watchdog, &period) == 0;
}

/* A cancel is answered only once its write has ended. If that is late the reader resets the link,
 * so it is cheaper to give up the one path. */
static void close_path_in_a_cancels_way(struct rdma_channel *channel)
{
    struct lane *culprit = NULL;
    bool has_healthy_path = false;
    for (size_t i = 0; i <= channel->bulk_count; i++) {
        struct lane *lane = i ? channel->bulk[i - 1] : channel->ordered;
        if (lane && !lane_is_stalled(lane))
            has_healthy_path |= !lane->ordered && (!culprit || lane->owner != culprit->owner);
        else if (lane && !culprit && payload_holds_up_stop(lane))
            culprit = lane;
    }
    if (culprit && has_healthy_path && channel_has_paths(channel) && channel->bulk_path_count > 1)
        lane_fail(culprit, "the path has stalled, and a cancel waits for it");
}

/* The watchdog runs only while a write is unconfirmed, so an idle channel never wakes. */
static void check_progress(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rdma_channel *channel = argument;
    bool waiting = false;
    uint64_t doorbells = channel->context->counters.doorbells;
    const struct path *path;
    TAILQ_FOREACH (path, &channel->paths, link)
        for (size_t i = 0;
             i < path->lane_count && path->state == PATH_IN_USE && channel->state == CHANNEL_READY;
             i++)
            /* The first check may only request a completion. */
            waiting |= lane_check_progress(path->lanes[i], WATCHDOG_CHECKS - 1);
    if (channel->state == CHANNEL_READY)
        close_path_in_a_cancels_way(channel);
    channel_pump(channel);
    channel->watching = false;
    if (waiting || doorbells != channel->context->counters.doorbells)
        start_watchdog(channel);
}

void channel_pump(struct rdma_channel *channel)
{
    if (channel->state != CHANNEL_READY)
        return;
    uint64_t doorbells = channel->context->counters.doorbells;
    channel->is_pump_due = false;
    messages_choose_lane(channel);
    /* Messages and small tensors alternate, so that neither uses up all the credit. */
    for (bool staged = true; staged;) {
        staged = messages_stage(channel);
        staged |= payload_stage(channel, true);
    }
    if (channel->ordered)
        lane_post(channel->ordered);
    while (payload_stage(channel, false))
        continue;
    for (size_t i = 0; i < channel->bulk_count; i++)
        if (lane_has_work(channel->bulk[i]))
            lane_post(channel->bulk[i]);
    if (doorbells != channel->context->counters.doorbells)
        start_watchdog(channel);
}

static void queue_message(struct channel *base, struct bytes message)
{
    if (channel_works(channel_of(base)))
        channel_send_message(channel_of(base), message);
}

static void flush(struct channel *base)
{
    struct rdma_channel *channel = channel_of(base);
    channel->messages.flushed_end = stream_end(&channel->messages.owners);
    channel_pump(channel);
}

static enum exposure expose(struct channel *base, struct inbound *inbound, struct error *error)
{
    /* On a failed channel, `closed` ends the wait. */
    struct rdma_channel *channel = channel_of(base);
    AUDIT(channel->state != CHANNEL_SETTING_UP);
    return channel->state == CHANNEL_READY ? exposures_add(channel, inbound, error)
                                           : EXPOSURE_PENDING;
}

static bool start_write(struct channel *base, struct outbound *outbound, struct error *error)
{
    struct rdma_channel *channel = channel_of(base);
    AUDIT(channel->state != CHANNEL_SETTING_UP);
    outbound->posted = 0;
    return channel->state != CHANNEL_READY || payload_write(channel, outbound, error);
}

static void stop_write(struct channel *base, struct outbound *outbound)
{
    struct rdma_channel *channel = channel_of(base);
    if (channel->state == CHANNEL_READY)
        payload_stop_write(outbound);
}

static void close_channel(struct channel *base)
{
    struct rdma_channel *channel = channel_of(base);
    if (channel->state == CHANNEL_CLOSING)
        return;
    channel->state = CHANNEL_CLOSING;
    event_del(channel->watchdog);
    survey_watch_stop(&channel->survey_watch);
    struct path *path;
    struct path *next;
    TAILQ_FOREACH_SAFE (path, &channel->paths, link, next)
        path_forget(path);
    payload_release(&channel->writes);
    exposures_release(&channel->exposures);
    pins_remove_user(&channel->pin_user);
    channel_announce_later(channel);
}

static const struct channel_ops ops = {
    .name = "rdma",
    .send = queue_message,
    .flush = flush,
    .expose = expose,
    .write = start_write,
    .stop_write = stop_write,
    .close = close_channel,
};

void channel_on_content(struct rdma_channel *channel, uint32_t index, uint64_t bytes, bool is_lost)
{
    if (!channel_works(channel))
        return;
    struct inbound *inbound = channel->state == CHANNEL_READY
                                  ? channel->base.events->find_inbound(channel->base.owner, index)
                                  : NULL;
    /* Messages that have changed lanes can overtake an empty write, and end its request. */
    if (!inbound && !bytes && channel_has_paths(channel))
        return;
    if (!inbound || bytes > inbound->bytes - inbound->admitted) {
        struct error error;
        error_set(&error, STATUS_UNAVAILABLE,
                  "the peer wrote %" PRIu64 " bytes for request %u, which %s", bytes, index,
                  inbound ? "has less room" : "is not open");
        channel_fail(channel, &error);
        return;
    }
    inbound->admitted += bytes;
    inbound->has_lost_content |= is_lost && bytes;
    channel->context->counters.rdma_received_bytes += is_lost ? 0 : bytes;
    channel->base.events->content(channel->base.owner, index, bytes);
}

static void mark_pins(struct pin_user *user)
{
    const struct rdma_channel *channel = CONTAINER_OF(user, struct rdma_channel, pin_user);
    payload_mark_pins(&channel->writes);
    exposures_mark_pins(channel);
}

static void on_survey(struct survey_watch *watch, const struct survey *survey)
{
    setup_on_survey(CONTAINER_OF(watch, struct rdma_channel, survey_watch), survey);
}

struct channel *rdma_channel_new(struct rdma *rdma, bool leads, const struct channel_events *events,
                                 const struct rdma_setup_events *setup, void *owner,
                                 struct error *error)
{
    if (!rdma_is_usable(rdma, error))
        return NULL;
    struct rdma_channel *channel = calloc(1, sizeof(*channel));
    if (!channel) {
        error_no_memory(error);
        return NULL;
    }
    channel->base = (struct channel){&ops, events, owner};
    channel->setup_events = setup;
    channel->context = rdma_context(rdma);
    channel->rdma = rdma;
    channel->leads = leads;
    TAILQ_INIT(&channel->paths);
    payload_init(&channel->writes);
    channel->announcer = evtimer_new(channel->context->base, announce, channel);
    channel->watchdog = evtimer_new(channel->context->base, check_progress, channel);
    if (!channel->announcer || !channel->watchdog || !setup_start(channel)) {
        channel_free(channel);
        error_no_memory(error);
        return NULL;
    }
    channel->pin_user.mark = mark_pins;
    pins_add_user(&channel->pin_user);
    survey_watch_start(rdma, &channel->survey_watch, on_survey);
    return &channel->base;
}

void rdma_channel_on_setup(struct channel *channel, struct bytes message)
{
    /* Anything later is about a path that both ends dropped when they became ready. */
    if (channel_of(channel)->state == CHANNEL_SETTING_UP)
        setup_on_message(channel_of(channel), message);
}
