#include "common/pidfd.h"
#include "daemon/local/listener.h"
#include "daemon/local/recorder.h"
#include "daemon/local/region.h"

#include <event2/event.h>
#include <stdlib.h>
#include <unistd.h>

static bool on_accepted(void *argument, int fd)
{
    struct local *local = argument;
    int64_t start = monotonic_now();
    client_accept(local, fd);
    local->time_spent += monotonic_now() - start;
    return local_has_time(local);
}

struct local *local_new(const struct local_services *services, int socket_fd, struct error *error)
{
    struct local *local = calloc(1, sizeof(*local));
    if (!local) {
        error_no_memory(error);
        return NULL;
    }
    local->services = *services;
    local->pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    TAILQ_INIT(&local->queue);
    TAILQ_INIT(&local->wasteful);
    local->queue_timer = evtimer_new(services->context->base, local_serve_queue, local);
    local->compaction_timer = evtimer_new(services->context->base, compaction_continue, local);
    if (local->queue_timer && local->compaction_timer)
        local->listener = listener_new(services->context, socket_fd, on_accepted, local, error);
    else
        error_no_memory(error);
    if (!local->listener) {
        local_free(local);
        return NULL;
    }
    return local;
}

void local_stop_accepting(struct local *local)
{
    local->is_stopping = true;
    listener_free(local->listener);
    local->listener = NULL;
}

void local_close_all(struct local *local)
{
    struct client *client;
    struct client *next;
    LIST_FOREACH_SAFE (client, &local->clients, link, next)
        client_disconnect(client, "lost its daemon");
    recorders_free_all(local);
}

void local_free(struct local *local)
{
    if (!local)
        return;
    AUDIT(LIST_EMPTY(&local->all_clients) && ordered_is_empty(&local->logins));
    if (local->queue_timer)
        event_free(local->queue_timer);
    if (local->compaction_timer)
        event_free(local->compaction_timer);
    listener_free(local->listener);
    if (local->pidfd >= 0)
        close(local->pidfd);
    free(local);
}

uint64_t local_most_descriptors(const struct local *local)
{
    uint64_t most = 0;
    const struct client *client;
    LIST_FOREACH (client, &local->clients, link)
        most = MAX(most, client->region_count);
    return most;
}
