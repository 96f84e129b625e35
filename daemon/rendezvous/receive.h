/* The reader's side of a request. A receive lasts until its caller has been told, its buffer is
 * quiet, and the sender has acknowledged its SETTLE. */
#pragma once

#include "daemon/rendezvous/direct.h"

enum receive_state {
    RECEIVE_UNSENT,  /* it needs a link, a buffer, a permit or a registration before it can ask */
    RECEIVE_ASKED,   /* a request is out */
    RECEIVE_CHECKED, /* the content is in, and its checksum is being computed */
    RECEIVE_ENDING,  /* it has failed, and waits until its buffer is quiet */
    RECEIVE_TOLD,    /* it has succeeded, and the event that says so has yet to be written */
    RECEIVE_HELD,    /* it has succeeded, and its caller has yet to confirm */
    RECEIVE_OVER,
};

#define PHASE_SILENT "the peer is silent"

enum receive_work {
    RECEIVE_IDLE,
    RECEIVE_EXPOSING,
    RECEIVE_DIGESTING,
};

/* How far a receive has come on the present link. A lost link wipes all of it. */
struct link_attempt {
    bool has_asked;
    bool has_guessed;     /* the cache has been consulted */
    bool is_matched;      /* the sender has told the metadata, and waits for TENSOR_RE_REQUEST */
    bool expects_details; /* content counts only with a META_DATA_UPDATE */
    bool is_open;         /* the sender may write the buffer */
    bool has_content;     /* something arrived, if only an empty write */
    bool knows_posted;
    bool sender_sends_parts;
    uint64_t part_start; /* of the content that the latest request asked for */
    uint64_t arrived;    /* in all parts */
    uint64_t posted;
    uint64_t repeated; /* taken out of `arrived` again, since a path lost some of it */
};

struct receive {
    struct rendezvous *rv;
    uint64_t id;
    struct ordered_node by_index;
    enum receive_state state;
    enum receive_work work;
    struct link_attempt attempt;
    uint64_t epoch;     /* its peer's, when the receive last caught up with it */
    bool has_lost_link; /* it fails fast, and has yet to be failed for that */
    bool is_moving;     /* it counts in its peer's `moving` */
    struct permit permit;
    struct timer timer;
    int64_t since;
    int64_t deadline;
    enum phase phase;
    int64_t phase_since;
    int64_t phases[PHASE_COUNT]; /* before phase_since */
    int64_t copy_time;
    size_t charged;

    struct site site;
    struct ordered_node in_caller;    /* by tag, until RECEIVE_OVER */
    struct ordered_node in_unwritten; /* during RECEIVE_TOLD */
    struct rv_route *route;           /* until the caller is told */
    TAILQ_ENTRY(receive) link_in_route;
    struct rv_peer *peer;
    TAILQ_ENTRY(receive) link_in_peer;
    uint64_t asked_boot; /* not 0: that run of the peer may hold a claim for it */

    struct tensor_key key;
    uint64_t cache_key;
    struct read_options options;
    struct bytes question;
    uint64_t required_boot;
    struct range_list *buffer;
    struct range_list *selection;
    bool has_expectation; /* then `expected` is the caller's */
    bool can_allocate;
    bool awaits_offer;
    bool fail_fast;
    bool confirm_later;
    bool counts_at_close; /* until it succeeds, only the caller's wish */
    bool is_low_priority;
    bool waits_for_peer;
    bool is_patient;
    bool is_timed;
    bool has_inquired; /* for a hint */
    bool has_hinted;
    struct bytes deadlock;   /* the cycle that the latest inquiry has found */
    uint64_t bytes;          /* of the content, as far as the metadata is known */
    struct range_list *part; /* the buffer's ranges for one part of that, or NULL */
    struct inbound inbound;
    struct digest digest;

    /* What the sender has told. */
    int64_t step;
    uint64_t publication;
    struct bytes user_data; /* or the answer to its question */
    bool has_checksum;
    uint64_t checksum;
    int64_t snapshot_time;

    /* How it failed. */
    struct cause *cause;
    bool was_failed_by_sender;
    bool wants_staging; /* its buffer is on a GPU, and that is all that is wrong */
    const char *failed_phase;
    struct bytes sender_account;
    struct bytes sender_stack;

