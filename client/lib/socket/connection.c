#include "client/lib/socket/connection.h"

#include "client/lib/base/api.h"
#include "common/arena.h"
#include "common/framing.h"
#include "common/pidfd.h"
#include "common/proto_convert.h"
#include "common/socket_path.h"
#include "common/text.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define PROTOCOL_VERSION 1
#define EVENT_BUDGET (256 * MIB)
#define READS_AT_ONCE 16
#define GREETING_TIMEOUT (10 * SECOND)

/* The defaults of release 0.1.0, whose daemon does not say what it has. */
#define RELEASED_TIMEOUT (60 * SECOND)
#define RELEASED_GRACE (2 * SECOND)

/* No daemon restarts this fast, so a connection that was read since is taken to stand. */
#define FRESH_FOR MILLISECOND
/* A caller that only submits must not let answers pile up in the daemon. */
#define UNREAD_MAX 1024

bool connection_init(struct connection *connection, const struct connection_handlers *handlers,
                     const struct tensord_connect_options *options, struct error *error)
{
    *connection = (struct connection){
        .handlers = handlers,
        .wanted_socket = strdup(options->socket ? options->socket : ""),
        .process = strdup(options->process ? options->process : program_invocation_short_name),
        .greeting_timeout =
            options->timeout_ns ? (int64_t)api_duration(options->timeout_ns) : GREETING_TIMEOUT,
        .socket = -1,
        .pidfd = -1,
    };
    STAILQ_INIT(&connection->dying);
    return (connection->wanted_socket && connection->process) || error_no_memory(error);
}

void connection_release(struct connection *connection)
{
    free(connection->wanted_socket);
    free(connection->process);
}

static bool is_readable(int fd, int64_t timeout)
{
    int milliseconds = (int)MIN(howmany(MAX(timeout, 0), MILLISECOND), INT32_MAX);
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) > 0;
}

static void close_watched(struct connection *connection, int *fd)
{
    if (*fd < 0)
        return;
    connection->handlers->on_descriptors(connection, *fd);
    close(*fd);
    *fd = -1;
}

static void hang_up(struct connection *connection)
{
    if (connection->socket >= 0)
        shutdown(connection->socket, SHUT_RDWR); /* a forked child may hold it open */
    close_watched(connection, &connection->socket);
    frames_reset(&connection->frames);
    connection->must_flush = connection->is_blocked = false;
    connection->silent_since = 0;
}

static void stop_watching(struct connection *connection, struct dying_daemon *dying,
                          enum connection_loss loss)
{
    STAILQ_REMOVE(&connection->dying, dying, dying_daemon, links);
    connection->handlers->on_loss(connection, dying->epoch, loss);
    close_watched(connection, &dying->pidfd);
    free(dying);
}

static void lose(struct connection *connection)
{
    hang_up(connection);
    /* A living daemon that drops a client sends a farewell, once that client's buffers are quiet.
     */
    bool may_be_dying = connection->pidfd >= 0 && !*connection->farewell;
    struct dying_daemon *dying = may_be_dying ? malloc(sizeof(*dying)) : NULL;
    if (!dying) {
        close_watched(connection, &connection->pidfd);
        connection->handlers->on_loss(connection, connection->epoch, LOSS_DISCONNECTED);
        return;
    }
    *dying =
        (struct dying_daemon){connection->pidfd, connection->daemon.boot, connection->epoch, {0}};
    connection->pidfd = -1;
    STAILQ_INSERT_TAIL(&connection->dying, dying, links);
    if (is_readable(dying->pidfd, 0))
        stop_watching(connection, dying, LOSS_GONE);
    else
        connection->handlers->on_loss(connection, connection->epoch, LOSS_SOCKET);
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
    if (welcome->has_pidfd && (connection->pidfd = frames_take_descriptor(&connection->frames)) < 0)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "this process has too many open files");
    struct tensord_daemon_info *daemon = &connection->daemon;
    connection->features = welcome->features;
    connection->gpu_direct = welcome->gpu_direct;
    connection->default_timeout =
        welcome->timeout_ns ? (int64_t)MIN(welcome->timeout_ns, DURATION_MAX) : RELEASED_TIMEOUT;
    connection->grace =
        welcome->timeout_ns ? (int64_t)MIN(welcome->grace_ns, DURATION_MAX) : RELEASED_GRACE;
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
    while (!framing_take(&connection->frames.input, &frame)) {
        int64_t left = deadline - monotonic_now();
        if (left <= 0)
            return error_set(error, STATUS_UNAVAILABLE, "it did not answer in %s",
                             text_of_duration(timeout).text);
        if (is_readable(connection->socket, left) &&
            frames_read(&connection->frames, connection->socket) == FRAMES_ENDED)
            return error_set(error, STATUS_UNAVAILABLE, "it closed the connection");
    }
    struct arena arena;
    arena_init(&arena, MIB);
    bool ok = accept_welcome(connection,
                             pb__event__unpack(&arena.allocator, frame.size, frame.data), error);
    arena_release(&arena);
    return ok;
}

