#include "daemon/peer/connection.h"

#include "common/arena.h"
#include "common/framing.h"
#include "common/proto_convert.h"

#include <event2/event.h>
#include <stdlib.h>

#define MESSAGES_PER_TURN 64
#define UNSENT_MAX (4 * CONTROL_SIZE_MAX)

struct control_connection {
    struct tcp_socket *socket;
    const struct connection_events *events;
    void *owner;
    struct event *readable;
    struct event *writable;
    struct byte_queue input; /* never more than one message, since a lane's bytes may follow it */
    struct byte_queue output;
    bool is_secure;
    bool is_jammed; /* a message could not be queued */
    bool has_failed;
    bool is_polling;
    bool is_freed; /* a handler called connection_free, and connection_poll does the freeing */
};

void connection_free(struct control_connection *connection)
{
    if (!connection)
        return;
    if (connection->readable)
        event_free(connection->readable);
    if (connection->writable)
        event_free(connection->writable);
    tcp_socket_free(connection->socket);
    byte_queue_release(&connection->input);
    byte_queue_release(&connection->output);
    if (connection->is_polling)
        *connection = (struct control_connection){.is_polling = true, .is_freed = true};
    else
        free(connection);
}

/* A failure is left for reading to find, since the other end may have said why it went. */
static void write_output(struct control_connection *connection)
{
    struct bytes output = byte_queue_peek(&connection->output);
    if (!connection->is_secure || connection->has_failed || output.size == 0)
        return;
    struct error ignored;
    ssize_t written = tcp_socket_write(
        connection->socket, &(struct iovec){(void *)output.data, output.size}, 1, &ignored);
    if (written < 0)
        return;
    byte_queue_consume(&connection->output, (size_t)written);
    if ((size_t)written < output.size)
        event_add(connection->writable, NULL);
}

static bool shake_hands(struct control_connection *connection, struct error *error)
{
    enum handshake state = tls_shake_hands(connection->socket, error);
    connection->is_secure = state == HANDSHAKE_DONE;
    if (state == HANDSHAKE_WANTS_WRITE)
        event_add(connection->writable, NULL);
    return state != HANDSHAKE_FAILED;
}

/* Returns 1 once `input` is a whole message, 0 to wait, and -1 on failure. */
static int read_message(struct control_connection *connection, struct error *error)
{
    while (true) {
        size_t missing = framing_missing(&connection->input);
        if (!missing)
            return 1;
        size_t size = FRAMING_HEADER_SIZE + framing_body_size(&connection->input);
        if (size > CONTROL_SIZE_MAX) {
            error_set(error, STATUS_INTERNAL, "it sent a control message of %zu bytes", size);
            return -1;
        }
        uint8_t buffer[4 * KIB];
        struct iovec room = {buffer, MIN(missing, sizeof(buffer))};
        ssize_t got = tcp_socket_read(connection->socket, &room, 1, error);
        if (got <= 0)
            return (int)got;
        if (!byte_queue_append(&connection->input, (struct bytes){buffer, (size_t)got})) {
            error_no_memory(error);
            return -1;
        }
    }
}

static bool deliver_message(struct control_connection *connection, struct error *error)
{
    struct bytes body = {0};
    framing_take(&connection->input, &body);
    struct arena arena;
    arena_init(&arena, 4 * CONTROL_SIZE_MAX);
    const Pb__Control *message = pb__control__unpack(&arena.allocator, body.size, body.data);
    byte_queue_release(&connection->input);
    if (message)
        connection->events->message(connection->owner, message);
    arena_release(&arena);
    return message || error_set(error, STATUS_INTERNAL, "it sent a damaged control message");
}

static bool advance(struct control_connection *connection, struct error *error)
{
    if (connection->is_jammed)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "control messages cannot be queued");
    if (!connection->is_secure && !shake_hands(connection, error))
        return false;
    write_output(connection);
    /* After MESSAGES_PER_TURN, take only what TLS has buffered: no event would announce that. */
    for (unsigned count = 0; connection->is_secure; count++) {
        if (count >= MESSAGES_PER_TURN && !tcp_socket_has_unread(connection->socket))
            break;
        int state = read_message(connection, error);
        if (state <= 0)
            return state == 0;
        if (!deliver_message(connection, error))
            return false;
    }
    return true;
}

