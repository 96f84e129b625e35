/* Looking at the table and at what waits. A visitor changes nothing, and returns false to stop. */
#pragma once

#include "daemon/rendezvous/rendezvous.h"

struct listed_key {
    struct tensor_key key;
    const struct site *site;
    int64_t time_left;

    /* A tensor. */
    const struct tensor_meta *meta;
    bool keep;
    uint32_t readers_left;
    uint32_t claims;
    uint64_t publication;
    struct label label;

    /* Or, where `meta` is NULL, a failure. */
    bool is_prefix;
    enum status status;
    const char *message;
};

typedef bool key_visitor(void *argument, const struct listed_key *item);

struct key_listing {
    struct tensor_key prefix;
    bool spans_namespaces; /* then the prefix's namespace is not used */
    struct account *owner; /* only this user's keys, and namespaces; NULL for everyone's */

    /* With `has_more`, a page starts after `last`. It sets both for the next page, which may turn
     * out empty. `last` then points into the table. */
    bool has_more;
    struct tensor_key last;
};

/* Visits one page of keys, by namespace, name and step. It checks no right, and never stops early.
 */
void rendezvous_list(struct rendezvous *rv, struct key_listing *listing, key_visitor *visit,
                     void *argument);

enum wait_kind {
    WAIT_RECEIVE,
    WAIT_SERVE,
    WAIT_PROMISE,
};

struct listed_wait {
    enum wait_kind kind;
    struct tensor_key key;
    const char *user;
    const char *peer;        /* NULL for a promise */
    const char *phase;       /* likewise */
    const struct site *site; /* NULL for a serve */
    int64_t waited;
    int64_t time_left; /* a receive's */
    uint64_t peer_boot;
    uint64_t id;                  /* of the receive, which its serve shares */
    bool is_blocking;             /* a thread does nothing but wait for this receive */
    const struct caller *suspect; /* who is to publish what this serve wants; or NULL */
};

typedef bool wait_visitor(void *argument, const struct listed_wait *item);

/* Visits one caller's receives, and then its promises. Returns how many it left out. */
uint64_t rendezvous_visit_caller(struct rendezvous *rv, struct caller *caller, wait_visitor *visit,
                                 void *argument);

/* The same for the requests that this daemon is serving: one user's, or for NULL everyone's. Among
 * very many, it looks at only the first thousands. */
uint64_t rendezvous_visit_serves(struct rendezvous *rv, const struct account *reader,
                                 wait_visitor *visit, void *argument);

/* Visits every tensor that a reader could still take, kept ones included. */
void rendezvous_visit_unread(struct rendezvous *rv, key_visitor *visit, void *argument);
