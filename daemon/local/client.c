/* A client's connection: accepting, greeting, reading, writing and ending it. */
#include "daemon/local/client.h"

#include "common/pidfd.h"
#include "common/proto_convert.h"
#include "common/text.h"
#include "daemon/local/region.h"
#include "daemon/peer/peers.h"
#include "daemon/report/log.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* With this much unread, a client's requests wait in its socket. */
#define OUTPUT_PAUSE (4 * MIB)
#define REQUESTS_PER_CLOCK_READING 8
#define LARGE_REQUEST (4 * KIB)
#define UNPACK_BUDGET (8 * FRAME_MAX)
#define LAZY_DELAY (10 * MILLISECOND)
#define RETRY_DELAY (20 * MILLISECOND)

#define HUNG_UP "exited or closed its connection"
#define TURNED_OUT "was disconnected"

static void destroy(struct caller *caller)
{
    struct client *client = client_of(caller);
    compaction_forget(client);
    client_free_tables(client);
    client_free_gpus(client);
    account_unref(caller->account);
    LIST_REMOVE(client, in_all);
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
    rendezvous_on_events_written(client->local->services.rv, &client->caller,
                                 client->stream.written);
    return result;
}

void client_disconnect(struct client *client, const char *how)
{
    struct local *local = client->local;
    write_events(client, -1);
    client->is_connected = false;
    LIST_REMOVE(client, link);
    client_leave_queue(client);
    local->services.context->counters.clients--;
    if (client->caller.account)
        account_remove_caller(&client->caller);

    int pidfd = client->exited ? event_get_fd(client->exited) : -1;
    struct event **events[] = {&client->readable, &client->writable, &client->flush,
                               &client->exited};
    for (size_t i = 0; i < ARRAY_SIZE(events); i++)
        free_event(events[i]);
    if (pidfd >= 0)
        close(pidfd);
    stream_close(&client->stream);
    login_leave(client->stream.login);

    rendezvous_caller_gone(local->services.rv, &client->caller, how);
    client_detach_all(client);
    caller_unref(&client->caller);
}

static void run_after(struct event *event, int64_t delay)
{
    struct timeval time = timeval_of(delay);
    event_add(event, &time);
}

void client_set_reading(struct client *client, bool is_reading)
{
    is_reading &= !client->local->is_paused;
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
    client_set_reading(client, false);
    rendezvous_caller_gone(client->local->services.rv, &client->caller, TURNED_OUT);
    finish_leaving(client);
}

static bool is_backed_up(const struct client *client)
{
    return byte_queue_size(&client->stream.output) > OUTPUT_PAUSE;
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
    *was_costly = request && (frame.size > LARGE_REQUEST ||
                              request->operation_case == PB__REQUEST__OPERATION_FAIL ||
                              request->operation_case == PB__REQUEST__OPERATION_ADD_TABLE ||
                              request->operation_case == PB__REQUEST__OPERATION_QUERY ||
                              request->operation_case == PB__REQUEST__OPERATION_REMOVE);
    if (!is_fine)
        turn_out(client, &error);
    arena_release(&arena);
    return is_fine;
}

static void handle_input(struct client *client, int64_t end)
{
    for (int handled = 1; !rendezvous_is_backlogged(&client->caller); handled++) {
        if (is_backed_up(client)) {
            client_set_reading(client, false);
            return;
        }
        struct bytes frame;
        struct error error;
        if (!stream_next_frame(&client->stream, &frame, &error)) {
            turn_out(client, &error);
            return;
        }
        if (!frame.data) {
            client_set_reading(client, true);
            return;
        }
        bool was_costly;
        if (!handle_frame(client, frame, &was_costly))
            return;
        if ((was_costly || handled % REQUESTS_PER_CLOCK_READING == 0) && monotonic_now() >= end)
            break;
    }
    /* Others get their turn first. */
    bool has_more = byte_queue_size(&client->stream.input) != 0;
    client_set_reading(client, !has_more);
    if (has_more)
        client_join_queue(client);
}

void client_take_turn(struct client *client, int64_t end)
{
    if (client->is_leaving)
        return;
    struct error error;
    enum stream_read result =
        client->is_readable ? stream_read(&client->stream, &error) : READ_SOME;
    client->is_readable = false;
    if (result == READ_SOME)
        handle_input(client, end);
    else if (result == READ_END)
        client_disconnect(client, HUNG_UP);
    else
        turn_out(client, &error);
}

static void on_readable(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct client *client = argument;
    client->is_readable = true;
    client_ask_for_turn(client);
}

