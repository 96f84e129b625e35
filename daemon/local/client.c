/* A client's connection: accepting, greeting, reading, writing and ending it. */
#include "daemon/local/client.h"

#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/peer/peers.h"
#include "daemon/report/log.h"

#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* With this much unread, a client's requests wait in its socket. */
#define OUTPUT_PAUSE (4 * MIB)
#define REQUESTS_PER_TURN 512
#define UNPACK_BUDGET (8 * FRAME_MAX)
#define LAZY_DELAY (10 * MILLISECOND)
#define RETRY_DELAY (20 * MILLISECOND)

#define HUNG_UP "exited or closed its connection"
#define TURNED_OUT "was disconnected"

static void destroy(struct caller *caller)
{
    struct client *client = client_of(caller);
    client_free_tables(client);
    identity_free(&client->identity);
    free(client->refusal);
    free(client);
}

static void free_event(struct event **event)
{
    if (*event)
        event_free(*event);
    *event = NULL;
}

static enum stream_flush write_events(struct client *client, int attachment)
{
    enum stream_flush result = stream_flush(&client->stream, attachment);
    client->is_write_blocked = result != FLUSH_DONE;
    rendezvous_on_events_written(&client->caller, client->stream.written);
    return result;
}

void client_disconnect(struct client *client, const char *how)
{
    struct local *local = client->local;
    write_events(client, -1);
    client->is_connected = false;
    LIST_REMOVE(client, link);
    local->services.context->counters.clients--;

    int pidfd = client->exited ? event_get_fd(client->exited) : -1;
    struct event **events[] = {&client->readable, &client->writable, &client->flush,
                               &client->resume, &client->exited};
    for (size_t i = 0; i < ARRAY_SIZE(events); i++)
        free_event(events[i]);
    if (pidfd >= 0)
        close(pidfd);
    stream_close(&client->stream);

    rendezvous_caller_gone(local->services.rv, &client->caller, how);
    client_detach_all(client);
    caller_unref(&client->caller);
}

static void run_after(struct event *event, int64_t delay)
{
    struct timeval time = timeval_of(delay);
    event_add(event, &time);
}

static void set_reading(struct client *client, bool is_reading)
{
    if (is_reading && !client->is_reading)
        event_add(client->readable, NULL);
    if (!is_reading && client->is_reading)
        event_del(client->readable);
    client->is_reading = is_reading;
}

static void finish_leaving(struct client *client)
{
    if (client->caller.receive_count)
        return;
    Pb__Done done = PB__DONE__INIT;
    if (client->refusal) {
        done.code = client->refusal->status;
        done.message = bytes_to_proto(bytes_of_string(client->refusal->message));
        Pb__Event event = PB__EVENT__INIT;
        event.kind_case = PB__EVENT__KIND_DONE;
        event.done = &done;
        stream_queue_frame(&client->stream, &event.base);
    }
    client_disconnect(client, TURNED_OUT);
}

/* The socket stays open until every receive has ended, so that its end means quiet buffers. */
static void turn_out(struct client *client, const struct error *why)
{
    log_warning("closing the connection of %s (pid %" PRIu32 ", uid %u): %s", client->process,
                client->caller.pid, client->identity.credentials.uid, why->message);
    client_remember_refusal(client, 0, why);
    write_events(client, -1);
    client->is_leaving = true;
    set_reading(client, false);
    rendezvous_caller_gone(client->local->services.rv, &client->caller, TURNED_OUT);
    finish_leaving(client);
}

static bool is_backed_up(const struct client *client)
{
    return buffer_size(&client->stream.output) > OUTPUT_PAUSE;
}

/* False if the connection is ending. */
static bool handle_frame(struct client *client, struct bytes frame, bool *was_costly)
{
    struct arena arena;
    arena_init(&arena, UNPACK_BUDGET);
    const Pb__Request *request = pb__request__unpack(&arena.allocator, frame.size, frame.data);
    struct error error;
    bool is_fine = request ? client_handle(client, request, &error)
                           : error_set(&error, STATUS_INVALID_ARGUMENT,
                                       "it sent %zu bytes that are no request", frame.size);
    *was_costly = request && (request->operation_case == PB__REQUEST__OPERATION_QUERY ||
                              request->operation_case == PB__REQUEST__OPERATION_REMOVE);
    if (!is_fine)
        turn_out(client, &error);
    arena_release(&arena);
    return is_fine;
}

