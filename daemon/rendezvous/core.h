/* The state that the files of this folder share, with timers, limits and verdicts. */
#pragma once

#include "daemon/limits.h"
#include "daemon/rendezvous/link.h"
#include "daemon/rendezvous/rendezvous.h"

#include <bsd/sys/queue.h>

struct timer {
    struct ordered_node node;
    void (*fire)(struct rendezvous *rv, struct timer *timer); /* NULL while it is not set */
};

RB_HEAD(name_tree, name);

struct rendezvous {
    const struct rendezvous_io *io;
    void *host;
    uint64_t boot;
    const struct settings *settings;
    struct counters *counters;
    uint64_t sequence; /* orders things that would otherwise tie */

    struct ordered_set timers;
    int64_t wake_time;

    struct name_tree names;
    uint64_t last_publication;
    /* How many rules have a prefix of each length, so that a lookup tries only those lengths. */
    uint32_t prefix_lengths[TENSOR_NAME_MAX + 1];
    size_t prefix_rules;
    int64_t last_wide_search;

    TAILQ_HEAD(, record) history; /* oldest first */
    size_t history_size;
    struct timer history_timer;

    struct ordered_set cache;
    TAILQ_HEAD(, cached) cache_by_use; /* least recent first */
    size_t cache_size;

    struct ordered_set receives; /* by request index */
    uint64_t last_receive;
    LIST_HEAD(, rv_peer) peers;
};

struct rv_peer {
    struct rendezvous *rv;
    LIST_ENTRY(rv_peer) link_in_all;
    uint64_t boot;
    uint64_t session;
    LIST_HEAD(, rv_route) routes;

    const struct link_io *io; /* NULL while the link is down */
    void *link;
    const char *transport;
    bool is_resetting;

    TAILQ_HEAD(, receive) receives;
    TAILQ_HEAD(, receive) settles; /* not yet acknowledged, oldest first */
    uint64_t settles_sent;         /* these three count on the present link */
    uint64_t settles_seen;
    uint64_t settles_acknowledged;
    struct timer acknowledge_timer;

    struct ordered_set serves; /* by the receive's id */
    char name[];
};

struct rv_route {
    struct rv_peer *peer; /* or NULL */
    LIST_ENTRY(rv_route) link_in_peer;
    TAILQ_HEAD(, receive) receives;
    struct verdict *trouble; /* why there is no link, or NULL */
    char name[];
};

static inline int64_t now(const struct rendezvous *rv)
{
    return rv->io->now(rv->host);
}

static inline bool peer_is_self(const struct rv_peer *peer)
{
    return peer->boot == peer->rv->boot;
}

static inline bool mode_moves_bytes(enum read_mode mode)
{
    return mode == MODE_READ || mode == MODE_PEEK;
}

static inline bool mode_takes_share(enum read_mode mode)
{
    return mode == MODE_READ || mode == MODE_DECLINE || mode == MODE_MAP;
}

void timer_set(struct rendezvous *rv, struct timer *timer, int64_t time,
               void (*fire)(struct rendezvous *, struct timer *));
void timer_clear(struct rendezvous *rv, struct timer *timer);

static inline int64_t timer_time(const struct timer *timer)
{
    return timer->node.major;
}

/* Counts bytes against limits.bookkeeping, and adds them to `charged`. */
bool bookkeeping_charge(struct rendezvous *rv, size_t *charged, size_t size, struct error *error);
void bookkeeping_refund(struct rendezvous *rv, size_t *charged);

/* Why something failed, shared by everything that fails for it. */
struct verdict {
    size_t references; /* 0: one of the constant ones */
    enum status status;
    enum stack_role role;
    struct site site; /* its caller may be NULL */
    const char *message;
};

/* These cannot fail: without memory, the verdict is the right status and a stock message. */
struct verdict *verdict_new(enum status status, const struct site *site, enum stack_role role,
                            struct bytes message);
struct verdict *verdict_of_error(const struct error *error);
struct verdict *verdict_ref(struct verdict *verdict);
void verdict_unref(struct verdict *verdict); /* accepts NULL */

/* The encoded stack of a site that may have no caller. The caller frees it. */
struct bytes site_describe(struct rendezvous *rv, const struct site *site, enum stack_role role,
                           const struct rv_peer *for_peer);

/* A copy that the caller frees. Empty without memory. */
struct bytes bytes_copy(struct bytes original);
void bytes_free(struct bytes *owned);

/* Both do nothing while the link is down. */
void peer_send(struct rv_peer *peer, const struct wire_message *message, bool lazy);
PRINTF_LIKE(3) void peer_reset(struct rv_peer *peer, enum status status, const char *format, ...);
