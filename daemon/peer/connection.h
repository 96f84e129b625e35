/* A TLS connection to another daemon that carries Control messages. Loop thread only.
 * No call but connection_poll raises an event, and a handler may make any call. */
#pragma once

#include "daemon/context.h"
#include "daemon/peer/tls.h"
#include "proto/hello.pb-c.h"

#define CONTROL_SIZE_MAX (256 * KIB)

/* A Control of one kind, as in CONTROL_OF(HELLO, hello, &hello). */
#define CONTROL_OF(KIND, field, value)                                        \
    ((Pb__Control){.base = PROTOBUF_C_MESSAGE_INIT(&pb__control__descriptor), \
                   .kind_case = PB__CONTROL__KIND_##KIND,                     \
                   .field = (value)})

struct control_connection;

struct connection_events {
    /* Only from a holder of the key. The message lasts until the handler returns. */
    void (*message)(void *owner, const Pb__Control *message);
    /* The last event. The owner frees the connection. */
    void (*failed)(void *owner, const struct error *error);
};

/* Starts the handshake on a connected socket. Takes `fd`, on failure too. */
struct control_connection *connection_new(struct context *context, struct tls *tls, int fd,
                                          bool is_dialler, const struct connection_events *events,
                                          void *owner, struct error *error);

/* What the kernel has not taken by now is lost. Accepts NULL. */
void connection_free(struct control_connection *connection);

void connection_hand_over(struct control_connection *connection,
                          const struct connection_events *events, void *owner);

/* Sends as soon as the handshake allows. A failure comes as an event. */
void connection_send(struct control_connection *connection, const Pb__Control *message);
void connection_send_packed(struct control_connection *connection, struct bytes message);

/* `why` may be NULL. */
void connection_say_goodbye(struct control_connection *connection, Pb__Goodbye__Reason reason,
                            const struct error *why);

/* Raises the events for what has already arrived. */
void connection_poll(struct control_connection *connection);

const struct tcp_socket *connection_socket(const struct control_connection *connection);

/* Frees the connection and returns its socket, or NULL if something was still unsent. */
struct tcp_socket *connection_into_lane(struct control_connection *connection, bool encrypt,
                                        struct error *error);
