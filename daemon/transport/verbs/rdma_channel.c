#include "daemon/transport/verbs/rdma_channel.h"

#include "common/checks.h"
#include "common/json.h"
#include "daemon/transport/verbs/survey.h"

#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>

#define BACKLOG_KEPT (16 * KIB)
#define WATCHDOG_CHECKS 4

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
    if (channel->state != CHANNEL_SETTING_UP && channel->state != CHANNEL_READY)
        return;
    if (channel->setup)
        setup_send_failure(channel->setup, error);
    channel->state = CHANNEL_FAILING;
    channel->failure = *error;
    channel_announce_later(channel);
}

static void channel_free(struct rdma_channel *channel)
{
    if (channel->announcer)
        event_free(channel->announcer);
    if (channel->watchdog)
        event_free(channel->watchdog);
    for (size_t i = 0; i < channel->device_count; i++)
        device_unref(channel->devices[i]);
    byte_queue_release(&channel->backlog);
    free(channel->own_rails);
    free(channel->peer_rails);
    free(channel);
}

static void announce(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rdma_channel *channel = argument;
    struct channel base = channel->base;
    if (channel->state == CHANNEL_READY) {
        payload_announce(channel);
    } else if (channel->state == CHANNEL_FAILING) {
        channel->state = CHANNEL_FAILED;
        base.events->failed(base.owner, &channel->failure);
    } else if (channel->state == CHANNEL_CLOSING && !channel->open_lanes) {
        channel_free(channel);
        base.events->closed(base.owner);
    }
}

static void start_watchdog(struct rdma_channel *channel)
{
    if (channel->watching || channel->state != CHANNEL_READY)
        return;
    /* One period more than the checks, since the first may only request a completion. */
    struct timeval period =
        timeval_of(channel->context->settings->timeouts.peer / (WATCHDOG_CHECKS + 1));
    channel->watching = event_add(channel->watchdog, &period) == 0;
}

/* The watchdog runs only while a write is unconfirmed, so an idle channel never wakes. */
static void check_progress(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct rdma_channel *channel = argument;
    bool waiting = false;
    uint64_t doorbells = channel->context->counters.doorbells;
    for (size_t i = 0; i <= channel->bulk_count && channel->state == CHANNEL_READY; i++)
        waiting |=
            lane_check_progress(i ? channel->bulk[i - 1] : channel->ordered, WATCHDOG_CHECKS);
    channel->watching = false;
    if (waiting || doorbells != channel->context->counters.doorbells)
        start_watchdog(channel);
}

static bool stage_messages(struct rdma_channel *channel)
{
    if (!channel->flushed_bytes)
        return false;
    size_t taken = lane_stage_messages(channel->ordered, byte_queue_peek(&channel->backlog));
    channel->flushed_bytes -= MIN(taken, channel->flushed_bytes);
    byte_queue_pop(&channel->backlog, taken);
    byte_queue_trim(&channel->backlog, BACKLOG_KEPT);
    return taken != 0;
}

void channel_pump(struct rdma_channel *channel)
{
    if (channel->state != CHANNEL_READY)
        return;
    uint64_t doorbells = channel->context->counters.doorbells;
    /* Messages and small tensors alternate, so that neither uses up all the credit. */
    for (bool staged = true; staged;) {
        staged = stage_messages(channel);
        staged |= payload_stage_small(channel);
    }
    lane_post(channel->ordered);
    while (payload_stage_bulk(channel))
        continue;
    for (size_t i = 0; i < channel->bulk_count; i++)
        lane_post(channel->bulk[i]);
    if (doorbells != channel->context->counters.doorbells)
        start_watchdog(channel);
}

static void queue_message(struct channel *base, struct bytes message)
{
    struct rdma_channel *channel = channel_of(base);
    struct error error;
    if (!message.size || channel->state > CHANNEL_READY)
        return;
    if (byte_queue_size(&channel->backlog) >
        MAX(channel->context->settings->limits.bookkeeping, WIRE_FRAME_MAX)) {
        error_set(&error, STATUS_RESOURCE_EXHAUSTED,
                  "the messages that wait for the peer exceed limits.bookkeeping");
    } else if (!byte_queue_append(&channel->backlog, message)) {
        error_no_memory(&error);
    } else {
        return;
    }
    channel_fail(channel, &error);
}

static void flush(struct channel *base)
{
    struct rdma_channel *channel = channel_of(base);
    channel->flushed_bytes = byte_queue_size(&channel->backlog);
    channel_pump(channel);
}

