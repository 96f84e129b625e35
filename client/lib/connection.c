#include "client/lib/connection.h"

#include "client/lib/client.h"
#include "common/proto_convert.h"
#include "common/socket_path.h"
#include "common/text.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PROTOCOL_VERSION 1
#define EVENT_BUDGET (256 * MIB)
#define READS_AT_ONCE 16

/* No daemon restarts this fast, so a connection that was read since is taken to stand. */
#define FRESH_FOR MILLISECOND
/* A caller that only submits must not let answers pile up in the daemon. */
#define UNREAD_MAX 1024

bool connection_is(const tensord_client *client, uint64_t epoch)
{
    return client->connection.socket >= 0 && client->connection.epoch == epoch;
}

static bool is_readable(int fd, int64_t timeout)
{
    int milliseconds = (int)MIN(howmany(MAX(timeout, 0), MILLISECOND), INT32_MAX);
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) > 0;
}

static void close_watched(tensord_client *client, int *fd)
{
    if (*fd < 0)
        return;
    client_unwatch(client, *fd);
    close(*fd);
    *fd = -1;
}

static void hang_up(tensord_client *client)
{
    struct connection *connection = &client->connection;
    if (connection->socket >= 0)
        shutdown(connection->socket, SHUT_RDWR); /* a forked child may hold it open */
    close_watched(client, &connection->socket);
    stream_reset(&connection->stream);
    connection->must_flush = connection->is_blocked = false;
}

static void end_departure(tensord_client *client, struct departure *departure, enum loss loss)
{
    STAILQ_REMOVE(&client->connection.departures, departure, departure, links);
    ops_lose(client, departure->epoch, loss);
    close_watched(client, &departure->pidfd);
    free(departure);
}

static void lose(tensord_client *client)
{
    struct connection *connection = &client->connection;
    hang_up(client);
    /* A daemon that turns a client out says so last, when that client's receives are quiet. */
    bool may_be_dying = connection->pidfd >= 0 && !*connection->farewell;
    struct departure *departure = may_be_dying ? malloc(sizeof(*departure)) : NULL;
    if (!departure) {
        close_watched(client, &connection->pidfd);
        ops_lose(client, connection->epoch, LOSS_DISCONNECTED);
        return;
    }
    *departure =
        (struct departure){connection->pidfd, connection->daemon.boot, connection->epoch, {0}};
    connection->pidfd = -1;
    STAILQ_INSERT_TAIL(&connection->departures, departure, links);
    if (is_readable(departure->pidfd, 0))
        end_departure(client, departure, LOSS_GONE);
    else
        ops_lose(client, connection->epoch, LOSS_SOCKET);
}

static void copy_text(char *text, size_t size, ProtobufCBinaryData field)
{
    snprintf(text, size, "%.*s", BYTES_FORMAT(bytes_from_proto(field)));
}

static bool accept_welcome(struct connection *connection, const Pb__Event *event,
                           struct error *error)
{
    if (event && event->kind_case == PB__EVENT__KIND_DONE)
        return error_set(error, status_of_failure(event->done->code), "%.*s",
                         BYTES_FORMAT(bytes_from_proto(event->done->message)));
    if (!event || event->kind_case != PB__EVENT__KIND_WELCOME ||
        event->welcome->version != PROTOCOL_VERSION)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "it does not speak version %d of the local protocol", PROTOCOL_VERSION);
    const Pb__Welcome *welcome = event->welcome;
    if (welcome->has_pidfd && (connection->pidfd = stream_take_descriptor(&connection->stream)) < 0)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "this process has too many open files");
    struct tensord_daemon_info *daemon = &connection->daemon;
    daemon->boot = welcome->boot;
    copy_text(daemon->host, sizeof(daemon->host), welcome->host);
    copy_text(daemon->address, sizeof(daemon->address), welcome->address);
    copy_text(daemon->user, sizeof(daemon->user), welcome->user);
    return true;
}

static bool await_welcome(struct connection *connection, int64_t timeout, struct error *error)
{
    struct bytes frame;
    int64_t deadline = monotonic_now() + timeout;
    while (!stream_take_frame(&connection->stream, &frame)) {
        int64_t left = deadline - monotonic_now();
        if (left <= 0)
            return error_set(error, STATUS_UNAVAILABLE, "it did not answer in %s",
                             text_of_duration(timeout).text);
        if (is_readable(connection->socket, left) &&
            stream_read(&connection->stream, connection->socket) == STREAM_ENDED)
            return error_set(error, STATUS_UNAVAILABLE, "it closed the connection");
    }
    struct arena arena;
    arena_init(&arena, MIB);
    bool ok = accept_welcome(connection,
                             pb__event__unpack(&arena.allocator, frame.size, frame.data), error);
    arena_release(&arena);
    return ok;
}

static bool greet(tensord_client *client, int64_t timeout, struct error *error)
{
    struct connection *connection = &client->connection;
    int pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    Pb__Greeting greeting = PB__GREETING__INIT;
    greeting.version = PROTOCOL_VERSION;
    greeting.process = bytes_to_proto(bytes_of_string(client->process));
    greeting.pid = (uint32_t)getpid();
    greeting.has_pidfd = pidfd >= 0;
    Pb__Request request = REQUEST(GREETING, .greeting = &greeting, .id = ++client->last_id);
    bool queued = stream_queue(&connection->stream, &request, pidfd, error);
    if (pidfd >= 0)
        close(pidfd);
    if (!queued)
        return false;
    /* If this fails, the daemon's reason may still be there to read. */
    stream_write(&connection->stream, connection->socket);
    return await_welcome(connection, timeout, error);
}

