/* The connection to the daemon: greeting it, writing and reading, losing it and finding it again.
 * It knows no operation. One thread at a time. */
#pragma once

#include "client/lib/socket/frames.h"
#include "client/lib/tensord.h"
#include "common/features.h"

#include <bsd/sys/queue.h>

/* How long a call waits for the daemon where it can go on without it. */
#define CONNECTION_PATIENCE SECOND

/* REQUEST(PUBLISH, .publish = &publish) */
#define REQUEST(operation, ...)                                               \
    ((Pb__Request){.base = PROTOBUF_C_MESSAGE_INIT(&pb__request__descriptor), \
                   .operation_case = PB__REQUEST__OPERATION_##operation,      \
                   __VA_ARGS__})

/* How a connection ended. */
enum connection_loss {
    LOSS_SOCKET,       /* the daemon may be dying, and may still touch memory; another follows */
    LOSS_GONE,         /* the daemon's process has ended */
    LOSS_DISCONNECTED, /* the daemon may live on, and still serve what was published */
    LOSS_CLOSED,       /* by the caller */
};

struct connection;

struct connection_handlers {
    /* It takes the descriptors that it wants of the event's own. */
    void (*on_event)(struct connection *connection, const Pb__Event *event);
    void (*on_loss)(struct connection *connection, uint64_t epoch, enum connection_loss loss);

    /* What to sleep on has changed. `closing` is a descriptor that is about to close, or -1. */
    void (*on_descriptors)(struct connection *connection, int closing);
};

/* A daemon whose socket has ended. Until its process has, an adapter may still use our memory. */
struct dying_daemon {
    int pidfd;
    uint64_t boot;
    uint64_t epoch;
    STAILQ_ENTRY(dying_daemon) links;
};

struct connection {
    const struct connection_handlers *handlers;
    char *wanted_socket;
    char *process;
    int64_t greeting_timeout;

    int socket; /* -1 between connections */
    int pidfd;
    uint64_t epoch; /* counts connections, from 1 */
    uint64_t last_id;
    struct frames frames;
    bool must_flush;
    bool is_blocked;      /* the socket took less than there is to send */
    unsigned unread;      /* requests queued since the last read */
    int64_t last_read;    /* or the last attempt to connect */
    int64_t silent_since; /* when the daemon was asked for a sign of life; 0 once it gives one */
    char farewell[256];   /* why the daemon closed the connection, if it said */
    STAILQ_HEAD(, dying_daemon) dying;

    /* From the daemon's greeting. */
    struct tensord_daemon_info daemon;
    uint64_t features;
    int64_t default_timeout;
    int64_t grace;
    Pb__Welcome__GpuDirect gpu_direct;
};

/* Does not connect yet. Release it whether this succeeds or not. */
bool connection_init(struct connection *connection, const struct connection_handlers *handlers,
                     const struct tensord_connect_options *options, struct error *error);
void connection_release(struct connection *connection);

/* Whether `epoch` is that of a connection that still stands. */
static inline bool connection_is(const struct connection *connection, uint64_t epoch)
{
    return connection->socket >= 0 && connection->epoch == epoch;
}

/* Reads if that was last done a while ago, so as to notice a daemon's end. Says whether it did. */
bool connection_refresh(struct connection *connection);

/* Connects, unless there is a connection. */
bool connection_ensure(struct connection *connection, struct error *error);

/* UNIMPLEMENTED, with what to upgrade, if the daemon lacks `feature`. */
bool connection_require(const struct connection *connection, enum local_feature feature,
                        const char *what, struct error *error);

/* Gives a request a new id, and queues it. */
bool connection_ask(struct connection *connection, Pb__Request *request, int fd,
                    struct error *error);

/* Queues a request whose answer does not matter, to go out when the present call ends. */
bool connection_tell(struct connection *connection, Pb__Request *request, int fd);

/* How a promise or a share ends. */
struct op_outcome {
    enum status code;
    const char *message;
    struct tensord_site site;
    const char *origin;
    int64_t copy_time;
    uint64_t saved_bytes;
};

/* Queues a Finish that gets no answer. */
void connection_finish(struct connection *connection, uint64_t target,
                       const struct op_outcome *outcome);

/* Asks for a sign of life, and for the events that the daemon is holding back. */
void connection_probe(struct connection *connection);

/* Whether a probe has had no answer for CONNECTION_PATIENCE. */
bool connection_is_frozen(const struct connection *connection);

/* Neither of these waits. Reading hands each event on, and says whether there was one. */
void connection_flush(struct connection *connection);
bool connection_read(struct connection *connection);

/* Looks at the processes of the present daemon and of dying ones. */
void connection_check_processes(struct connection *connection);

/* Stops waiting for dying daemons, as LOSS_CLOSED. */
void connection_forget_dying(struct connection *connection);

void connection_close(struct connection *connection);
