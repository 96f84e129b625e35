#include "client/lib/client.h"

#include "client/lib/manifest.h"
#include "client/lib/sizes.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#define GREETING_TIMEOUT (10 * SECOND)
#define IDLE_SHARE_OF_HOST 8

bool client_is_inherited(const tensord_client *client, struct error *error)
{
    if (*client->is_parent)
        return false;
    if (error)
        error_set(error, STATUS_FAILED_PRECONDITION,
                  "this connection belongs to the parent process: connect again after a fork");
    return true;
}

bool client_is_open(const tensord_client *client, struct error *error)
{
    return !client->closed || error_set(error, STATUS_FAILED_PRECONDITION, "the client is closed");
}

bool client_lock(tensord_client *client)
{
    if (!client || client_is_inherited(client, NULL))
        return false;
    client_relock(client);
    client->users++;
    return true;
}

bool client_enter(tensord_client *client, struct error *error)
{
    if (!client)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the client is NULL");
    if (client_is_inherited(client, error) || !client_lock(client))
        return false;
    if (client_is_open(client, error))
        return true;
    client_leave(client);
    return false;
}

void client_relock(tensord_client *client)
{
    pthread_mutex_lock(&client->lock);
}

void client_unlock(tensord_client *client)
{
    if (client->connection.must_flush)
        connection_flush(client);
    client_wake_others(client);
    pthread_mutex_unlock(&client->lock);
}

static void client_free(tensord_client *client)
{
    const int fds[] = {client->wake_fd, client->epoll_fd, client->ready_fd};
    for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    for (size_t i = 0; i < CLIENT_MANIFESTS; i++)
        manifest_unref(client->manifests[i]);
    sites_free(&client->sites);
    sizes_free(client);
    pages_unmap((struct pages){(uint8_t *)client->is_parent, 1});
    pthread_mutex_destroy(&client->lock);
    free(client->socket);
    free(client->process);
    free(client->space);
    free(client);
}

void client_leave(tensord_client *client)
{
    /* A closed client stays connected for its mappings, which hold their publishers' memory. */
    if (client->lingers && !client->mappings) {
        client->lingers = false;
        connection_close(client);
    }
    bool is_last = --client->users == 0;
    client_unlock(client);
    if (is_last)
        client_free(client);
}

/* Unlike getpid, looking at this costs no system call. */
static bool mark_as_parent(tensord_client *client, struct error *error)
{
    bool *mark = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mark == MAP_FAILED)
        return error_no_memory(error);
    client->is_parent = mark;
    *mark = true;
    return madvise(mark, 1, MADV_WIPEONFORK) == 0 ||
           error_set_errno(error, errno, "cannot watch for forks");
}

static bool set_up(tensord_client *client, const struct tensord_connect_options *options,
                   struct error *error)
{
    client->timeout =
        options->timeout_ns ? (int64_t)api_duration(options->timeout_ns) : GREETING_TIMEOUT;
    client->memory.idle_limit =
        options->idle_bytes ? options->idle_bytes : pages_physical_bytes() / IDLE_SHARE_OF_HOST;
    client->socket = strdup(options->socket ? options->socket : "");
    client->process = strdup(options->process ? options->process : program_invocation_short_name);
    client->space = strdup(options->space ? options->space : "");
    if (!client->socket || !client->process || !client->space)
        return error_no_memory(error);
    client->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (client->wake_fd < 0)
        return error_set_errno(error, errno, "cannot make an eventfd");
    struct tensor_key key = {.space = bytes_of_string(client->space)};
    return tensor_key_check(&key, true, error) && mark_as_parent(client, error) &&
           connection_ensure(client, error);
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
        .connection = {.socket = -1, .pidfd = -1},
        .wake_fd = -1,
        .epoll_fd = -1,
        .ready_fd = -1,
    };
    STAILQ_INIT(&client->connection.departures);
    TAILQ_INIT(&client->memory.idle);
    TAILQ_INIT(&client->chores);
    TAILQ_INIT(&client->events);
    TAILQ_INIT(&client->followers);
    if (!set_up(client, &options, &error)) {
        client_free(client);
        return api_fail(&error, error_out);
    }
    *client_out = client;
    return TENSORD_OK;
}

static bool is_quiet(const tensord_client *client, const tensord_op *op)
{
    (void)op;
    return !client->exposed && !client->busy && TAILQ_EMPTY(&client->chores);
}

static bool is_settled(const tensord_client *client, const tensord_op *op)
{
    return is_quiet(client, op) && !client->unanswered &&
           !stream_unsent(&client->connection.stream);
}

static void disconnect(tensord_client *client)
{
    if (client->closed) {
        client_wait(client, &(struct wait){.is_over = is_quiet}, TENSORD_FOREVER);
        return;
    }
    client->closed = true;
    ops_give_up(client);
    client_wait(client, &(struct wait){.is_over = is_settled}, client->timeout);
    client_wait(client, &(struct wait){.is_over = is_quiet}, TENSORD_FOREVER);
    ops_lose(client, client->connection.epoch, LOSS_CLOSED);
    ops_drop_events(client);
    memory_trim(client);
    client->lingers = true;
}

void tensord_disconnect(tensord_client *client)
{
    if (!client_lock(client))
        return;
    disconnect(client);
    client_leave(client);
}

void tensord_close(tensord_client *client)
{
    if (!client_lock(client))
        return;
    disconnect(client);
    client->users--;
    client_leave(client);
}

void tensord_daemon_info(tensord_client *client, struct tensord_daemon_info *info)
{
    bool is_locked = client_lock(client);
    *info = client->connection.daemon;
    if (is_locked)
        client_leave(client);
}
