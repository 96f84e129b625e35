/* Connecting and closing, which alone know all the layers. */
#include "client/lib/op/events.h"
#include "client/lib/op/exports.h"
#include "client/lib/op/request.h"
#include "client/lib/op/thread.h"
#include "client/lib/op/wait.h"
#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/gpu_loan.h"
#include "common/tensor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

static void destroy(tensord_client *client)
{
    const int fds[] = {client->wake_fd, client->loop.epoll, client->loop.ready, client->loop.timer};
    for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    thread_free(client->thread);
    cache_free(client->cache);
    sites_free(&client->sites);
    memory_release(&client->memory);
    connection_release(&client->connection);
    pages_unmap((struct pages){(uint8_t *)client->is_parent, 1});
    pthread_mutex_destroy(&client->lock);
    free(client->space);
    free(client);
}

/* Unlike getpid, looking at the mark costs no system call. gVisor cannot wipe it. */
static void mark_as_parent(tensord_client *client)
{
    client->pid = getpid();
    bool *mark = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mark == MAP_FAILED)
        return;
    *mark = true;
    if (madvise(mark, 1, MADV_WIPEONFORK) == 0)
        client->is_parent = mark;
    else
        munmap(mark, 1);
}

static bool set_up(tensord_client *client, const struct tensord_connect_options *options,
                   struct error *error)
{
    static const struct connection_handlers handlers = {request_on_event, request_on_loss,
                                                        events_on_descriptors};
    memory_init(&client->memory, &client->connection, options->idle_bytes);
    if (!connection_init(&client->connection, &handlers, options, error))
        return false;
    client->space = strdup(options->space ? options->space : "");
    client->cache = cache_new();
    if (!client->space || !client->cache)
        return error_no_memory(error);
    client->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (client->wake_fd < 0)
        return error_set_errno(error, errno, "cannot make an eventfd");
    struct tensor_key key = {.space = bytes_of_string(client->space)};
    mark_as_parent(client);
    snprintf(client->producer, sizeof(client->producer), "%d-%016" PRIx64, (int)getpid(),
             random_number());
    return tensor_key_check(&key, true, error) && connection_ensure(&client->connection, error);
}

tensord_status tensord_connect(const struct tensord_connect_options *given_options,
                               tensord_client **client_out, tensord_error **error_out)
{
    struct tensord_connect_options options;
    struct error error;
    *client_out = NULL;
    if (!api_read_options(&options, sizeof(options), given_options, &error))
        return api_fail(&error, error_out);
    tensord_client *client = malloc(sizeof(*client));
    if (!client) {
        error_no_memory(&error);
        return api_fail(&error, error_out);
    }
    *client = (tensord_client){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .users = 1,
        .destroy = destroy,
        .expects_releases = true,
        .wake_fd = -1,
        .loop = {.epoll = -1, .ready = -1, .timer = -1, .timer_expiry = TENSORD_FOREVER},
    };
    TAILQ_INIT(&client->exports);
    TAILQ_INIT(&client->tasks);
    TAILQ_INIT(&client->events);
    TAILQ_INIT(&client->followers);
    if (!set_up(client, &options, &error)) {
        destroy(client);
        return api_fail(&error, error_out);
    }
    *client_out = client;
    return TENSORD_OK;
}

static bool is_quiet(const tensord_client *client, const struct wait *wait)
{
    (void)wait;
    return !client->exposed && !client->busy && TAILQ_EMPTY(&client->tasks);
}

static bool is_settled(const tensord_client *client, const struct wait *wait)
{
    return is_quiet(client, wait) && !client->awaited && !frames_unsent(&client->connection.frames);
}

static void end_all(tensord_client *client)
{
    struct connection *connection = &client->connection;
    client->state = CLIENT_LINGERING;
    client->wake_is_pending = true;
    connection_forget_dying(connection);
    if (client->memory.mappings.count)
        gpu_loans_withdraw(client);
    request_on_loss(connection, connection->epoch, LOSS_CLOSED);
    exports_forget(client);
    memory_close(&client->memory);
    /* The connection may stay for mappings, but has nothing more for an event loop. */
    events_on_descriptors(connection, connection->socket);
    events_on_descriptors(connection, connection->pidfd);
}

static bool disconnect(tensord_client *client, int64_t timeout)
{
    int64_t began = monotonic_now();
    if (client->state == CLIENT_OPEN) {
        client->state = CLIENT_CLOSING;
        requests_give_up(client, "closed its connection");
        client->settle_by = began + client->connection.greeting_timeout;
    }
    if (client->state == CLIENT_CLOSING) {
        client_wait(client, &(struct wait){.is_over = is_settled},
                    MIN(timeout, client->settle_by - began));
        int64_t left = MAX(timeout, 0) - (monotonic_now() - began);
        if (client_wait(client, &(struct wait){.is_over = is_quiet}, left) != TENSORD_READY)
            return false;
    }
    if (client->state == CLIENT_CLOSING)
        end_all(client);
    /* Flows have yet to see that their requests have ended. */
    client_wait(client, &(struct wait){.is_over = is_quiet}, TENSORD_FOREVER);
    /* A process that exits next must not do so under a call to the GPU's driver. */
    client_unlock(client);
    unpinner_wait(&client->memory.unpinner);
    client_relock(client);
    return true;
}

bool tensord_disconnect_within(tensord_client *client, int64_t timeout)
{
    if (!client_lock(client))
        return true;
    bool has_ended = disconnect(client, timeout);
    if (has_ended)
        thread_join(client);
    client_leave(client);
    return has_ended;
}

void tensord_disconnect(tensord_client *client)
{
    tensord_disconnect_within(client, TENSORD_FOREVER);
}

void tensord_close(tensord_client *client)
{
    if (!client_lock(client))
        return;
    disconnect(client, TENSORD_FOREVER);
    thread_join(client);
    while (!TAILQ_EMPTY(&client->events))
        op_drop_events(TAILQ_FIRST(&client->events));
    client->users--;
    client_leave(client);
}

bool tensord_is_closed(tensord_client *client)
{
    if (!client_lock(client))
        return true;
    bool is_closed = client->state > CLIENT_CLOSING;
    client_leave(client);
    return is_closed;
}

void tensord_daemon_info(tensord_client *client, struct tensord_daemon_info *info)
{
    bool is_locked = client_lock(client);
    *info = client->connection.daemon;
    if (is_locked)
        client_leave(client);
}