    bool owes_settle; /* it is in its peer's `settles` or `unsent_settles` */
    TAILQ_ENTRY(receive) link_in_settles;
    uint64_t settle_number;

    struct tensor_meta meta; /* guessed or told; DTYPE_NONE while unknown */
    struct tensor_meta expected;
};

static inline struct receive *receive_in_caller(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct receive, in_caller);
}

static inline uint64_t receive_tag(const struct receive *receive)
{
    return receive->in_caller.minor;
}

/* Whether its peer has lost a link that the receive does not know of yet. */
static inline bool receive_is_behind(const struct receive *receive)
{
    return receive->peer && receive->epoch != receive->peer->epoch;
}

/* receive.c: starting, asking and asking again. */
/* Makes one that has no timer and does nothing yet, and checks no limit. It takes the request's
 * lists only on success. NULL without memory. */
struct receive *receive_new(struct rendezvous *rv, const struct call *call,
                            const struct receive_request *request, uint64_t id);
/* Forgets the attempt on a link that is gone. It neither ends nor frees the receive. */
void receive_catch_up(struct receive *receive);
void receive_set_moving(struct receive *receive, bool is_moving);
void receive_ask_for_part(struct receive *receive, uint64_t bytes);
/* Does whatever an unsent receive can do now, which may end and free it. */
void receive_proceed(struct receive *receive);
/* The receive that this peer knows by the id, or NULL. */
struct receive *receive_find(struct rv_peer *peer, uint64_t id);
struct receive *receive_find_by_index(struct rv_peer *peer, uint32_t index);
void receive_attach(struct receive *receive, struct rv_peer *peer); /* NULL detaches */
void receive_free_if_unused(struct receive *receive);
const char *receive_phase(const struct receive *receive);

/* Counts the time until now in the phase that it was in. */
static inline void receive_enter(struct receive *receive, enum phase phase)
{
    if (receive->phase == phase || receive->phase == PHASE_COUNT)
        return;
    int64_t time = now(receive->rv);
    receive->phases[receive->phase] += time - receive->phase_since;
    receive->phase = phase;
    receive->phase_since = time;
}

/* arrival.c: the sender's answers. */
void receive_on_update(struct rv_peer *peer, const struct wire_message *message);
void receive_on_error(struct rv_peer *peer, const struct wire_message *message);
void receive_on_settled(struct rv_peer *peer, const struct wire_message *message);

/* ending.c: how a receive ends. Each of these may free it. */
void receive_succeed(struct receive *receive);
/* Takes the cause. */
void receive_fail(struct receive *receive, struct cause *cause);
PRINTF_LIKE(3)
void receive_fail_with(struct receive *receive, enum status status, const char *format, ...);
/* Ends a receive into GPU memory, so that its caller stages it. */
void receive_give_way(struct receive *receive, const struct obstacle *obstacle);
/* Does that, and returns true, if an obstacle is known already. */
bool receive_gives_way(struct receive *receive);
void receive_end_if_quiet(struct receive *receive);
void receive_on_deadline(struct rendezvous *rv, struct timer *timer);
/* Does whatever a change of its peer's link calls for. */
void receive_review(struct receive *receive);
/* Its caller has gone. */
void receive_abandon(struct receive *receive);
/* Whether its SETTLE would wait for other messages to share a write with. */
bool receive_settles_lazily(const struct receive *receive);

/* Puts a success in RECEIVE_TOLD, until its caller's events are written up to `position`. */
void receive_await_write(struct receive *receive, uint64_t position);

/* The same for RECEIVE_HELD, until its caller confirms. */
void receive_hold(struct receive *receive, uint64_t position);
/* Takes it from its caller. It may still owe a SETTLE. */
void receive_retire(struct receive *receive);

/* settle.c: SETTLE, sent until it is acknowledged. */
void receive_settle(struct receive *receive);
void settles_on_link_down(struct rv_peer *peer);
/* Sends one that a lost link left unacknowledged, or drops it if the peer is forgotten. */
bool settles_resend_one(struct rv_peer *peer);
/* Has the peer's sweep forget the SETTLEs up to that number, and free their receives. */
void settles_forget(struct rv_peer *peer, uint64_t number);
bool settles_forget_one(struct rv_peer *peer);
void settles_count_one_seen(struct rv_peer *peer);
/* Sends SETTLE_ACK, which does no harm at any time. */
void settles_acknowledge(struct rv_peer *peer);
