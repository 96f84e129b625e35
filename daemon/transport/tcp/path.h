/* The TCP path of an RDMA link: a channel for content alone, which connects when it is first
 * needed, and closes and returns without its link. Loop thread only.
 *
 * When its lanes break, each end stops them and says how many chunks were announced to it. It
 * counts those that never became whole as lost. The other end sends the rest again on new lanes. */
#pragma once

#include "daemon/transport/tcp/tcp.h"

struct tcp_path_io {
    /* Only at the end that dials. tcp_path_add_lane or tcp_path_break follows. */
    void (*dial)(void *owner, unsigned lane);
    void (*cancel_dials)(void *owner);
    /* Carries a WIRE_TCP_PATH to the other end's tcp_path_on_notice, by another path. */
    void (*tell)(void *owner, const struct wire_message *notice);
    /* `error` is NULL when the lanes have opened. */
    void (*changed)(void *owner, const struct error *error);
};

/* It takes only `write`, `stop_write` and `close`. NULL without memory. */
struct channel *tcp_path_new(struct context *context, unsigned streams, bool is_dialler,
                             const struct channel_events *events, const struct tcp_path_io *io,
                             void *owner);

bool tcp_path_awaits_lane(struct channel *channel, unsigned lane);

/* Takes the socket. Lane 0 comes first. */
void tcp_path_add_lane(struct channel *channel, unsigned lane, struct tcp_socket *socket);

void tcp_path_break(struct channel *channel, const struct error *why);
void tcp_path_on_notice(struct channel *channel, const struct wire_message *notice);
