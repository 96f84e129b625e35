/* Writing the ordered lane. */
#include "daemon/transport/tcp/internal.h"

#include <event2/event.h>

/* The most that one turn of the loop hands to the kernel, or encrypts. */
#define WRITE_MAX (2 * CONTENT_TURN_BUDGET)

static uint8_t *extend_output(struct tcp_channel *tcp, size_t size)
{
    struct error error;
    if (!tcp_is_working(tcp))
        return NULL;
    if (content_backlog_fits(tcp->context, byte_queue_size(&tcp->output), &error)) {
        uint8_t *room = byte_queue_extend(&tcp->output, size);
        if (room)
            return room;
        error_no_memory(&error);
    }
    tcp_break(tcp, &error);
    return NULL;
}

uint8_t *tcp_queue_frame(struct tcp_channel *tcp, struct frame frame, size_t body_size)
{
    uint8_t *room = extend_output(tcp, sizeof(frame) + body_size);
    if (!room)
        return NULL;
    tcp->open_messages = 0;
    *(struct frame *)room = frame_swapped(frame);
    return room + sizeof(frame);
}

void tcp_queue_message(struct tcp_channel *tcp, struct bytes message)
{
    size_t before = tcp->open_messages < CONTENT_TURN_BUDGET ? tcp->open_messages : 0;
    uint8_t *room =
        before ? extend_output(tcp, message.size)
               : tcp_queue_frame(tcp, (struct frame){.type = FRAME_MESSAGES}, message.size);
    if (!room)
        return;
    memcpy(room, message.data, message.size);
    tcp->open_messages = before + message.size;
    struct frame *frame = (struct frame *)(room - before) - 1;
    frame->size = htole32((uint32_t)tcp->open_messages);
}

static void copy_small(struct tcp_channel *tcp, struct outbound *outbound)
{
    struct frame frame = {
        .type = FRAME_CONTENT,
        .index = outbound->index,
        .size = (uint32_t)outbound->bytes,
    };
    uint8_t *room = tcp_queue_frame(tcp, frame, outbound->bytes);
    if (!room)
        return;
    struct range_walk source = walk_of_outbound(outbound);
    content_gather(&source, 0, room, outbound->bytes);
    outbound->posted = outbound->bytes;
    bulk_make_way(tcp);
    tcp->context->counters.tcp_sent_bytes += outbound->bytes;
    tcp->context->counters.copied_bytes += outbound->bytes;
    if (!tcp->small_copied.first)
        event_active(tcp->turn, EV_TIMEOUT, 0);
    outbound_queue_push(&tcp->small_copied, outbound);
}

static bool has_room_for_content(const struct tcp_channel *tcp)
{
    return tcp_is_working(tcp) && byte_queue_size(&tcp->output) < CONTENT_TURN_BUDGET;
}

void tcp_queue_small(struct tcp_channel *tcp, struct outbound *outbound)
{
    /* An empty write never waits, since no later message may pass it. */
    if (outbound->bytes == 0 || (!tcp->small_waiting.first && has_room_for_content(tcp)))
        copy_small(tcp, outbound);
    else
        outbound_queue_push(&tcp->small_waiting, outbound);
}

static void write_output(struct tcp_channel *tcp)
{
    struct bytes output = byte_queue_peek(&tcp->output);
    if (output.size == 0 || !tcp_is_working(tcp))
        return;
    tcp->open_messages = 0;
    struct error error;
    struct iovec part = {(void *)output.data, MIN(output.size, WRITE_MAX)};
    ssize_t written = tcp_socket_write(tcp->socket, &part, 1, &error);
    if (written < 0) {
        tcp_break(tcp, &error);
        return;
    }
    byte_queue_consume(&tcp->output, (size_t)written);
    tcp->is_blocked = (size_t)written < output.size || tcp->small_waiting.first;
    if (tcp->is_blocked && event_add(tcp->writable, NULL) < 0) {
        error_no_memory(&error);
        tcp_break(tcp, &error);
    }
}

void tcp_flush(struct tcp_channel *tcp)
{
    if (!tcp_is_working(tcp))
        return;
    bulk_post(tcp);
    if (!tcp->is_blocked) {
        while (tcp->small_waiting.first && has_room_for_content(tcp))
            copy_small(tcp, outbound_queue_pop(&tcp->small_waiting));
        write_output(tcp);
    }
    bulk_wake(tcp);
}
