/* Between rendezvous and the channel: messages become bytes and back, and events are passed on. */
#include "daemon/peer/internal.h"

#include <stdlib.h>

#define LAZY_DELAY MILLISECOND

void link_flush(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct link *link = argument;
    link->is_flush_due = false;
    if (link->state == LINK_UP)
        link->channel->ops->flush(link->channel);
}

/* The flush runs after the callbacks that are already due, so one pass of the loop makes one write.
 */
static void flush_soon(struct link *link)
{
    if (!link->is_flush_due)
        event_active(link->flush_now, EV_TIMEOUT, 0);
    link->is_flush_due = true;
}

static bool queue_message(struct link *link, const struct wire_message *message)
{
    uint8_t usual[8 * KIB];
    size_t size = wire_encode(message, usual, sizeof(usual));
    uint8_t *encoded = size <= sizeof(usual) ? usual : malloc(size);
    bool is_encoded =
        size && encoded && (encoded == usual || wire_encode(message, encoded, size) == size);
    if (is_encoded)
        link->channel->ops->send(link->channel, (struct bytes){encoded, size});
    if (encoded != usual)
        free(encoded);
    return is_encoded;
}

static void send_message(void *argument, const struct wire_message *message, bool lazy)
{
    struct link *link = argument;
    if (link->state != LINK_UP)
        return;
    if (!queue_message(link, message)) {
        struct error error;
        error_no_memory(&error);
        link_fail(link, &error);
    } else if (!lazy) {
        flush_soon(link);
    } else if (!link->is_flush_due && !evtimer_pending(link->flush_later, NULL)) {
        start_timer(link->flush_later, LAZY_DELAY);
    }
}

void link_ping(struct link *link, uint64_t number)
{
    send_message(link, &(struct wire_message){.type = WIRE_PING, .number = number}, false);
}

void link_send_ballast(struct link *link, uint64_t bytes)
{
    static uint8_t zeros[128 * KIB];
    struct wire_message ping = {
        .type = WIRE_PING, .number = PING_KEEP_ALIVE, .text = {zeros, sizeof(zeros)}};
    for (uint64_t sent = 0; sent < bytes; sent += sizeof(zeros))
        send_message(link, &ping, false);
}

static enum exposure expose(void *argument, struct inbound *inbound, struct error *error)
{
    struct link *link = argument;
    if (link->state != LINK_UP)
        return EXPOSURE_PENDING;
    enum exposure exposure = link->channel->ops->expose(link->channel, inbound, error);
    return exposure == EXPOSURE_FAILED && link_expose_by_tcp(link, inbound, error) ? EXPOSURE_READY
                                                                                   : exposure;
}

static bool write_content(void *argument, struct outbound *outbound, struct error *error)
{
    struct link *link = argument;
    if (link->state != LINK_UP)
        return true;
    flush_soon(link);
    return link_write(link, outbound, error);
}

static void stop_write(void *argument, struct outbound *outbound)
{
    struct link *link = argument;
    if (link->state != LINK_UP)
        return;
    flush_soon(link);
    outbound->channel->ops->stop_write(outbound->channel, outbound);
}

static void reset(void *argument, const struct error *why)
{
    link_fail(argument, why);
}

uint64_t link_features(void *argument)
{
    const struct link *link = argument;
    return link->their_features;
}

const struct link_io link_io = {
    .send = send_message,
    .expose = expose,
    .write = write_content,
    .stop_write = stop_write,
    .reset = reset,
};

static void dispatch(struct link *link, const struct wire_message *message)
{
    if (message->type == WIRE_PING) {
        send_message(link, &(struct wire_message){.type = WIRE_PONG, .number = message->number},
                     false);
    } else if (message->type == WIRE_TCP_PATH && link->tcp_path) {
        tcp_path_on_notice(link->tcp_path, message);
    } else if (message->type != WIRE_PONG) {
        link->was_used = true;
        rendezvous_on_message(link->peer->rv, message);
    } else if (message->number == PING_PARTING) {
        link_on_parted(link);
    } else if (message->number != PING_KEEP_ALIVE) {
        link->was_used = true;
        probes_on_pong(link->peer, message->number);
    }
}

/* Takes the whole messages off the front of the stream. */
static bool read_messages(struct link *link, struct bytes *stream, struct error *error)
{
    while (stream->size && link->state == LINK_UP) {
        size_t size;
        if (!wire_frame_size(*stream, &size, error))
            return false;
        if (size == 0 || size > stream->size)
            break;
        struct wire_message message;
        struct wire_storage storage;
        bool is_good = wire_decode((struct bytes){stream->data, size}, &message, &storage, error);
        if (is_good)
            dispatch(link, &message);
        wire_storage_release(&storage);
        if (!is_good)
            return false;
        *stream = (struct bytes){stream->data + size, stream->size - size};
    }
    return true;
}

static bool reassemble(struct link *link, struct bytes stream, struct error *error)
{
    if (byte_queue_size(&link->partial) == 0)
        return read_messages(link, &stream, error) &&
               (byte_queue_append(&link->partial, stream) || error_no_memory(error));
    if (!byte_queue_append(&link->partial, stream))
        return error_no_memory(error);
    stream = byte_queue_peek(&link->partial);
    bool is_good = read_messages(link, &stream, error);
    byte_queue_consume(&link->partial, byte_queue_size(&link->partial) - stream.size);
    return is_good;
}

static void on_messages(void *owner, struct bytes stream)
{
    struct link *link = owner;
    link->was_heard = true;
    struct error error;
    if (!reassemble(link, stream, &error)) {
        error_prefix(&error, "a bad message came");
        link_fail(link, &error);
    }
}

static struct inbound *find_inbound(void *owner, uint32_t index)
{
    struct link *link = owner;
    link->was_heard = true;
    return link->state == LINK_UP ? rendezvous_find_inbound(link->peer->rv, index) : NULL;
}

static void on_content(void *owner, uint32_t index, uint64_t bytes)
{
    struct link *link = owner;
    link->was_heard = true;
    link->peer->received_bytes += bytes;
    if (link->state == LINK_UP)
        rendezvous_on_content(link->peer->rv, index, bytes);
}

static void on_exposed(void *owner, struct inbound *inbound, const struct error *error)
{
    struct link *link = owner;
    if (error && link_expose_by_tcp(link, inbound, error))
        error = NULL;
    rendezvous_on_exposed(link->peer->rv, inbound, error);
}

/* This is no sign of life: an adapter or a kernel takes bytes for a daemon that is frozen. */
static void on_written(void *owner, struct outbound *outbound, const struct error *error)
{
    struct link *link = owner;
    struct error failure;
    if (error) {
        failure = *error;
        error = &failure;
        flush_soon(link);
        if (link_rewrite_by_tcp(link, outbound, &failure))
            return;
    }
    link->peer->sent_bytes += outbound->posted;
    rendezvous_on_written(link->peer->rv, outbound, error);
}

const struct channel_events link_channel_events = {
    .messages = on_messages,
    .find_inbound = find_inbound,
    .content = on_content,
    .exposed = on_exposed,
    .written = on_written,
    .failed = link_on_channel_failed,
    .closed = link_on_closed,
};
