/* What the files of this folder share.
 *
 * A route is an address, and dials. A peer is one run of a daemon, and outlives its links. A link
 * is a control connection and the channel that was agreed on it; an RDMA link may add a TCP
 * path. A probe is a ping on its way. */
#pragma once

#include "common/byte_queue.h"
#include "common/ordered.h"
#include "daemon/peer/dial.h"
#include "daemon/peer/hello.h"
#include "daemon/peer/peers.h"
#include "daemon/transport/tcp/path.h"
#include "daemon/transport/verbs/rdma.h"

#include <bsd/sys/queue.h>
#include <event2/event.h>

struct peers {
    struct context *context;
    struct rendezvous *rv;
    struct rdma *rdma;
    struct tls *tls;
    struct peer_listener *listener; /* NULL once stopping */
    struct address bound;
    struct address advertised;
    struct address_text address; /* the same as text */
    bool key_has_no_file;
    bool is_stopping;
    bool is_paused;

    struct peer *local;
    struct ordered_set by_boot; /* every peer but the local one */
    int64_t peer_count;
    LIST_HEAD(, link) links;

    struct route *local_route;
    struct ordered_set by_text; /* routes, by a hash of what was typed */
    uint64_t text_seed;
    TAILQ_HEAD(, route) routes;
    int64_t route_count;

    LIST_HEAD(, probe) probes;
    unsigned probe_count;
    uint64_t last_probe_number;
    LIST_HEAD(, doctor) doctors;
    unsigned doctor_count;
};

struct peer {
    struct peers *peers;
    struct rv_peer *rv;
    struct ordered_node by_boot;
    struct hello hello; /* its latest */
    uint64_t session;
    LIST_HEAD(, route) routes;

    struct link *link;   /* the one that won, until it has closed */
    unsigned link_count; /* with those that have yet to win or lose */
    struct event *lease;
    int64_t lease_end;

    char *rdma_failure; /* why RDMA is not tried until `rdma_retry_at`, or NULL */
    int64_t rdma_retry_at;
    bool must_fall_back;    /* the next link does not try RDMA, whatever the time */
    unsigned rdma_failures; /* in a row */

    /* For status. */
    const char *last_transport;
    char *fallback_reason;
    char *error;
    bool is_rdma_to_blame; /* for `error` */
    bool has_stopped;      /* it said so, which makes `error` no fault */
    bool is_listed;
    uint64_t sent_bytes;
    uint64_t received_bytes;
};

struct route {
    struct peers *peers;
    struct rv_route *rv;
    struct ordered_node by_text;
    TAILQ_ENTRY(route) in_peers;
    struct address address;
    struct peer *peer; /* or NULL */
    LIST_ENTRY(route) in_peer;

    struct event *review;
    struct dial *dial;
    struct hello our_hello; /* as the dial sent it */
    int64_t dialled_at;
    int64_t backoff;
    int64_t refused_since; /* 0 unless every dial since then was refused */
    unsigned probe_count;  /* with the doctors that use it */
    bool must_relink;
    bool is_watched; /* it has failed; if [peers] names it, it is dialled until it works again */
    bool is_surplus; /* it goes as soon as it is not needed */
    bool is_retired; /* its name means another address now, so it is not in `by_text` */
    char *error;     /* of the last dial, or NULL */
    char text[];
};

enum link_state {
    LINK_AGREEING,
    LINK_OPENING, /* its channel */
    LINK_UP,
    LINK_CLOSING,
};

struct lane_dial {
    struct link *link;
    struct dial *dial;
    unsigned lane;
};

/* Why a link ends. It is what the Goodbye says. */
struct ending {
    Pb__Goodbye__Reason reason;
    bool has_error;
    struct error error;
};

static inline bool is_fault(const struct ending *ending)
{
    return ending->has_error && ending->reason != PB__GOODBYE__REASON__STOPPING;
}

