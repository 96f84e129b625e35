/* The side of the protocol that faces other daemons.
 *
 * A route is an address that receives ask for. A peer is one run of one daemon, known by its boot
 * identity; it outlives its links, because claims and confirmations do. This daemon is a peer too.
 * The caller makes and frees both, and tells which peer a route leads to.
 *
 * Any call here may call out through link_io. No link_io function may call back in. */
#pragma once

#include "daemon/transport/channel.h"

struct rendezvous;
struct rv_peer;
struct rv_route;

struct link_io {
    /* A lazy message may wait a millisecond or so for other traffic. Order is kept either way. */
    void (*send)(void *link, const struct wire_message *message, bool lazy);
    /* As in channel_ops, with a flush to follow. */
    enum exposure (*expose)(void *link, struct inbound *inbound, struct error *error);
    bool (*write)(void *link, struct outbound *outbound, struct error *error);
    void (*stop_write)(void *link, struct outbound *outbound);
    /* Asks for the channel to be closed, and rendezvous_link_down after that. Until then, the
     * functions above may still be called, and may do nothing and report PENDING or true. */
    void (*reset)(void *link, const struct error *why);
};

/* `name` is copied, and is for reports. NULL without memory. */
struct rv_peer *rendezvous_peer_new(struct rendezvous *rv, uint64_t boot, const char *name);

/* With the link down: its lease is over, or it has restarted. Its claims lapse, and routes that
 * led to it lead nowhere. Receives that had asked it keep waiting on their routes. */
void rendezvous_peer_free(struct rv_peer *peer);

/* Whether any request between the two daemons is unsettled, in either direction. */
bool rendezvous_peer_is_busy(const struct rv_peer *peer);

/* Whether any content is under way, so that closing the link would waste work. */
bool rendezvous_peer_is_moving(const struct rv_peer *peer);

/* What its hello has named, before each rendezvous_link_up. */
void rendezvous_peer_set_features(struct rv_peer *peer, uint64_t features);

/* `session` names the other daemon's record of us. If it differs from the last link's, that daemon
 * has forgotten us, and its claims lapse. `transport` must be a constant. */
void rendezvous_link_up(struct rv_peer *peer, const struct link_io *io, void *link,
                        const char *transport, uint64_t session);

/* After the channel's `closed`. `why` is NULL for a link that was closed on purpose. */
void rendezvous_link_down(struct rv_peer *peer, const struct error *why);

/* The channel's events, and every message but PING, PONG and TCP_PATH. */
void rendezvous_on_message(struct rv_peer *peer, const struct wire_message *message);
struct inbound *rendezvous_find_inbound(struct rv_peer *peer, uint32_t index);
void rendezvous_on_content(struct rv_peer *peer, uint32_t index, uint64_t bytes);
void rendezvous_on_exposed(struct rv_peer *peer, struct inbound *inbound,
                           const struct error *error);
void rendezvous_on_written(struct rv_peer *peer, struct outbound *outbound,
                           const struct error *error);

/* `name` is copied. NULL without memory. */
struct rv_route *rendezvous_route_new(struct rendezvous *rv, const char *name);

/* Only when it is not wanted. */
void rendezvous_route_free(struct rv_route *route);

/* Whether any receive uses the route. */
bool rendezvous_route_is_wanted(const struct rv_route *route);

/* The route leads to `peer`, whose link may be up or down. Receives that had asked another peer
 * fail, since that one has restarted. */
void rendezvous_route_bind(struct rv_route *route, struct rv_peer *peer);

/* Who gives up when a dial fails. Each level includes those before it. */
enum give_up {
    GIVE_UP_IMPATIENT, /* receives that fail fast */
    GIVE_UP_ASKED,     /* those that had reached the peer: nothing listens now, so it has ended */
    GIVE_UP_REFUSED, /* it has refused for timeouts.peer: all but those that wait for their peer */
    GIVE_UP_ALL,     /* waiting will not help */
};

/* Fails some of the receives that wait for a link. The others name `why` at their deadline. */
void rendezvous_route_failed(struct rv_route *route, const struct error *why, enum give_up who);
