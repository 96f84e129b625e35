/* The link to the daemon: greeting it, writing and reading, losing it and finding it again.
 * All of these need the client's lock, and keep it. */
#pragma once

#include "client/lib/stream.h"
#include "client/lib/tensord.h"

#include <bsd/sys/queue.h>

/* REQUEST(PUBLISH, .publish = &publish) */
#define REQUEST(operation, ...)                                               \
    ((Pb__Request){.base = PROTOBUF_C_MESSAGE_INIT(&pb__request__descriptor), \
                   .operation_case = PB__REQUEST__OPERATION_##operation,      \
                   __VA_ARGS__})

/* A daemon whose socket has ended. Until its process has, an adapter may still use our memory. */
struct departure {
    int pidfd;
    uint64_t boot;
    uint64_t epoch;
    STAILQ_ENTRY(departure) links;
};

struct connection {
    int socket; /* -1 between connections */
    int pidfd;
    uint64_t epoch; /* counts connections, from 1 */
    struct stream stream;
    bool must_flush;
    bool is_blocked;   /* the socket took less than there is to send */
    unsigned unread;   /* requests queued since the last read */
    int64_t last_read; /* or the last attempt to connect */
    struct tensord_daemon_info daemon;
    char farewell[256]; /* why the daemon closed the connection, if it said */
    STAILQ_HEAD(, departure) departures;
};

/* Whether `epoch` is that of a connection that still stands. */
bool connection_is(const tensord_client *client, uint64_t epoch);

/* Connects, unless there is a connection with no sign of having ended. */
bool connection_ensure(tensord_client *client, struct error *error);

/* Queues a request whose answer does not matter. */
bool connection_tell(tensord_client *client, Pb__Request *request, int fd);

/* Queues a Finish that gets no answer. */
void connection_finish(tensord_client *client, uint64_t target, enum status code,
                       const char *message);

/* Neither of these waits. Reading hands each event to its operation, and says whether there was
 * one. */
void connection_flush(tensord_client *client);
bool connection_read(tensord_client *client);

/* Looks at the processes of the present daemon and of those that have departed. */
void connection_check_processes(tensord_client *client);

/* Ends the connection, and whatever depends on it, for good. */
void connection_close(tensord_client *client);
