/* What the files of the TCP channel share. */
#pragma once

#include "common/byte_queue.h"
#include "daemon/transport/content.h"
#include "daemon/transport/large_writes.h"
#include "daemon/transport/tcp/frame.h"
#include "daemon/transport/tcp/tcp.h"

struct bulk;

/* The frame that is being read. */
struct frame_reading {
    struct frame frame;
    size_t header_filled;
    uint32_t body_done;
    struct range_walk destination;
};

struct tcp_channel {
    struct channel channel;
    struct context *context;
    tcp_wants_lanes *wants_lanes;
    bool is_encrypted;
    unsigned streams;

    struct tcp_socket *socket;
    struct event *readable;
    struct event *read_on; /* for what TLS holds when a turn's budget is spent */
    struct event *writable;
    struct event *turn; /* for the events that a call may not raise itself */
    struct frame_reading reading;
    struct byte_queue output;
    size_t open_messages; /* the size of the FRAME_MESSAGES that ends `output`, if it may grow */
    bool is_blocked;      /* `writable` is awaited */

    struct outbound_queue small_waiting;
    struct outbound_queue small_copied; /* `written` is due */
    struct large_writes large_writes;
    struct bulk *bulk; /* NULL until there is large content */
    bool has_asked_for_lanes;

    bool is_broken;
    bool is_failure_told;
    bool is_closing;
    struct error failure;
    struct job teardown;
};

static inline bool tcp_is_working(const struct tcp_channel *tcp)
{
    return !tcp->is_broken && !tcp->is_closing;
}

/* tcp.c */

/* `failed` follows, on a later turn. */
void tcp_break(struct tcp_channel *tcp, const struct error *error);
void tcp_report_written(struct tcp_channel *tcp);

/* output.c */

/* Returns room for `body_size` bytes after the frame, or NULL if the channel has broken. */
uint8_t *tcp_queue_frame(struct tcp_channel *tcp, struct frame frame, size_t body_size);
void tcp_queue_message(struct tcp_channel *tcp, struct bytes message);
void tcp_queue_small(struct tcp_channel *tcp, struct outbound *outbound);
void tcp_flush(struct tcp_channel *tcp);

/* input.c */

void tcp_read(struct tcp_channel *tcp);

/* bulk.c */

bool bulk_add_lane(struct tcp_channel *tcp, unsigned number, struct tcp_socket *socket,
                   struct error *error);

/* Hands chunks to the lanes that have room, and queues their frames. */
void bulk_post(struct tcp_channel *tcp);

/* Call it for each small tensor, in either direction: the bulk threads then yield their CPUs. */
void bulk_make_way(struct tcp_channel *tcp);

/* Wakes the threads that have new chunks. */
void bulk_wake(struct tcp_channel *tcp);

/* FRAME_CHUNK, FRAME_READ or FRAME_INTACT. */
bool bulk_on_frame(struct tcp_channel *tcp, const struct frame *frame, struct error *error);

struct tcp_remains *bulk_remains(const struct bulk *bulk);

/* The end comes in two steps: the second waits for the threads, so it belongs on a worker. */
void bulk_stop(struct bulk *bulk);
void bulk_free(struct bulk *bulk);