static bool greet(struct connection *connection, int64_t timeout, struct error *error)
{
    int pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    Pb__Greeting greeting = PB__GREETING__INIT;
    greeting.version = PROTOCOL_VERSION;
    greeting.process = bytes_to_proto(bytes_of_string(connection->process));
    greeting.features = LOCAL_FEATURE_TRIM | LOCAL_FEATURE_INSIGHT | LOCAL_FEATURE_GPU;
    greeting.pid = (uint32_t)getpid();
    greeting.has_pidfd = pidfd >= 0;
    Pb__Request request = REQUEST(GREETING, .greeting = &greeting, .id = ++connection->last_id);
    bool queued = frames_queue(&connection->frames, &request, pidfd, error);
    if (pidfd >= 0)
        close(pidfd);
    if (!queued)
        return false;
    /* If this fails, the daemon's reason may still be there to read. */
    frames_write(&connection->frames, connection->socket);
    return await_welcome(connection, timeout, error);
}

static bool open_connection(struct connection *connection, int64_t timeout, struct error *error)
{
    struct socket_path path;
    /* Once found, it stays the same daemon's socket, wherever a search would lead now. */
    const char *wanted = connection->epoch ? connection->daemon.socket : connection->wanted_socket;
    connection->socket = socket_path_connect(wanted, timeout, &path, error);
    bool ok = connection->socket >= 0 && (greet(connection, timeout, error) ||
                                          error_prefix(error, "tensord at %s", path.text));
    connection->last_read = monotonic_now();
    if (!ok) {
        hang_up(connection);
        return false;
    }
    connection->epoch++;
    memcpy(connection->daemon.socket, path.text, strlen(path.text) + 1);
    connection->handlers->on_descriptors(connection, -1);

    /* A daemon that lives on has closed the old socket itself, and will never be seen to end. */
    struct dying_daemon *dying;
    struct dying_daemon *next;
    STAILQ_FOREACH_SAFE (dying, &connection->dying, links, next)
        if (dying->boot == connection->daemon.boot)
            stop_watching(connection, dying, LOSS_DISCONNECTED);
    *connection->farewell = '\0';
    return true;
}

bool connection_refresh(struct connection *connection)
{
    if (connection->unread < UNREAD_MAX && monotonic_now() - connection->last_read <= FRESH_FOR)
        return false;
    /* The socket's end may lie behind the daemon's last events. */
    if (connection_read(connection))
        connection_read(connection);
    return true;
}

bool connection_ensure(struct connection *connection, struct error *error)
{
    if (connection->socket < 0)
        connection_check_processes(connection);
    return connection->socket >= 0 ||
           open_connection(connection, connection->greeting_timeout, error);
}

bool connection_require(const struct connection *connection, enum local_feature feature,
                        const char *what, struct error *error)
{
    return (connection->features & feature) ||
           error_set(error, STATUS_UNIMPLEMENTED,
                     "tensord at %s is too old for %s: upgrade this host's daemon",
                     connection->daemon.socket, what);
}

bool connection_ask(struct connection *connection, Pb__Request *request, int fd,
                    struct error *error)
{
    request->id = ++connection->last_id;
    connection->unread++;
    return frames_queue(&connection->frames, request, fd, error);
}

bool connection_tell(struct connection *connection, Pb__Request *request, int fd)
{
    struct error error;
    if (request->operation_case != PB__REQUEST__OPERATION_FINISH && !request->id)
        request->id = ++connection->last_id;
    if (connection->socket < 0 || !frames_queue(&connection->frames, request, fd, &error))
        return false;
    connection->must_flush = true;
    return true;
}

