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

    /* Or, where `meta` is NULL, a failure. */
    bool is_prefix;
    enum status status;
    const char *message;
};

typedef bool key_visitor(void *argument, const struct listed_key *item);

/* Visits the keys under the call's prefix, by name and then step. With `after`, whose namespace
 * does not count, it starts past that key. */
bool rendezvous_list(struct rendezvous *rv, const struct call *call, const struct tensor_key *after,
                     key_visitor *visit, void *argument, struct error *error);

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
};

typedef void wait_visitor(void *argument, const struct listed_wait *item);

/* Visits one caller's receives and promises. */
void rendezvous_visit_caller(struct rendezvous *rv, struct caller *caller, wait_visitor *visit,
                             void *argument);

/* Visits the requests that this daemon is serving. */
void rendezvous_visit_serves(struct rendezvous *rv, wait_visitor *visit, void *argument);

/* Visits every tensor that a reader could still take, kept ones included. */
void rendezvous_visit_unread(struct rendezvous *rv, key_visitor *visit, void *argument);
