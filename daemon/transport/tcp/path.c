#include "daemon/transport/tcp/path.h"

#include "common/text.h"

#include <bsd/sys/queue.h>
#include <event2/event.h>
#include <stdlib.h>

#define REDIAL_PAUSE (100 * MILLISECOND)

enum path_state {
    PATH_IDLE,
    PATH_CONNECTING,
    PATH_OPEN,
    PATH_STOPPING, /* its lanes' threads may still touch buffers */
    PATH_STOPPED,  /* it waits for the peer's count */
};

/* A write outlives the lanes that it began on, so those get a copy of it. */
struct carried {
    struct outbound copy;
    struct outbound *original;
    bool is_on_lanes;
    bool is_stopped;
    int64_t deadline; /* for lanes to come, or for a stop to take effect; 0: none */
    TAILQ_ENTRY(carried) link;
};

struct tcp_path {
    struct channel channel;
    struct context *context;
    const struct tcp_path_io *io;
    unsigned streams;
    bool is_dialler;
    bool is_closing;

    enum path_state state;
    struct channel *lanes;       /* while it is open or stopping */
    struct tcp_remains *remains; /* of the last lanes, until the peer's count is applied */
    bool has_peer_count;
    uint64_t peer_count;
    bool is_wanted_by_peer;
    int64_t dial_after;
    struct error last_failure;

    TAILQ_HEAD(, carried) writes;
    struct event *review;
};

static struct tcp_path *path_of(struct channel *channel)
{
    return CONTAINER_OF(channel, struct tcp_path, channel);
}

static void review_soon(struct tcp_path *path)
{
    event_active(path->review, EV_TIMEOUT, 0);
}

static void tell(struct tcp_path *path, struct wire_message notice)
{
    notice.type = WIRE_TCP_PATH;
    path->io->tell(path->channel.owner, &notice);
}

static void end_write(struct tcp_path *path, struct carried *write, const struct error *error)
{
    struct outbound *original = write->original;
    original->posted = write->copy.posted;
    TAILQ_REMOVE(&path->writes, write, link);
    free(write);
    path->channel.events->written(path->channel.owner, original, error);
}

static void on_messages(void *owner, struct bytes stream)
{
    (void)stream;
    struct error error;
    error_set(&error, STATUS_INTERNAL, "the peer sent messages on it");
    tcp_path_break(owner, &error);
}

static struct inbound *find_inbound(void *owner, uint32_t index)
{
    const struct channel *channel = owner;
    return channel->events->find_inbound(channel->owner, index);
}

static void on_content(void *owner, uint32_t index, uint64_t bytes)
{
    const struct channel *channel = owner;
    channel->events->content(channel->owner, index, bytes);
}

static void on_written(void *owner, struct outbound *outbound, const struct error *error)
{
    end_write(path_of(owner), CONTAINER_OF(outbound, struct carried, copy), error);
}

static void on_failed(void *owner, const struct error *error)
{
    tcp_path_break(owner, error);
}

static void on_lanes_closed(void *owner)
{
    path_of(owner)->lanes = NULL;
    review_soon(path_of(owner));
}

static const struct channel_events lane_events = {
    .messages = on_messages,
    .find_inbound = find_inbound,
    .content = on_content,
    .written = on_written,
    .failed = on_failed,
    .closed = on_lanes_closed,
};

void tcp_path_break(struct channel *channel, const struct error *why)
{
    struct tcp_path *path = path_of(channel);
    if (path->state >= PATH_STOPPING)
        return;
    path->state = PATH_STOPPING;
    path->last_failure = *why;
    path->io->cancel_dials(channel->owner);
    review_soon(path);
    if (!path->lanes)
        return;
    path->remains = tcp_channel_remains(path->lanes);
    path->lanes->ops->close(path->lanes);
    path->io->changed(channel->owner, why);
    if (!path->remains) {
        struct error error;
        error_no_memory(&error);
        channel->events->failed(channel->owner, &error);
    }
}

