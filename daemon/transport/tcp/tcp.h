/* The TCP transport. Lane 0 is ordered, is served by the loop, and carries messages, small content
 * and the bookkeeping of the other lanes, which carry large content. Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/transport/channel.h"
#include "daemon/transport/tcp/socket.h"

#define TCP_STREAMS_MAX 64

/* Raised once, like any other event, when there is first large content to send. The owner then has
 * the bulk lanes connected, and adds each at both ends. */
typedef void tcp_wants_lanes(void *owner);

/* Takes `ordered`, on failure too. Both ends must have the same number of `streams`. Without
 * `wants_lanes` it is the inside of a tcp_path: all content goes in chunks, and a write starts from
 * its `posted`. */
struct channel *tcp_channel_new(struct context *context, struct tcp_socket *ordered,
                                unsigned streams, const struct channel_events *events,
                                tcp_wants_lanes *wants_lanes, void *owner, struct error *error);

/* Lanes count from 1. Takes the socket, on failure too; the owner then closes the channel. */
bool tcp_channel_add_lane(struct channel *channel, unsigned lane, struct tcp_socket *socket,
                          struct error *error);

struct unfinished_chunk {
    struct outbound *outbound; /* NULL for one that was coming in */
    uint64_t number;           /* among all that went out */
    uint32_t index;            /* of one that was coming in */
    uint32_t size;
};

struct tcp_remains {
    uint64_t announced_here; /* how many chunks, ever */
    size_t count;
    struct unfinished_chunk chunks[];
};

/* What closing the channel now would leave. The caller frees it. NULL without memory. */
struct tcp_remains *tcp_channel_remains(struct channel *channel);
