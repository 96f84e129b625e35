#include "daemon/transport/verbs/path.h"

#include "daemon/report/log.h"
#include "daemon/transport/verbs/rdma_channel.h"

#include <stdio.h>
#include <stdlib.h>

bool path_lanes_are(const struct path *path, enum lane_state state)
{
    for (size_t i = 0; i < path->lane_count; i++)
        if (path->lanes[i]->state != state)
            return false;
    return true;
}

/* On RoCE a path's first lane waits for the kernel to look up the neighbour, which may never
 * answer. Later lanes, and the ordered one, find it known. */
static void connect_lane(const struct path *path, size_t number)
{
    enum job_queue queue = path->plan.is_doubtful ? QUEUE_GUESS : QUEUE_CONNECT;
    if (number || path->plan.ordered || path->local.lid)
        queue = QUEUE_ADAPTER;
    lane_connect(path->lanes[number], &path->remote_ends[number], queue);
}

void path_connect(struct path *path)
{
    connect_lane(path, 0);
}

void path_keep_lanes(struct path *path, size_t count)
{
    while (path->lane_count > count)
        lane_close(path->lanes[--path->lane_count]);
}

static void log_step(const struct lane *lane, const char *step)
{
    log_debug("the %s lane from %s to %s %s", lane->ordered ? "ordered" : "bulk",
              lane->local.rail->device, endpoint_text(lane->remote).text, step);
}

static void on_opened(void *owner, struct lane *lane)
{
    (void)lane;
    struct path *path = owner;
    if (!channel_works(path->channel) || !path_lanes_are(path, LANE_OPEN))
        return;
    if (path->channel->leads)
        setup_describe_path(path->channel, path);
    else
        path_connect(path);
}

static void on_connected(void *owner, struct lane *lane)
{
    struct path *path = owner;
    if (!channel_works(path->channel))
        return;
    log_step(lane, "is connected");
    if (lane->number + 1 < path->lane_count) {
        connect_lane(path, lane->number + 1);
    } else if (path->channel->leads) {
        path->is_probing = true;
        path->probing_since = setup_elapsed(path->channel);
        for (size_t i = 0; i < path->lane_count && path->state == PATH_TRYING; i++)
            lane_probe(path->lanes[i]);
    } else {
        setup_describe_path(path->channel, path);
    }
}

static void on_probed(void *owner, struct lane *lane)
{
    struct path *path = owner;
    if (!channel_works(path->channel))
        return;
    log_step(lane, "has received its probe");
    if (!path->channel->leads)
        lane_probe(lane);
    if (path->state == PATH_TRYING && path_lanes_are(path, LANE_READY))
        setup_on_path_proven(path->channel, path);
}

static void on_messages(void *owner, struct bytes write)
{
    channel_on_messages(((struct path *)owner)->channel, write);
}

static void on_content(void *owner, uint32_t index, uint64_t bytes)
{
    channel_on_content(((struct path *)owner)->channel, index, bytes, false);
}

static void on_retired(void *owner, void *tag)
{
    struct rdma_channel *channel = ((struct path *)owner)->channel;
    if (channel->state == CHANNEL_READY)
        payload_on_retired(tag);
}

static void on_polled(void *owner, struct lane *lane)
{
    channel_pump(((struct path *)owner)->channel);
    /* The leader uses a new path, and earns ACKs on it, before the follower hears that it stays. */
    lane_post(lane);
}

static void on_lane_failed(void *owner, const struct error *error)
{
    struct path *path = owner;
    if (channel_works(path->channel))
        setup_on_path_failed(path->channel, path, error, false);
}

static void path_free(struct path *path)
{
    struct rdma_channel *channel = path->channel;
    TAILQ_REMOVE(&channel->paths, path, link);
    channel->path_count--;
    free(path->why_closed);
    free(path);
    channel_announce_later(channel);
}

static void report_lost(struct path *path, const struct lane_ledger *ledger, uint32_t counted)
{
    struct setup_message message = {.kind = SETUP_LOST};
    if (ledger->sent - counted > LANE_RECEIVES_MAX) {
        channel_give_up(path->channel, "the peer has miscounted the writes of an RDMA lane");
        return;
    }
    for (; counted != ledger->sent; counted++) {
        struct counted_write write = ledger->latest[counted % ARRAY_SIZE(ledger->latest)];
        if (write.index != WIRE_IMMEDIATE_MESSAGE)
            message.lost[message.lost_count++] = (struct lost_content){write.index, write.bytes};
    }
    if (message.lost_count)
        channel_send_setup(path->channel, &message);
}