static void count_losses(struct tcp_path *path)
{
    const struct tcp_remains *remains = path->remains;
    for (size_t i = 0; remains && i < remains->count; i++) {
        const struct unfinished_chunk *chunk = &remains->chunks[i];
        struct inbound *inbound = chunk->outbound ? NULL : find_inbound(path, chunk->index);
        if (inbound) {
            inbound->has_lost_content = true;
            on_content(path, chunk->index, chunk->size);
        }
    }
    path->state = PATH_STOPPED;
    tell(path, (struct wire_message){.number = remains ? remains->announced_here : 0});
}

/* The chunks that the peer never heard of are the last ones of each write. */
static void take_back_writes(struct tcp_path *path)
{
    for (size_t i = 0; path->remains && i < path->remains->count; i++) {
        const struct unfinished_chunk *chunk = &path->remains->chunks[i];
        if (chunk->outbound && chunk->number >= path->peer_count)
            chunk->outbound->posted -= chunk->size;
    }
    free(path->remains);
    path->remains = NULL;
    int64_t now = monotonic_now();
    struct carried *write;
    TAILQ_FOREACH (write, &path->writes, link) {
        if (write->is_on_lanes)
            write->deadline = now + path->context->settings->timeouts.peer;
        write->is_on_lanes = false;
    }
    path->has_peer_count = false;
    path->dial_after = now + REDIAL_PAUSE;
    path->state = PATH_IDLE;
}

/* The write may be gone afterwards. */
static void review_write(struct tcp_path *path, struct carried *write, int64_t now)
{
    struct error error;
    bool is_late = write->deadline && now >= write->deadline;
    if (write->is_on_lanes) {
        /* If a cancel stays unanswered, the reader resets the whole link. */
        if (is_late) {
            error_set(&error, STATUS_UNAVAILABLE, "it has stalled, and a cancel waits for it");
            tcp_path_break(&path->channel, &error);
        }
    } else if (write->is_stopped || write->copy.posted == write->copy.bytes) {
        end_write(path, write, NULL);
    } else if (path->state == PATH_OPEN) {
        write->deadline = 0;
        write->is_on_lanes = path->lanes->ops->write(path->lanes, &write->copy, &error);
        if (!write->is_on_lanes)
            end_write(path, write, &error);
    } else if (is_late) {
        const char *cause = path->last_failure.message;
        error_set(&error, STATUS_UNAVAILABLE,
                  "the memory cannot be registered for RDMA at one end, and no TCP connection was "
                  "made within %s (timeouts.peer)%s%s",
                  text_of_duration(path->context->settings->timeouts.peer).text, *cause ? ": " : "",
                  cause);
        end_write(path, write, &error);
    }
}

/* Returns the next deadline. */
static int64_t review_writes(struct tcp_path *path, int64_t now)
{
    struct carried *write;
    struct carried *next;
    TAILQ_FOREACH_SAFE (write, &path->writes, link, next)
        if (!path->is_closing)
            review_write(path, write, now);
    int64_t deadline = INT64_MAX;
    TAILQ_FOREACH (write, &path->writes, link)
        if (write->deadline > now)
            deadline = MIN(deadline, write->deadline);
    return deadline;
}

static void connect_lanes(struct tcp_path *path)
{
    path->state = PATH_CONNECTING;
    path->is_wanted_by_peer = false;
    if (path->is_dialler)
        path->io->dial(path->channel.owner, 0);
    else
        tell(path, (struct wire_message){.wants_answer = true});
}

static void path_free(struct tcp_path *path)
{
    struct carried *write;
    struct carried *next;
    TAILQ_FOREACH_SAFE (write, &path->writes, link, next)
        free(write);
    event_free(path->review);
    free(path->remains);
    free(path);
}

static void review(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct tcp_path *path = argument;
    struct channel channel = path->channel;
    evtimer_del(path->review);
    if (path->is_closing && !path->lanes) {
        path_free(path);
        channel.events->closed(channel.owner);
        return;
    }
    if (path->state == PATH_STOPPING && !path->lanes)
        count_losses(path);
    if (path->state == PATH_STOPPED && path->has_peer_count)
        take_back_writes(path);
    int64_t now = monotonic_now();
    int64_t next = review_writes(path, now);
    if (path->is_closing)
        return;
    if (path->state == PATH_OPEN)
        path->lanes->ops->flush(path->lanes);
    if (path->state == PATH_IDLE && (path->is_wanted_by_peer || !TAILQ_EMPTY(&path->writes))) {
        if (now >= path->dial_after)
            connect_lanes(path);
        else
            next = MIN(next, path->dial_after);
    }
    /* Adding a timer would take back a review that is already due. */
    if (next != INT64_MAX && !evtimer_pending(path->review, NULL)) {
        struct timeval timeout = timeval_of(next - now);
        evtimer_add(path->review, &timeout);
    }
}