struct link {
    struct peer *peer;
    LIST_ENTRY(link) in_peers;
    enum link_state state;
    struct event *timer; /* a deadline, the keep-alives' tick, or the last step of closing */
    struct control_connection *control; /* NULL for the local link, and once closing */
    struct channel *channel;
    struct channel *tcp_path; /* of an RDMA link that may fall back */
    unsigned closing_channels;
    bool is_dialler;

    /* Setting up. */
    struct hello our_hello;
    uint64_t their_features; /* an upgrade can change those of the peer, but ends the link */
    char *our_obstacle;      /* to RDMA, or NULL */
    char *their_obstacle;
    bool has_their_accept;
    struct survey_wait survey; /* this end's Accept waits for it */
    struct terms terms;
    bool is_rdma_to_blame; /* if it does not come up */
    uint64_t token;
    uint64_t their_token;
    uint64_t their_session;
    struct lane_dial *lane_dials;          /* NULL unless this end dials TCP lanes */
    struct control_connection *early_lane; /* lane 0, if it came before the dialler's Accept */
    bool wants_bulk_lanes;
    bool has_asked_for_bulk;

    /* Traffic. */
    struct event *flush_now;
    struct event *flush_later;
    bool is_flush_due;
    struct byte_queue partial; /* the start of a message */

    /* Watching. */
    int64_t up_at; /* 0 if it never came up */
    int64_t used_at;
    int64_t rdma_retry_at;
    bool was_heard; /* since the last tick */
    bool was_used;
    unsigned silent_ticks;
    bool is_parting;
    struct ending ending;
};

/* The numbers of PINGs. A probe's is higher than these. */
enum {
    PING_KEEP_ALIVE,
    PING_PARTING,
};

static inline const struct settings *settings_of(const struct peers *peers)
{
    return peers->context->settings;
}

static inline void start_timer(struct event *timer, int64_t duration)
{
    struct timeval timeout = timeval_of(duration);
    evtimer_add(timer, &timeout);
}

/* The peer's link, if it carries traffic. Accepts NULL. */
static inline struct link *working_link(const struct peer *peer)
{
    return peer && peer->link && peer->link->state == LINK_UP ? peer->link : NULL;
}

static inline bool link_is_encrypted(const struct link *link)
{
    return link->terms.encrypt && !link->terms.uses_rdma;
}

/* peers.c */

/* What the binary before an upgrade left. A fresh start has -1 and two empty texts. */
struct peers_inheritance {
    int listener_fd;
    struct bytes key_without_file;
    struct bytes address;
};

struct peers *peers_start(struct context *context, struct rendezvous *rv,
                          const struct peers_inheritance *inherited, struct error *error);

/* Says that this daemon is stopping, and returns false. */
bool error_stopping(struct error *error);

/* Keeps a copy of `text`, or NULL for NULL or without memory. Returns whether that is a change. */
bool remember_text(char **kept, const char *text);

uint64_t random_token(void);

struct hello peers_hello(const struct peers *peers);

/* The address that [peers] has for a name, or NULL. */
const char *named_address(const struct peers *peers, struct bytes name);

/* peer.c */

struct peer *peer_new(struct peers *peers, const struct hello *hello, struct error *error);

/* Only without links. */
void peer_free(struct peer *peer);

struct peer *peer_find(struct peers *peers, uint64_t boot);

/* The peer that sent this hello, made if it is new. */
struct peer *peer_meet(struct peers *peers, const struct hello *hello, struct error *error);

/* One of its links is gone. `lasted` is how long that one was up, or negative if it never was. */
void peer_on_link_ended(struct peer *peer, const struct ending *ending, int64_t lasted);

/* Starts the lease afresh. For the local peer, that makes its link again. */
void peer_renew_lease(struct peer *peer);

/* In no useful order. NULL after the last. */
struct peer *peer_first(struct peers *peers);
struct peer *peer_next(struct peer *peer);

/* route.c */

struct route *route_new(struct peers *peers, struct bytes text, struct error *error);
void route_free(struct route *route);

/* NULL if this text has no route yet. */
struct route *route_find(struct peers *peers, struct bytes text);