void connection_finish(struct connection *connection, uint64_t target,
                       const struct op_outcome *outcome)
{
    struct failure_text text;
    failure_text_init(&text, outcome->message, outcome->origin);
    Pb__Finish finish = PB__FINISH__INIT;
    finish.target = target;
    finish.code = outcome->code;
    finish.message = text.message;
    finish.origin = text.origin;
    finish.copy_ns = (uint64_t)outcome->copy_time;
    finish.saved_bytes = outcome->saved_bytes;
    Pb__Request request = REQUEST(FINISH, .finish = &finish, .table = outcome->site.table,
                                  .handle = outcome->site.handle);
    connection_tell(connection, &request, -1);
    failure_text_release(&text);
}

void connection_probe(struct connection *connection)
{
    Pb__Finish finish = PB__FINISH__INIT;
    Pb__Request request = REQUEST(FINISH, .finish = &finish, .id = ++connection->last_id);
    if (!connection->silent_since && connection_tell(connection, &request, -1))
        connection->silent_since = monotonic_now();
}

bool connection_is_frozen(const struct connection *connection)
{
    return connection->silent_since &&
           monotonic_now() - connection->silent_since >= CONNECTION_PATIENCE;
}

void connection_flush(struct connection *connection)
{
    connection->must_flush = false;
    if (!frames_unsent(&connection->frames))
        return;
    enum frames_result result = frames_write(&connection->frames, connection->socket);
    if (result == FRAMES_ENDED) {
        /* Reading finds the daemon's last events, and then the end. */
        frames_drop_output(&connection->frames);
        shutdown(connection->socket, SHUT_RDWR);
    }
    if (connection->is_blocked != (result == FRAMES_AGAIN)) {
        connection->is_blocked = !connection->is_blocked;
        connection->handlers->on_descriptors(connection, -1);
    }
}

static bool dispatch(struct connection *connection, struct bytes frame)
{
    struct arena arena;
    arena_init(&arena, EVENT_BUDGET);
    Pb__Event *event = pb__event__unpack(&arena.allocator, frame.size, frame.data);
    if (event && !event->id && event->kind_case == PB__EVENT__KIND_DONE)
        copy_text(connection->farewell, sizeof(connection->farewell), event->done->message);
    struct frames *frames = &connection->frames;
    size_t count = frames_descriptor_count(frames);
    size_t own = event && event->kind_case == PB__EVENT__KIND_DONE ? event->done->descriptors : 0;
    if (event)
        connection->handlers->on_event(connection, event);
    while (frames_descriptor_count(frames) > count - MIN(count, own))
        close(frames_take_descriptor(frames));
    arena_release(&arena);
    return event;
}

bool connection_read(struct connection *connection)
{
    enum frames_result result = FRAMES_AGAIN;
    bool has_read = false;
    if (connection->socket < 0)
        return false;
    for (int i = 0; i < READS_AT_ONCE && result == FRAMES_AGAIN; i++) {
        result = frames_read(&connection->frames, connection->socket);
        struct bytes frame;
        while (result != FRAMES_ENDED && framing_take(&connection->frames.input, &frame)) {
            has_read = true;
            if (!dispatch(connection, frame))
                result = FRAMES_ENDED;
        }
    }
    connection->frames.lost_descriptors &= byte_queue_size(&connection->frames.input) != 0;
    if (has_read)
        connection->silent_since = 0;
    connection->unread = 0;
    connection->last_read = monotonic_now();
    if (result == FRAMES_ENDED)
        lose(connection);
    return has_read;
}

void connection_check_processes(struct connection *connection)
{
    if (connection->socket >= 0 && is_readable(connection->pidfd, 0))
        shutdown(connection->socket, SHUT_RDWR); /* in case a child of the daemon holds it open */

    struct dying_daemon *dying;
    struct dying_daemon *next;
    STAILQ_FOREACH_SAFE (dying, &connection->dying, links, next)
        if (is_readable(dying->pidfd, 0))
            stop_watching(connection, dying, LOSS_GONE);

    /* Only a new greeting tells a daemon that is slow to die from one that has dropped us. */
    struct error error;
    if (!STAILQ_EMPTY(&connection->dying) && connection->socket < 0 &&
        monotonic_now() - connection->last_read >= CONNECTION_PATIENCE)
        open_connection(connection, CONNECTION_PATIENCE, &error);
}

void connection_forget_dying(struct connection *connection)
{
    while (!STAILQ_EMPTY(&connection->dying))
        stop_watching(connection, STAILQ_FIRST(&connection->dying), LOSS_CLOSED);
}

void connection_close(struct connection *connection)
{
    connection_flush(connection);
    hang_up(connection);
    close_watched(connection, &connection->pidfd);
    connection_forget_dying(connection);
}
