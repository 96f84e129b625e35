/* The sender's side of a request. A serve lasts from TENSOR_REQUEST to SETTLE, and one that has
 * claimed a share outlives its link, so that a repeated request counts as the same reader. */
#pragma once

#include "daemon/rendezvous/table.h"

enum serve_state {
    SERVE_NEW,
    SERVE_PARKED,
    SERVE_MATCHED,
    SERVE_FAILED,
    SERVE_SETTLED, /* waits only for its work to come back */
};

enum serve_work {
    SERVE_IDLE,
    SERVE_DIGESTING,
    SERVE_WRITING,
};

/* As Watch in proto/watch.proto. */
struct watch {
    uint64_t after;
    uint32_t limit;
    bool is_of_queue;
    bool ignores_failures;
};

struct serve {
    struct rendezvous *rv;
    struct rv_peer *peer; /* NULL if only a digest still holds the serve */
    struct ordered_node in_peer;
    struct account *account; /* the reader's */
    uint64_t epoch;          /* the peer's, when the serve last caught up with it */
    enum serve_state state;
    enum serve_work work;
    bool owes_answer;  /* the latest request on this link has had none */
    bool owes_error;   /* the receiver may be waiting for content or an answer, and has no status */
    bool owes_settled; /* a cancel waits to hear how much was posted */
    bool has_written;  /* on this link */
    int64_t since;
    int64_t writing_since; /* only while its user is tracing */

    struct name *name; /* NULL if the key was refused */
    int64_t step;
    struct ordered_node parked;
    struct read_options options;
    struct watch watch;
    struct range_list *selection;
    size_t charged;

    struct publication *publication;
    const struct range_list *ranges;
    LIST_ENTRY(serve) link_in_publication;
    bool has_claim;
    struct cause *cause;
    bool has_digest;
    struct digest digest;
    bool is_staged;          /* its GPU memory has been found unable to go directly */
    struct staging *staging; /* or NULL */

    /* The latest write. A reader may ask for the content in parts, one after another. */
    struct outbound outbound;
    struct range_list *part; /* the selection of that part, or NULL */
    uint64_t part_end;
    uint64_t posted_earlier;

    /* From the latest request, which may come before the last part's write has come back. */
    bool is_re_request;
    bool expects_details;
    uint32_t index;
    struct wire_target target;
    uint64_t part_start;
    uint64_t capacity;
    struct tensor_meta offered; /* DTYPE_NONE for a cache miss */
};

static inline struct serve *serve_in_peer(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct serve, in_peer);
}

static inline uint64_t serve_id(const struct serve *serve)
{
    return serve->in_peer.minor;
}

static inline bool serve_wants_step(const struct serve *serve, int64_t step)
{
    return serve->options.newest ? step >= serve->step : step == serve->step;
}

static inline uint64_t serve_posted(const struct serve *serve)
{
    return serve->posted_earlier + serve->outbound.posted;
}

/* serve.c: a serve's birth and end. */
/* Makes one in SERVE_NEW, and checks no limit. NULL without memory. */
struct serve *serve_new(struct rv_peer *peer, uint64_t id, struct bytes user);
void serve_on_request(struct rv_peer *peer, const struct wire_message *message);
void serve_on_settle(struct rv_peer *peer, const struct wire_message *message);
void serve_fail(struct serve *serve, struct cause *cause);
void serve_fail_with(struct serve *serve, const struct error *error);
/* Ends a serve that needs no SETTLE, and frees it. */
void serve_dismiss(struct serve *serve);
/* Nobody wants the checksum that may be under way. */
void serve_abandon_digest(struct serve *serve);
/* Its publication is being taken away. */
void serve_revoke(struct serve *serve);
/* Does whatever its state now calls for, which may free it. */
void serve_advance(struct serve *serve);
/* What this side can tell about why it has not ended. `groups` are the reader's. */
void serve_explain(struct serve *serve, struct bytes groups, struct diagnosis *diagnosis);
/* NULL if there is none. */
struct serve *serve_find(struct rv_peer *peer, uint64_t id);
/* Takes in a lost link or a lapse that the peer's sweep has not brought to this serve yet. False if
 * that has ended the serve, which may then be freed. */
bool serve_catch_up(struct serve *serve);
const char *serve_phase(const struct serve *serve);

/* match.c: finding a serve's tensor. */
void serve_match(struct serve *serve);
void serve_park(struct serve *serve);
void serve_unpark(struct serve *serve);
void serve_hold(struct serve *serve, struct publication *publication, bool has_claim);
/* Something changed at the key, so the requests that wait for it look again. `published` is the
 * tensor that has just come, or NULL. */
void serves_wake(struct rendezvous *rv, struct name *name, int64_t step,
                 struct publication *published);
/* The key failed at sequence number `birth`, for the requests that were waiting then. */
void serves_fail_waiting(struct rendezvous *rv, struct name *name, int64_t step,
                         struct cause *cause, uint64_t birth);

/* watch.c: MODE_WATCH and MODE_LIST. Both may free the serve. */
void watch_start(struct serve *serve, struct bytes question);
void watch_look(struct serve *serve);

/* answer.c: META_DATA_UPDATE, content and ERROR_STATUS. */
uint64_t serve_content_bytes(const struct serve *serve);
/* The selection for that much of the content, which the caller frees. */
struct range_list *serve_select(const struct serve *serve, uint64_t start, uint64_t bytes,
                                struct error *error);
/* Its write is over. It may free the serve. */
void serve_on_written(struct serve *serve, const struct error *error);
void serve_answer(struct serve *serve);
void serve_send_error(struct serve *serve);