static void handle_input(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct client *client = argument;
    if (client->is_leaving)
        return;
    bool was_costly = false;
    for (int handled = 0; handled < REQUESTS_PER_TURN && !was_costly; handled++) {
        if (is_backed_up(client)) {
            set_reading(client, false);
            return;
        }
        struct bytes frame;
        struct error error;
        if (!stream_next_frame(&client->stream, &frame, &error)) {
            turn_out(client, &error);
            return;
        }
        if (!frame.data) {
            set_reading(client, true);
            return;
        }
        if (!handle_frame(client, frame, &was_costly))
            return;
    }
    /* Others get their turn first. */
    bool has_more = buffer_size(&client->stream.input) != 0;
    set_reading(client, !has_more);
    if (has_more)
        run_after(client->resume, 0);
}

static void on_readable(evutil_socket_t fd, short what, void *argument)
{
    struct client *client = argument;
    struct error error;
    enum stream_read result = stream_read(&client->stream, &error);
    if (result == READ_SOME)
        handle_input(fd, what, client);
    else if (result == READ_END)
        client_disconnect(client, HUNG_UP);
    else
        turn_out(client, &error);
}

static void flush(struct client *client, int attachment)
{
    enum stream_flush result = write_events(client, attachment);
    if (result == FLUSH_WHEN_WRITABLE)
        event_add(client->writable, NULL);
    else if (result == FLUSH_LATER)
        run_after(client->flush, RETRY_DELAY);
    if (client->has_greeted && !client->is_reading && !is_backed_up(client))
        run_after(client->resume, 0);
}

static void on_flush(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct client *client = argument;
    if (client->is_leaving) {
        finish_leaving(client);
    } else if (client->has_lost_output) {
        struct error error;
        error_set(&error, STATUS_RESOURCE_EXHAUSTED,
                  "limits.bookkeeping leaves no room for the events that it has not read");
        turn_out(client, &error);
    } else {
        flush(client, -1);
    }
}

void client_hurry(struct client *client)
{
    event_active(client->flush, EV_TIMEOUT, 0);
}

void client_send(struct client *client, const Pb__Event *event, bool is_urgent)
{
    if (!client->is_connected)
        return;
    const struct context *context = client_context(client);
    bool was_empty = buffer_size(&client->stream.output) == 0;
    bool has_room = buffer_size(&client->stream.output) <= 2 * OUTPUT_PAUSE ||
                    context->counters.bookkeeping_bytes <= context->settings->limits.bookkeeping;
    if (!client->has_lost_output)
        client->has_lost_output = !has_room || !stream_queue_frame(&client->stream, &event->base);
    client->caller.events_end = client->has_lost_output ? UINT64_MAX : client->stream.queued;
    if (is_urgent || client->has_lost_output)
        client_hurry(client);
    else if (was_empty)
        run_after(client->flush, LAZY_DELAY);
}

/* A forked child may hold the socket open. What the process itself sent is still read first. */
static void on_exited(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct client *client = argument;
    shutdown(client->stream.fd, SHUT_RD);
    stream_stop_writing(&client->stream);
    run_after(client->resume, 0);
}

static void watch_process(struct client *client)
{
    struct error ignored;
    int pidfd = stream_take_descriptor(&client->stream, &ignored);
    if (pidfd < 0)
        return;
    client->exited = event_new(client_context(client)->base, pidfd, EV_READ, on_exited, client);
    if (client->exited && event_add(client->exited, NULL) == 0)
        return;
    free_event(&client->exited);
    close(pidfd);
}