void connection_poll(struct control_connection *connection)
{
    if (connection->is_polling || connection->has_failed)
        return;
    connection->is_polling = true;
    struct error error;
    if (!advance(connection, &error)) {
        connection->has_failed = true;
        event_del(connection->readable);
        event_del(connection->writable);
        connection->events->failed(connection->owner, &error);
    }
    connection->is_polling = false;
    if (connection->is_freed)
        free(connection);
}

static void on_ready(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    connection_poll(argument);
}

static bool watch(struct control_connection *connection, struct event_base *base,
                  struct error *error)
{
    int fd = connection->socket->fd;
    connection->readable = event_new(base, fd, EV_READ | EV_PERSIST, on_ready, connection);
    connection->writable = event_new(base, fd, EV_WRITE, on_ready, connection);
    if (!connection->readable || !connection->writable || event_add(connection->readable, NULL) < 0)
        return error_no_memory(error);
    event_active(connection->writable, EV_WRITE, 0);
    return true;
}

struct control_connection *connection_new(struct context *context, struct tls *tls, int fd,
                                          bool is_dialler, const struct connection_events *events,
                                          void *owner, struct error *error)
{
    struct tcp_socket *socket = tcp_socket_new(fd, context->settings, error);
    struct control_connection *connection = socket ? malloc(sizeof(*connection)) : NULL;
    if (!connection) {
        tcp_socket_free(socket);
        error_no_memory(error);
        return NULL;
    }
    *connection = (struct control_connection){.socket = socket, .events = events, .owner = owner};
    if (tls_start(tls, socket, is_dialler, error) && watch(connection, context->base, error))
        return connection;
    connection_free(connection);
    return NULL;
}

void connection_hand_over(struct control_connection *connection,
                          const struct connection_events *events, void *owner)
{
    connection->events = events;
    connection->owner = owner;
}

/* Room for a message of this size, or NULL. */
static uint8_t *queue_frame(struct control_connection *connection, size_t size)
{
    uint8_t *room = byte_queue_size(&connection->output) < UNSENT_MAX
                        ? framing_add(&connection->output, size)
                        : NULL;
    if (!room) {
        connection->is_jammed = true;
        event_active(connection->writable, EV_WRITE, 0);
    }
    return room;
}

void connection_send(struct control_connection *connection, const Pb__Control *message)
{
    uint8_t *room = queue_frame(connection, pb__control__get_packed_size(message));
    if (room)
        pb__control__pack(message, room);
    write_output(connection);
}

void connection_send_packed(struct control_connection *connection, struct bytes message)
{
    uint8_t *room = queue_frame(connection, message.size);
    if (room)
        memcpy(room, message.data, message.size);
    write_output(connection);
}

void connection_say_goodbye(struct control_connection *connection, Pb__Goodbye__Reason reason,
                            const struct error *why)
{
    Pb__Goodbye goodbye = PB__GOODBYE__INIT;
    goodbye.reason = reason;
    if (why) {
        goodbye.code = why->status;
        goodbye.message = bytes_to_proto(bytes_of_string(why->message));
    }
    connection_send(connection, &CONTROL_OF(GOODBYE, goodbye, &goodbye));
}

const struct tcp_socket *connection_socket(const struct control_connection *connection)
{
    return connection->socket;
}

struct tcp_socket *connection_into_lane(struct control_connection *connection, bool encrypt,
                                        struct error *error)
{
    struct tcp_socket *socket = NULL;
    if (connection->is_jammed || byte_queue_size(&connection->output)) {
        error_set(error, STATUS_UNAVAILABLE, "the connection was lost");
    } else if (tcp_socket_become_lane(connection->socket, encrypt, error)) {
        socket = connection->socket;
        connection->socket = NULL;
    }
    connection_free(connection);
    return socket;
}
