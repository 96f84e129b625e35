/* The port that other daemons dial, and each connection until it has proved the key and spoken.
 * Loop thread only. */
#pragma once

#include "common/address.h"
#include "daemon/peer/connection.h"

struct peer_listener;

/* Takes the connection, and must hand it over or free it. Returns false to have it counted and
 * logged as refused. */
typedef bool peer_listener_arrival(void *owner, struct connection *connection,
                                   const Pb__Control *opening, struct error *error);

/* Listens on daemon.listen. */
struct peer_listener *peer_listener_new(struct context *context, struct tls *tls,
                                        peer_listener_arrival *arrival, void *owner,
                                        struct error *error);

/* Numeric, with the port really bound. */
struct address peer_listener_address(const struct peer_listener *listener);

/* Applies the settings for connections from now on. */
void peer_listener_reload(struct peer_listener *listener);

/* Accepts NULL. */
void peer_listener_free(struct peer_listener *listener);