static void send_welcome(struct client *client, uint64_t id)
{
    const struct local *local = client->local;
    const struct context *context = local->services.context;
    Pb__Welcome welcome = PB__WELCOME__INIT;
    welcome.version = LOCAL_PROTOCOL_VERSION;
    welcome.has_pidfd = local->pidfd >= 0;
    welcome.boot = context->boot;
    welcome.host = bytes_to_proto(bytes_of_string(context->settings->name));
    welcome.address = bytes_to_proto(bytes_of_string(peers_address(local->services.peers)));
    welcome.user = bytes_to_proto(bytes_of_string(client->caller.user));
    welcome.features = LOCAL_FEATURES;
    welcome.timeout_ns = (uint64_t)context->settings->timeouts.receive;
    welcome.grace_ns = (uint64_t)context->settings->timeouts.grace;
    Pb__Event event = PB__EVENT__INIT;
    event.id = id;
    event.kind_case = PB__EVENT__KIND_WELCOME;
    event.welcome = &welcome;
    client_send(client, &event, true);
    flush(client, local->pidfd);
}

bool client_greet(struct client *client, const Pb__Request *request, struct error *error)
{
    if (request->operation_case != PB__REQUEST__OPERATION_GREETING)
        return error_set(error, STATUS_FAILED_PRECONDITION, "its first request is no greeting");
    /* A later client learns our version from the welcome, and keeps to it. */
    const Pb__Greeting *greeting = request->greeting;
    if (greeting->version < LOCAL_PROTOCOL_VERSION)
        return error_set(error, STATUS_UNIMPLEMENTED,
                         "it speaks version %" PRIu32 " of the local protocol, and the daemon %d",
                         greeting->version, LOCAL_PROTOCOL_VERSION);
    struct bytes process = utf8_cut(bytes_from_proto(greeting->process), PROCESS_NAME_MAX);
    if (process.size)
        snprintf(client->process, sizeof(client->process), "%.*s", BYTES_FORMAT(process));
    if (client->caller.pid == 0)
        client->caller.pid = greeting->pid;
    if (greeting->has_pidfd)
        watch_process(client);
    client->features = greeting->features;
    client->has_greeted = true;
    send_welcome(client, request->id);
    return true;
}

const char *client_visible_user(const struct client *client)
{
    uid_t uid = client->identity.credentials.uid;
    return uid == 0 || uid == geteuid() ? NULL : client->caller.user;
}

static void look_up(struct job *job)
{
    identity_look_up(&CONTAINER_OF(job, struct client, lookup)->identity);
}

static void start_reading(struct job *job)
{
    struct client *client = CONTAINER_OF(job, struct client, lookup);
    client->caller.user = client->identity.user;
    client->caller.groups = client->identity.groups;
    if (client->is_connected)
        set_reading(client, true);
    caller_unref(&client->caller);
}

static bool set_up(struct client *client, struct error *error)
{
    struct context *context = client_context(client);
    int fd = client->stream.fd;
    if (!identity_read(&client->identity, fd, error))
        return false;
    client->caller.pid = (uint32_t)client->identity.credentials.pid;
    if (!limit_check(context->counters.clients - 1, context->settings->limits.clients, "clients",
                     error))
        return false;
    client->readable = event_new(context->base, fd, EV_READ | EV_PERSIST, on_readable, client);
    client->writable = event_new(context->base, fd, EV_WRITE, on_flush, client);
    client->flush = evtimer_new(context->base, on_flush, client);
    client->resume = evtimer_new(context->base, handle_input, client);
    return (client->readable && client->writable && client->flush && client->resume) ||
           error_no_memory(error);
}

void client_accept(struct local *local, int fd)
{
    struct context *context = local->services.context;
    struct client *client = malloc(sizeof(*client));
    if (!client) {
        close(fd);
        return;
    }
    *client = (struct client){
        .caller = {.references = 1, .user = "", .process = client->process, .destroy = destroy},
        .local = local,
        .process = "a client",
        .lookup = {.run = look_up, .finish = start_reading},
        .is_connected = true,
        .stream = {.fd = fd, .context = context},
    };
    LIST_INSERT_HEAD(&local->clients, client, link);
    context->counters.clients++;

    struct error error;
    if (!set_up(client, &error)) {
        turn_out(client, &error);
        return;
    }
    client->caller.references++;
    workers_submit(context->workers, QUEUE_LOOKUP, &client->lookup);
}
