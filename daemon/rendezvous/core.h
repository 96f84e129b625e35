/* The state that the files of this folder share, with peers, routes and the causes of failures. */
#pragma once

#include "common/peer_features.h"
#include "daemon/limits.h"
#include "daemon/rendezvous/admission.h"
#include "daemon/rendezvous/link.h"
#include "daemon/rendezvous/rendezvous.h"
#include "daemon/rendezvous/spares.h"

#include <bsd/sys/queue.h>

/* How long timers, or sweeps, may run before the loop turns. */
#define SLICE_TIME MILLISECOND

/* The most that a question, and an answer to MODE_WATCH or to MODE_LIST, may take. */
#define QUESTION_BYTES_MAX KIB
#define NEWS_BYTES_MAX (16 * KIB)
#define LISTING_BYTES_MAX (4 * MIB)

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
    TAILQ_HEAD(, sweep) sweeps;
    struct pace pace;

    RB_HEAD(account_tree, account) accounts;
    LIST_HEAD(, removal) failing_removals; /* the unfinished ones that fail waiting readers */
    struct admission admission;

    struct name_tree names;
    uint64_t last_publication;
    struct ordered_set lingering; /* publications, by number */
    /* How many rules have a prefix of each length, so that a lookup tries only those lengths. */
    uint32_t prefix_lengths[TENSOR_NAME_MAX + 1];
    size_t prefix_rules;
    int64_t last_wide_search;

    TAILQ_HEAD(, gone_key) history; /* oldest first */
    size_t history_size;
    struct timer history_timer;

    struct ordered_set cache;
    TAILQ_HEAD(, cached) cache_by_use; /* least recent first */
    size_t cache_size;

    struct ordered_set receives; /* by request index */
    uint64_t last_receive;
    uint64_t wanted_routes;
    size_t abandoned_digests; /* of serves that have ended */
    LIST_HEAD(, rv_peer) peers;

    /* staging.c */
    struct ordered_set outlets;
    struct ordered_set fetches; /* the unanswered ones, by ticket */
    uint64_t last_ticket;

    struct spares spare_publications, spare_receives, spare_serves;
};

struct rv_peer {
    struct rendezvous *rv;
    LIST_ENTRY(rv_peer) link_in_all;
    uint64_t boot;
    uint64_t session;
    uint64_t features;
    LIST_HEAD(, rv_route) routes;

    const struct link_io *io; /* NULL while the link is down */
    void *link;
    const char *transport;
    bool is_resetting;
    bool is_forgotten; /* its owner has freed it, and its sweep has yet to end */
    size_t moving;     /* serves and receives whose content is under way */
    bool is_stalled;   /* see admission.c */
    int64_t content_at;
    int64_t inquired_at; /* not 0: nothing has been heard since an INQUIRY at that time */

    /* A lost link or a lapse only starts a new epoch. Each serve and receive catches up when the
     * sweep or an event reaches it. */
    uint64_t epoch;
    uint64_t lapse_epoch; /* the claims of earlier epochs have lapsed */
    const char *lapse_reason;
    uint64_t loss_epoch; /* the link before it failed, and was not closed on purpose */
    struct cause *loss;
    struct sweep sweep;
    bool has_serves_behind;
    uint64_t next_serve;
    struct receive *next_receive;

    TAILQ_HEAD(, receive) receives;
    TAILQ_HEAD(, receive) unsent_settles;
    TAILQ_HEAD(, receive) settles; /* not yet acknowledged, oldest first */
    uint64_t settles_sent;         /* these four count on the present link */
    uint64_t settles_covered;      /* by the peer's acknowledgements */
    uint64_t settles_seen;
    uint64_t settles_acknowledged;
    struct timer acknowledge_timer;

    struct ordered_set serves; /* by the receive's id */
    char name[];
};

struct rv_route {
    struct rendezvous *rv;
    struct rv_peer *peer; /* or NULL */
    LIST_ENTRY(rv_route) link_in_peer;
    TAILQ_HEAD(, receive) receives;
    struct cause *trouble; /* why there is no link, or NULL */
    struct account *payer; /* while it is wanted: the user that first asked for it */

    /* Lets its receives ask, or gives some of them up. */
    struct sweep sweep;
    struct receive *next_receive;
    uint64_t last_to_give_up; /* the id of a receive; 0: none gives up */
    enum give_up who_gives_up;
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

static inline bool peer_has_insight(const struct rv_peer *peer)
{
    return peer_is_self(peer) || (peer->features & PEER_FEATURE_INSIGHT);
}

static inline bool mode_moves_bytes(enum read_mode mode)
{
    return mode == MODE_READ || mode == MODE_PEEK;
}

static inline bool mode_takes_share(enum read_mode mode)
{
    return mode == MODE_READ || mode == MODE_DECLINE || mode == MODE_MAP;
}

/* Such a request is answered with news of the table. It holds nothing, and is no transfer. */
static inline bool mode_is_question(enum read_mode mode)
{
    return mode == MODE_WATCH || mode == MODE_LIST || mode == MODE_ASK;
}

static inline bool mode_takes_prefix(enum read_mode mode)
{
    return mode == MODE_LIST || mode == MODE_ASK;
}

/* Whether a request's failure is only an answer that its reader may act on, and is not logged. */
static inline bool is_plain_no(const struct read_options *options, enum status status,
                               const char *message)
{
    return mode_is_question(options->mode) || (options->no_wait && status == STATUS_NOT_FOUND) ||
           (status == STATUS_FAILED_PRECONDITION && strstr(message, TENSOR_IS_IN_SHARDS));
}

/* Asks for rendezvous_on_time no later than this. */
void wake_by(struct rendezvous *rv, int64_t time);

/* The time to live that was asked for, or for 0 the default, within timeouts.max_ttl. */
int64_t ttl_of(const struct rendezvous *rv, int64_t asked);

/* Why something failed, shared by everything that fails for it. */
struct cause {
    size_t references; /* 0: one of the constant ones */
    enum status status;
    enum stack_role role;
    struct site site; /* its caller may be NULL */
    const char *message;
    struct bytes origin; /* as tensord_fail_options has it */
    size_t charged;
};

/* These cannot fail: without memory, the cause is the right status and a stock message. */
struct cause *cause_new(enum status status, const struct site *site, enum stack_role role,
                        struct bytes message);
/* A caller's own. Without room in its bookkeeping, it has no origin. */
struct cause *cause_of_caller(const struct site *site, enum status status, struct bytes message,
                              struct bytes origin);
struct cause *cause_of_error(const struct error *error);
struct cause *cause_ref(struct cause *cause);
void cause_unref(struct cause *cause); /* accepts NULL */

/* The encoded stack of a site that may have no caller. The caller frees it. */
struct bytes site_describe(struct rendezvous *rv, const struct site *site, enum stack_role role,
                           struct bytes origin, const struct rv_peer *for_peer);

#define NO_ORIGIN ((struct bytes){0})

/* A copy that the caller frees. Empty without memory. */
struct bytes bytes_copy(struct bytes original);
void bytes_free(struct bytes *owned);

/* Has the peer's sweep look at each of its receives again. */
void peer_review_receives(struct rv_peer *peer);

/* Both do nothing while the link is down. */
void peer_send(struct rv_peer *peer, const struct wire_message *message, bool lazy);
PRINTF_LIKE(3) void peer_reset(struct rv_peer *peer, enum status status, const char *format, ...);