static void end_if_settled(struct path *path)
{
    bool owes_report = path->was_used && !path->is_forgotten;
    if (path->state != PATH_STOPPED || (owes_report && !path->has_peer_counts))
        return;
    for (size_t i = 0; owes_report && i < path->lane_count; i++)
        report_lost(path, &path->ledgers[i], path->peer_counts[i]);
    path_free(path);
}

static void tell_peer(const struct path *path)
{
    struct rdma_channel *channel = path->channel;
    struct setup_message message = {.kind = SETUP_CLOSED, .plan = path->plan};
    snprintf(message.text, sizeof(message.text), "%s", path->why_closed ? path->why_closed : "");
    for (size_t i = 0; i < path->lane_count; i++)
        message.counts[i] = path->ledgers[i].received;
    if (channel_has_paths(channel)) {
        channel_send_setup(channel, &message);
    } else if (!channel->leads && message.text[0]) {
        message.kind = SETUP_LANE; /* a refusal, which is all that an older leader knows */
        channel_send_setup(channel, &message);
    }
}

static void on_lane_closed(void *owner)
{
    struct path *path = owner;
    if (--path->open_lanes)
        return;
    path->state = PATH_STOPPED;
    if (!path->is_forgotten)
        tell_peer(path);
    end_if_settled(path);
}

void path_close(struct path *path, const struct error *why)
{
    if (path->state >= PATH_STOPPING)
        return;
    path->was_used = path->state == PATH_IN_USE;
    path->state = PATH_STOPPING;
    path->why_closed = why ? strdup(why->message) : NULL;
    for (size_t i = 0; i < path->lane_count; i++)
        lane_close(path->lanes[i]);
    if (path->was_used)
        channel_list_lanes(path->channel);
}

void path_forget(struct path *path)
{
    path->is_forgotten = true;
    path_close(path, NULL);
    end_if_settled(path);
}

void path_on_peer_closed(struct path *path, const struct setup_message *message)
{
    path->has_peer_counts = true;
    memcpy(path->peer_counts, message->counts, sizeof(path->peer_counts));
    if (path->state >= PATH_STOPPING) {
        end_if_settled(path);
    } else if (message->text[0] || path->channel->leads) {
        struct error error;
        error_set(&error, STATUS_UNAVAILABLE, "the peer says: %s", message->text);
        setup_on_path_failed(path->channel, path, &error, true);
    } else {
        path_close(path, NULL);
    }
}

static const struct lane_events lane_events = {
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

static bool open_lanes(struct path *path, struct device *device)
{
    struct rail_pair rails = path->plan.rails;
    bool leads = path->channel->leads;
    struct lane_plan plan = {
        .device = device,
        .ordered = path->plan.ordered,
        .local = {&path->local, &path->local.addresses[pair_address(rails, leads)]},
        .remote = {&path->remote, &path->remote.addresses[pair_address(rails, !leads)]},
        .ledgers = path->ledgers,
        .events = &lane_events,
        .owner = path,
    };
    return lanes_open(&plan, path->lanes, path->lane_count);
}

struct path *path_open(struct rdma_channel *channel, const struct path_plan *plan,
                       size_t most_lanes)
{
    size_t own = pair_rail(plan->rails, channel->leads);
    size_t count = plan->ordered ? 1 : MIN(channel->own.rails[own].lanes, most_lanes);
    struct path *path = calloc(1, sizeof(*path) + count * sizeof(struct lane_ledger));
    if (path) {
        path->channel = channel;
        path->plan = *plan;
        path->local = channel->own.rails[own];
        path->remote = channel->peer.rails[pair_rail(plan->rails, !channel->leads)];
        path->lane_count = path->open_lanes = count;
        path->trying_since = setup_elapsed(channel);
    }
    if (!path || !open_lanes(path, channel->devices[own])) {
        free(path);
        channel_give_up(channel, "out of memory");
        return NULL;
    }
    TAILQ_INSERT_TAIL(&channel->paths, path, link);
    channel->path_count++;
    return path;
}
