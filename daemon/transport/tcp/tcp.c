#include "daemon/transport/tcp/internal.h"

#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

static struct tcp_channel *tcp_of(struct channel *channel)
{
    return CONTAINER_OF(channel, struct tcp_channel, channel);
}

static void stop_watching(struct tcp_channel *tcp)
{
    event_del(tcp->readable);
    event_del(tcp->read_on);
    event_del(tcp->writable);
}

void tcp_break(struct tcp_channel *tcp, const struct error *error)
{
    if (!tcp_is_working(tcp))
        return;
    tcp->is_broken = true;
    tcp->failure = *error;
    stop_watching(tcp);
    event_active(tcp->turn, EV_TIMEOUT, 0);
}

void tcp_report_written(struct tcp_channel *tcp)
{
    while (tcp_is_working(tcp)) {
        struct outbound *outbound = outbound_queue_pop(&tcp->small_copied);
        if (!outbound && !(outbound = large_writes_pop_ended(&tcp->large_writes)))
            return;
        tcp->channel.events->written(tcp->channel.owner, outbound, NULL);
    }
}

static void release(struct tcp_channel *tcp)
{
    struct event *events[] = {tcp->readable, tcp->read_on, tcp->writable, tcp->turn};
    for (size_t i = 0; i < ARRAY_SIZE(events); i++) {
        if (events[i])
            event_free(events[i]);
    }
    tcp_socket_free(tcp->socket);
    workers_release(tcp->context->workers, &tcp->output);
    large_writes_release(&tcp->large_writes);
    free(tcp);
}

static void wait_for_threads(struct job *job)
{
    bulk_free(CONTAINER_OF(job, struct tcp_channel, teardown)->bulk);
}

static void finish_closing(struct job *job)
{
    struct tcp_channel *tcp = CONTAINER_OF(job, struct tcp_channel, teardown);
    struct channel channel = tcp->channel;
    release(tcp);
    channel.events->closed(channel.owner);
}

static void tear_down(struct tcp_channel *tcp)
{
    tcp->teardown = (struct job){.run = wait_for_threads, .finish = finish_closing};
    if (tcp->bulk)
        workers_submit(tcp->context->workers, QUEUE_COMPUTE, &tcp->teardown);
    else
        finish_closing(&tcp->teardown);
}

static void take_turn(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct tcp_channel *tcp = argument;
    if (tcp->is_closing) {
        tear_down(tcp);
    } else if (tcp->is_broken) {
        if (!tcp->is_failure_told) {
            tcp->is_failure_told = true;
            tcp->channel.events->failed(tcp->channel.owner, &tcp->failure);
        }
    } else {
        if (!tcp->has_asked_for_lanes && large_writes_next(&tcp->large_writes)) {
            tcp->has_asked_for_lanes = true;
            tcp->wants_lanes(tcp->channel.owner);
        }
        tcp_report_written(tcp);
    }
}

static void on_readable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    tcp_read(argument);
}

static void on_writable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct tcp_channel *tcp = argument;
    tcp->is_blocked = false;
    tcp_flush(tcp);
}

static void send_message(struct channel *channel, struct bytes message)
{
    tcp_queue_message(tcp_of(channel), message);
}

static void flush(struct channel *channel)
{
    tcp_flush(tcp_of(channel));
}

static bool goes_in_chunks(const struct tcp_channel *tcp, const struct outbound *outbound)
{
    return outbound->bytes > CONTENT_SMALL_MAX || outbound->offset || !tcp->wants_lanes;
}

static bool write_content(struct channel *channel, struct outbound *outbound, struct error *error)
{
    struct tcp_channel *tcp = tcp_of(channel);
    if (tcp->wants_lanes)
        outbound->posted = 0;
    if (!goes_in_chunks(tcp, outbound)) {
        tcp_queue_small(tcp, outbound);
        return true;
    }
    if (tcp_is_working(tcp) && !tcp->has_asked_for_lanes)
        event_active(tcp->turn, EV_TIMEOUT, 0);
    return large_writes_add(&tcp->large_writes, outbound, error);
}

static void stop_write(struct channel *channel, struct outbound *outbound)
{
    struct tcp_channel *tcp = tcp_of(channel);
    if (goes_in_chunks(tcp, outbound) && tcp_is_working(tcp)) {
        large_writes_stop(&tcp->large_writes, outbound);
        event_active(tcp->turn, EV_TIMEOUT, 0);
    }
}

static void close_channel(struct channel *channel)
{
    struct tcp_channel *tcp = tcp_of(channel);
    tcp->is_closing = true;
    stop_watching(tcp);
    if (tcp->bulk)
        bulk_stop(tcp->bulk);
    event_active(tcp->turn, EV_TIMEOUT, 0);
}

static const struct channel_ops tcp_ops = {
    .name = "tcp",
    .send = send_message,
    .flush = flush,
    .expose = content_expose,
    .write = write_content,
    .stop_write = stop_write,
    .close = close_channel,
};

struct channel *tcp_channel_new(struct context *context, struct tcp_socket *ordered,
                                unsigned streams, const struct channel_events *events,
                                tcp_wants_lanes *wants_lanes, void *owner, struct error *error)
{
    struct tcp_channel *tcp = malloc(sizeof(*tcp));
    if (!tcp) {
        tcp_socket_free(ordered);
        error_no_memory(error);
        return NULL;
    }
    *tcp = (struct tcp_channel){
        .channel = {&tcp_ops, events, owner},
        .context = context,
        .wants_lanes = wants_lanes,
        .has_asked_for_lanes = !wants_lanes,
        .is_encrypted = ordered->tls != NULL,
        .streams = streams,
        .socket = ordered,
        .readable = event_new(context->base, ordered->fd, EV_READ | EV_PERSIST, on_readable, tcp),
        .read_on = evtimer_new(context->base, on_readable, tcp),
        .writable = event_new(context->base, ordered->fd, EV_WRITE, on_writable, tcp),
        .turn = evtimer_new(context->base, take_turn, tcp),
    };
    large_writes_init(&tcp->large_writes);
    if (!tcp->readable || !tcp->read_on || !tcp->writable || !tcp->turn ||
        event_add(tcp->readable, NULL) < 0) {
        release(tcp);
        error_no_memory(error);
        return NULL;
    }
    /* Small content waits here and not in the kernel, where a message could not pass it. */
    setsockopt(ordered->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){2 * CONTENT_TURN_BUDGET},
               sizeof(int));
    return &tcp->channel;
}

bool tcp_channel_add_lane(struct channel *channel, unsigned lane, struct tcp_socket *socket,
                          struct error *error)
{
    struct tcp_channel *tcp = tcp_of(channel);
    tcp->has_asked_for_lanes = true;
    if (!bulk_add_lane(tcp, lane, socket, error))
        return false;
    tcp_flush(tcp);
    return true;
}

struct tcp_remains *tcp_channel_remains(struct channel *channel)
{
    const struct bulk *bulk = tcp_of(channel)->bulk;
    return bulk ? bulk_remains(bulk) : calloc(1, sizeof(struct tcp_remains));
}