static void flush(struct client *client, int attachment)
{
    enum stream_flush result = write_events(client, attachment);
    if (result == FLUSH_WHEN_WRITABLE)
        event_add(client->writable, NULL);
    else if (result == FLUSH_LATER)
        run_after(client->flush, RETRY_DELAY);
    if (client->has_greeted && !client->is_reading && !is_backed_up(client))
        client_join_queue(client);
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
    struct error ignored;
    bool was_empty = byte_queue_size(&client->stream.output) == 0;
    bool has_room = byte_queue_size(&client->stream.output) <= 2 * OUTPUT_PAUSE ||
                    bookkeeping_check(client->caller.account, 0, &ignored);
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
    client_join_queue(client);
}

void client_watch_process(struct client *client, int pidfd)
{
    /* Watching or closing any other kind of descriptor could block. */
    if (syscall(SYS_pidfd_send_signal, pidfd, 0, NULL, 0) < 0 && errno == EBADF) {
        login_close(client->stream.login, pidfd);
        return;
    }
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
    welcome.gpu_direct = (Pb__Welcome__GpuDirect)context->settings->gpu.direct;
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
    int pidfd = greeting->has_pidfd ? stream_take_descriptor(&client->stream, error) : -1;
    if (pidfd >= 0)
        client_watch_process(client, pidfd);
    client->features = greeting->features;
    client->has_greeted = true;
    send_welcome(client, request->id);
    return true;
}

bool client_open_account(struct client *client)
{
    uid_t uid = client->identity.credentials.uid;
    client->is_operator = uid == 0 || uid == geteuid();
    client->caller.user = client->identity.user;
    client->caller.groups = client->identity.groups;
    struct account *account =
        account_hold(client->local->services.rv, bytes_of_string(client->identity.user));
    client->caller.account = client->stream.account = account;
    if (account && client->is_connected)
        account_add_caller(&client->caller);
    return account != NULL;
}

static void look_up(struct job *job)
{
    identity_look_up(&CONTAINER_OF(job, struct client, lookup.job)->identity);
}

static void start_reading(struct login_job *job)
{
    struct client *client = CONTAINER_OF(job, struct client, lookup);
    struct error error;
    error_no_memory(&error);
    if (client->is_connected && client_open_account(client))
        client_set_reading(client, true);
    else if (client->is_connected)
        turn_out(client, &error);
    caller_unref(&client->caller);
}

void client_start_lookup(struct client *client)
{
    client->caller.references++;
    client->lookup = (struct login_job){.job.run = look_up, .finish = start_reading};
    login_submit(&client->stream.login->lookups, &client->lookup);
}

struct client *client_new(struct local *local)
{
    struct client *client = malloc(sizeof(*client));
    if (!client)
        return NULL;
    *client = (struct client){
        .caller = {.references = 1, .user = "", .process = client->process, .destroy = destroy},
        .local = local,
        .process = "a client",
        .stream = {.fd = -1, .context = local->services.context},
    };
    client->caller.number = ++local->last_client_number;
    LIST_INSERT_HEAD(&local->all_clients, client, in_all);
    return client;
}

bool client_connect(struct client *client, int fd, struct error *error)
{
    struct local *local = client->local;
    struct context *context = local->services.context;
    client->readable = event_new(context->base, fd, EV_READ | EV_PERSIST, on_readable, client);
    client->writable = event_new(context->base, fd, EV_WRITE, on_flush, client);
    client->flush = evtimer_new(context->base, on_flush, client);
    if (client->readable && client->writable && client->flush)
        client->stream.login =
            login_join(&local->logins, context->workers, client->identity.credentials.uid);
    if (!client->stream.login) {
        free_event(&client->readable);
        free_event(&client->writable);
        free_event(&client->flush);
        return error_no_memory(error);
    }
    client->stream.fd = fd;
    client->is_connected = true;
    LIST_INSERT_HEAD(&local->clients, client, link);
    context->counters.clients++;
    return true;
}

void client_accept(struct local *local, int fd)
{
    struct context *context = local->services.context;
    struct client *client = client_new(local);
    struct error error;
    if (!client || !identity_read(&client->identity, fd, &error) ||
        !client_connect(client, fd, &error)) {
        workers_close(context->workers, fd);
        caller_unref(client ? &client->caller : NULL);
        return;
    }
    client->caller.pid = (uint32_t)client->identity.credentials.pid;
    const struct limit_settings *limits = &context->settings->limits;
    struct limit_use use = {"clients", limits->clients, context->counters.clients - 1,
                            client->stream.login->connections - 1};
    if (share_check(limits, use, &error))
        client_start_lookup(client);
    else
        turn_out(client, &error);
}