static bool open_connection(tensord_client *client, int64_t timeout, struct error *error)
{
    struct connection *connection = &client->connection;
    struct socket_path path;
    /* Once found, it stays the same daemon's socket, wherever a search would lead now. */
    const char *wanted = connection->epoch ? connection->daemon.socket : client->socket;
    connection->socket = socket_path_connect(wanted, timeout, &path, error);
    bool ok = connection->socket >= 0 &&
              (greet(client, timeout, error) || error_prefix(error, "tensord at %s", path.text));
    connection->last_read = monotonic_now();
    if (!ok) {
        hang_up(client);
        return false;
    }
    connection->epoch++;
    memcpy(connection->daemon.socket, path.text, strlen(path.text) + 1);
    client_watch(client);

    /* A daemon that lives on has closed the old socket itself, and will never be seen to end. */
    struct departure *departure;
    struct departure *next;
    STAILQ_FOREACH_SAFE(departure, &connection->departures, links, next)
    if (departure->boot == connection->daemon.boot)
        end_departure(client, departure, LOSS_DISCONNECTED);
    *connection->farewell = '\0';
    return true;
}

bool connection_ensure(tensord_client *client, struct error *error)
{
    struct connection *connection = &client->connection;
    if (!client_is_open(client, error))
        return false;
    if (connection->unread >= UNREAD_MAX || monotonic_now() - connection->last_read > FRESH_FOR) {
        /* The socket's end may lie behind the daemon's last events. */
        if (connection_read(client))
            connection_read(client);
        memory_trim(client);
    }
    if (connection->socket >= 0)
        return true;
    connection_check_processes(client);
    return connection->socket >= 0 || open_connection(client, client->timeout, error);
}

bool connection_tell(tensord_client *client, Pb__Request *request, int fd)
{
    struct connection *connection = &client->connection;
    struct error error;
    if (request->operation_case != PB__REQUEST__OPERATION_FINISH && !request->id)
        request->id = ++client->last_id;
    if (connection->socket < 0 || !stream_queue(&connection->stream, request, fd, &error))
        return false;
    connection->must_flush = true;
    return true;
}

void connection_finish(tensord_client *client, uint64_t target, enum status code,
                       const char *message)
{
    Pb__Finish finish = PB__FINISH__INIT;
    finish.target = target;
    finish.code = code;
    finish.message = bytes_to_proto(bytes_of_string(message));
    Pb__Request request = REQUEST(FINISH, .finish = &finish);
    connection_tell(client, &request, -1);
}

void connection_flush(tensord_client *client)
{
    struct connection *connection = &client->connection;
    connection->must_flush = false;
    if (!stream_unsent(&connection->stream))
        return;
    enum stream_result result = stream_write(&connection->stream, connection->socket);
    if (result == STREAM_ENDED) {
        /* Reading finds the daemon's last events, and then the end. */
        stream_drop_output(&connection->stream);
        shutdown(connection->socket, SHUT_RDWR);
    }
    if (connection->is_blocked != (result == STREAM_AGAIN)) {
        connection->is_blocked = !connection->is_blocked;
        client_watch(client);
    }
}

static bool dispatch(tensord_client *client, struct bytes frame)
{
    struct arena arena;
    arena_init(&arena, EVENT_BUDGET);
    Pb__Event *event = pb__event__unpack(&arena.allocator, frame.size, frame.data);
    if (event && !event->id && event->kind_case == PB__EVENT__KIND_DONE)
        copy_text(client->connection.farewell, sizeof(client->connection.farewell),
                  event->done->message);
    if (event)
        ops_dispatch(client, event);
    arena_release(&arena);
    return event;
}

bool connection_read(tensord_client *client)
{
    struct connection *connection = &client->connection;
    enum stream_result result = STREAM_AGAIN;
    bool has_read = false;
    if (connection->socket < 0)
        return false;
    for (int i = 0; i < READS_AT_ONCE && result == STREAM_AGAIN; i++) {
        result = stream_read(&connection->stream, connection->socket);
        struct bytes frame;
        while (result != STREAM_ENDED && stream_take_frame(&connection->stream, &frame)) {
            has_read = true;
            if (!dispatch(client, frame))
                result = STREAM_ENDED;
        }
    }
    connection->stream.lost_descriptors &=
        connection->stream.input.start != connection->stream.input.end;
    connection->unread = 0;
    connection->last_read = monotonic_now();
    if (result == STREAM_ENDED)
        lose(client);
    return has_read;
}

void connection_check_processes(tensord_client *client)
{
    struct connection *connection = &client->connection;
    if (connection->socket >= 0 && is_readable(connection->pidfd, 0))
        shutdown(connection->socket, SHUT_RDWR); /* in case a child of the daemon holds it open */

    struct departure *departure;
    struct departure *next;
    STAILQ_FOREACH_SAFE(departure, &connection->departures, links, next)
    if (is_readable(departure->pidfd, 0))
        end_departure(client, departure, LOSS_GONE);

    /* Only a new greeting tells a daemon that is slow to die from one that has dropped us. */
    struct error error;
    if (!STAILQ_EMPTY(&connection->departures) && connection->socket < 0 &&
        monotonic_now() - connection->last_read >= CLIENT_PATIENCE)
        open_connection(client, CLIENT_PATIENCE, &error);
}

void connection_close(tensord_client *client)
{
    struct connection *connection = &client->connection;
    connection_flush(client);
    hang_up(client);
    close_watched(client, &connection->pidfd);
    ops_lose(client, connection->epoch, LOSS_CLOSED);
    while (!STAILQ_EMPTY(&connection->departures))
        end_departure(client, STAILQ_FIRST(&connection->departures), LOSS_CLOSED);
}
