/* The port that other daemons dial, and each connection until it has proved the key and spoken.
 * Loop thread only. */
#pragma once

#include "common/address.h"
#include "daemon/peer/connection.h"

struct listener;

/* Takes the connection, and must hand it over or free it. Returns false to have it counted and
 * logged as refused. */
typedef bool listener_arrival(void *owner, struct connection *connection,
                              const Pb__Control *opening, struct error *error);

/* Listens on daemon.listen. */
struct listener *listener_new(struct context *context, struct tls *tls, listener_arrival *arrival,
                              void *owner, struct error *error);

/* Numeric, with the port really bound. */
struct address listener_address(const struct listener *listener);

/* Accepts NULL. */
void listener_free(struct listener *listener);
