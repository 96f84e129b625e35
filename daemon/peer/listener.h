/* The port that other daemons dial, and each connection until it has proved the key and spoken.
 * Loop thread only. */
#pragma once

#include "common/address.h"
#include "daemon/peer/connection.h"

struct peer_listener;

/* Takes the connection, and must hand it over or free it. Returns false to have it counted and
 * logged as refused. */
typedef bool peer_listener_arrival(void *owner, struct control_connection *connection,
                                   const Pb__Control *opening, struct error *error);

/* Listens on daemon.listen, or takes `inherited_fd` unless that is -1. */
struct peer_listener *peer_listener_new(struct context *context, struct tls *tls, int inherited_fd,
                                        peer_listener_arrival *arrival, void *owner,
                                        struct error *error);

/* Numeric, with the port really bound. */
struct address peer_listener_address(const struct peer_listener *listener);

/* Applies the settings for connections from now on. */
void peer_listener_reload(struct peer_listener *listener);

int peer_listener_fd(const struct peer_listener *listener);

/* During a pause, new connections wait in the kernel, and those already taken go on. */
void peer_listener_pause(struct peer_listener *listener);
void peer_listener_resume(struct peer_listener *listener);

/* A healthy daemon gets from a connect to its hello within this. An upgrade waits that long for
 * one that is under way, since cutting it off would fail the receives that asked to fail fast. */
#define GREETING_TIME (250 * MILLISECOND)
bool peer_listener_is_greeting(const struct peer_listener *listener);

/* Accepts NULL. */
void peer_listener_free(struct peer_listener *listener);