static enum exposure expose(struct channel *base, struct inbound *inbound, struct error *error)
{
    /* On a failed channel, `closed` ends the wait. */
    struct rdma_channel *channel = channel_of(base);
    AUDIT(channel->state != CHANNEL_SETTING_UP);
    return channel->state == CHANNEL_READY ? payload_expose(channel, inbound, error)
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
    setup_free(channel->setup);
    channel->setup = NULL;
    if (channel->ordered)
        lane_close(channel->ordered);
    for (size_t i = 0; i < channel->bulk_count; i++)
        lane_close(channel->bulk[i]);
    channel->ordered = NULL;
    channel->bulk_count = 0;
    payload_release(&channel->content);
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

static void on_opened(void *owner, struct lane *lane)
{
    struct rdma_channel *channel = owner;
    if (channel->state == CHANNEL_SETTING_UP)
        setup_on_opened(channel->setup, lane);
}

static void on_connected(void *owner, struct lane *lane)
{
    struct rdma_channel *channel = owner;
    if (channel->state == CHANNEL_SETTING_UP)
        setup_on_connected(channel->setup, lane);
}

static void on_probed(void *owner, struct lane *lane)
{
    struct rdma_channel *channel = owner;
    if (channel->state == CHANNEL_SETTING_UP)
        setup_on_probed(channel->setup, lane);
}

static void on_messages(void *owner, struct bytes stream)
{
    struct rdma_channel *channel = owner;
    if (channel->state == CHANNEL_READY)
        channel->base.events->messages(channel->base.owner, stream);
}

static void on_content(void *owner, uint32_t index, uint64_t bytes)
{
    struct rdma_channel *channel = owner;
    if (channel->state > CHANNEL_READY)
        return;
    struct inbound *inbound = channel->state == CHANNEL_READY
                                  ? channel->base.events->find_inbound(channel->base.owner, index)
                                  : NULL;
    if (!inbound || bytes > inbound->bytes - inbound->admitted) {
        struct error error;
        error_set(&error, STATUS_UNAVAILABLE,
                  "the peer wrote %" PRIu64 " bytes for request %u, which %s", bytes, index,
                  inbound ? "has less room" : "is not open");
        channel_fail(channel, &error);
        return;
    }
    inbound->admitted += bytes;
    channel->context->counters.rdma_received_bytes += bytes;
    channel->base.events->content(channel->base.owner, index, bytes);
}

static void on_retired(void *owner, void *tag)
{
    payload_on_retired(owner, tag);
}

static void on_polled(void *owner)
{
    channel_pump(owner);
}

static void on_lane_failed(void *owner, struct lane *lane, const struct error *error)
{
    struct rdma_channel *channel = owner;
    if (channel->state == CHANNEL_SETTING_UP)
        setup_on_lane_failed(channel->setup, lane, error);
    else
        channel_fail(channel, error);
}

static void on_lane_closed(void *owner)
{
    struct rdma_channel *channel = owner;
    if (--channel->open_lanes == 0)
        channel_announce_later(channel);
}

const struct lane_events channel_lane_events = {
    .opened = on_opened,
    .connected = on_connected,
    .probed = on_probed,
    .messages = on_messages,
    .content = on_content,
    .retired = on_retired,
    .polled = on_polled,
    .failed = on_lane_failed,
    .closed = on_lane_closed,
};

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
    channel->context = rdma_context(rdma);
    payload_init(&channel->content);
    channel->announcer = evtimer_new(channel->context->base, announce, channel);
    channel->watchdog = evtimer_new(channel->context->base, check_progress, channel);
    if (!channel->announcer || !channel->watchdog || !setup_start(channel, rdma, leads, setup)) {
        channel_free(channel);
        error_no_memory(error);
        return NULL;
    }
    return &channel->base;
}

void rdma_channel_on_setup(struct channel *channel, struct bytes message)
{
    const struct rdma_channel *self = channel_of(channel);
    if (self->state == CHANNEL_SETTING_UP)
        setup_on_message(self->setup, message);
}

json_t *rdma_channel_rails(struct channel *channel)
{
    const struct rdma_channel *self = channel_of(channel);
    json_t *rails = json_array();
    for (size_t i = 0; i < self->bulk_count; i++) {
        const struct lane *lane = self->bulk[i];
        const struct rail *local = lane->local.rail;
        const struct rail *remote = lane->remote.rail;
        json_array_append_new(rails, json_pack("{so si si ss si so ss si si}", "device",
                                               json_of_string(local->device), "port", local->port,
                                               "gid_index", (int)lane->local.address->index,
                                               "address", endpoint_text(lane->local).text, "mtu",
                                               (int)local->mtu, "peer_device",
                                               json_of_string(remote->device), "peer_address",
                                               endpoint_text(lane->remote).text, "peer_mtu",
                                               (int)remote->mtu, "path_mtu", (int)lane->pair.mtu));
    }
    return rails;
}

void rdma_channel_diagnose(struct channel *channel, json_t *checks)
{
    const struct rdma_channel *self = channel_of(channel);
    for (size_t i = 0; i < self->bulk_count; i++) {
        const struct lane *lane = self->bulk[i];
        const struct rail *local = lane->local.rail;
        const struct rail *remote = lane->remote.rail;
        checks_add(checks, "path", NULL, "%s port %u (%s, MTU %u) to %s (%s, MTU %u), at MTU %u",
                   local->device, local->port, endpoint_text(lane->local).text, local->mtu,
                   remote->device, endpoint_text(lane->remote).text, remote->mtu, lane->pair.mtu);
    }
}
