/* A thread that moves chunks of content through one connection, in both directions, as bare bytes.
 * The loop tells it, in order, what to send and where the bytes that come belong.
 * These calls are for the loop thread. */
#pragma once

#include "common/ranges.h"
#include "daemon/transport/tcp/socket.h"

/* How many chunks may be unfinished in each direction. */
#define PUMP_DEPTH 64

enum direction {
    DIRECTION_OUT,
    DIRECTION_IN,
};

/* The caller keeps the lists and their memory until the chunk is finished or the pump freed. */
struct pump_chunk {
    struct range_walk walk;
    uint64_t position;
    uint64_t size;
    bool is_lent; /* the kernel may still read the source when the chunk is finished */
};

struct pump_progress {
    uint64_t finished[2]; /* chunks since the start, by direction */
};

struct pump;

/* `notify_fd` is an eventfd that is raised when a chunk has come in, or the pump has failed. Chunks
 * can be queued before the connection is there. NULL without memory. */
struct pump *pump_new(int notify_fd);

/* Takes the socket, on failure too. */
bool pump_start(struct pump *pump, struct tcp_socket *socket, struct error *error);

bool pump_has_socket(const struct pump *pump);

/* The thread may not notice until pump_wake. */
void pump_queue(struct pump *pump, enum direction direction, const struct pump_chunk *chunk);
void pump_wake(struct pump *pump);

/* Tells the thread that a small tensor is moving, which should not have to wait for a CPU. */
void pump_be_gentle(struct pump *pump);

/* False if the pump has failed. While fewer than `awaited_out` chunks have gone out, those raise
 * `notify_fd` too. */
bool pump_poll(struct pump *pump, uint64_t awaited_out, struct pump_progress *progress,
               struct error *error);

/* Tells the thread to end, and does not wait. */
void pump_stop(struct pump *pump);

/* After pump_stop, on any thread. It waits until no buffer is read or written any more. */
void pump_free(struct pump *pump);
