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

struct serve {
    struct rendezvous *rv;
    struct rv_peer *peer; /* NULL if only a digest still holds the serve */
    struct ordered_node in_peer;
    enum serve_state state;
    enum serve_work work;
    bool owes_answer;  /* the latest request on this link has had none */
    bool owes_error;   /* the receiver may be waiting for bytes or word, and has no status yet */
    bool owes_settled; /* a cancel waits to hear how much was posted */
    bool has_written;  /* on this link */
    int64_t since;

    struct name *name; /* NULL if the key was refused */
    int64_t step;
    struct ordered_node parked;
    struct read_options options;
    struct range_list *selection;
    size_t charged;

    struct publication *publication;
    LIST_ENTRY(serve) link_in_publication;
    bool has_claim;
    struct verdict *verdict;
    bool has_digest;
    struct digest digest;

    /* From the latest request. */
    bool is_re_request;
    bool expects_details;
    uint64_t capacity;
    struct outbound outbound;
    struct tensor_meta offered; /* DTYPE_NONE for a cache miss */

    char user[];
};

static inline struct serve *serve_in_peer(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct serve, in_peer);
}

static inline uint64_t serve_id(const struct serve *serve)
{
    return serve->in_peer.minor;
}

/* serve.c: a serve's birth and end. */
void serve_on_request(struct rv_peer *peer, const struct wire_message *message);
void serve_on_settle(struct rv_peer *peer, const struct wire_message *message);
void serve_fail(struct serve *serve, struct verdict *verdict);
void serve_fail_with(struct serve *serve, const struct error *error);
/* Its publication is being taken away. */
void serve_revoke(struct serve *serve, struct verdict *verdict);
/* Does whatever its state now calls for, which may free it. */
void serve_advance(struct serve *serve);
void serves_on_link_down(struct rv_peer *peer);
/* The reader is gone for good. */
void serves_lapse(struct rv_peer *peer, const char *why);
const char *serve_phase(const struct serve *serve);

/* match.c: finding a serve's tensor. */
void serve_match(struct serve *serve);
void serve_unpark(struct serve *serve);
/* Something changed at the key, so the requests that wait for it look again. */
void serves_wake(struct name *name, int64_t step);

/* answer.c: META_DATA_UPDATE, content and ERROR_STATUS. */
void serve_answer(struct serve *serve);
void serve_send_error(struct serve *serve);
