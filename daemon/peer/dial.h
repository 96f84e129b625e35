/* One attempt to reach a daemon: look its name up, connect, prove the key, send one message and get
 * the answer. Each address of the host has timeouts.peer for that. Loop thread only. */
#pragma once

#include "common/address.h"
#include "daemon/peer/connection.h"
#include "daemon/rendezvous/link.h"

struct dial;

/* One of these is raised, never from within dial_start. The dial is gone by then. */
struct dial_events {
    /* Takes the connection, and must hand it over or free it. */
    void (*answered)(void *owner, struct control_connection *connection, const Pb__Control *answer);
    void (*failed)(void *owner, const struct error *error, enum give_up who);
};

struct dial *dial_start(struct context *context, struct tls *tls, const struct address *address,
                        const Pb__Control *opening, const struct dial_events *events, void *owner,
                        struct error *error);

/* No event follows. Accepts NULL. */
void dial_cancel(struct dial *dial);