static bool start_write(struct channel *channel, struct outbound *outbound, struct error *error)
{
    struct tcp_path *path = path_of(channel);
    struct carried *write = malloc(sizeof(*write));
    if (!write)
        return error_no_memory(error);
    outbound->posted = 0;
    *write = (struct carried){
        .copy = *outbound,
        .original = outbound,
        .deadline = monotonic_now() + path->context->settings->timeouts.peer,
    };
    outbound->transport_data = write;
    TAILQ_INSERT_TAIL(&path->writes, write, link);
    review_soon(path);
    return true;
}

static void stop_write(struct channel *channel, struct outbound *outbound)
{
    struct tcp_path *path = path_of(channel);
    struct carried *write = outbound->transport_data;
    write->is_stopped = true;
    write->deadline = monotonic_now() + path->context->settings->timeouts.grace / 2;
    if (write->is_on_lanes && path->state == PATH_OPEN)
        path->lanes->ops->stop_write(path->lanes, &write->copy);
    review_soon(path);
}

static void close_path(struct channel *channel)
{
    struct tcp_path *path = path_of(channel);
    if (path->state == PATH_OPEN)
        path->lanes->ops->close(path->lanes);
    path->is_closing = true;
    path->state = PATH_STOPPING;
    review_soon(path);
}

static const struct channel_ops ops = {
    .name = "tcp",
    .write = start_write,
    .stop_write = stop_write,
    .close = close_path,
};

struct channel *tcp_path_new(struct context *context, unsigned streams, bool is_dialler,
                             const struct channel_events *events, const struct tcp_path_io *io,
                             void *owner)
{
    struct tcp_path *path = malloc(sizeof(*path));
    if (!path)
        return NULL;
    *path = (struct tcp_path){
        .channel = {&ops, events, owner},
        .context = context,
        .io = io,
        .streams = streams,
        .is_dialler = is_dialler,
        .review = evtimer_new(context->base, review, path),
    };
    TAILQ_INIT(&path->writes);
    if (path->review)
        return &path->channel;
    free(path);
    return NULL;
}

bool tcp_path_awaits_lane(struct channel *channel, unsigned lane)
{
    return lane ? path_of(channel)->state == PATH_OPEN : path_of(channel)->state < PATH_OPEN;
}

void tcp_path_add_lane(struct channel *channel, unsigned lane, struct tcp_socket *socket)
{
    struct tcp_path *path = path_of(channel);
    struct error error;
    if (lane) {
        if (!tcp_channel_add_lane(path->lanes, lane, socket, &error))
            tcp_path_break(channel, &error);
        return;
    }
    path->lanes =
        tcp_channel_new(path->context, socket, path->streams, &lane_events, NULL, channel, &error);
    if (!path->lanes) {
        tcp_path_break(channel, &error);
        return;
    }
    path->state = PATH_OPEN;
    path->is_wanted_by_peer = false;
    path->io->changed(channel->owner, NULL);
    review_soon(path);
    for (lane = 1; path->is_dialler && path->state == PATH_OPEN && lane <= path->streams; lane++)
        path->io->dial(channel->owner, lane);
}

void tcp_path_on_notice(struct channel *channel, const struct wire_message *notice)
{
    struct tcp_path *path = path_of(channel);
    if (notice->wants_answer) {
        path->is_wanted_by_peer = path->is_dialler && path->state != PATH_OPEN;
    } else {
        struct error error;
        error_set(&error, STATUS_UNAVAILABLE, "the peer has closed it");
        tcp_path_break(channel, &error);
        path->has_peer_count = true;
        path->peer_count = notice->number;
    }
    review_soon(path);
}
