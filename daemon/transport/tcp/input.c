/* Reading the ordered lane. Frames are taken apart as their bytes come, so nothing but half a
 * header is kept between reads. */
#include "daemon/transport/tcp/internal.h"

#include <event2/event.h>

static struct bytes take(struct bytes *input, size_t limit)
{
    struct bytes taken = {input->data, MIN(input->size, limit)};
    *input = (struct bytes){input->data + taken.size, input->size - taken.size};
    return taken;
}

static bool start_content(struct tcp_channel *tcp, const struct frame *frame, struct error *error)
{
    if (frame->size == 0)
        return true;
    struct inbound *inbound = content_admit(&tcp->channel, frame->index, 0, frame->size, error);
    if (inbound)
        tcp->reading.destination = walk_of_inbound(inbound);
    return inbound != NULL;
}

/* Leaves `size` as the size of the body that follows. */
static bool start_frame(struct tcp_channel *tcp, struct frame *frame, struct error *error)
{
    switch (frame->type) {
    case FRAME_MESSAGES:
        return true;
    case FRAME_CONTENT:
        return start_content(tcp, frame, error);
    case FRAME_CHUNK:
    case FRAME_READ:
    case FRAME_INTACT: {
        struct frame whole = *frame;
        frame->size = 0;
        return bulk_on_frame(tcp, &whole, error);
    }
    default:
        return error_set(error, STATUS_INTERNAL, "a TCP frame has the unknown type %u",
                         frame->type);
    }
}

static void read_body(struct tcp_channel *tcp, struct bytes *input)
{
    struct frame_reading *reading = &tcp->reading;
    const struct frame *frame = &reading->frame;
    struct bytes part = take(input, frame->size - reading->body_done);
    if (frame->type == FRAME_CONTENT)
        content_scatter(&reading->destination, reading->body_done, part.data, part.size);
    else if (part.size)
        tcp->channel.events->messages(tcp->channel.owner, part);
    reading->body_done += (uint32_t)part.size;
    if (reading->body_done < frame->size)
        return;

    reading->header_filled = 0;
    reading->body_done = 0;
    if (frame->type == FRAME_CONTENT) {
        bulk_make_way(tcp);
        tcp->context->counters.tcp_received_bytes += frame->size;
        tcp->context->counters.copied_bytes += frame->size;
        tcp->channel.events->content(tcp->channel.owner, frame->index, frame->size);
    }
}

static bool read_frames(struct tcp_channel *tcp, struct bytes input, struct error *error)
{
    struct frame_reading *reading = &tcp->reading;
    while (input.size && tcp_is_working(tcp)) {
        if (reading->header_filled < sizeof(struct frame)) {
            struct bytes part = take(&input, sizeof(struct frame) - reading->header_filled);
            memcpy((uint8_t *)&reading->frame + reading->header_filled, part.data, part.size);
            reading->header_filled += part.size;
            if (reading->header_filled < sizeof(struct frame))
                break;
            reading->frame = frame_swapped(reading->frame);
            if (!start_frame(tcp, &reading->frame, error))
                return false;
        }
        read_body(tcp, &input);
    }
    return true;
}

void tcp_read(struct tcp_channel *tcp)
{
    /* There is one loop thread, so every channel can use the same buffer. */
    static uint8_t buffer[CONTENT_TURN_BUDGET];
    tcp_report_written(tcp);
    struct error error;
    ssize_t size = tcp_socket_read(tcp->socket, &(struct iovec){buffer, sizeof(buffer)}, 1, &error);
    if (size < 0 || !read_frames(tcp, (struct bytes){buffer, (size_t)size}, &error)) {
        tcp_break(tcp, &error);
        return;
    }
    if (tcp_is_working(tcp) && size == sizeof(buffer) && tcp_socket_has_unread(tcp->socket))
        evtimer_add(tcp->read_on, &(struct timeval){0});
}