/* Finds or makes the route, and sees that it gets a link. */
struct route *route_use(struct peers *peers, struct bytes text, struct error *error);

/* Has a peer whose link was lost dialled until it is back, if [peers] names it. */
void routes_watch_named(struct peer *peer);

void route_bind(struct route *route, struct peer *peer);
void route_unbind(struct route *route);
void route_on_link_ended(struct route *route, const struct ending *ending, int64_t lasted);
void route_on_reload(struct route *route);
void route_on_stop(struct route *route);

/* link.c */

struct link *link_new(struct peer *peer, struct error *error);
void link_come_up(struct link *link);

/* The link of the local peer, which is up at once. */
bool link_to_self(struct peer *local, struct error *error);

/* These never call into rendezvous. The link is freed on a later turn. `why` may be NULL. */
void link_close(struct link *link, Pb__Goodbye__Reason reason, const struct error *why);
void link_fail(struct link *link, const struct error *why);

/* Closes it once the peer has taken what was sent so far, or after a short wait. */
void link_part(struct link *link, Pb__Goodbye__Reason reason);

void link_on_parted(struct link *link);
void link_on_closed(void *owner);

/* link_setup.c */

/* After the hellos. It takes the connection on success. */
bool link_offer(struct peer *peer, struct control_connection *control, bool is_dialler,
                const struct hello *our_hello, struct error *error);

/* A peer_listener_arrival, whose owner is the struct peers. */
bool link_on_arrival(void *owner, struct control_connection *connection, const Pb__Control *opening,
                     struct error *error);

/* Goes on with the devices as they were last seen. */
void link_stop_awaiting_survey(struct link *link);

void link_on_channel_failed(void *owner, const struct error *error);

/* link_joins.c */

void link_dial_lane(void *owner, unsigned lane);
void link_take_early_lane(struct link *link);
void link_wants_bulk_lanes(void *owner);
void link_cancel_lanes(void *owner);

/* It takes the connection on success. */
bool link_on_join(struct peers *peers, struct control_connection *connection,
                  const Pb__Control *opening, struct error *error);

/* link_fallback.c */

/* Gives an RDMA link a TCP path, if both ends allow one. */
void link_add_tcp_path(struct link *link);

/* As in channel_ops, on whichever of the link's channels can take the write. */
bool link_write(struct link *link, struct outbound *outbound, struct error *error);

/* After RDMA has failed to expose or to write. False if TCP is no remedy for that. */
bool link_expose_by_tcp(struct link *link, struct inbound *inbound, const struct error *why);
bool link_rewrite_by_tcp(struct link *link, struct outbound *outbound, struct error *error);

/* link_traffic.c */

extern const struct link_io link_io;
extern const struct channel_events link_channel_events;

void link_flush(evutil_socket_t fd, short what, void *argument);
void link_ping(struct link *link, uint64_t number);

/* Sends about this many bytes that mean nothing, in PINGs that nobody waits for. */
void link_send_ballast(struct link *link, uint64_t bytes);

/* What the other end can do. The argument is a link. */
uint64_t link_features(void *argument);

/* upgrade.c */

void link_part_for_upgrade(struct link *link);

/* probe.c */

#define PROBES_MAX 1024

/* The probe is gone by then. Without a `failure`, the route has a peer. */
typedef void probe_done(void *owner, struct route *route, const struct error *failure,
                        int64_t round_trip);

/* Calls `done` once, on a later turn, unless the probe is cancelled first. */
struct probe *probe_start(struct route *route, int64_t timeout, probe_done *done, void *owner,
                          struct error *error);

/* Accepts NULL. */
void probe_cancel(struct probe *probe);

/* Sends the pings that waited for this route's link, or sends them again. */
void probes_on_link_up(struct route *route);
void probes_on_pong(struct peer *peer, uint64_t number);
void probes_on_route_failed(struct route *route, const struct error *why);
void probes_stop(struct peers *peers);

/* doctor/doctor.c */

void doctors_stop(struct peers *peers);
