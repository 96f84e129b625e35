#include "client/lib/op/events.h"

#include "client/lib/op/wait.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

static bool has_events(const tensord_client *client, const struct wait *wait)
{
    (void)wait;
    return !TAILQ_EMPTY(&client->events) || client->wake_is_pending ||
           client->state > CLIENT_CLOSING;
}

size_t tensord_poll(tensord_client *client, struct tensord_event *events, size_t capacity,
                    int64_t timeout)
{
    if (!client_lock(client))
        return 0;
    struct wait wait = {
        .is_over = has_events, .is_interruptible = true, .skips_tasks = client->thread};
    client_wait(client, &wait, timeout);
    client->wake_is_pending = false;
    size_t count = ops_take_events(client, events, capacity);
    /* An edge-triggered loop needs a new edge for the events that are left. */
    client->loop.is_ready &= TAILQ_EMPTY(&client->events);
    client_leave(client);
    return count;
}

void tensord_notify(tensord_op *op, uint64_t tag)
{
    tensord_client *client = op->client;
    if (!client_lock(client))
        return;
    op->tag = tag;
    op_start_notifying(op);
    client_leave(client);
}

void tensord_wake(tensord_client *client)
{
    if (!client_lock(client))
        return;
    client->wake_is_pending = true;
    client_leave(client);
}

static void watch(tensord_client *client, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events};
    if (fd >= 0 && epoll_ctl(client->loop.epoll, EPOLL_CTL_MOD, fd, &event) < 0)
        epoll_ctl(client->loop.epoll, EPOLL_CTL_ADD, fd, &event);
}

void events_on_descriptors(struct connection *connection, int closing)
{
    tensord_client *client = CONTAINER_OF(connection, tensord_client, connection);
    client->leader_is_stale = true;
    if (client->loop.epoll < 0)
        return;
    if (closing >= 0) {
        epoll_ctl(client->loop.epoll, EPOLL_CTL_DEL, closing, NULL);
        return;
    }
    if (client->state > CLIENT_CLOSING)
        return;
    watch(client, connection->socket, EPOLLIN | (connection->is_blocked ? EPOLLOUT : 0));
    watch(client, connection->pidfd, EPOLLIN);
    struct dying_daemon *dying;
    STAILQ_FOREACH (dying, &connection->dying, links)
        watch(client, dying->pidfd, EPOLLIN);
}

static void open_descriptors(tensord_client *client)
{
    struct loop_descriptors *loop = &client->loop;
    if (loop->ready < 0)
        loop->ready = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (loop->timer < 0)
        loop->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (loop->ready < 0 || loop->timer < 0 || (loop->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return;
    watch(client, loop->ready, EPOLLIN);
    watch(client, loop->timer, EPOLLIN);
    events_on_descriptors(&client->connection, -1);
}

int tensord_fd(tensord_client *client)
{
    if (!client_lock(client))
        return -1;
    if (client->loop.epoll < 0)
        open_descriptors(client);
    int fd = client->loop.epoll;
    client_leave(client);
    return fd;
}
