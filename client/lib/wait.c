/* Waiting, from any number of threads: client.h has the idea. */
#include "client/lib/client.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

/* An operation's chore is for the thread that waits for it, so that it delays no other. */
static tensord_op *chore_for(const tensord_client *client, const struct wait *wait)
{
    if (wait->is_nested)
        return NULL;
    if (wait->op && wait->op->chore && !wait->op->is_busy)
        return wait->op;
    tensord_op *op;
    TAILQ_FOREACH (op, &client->chores, chore_links)
        if (!op->waiters && !op->is_busy)
            return op;
    return NULL;
}

static bool has_work(const tensord_client *client, const struct wait *wait)
{
    return wait->is_over(client, wait->op) || chore_for(client, wait);
}

static void wake_follower(struct wait *wait)
{
    if (!__atomic_exchange_n(&wait->is_woken, 1, __ATOMIC_RELAXED))
        syscall(SYS_futex, &wait->is_woken, FUTEX_WAKE_PRIVATE, 1);
}

static void update_ready_fd(tensord_client *client)
{
    bool is_ready = !TAILQ_EMPTY(&client->events) || chore_for(client, &(struct wait){0}) ||
                    client->wake_is_pending || client->closed;
    if (is_ready == client->is_ready)
        return;
    client->is_ready = is_ready;
    eventfd_t count;
    if (is_ready)
        eventfd_write(client->ready_fd, 1);
    else
        eventfd_read(client->ready_fd, &count);
}

void client_wake_others(tensord_client *client)
{
    struct wait *leader = client->leader;
    if (leader && !leader->is_woken && (client->leader_is_stale || has_work(client, leader))) {
        leader->is_woken = 1;
        eventfd_write(client->wake_fd, 1);
    }
    bool needs_leader = !leader;
    struct wait *wait;
    TAILQ_FOREACH (wait, &client->followers, links) {
        bool is_due = has_work(client, wait);
        if (is_due || needs_leader)
            wake_follower(wait);
        needs_leader &= is_due;
    }
    if (client->epoll_fd >= 0)
        update_ready_fd(client);
}

static struct timespec *to_timespec(int64_t timeout, struct timespec *storage)
{
    *storage = (struct timespec){timeout / SECOND, timeout % SECOND};
    return timeout == TENSORD_FOREVER ? NULL : storage;
}

/* These two return false if a signal handler ran. */
static bool follow(tensord_client *client, struct wait *wait, int64_t timeout)
{
    struct timespec limit;
    wait->is_woken = 0;
    TAILQ_INSERT_TAIL(&client->followers, wait, links);
    client_unlock(client);
    /* Without a timeout, SA_RESTART would hide the signal. */
    bool interrupted = syscall(SYS_futex, &wait->is_woken, FUTEX_WAIT_PRIVATE, 0,
                               to_timespec(MIN(timeout, DURATION_MAX), &limit)) < 0 &&
                       errno == EINTR;
    client_relock(client);
    TAILQ_REMOVE(&client->followers, wait, links);
    return !interrupted;
}

static bool lead(tensord_client *client, struct wait *wait, int64_t timeout)
{
    struct connection *connection = &client->connection;
    struct departure *departure = STAILQ_FIRST(&connection->departures);
    enum {
        SOCKET,
        WAKE,
        DEPARTED,
        DAEMON
    };
    struct pollfd fds[] = {
        [SOCKET] = {connection->socket, POLLIN | (connection->is_blocked ? POLLOUT : 0), 0},
        [WAKE] = {client->wake_fd, POLLIN, 0},
        [DEPARTED] = {departure ? departure->pidfd : -1, POLLIN, 0},
        [DAEMON] = {connection->pidfd, POLLIN, 0},
    };
    struct timespec limit;
    if (departure)
        timeout = MIN(timeout, CLIENT_PATIENCE);

    wait->is_woken = 0;
    client->leader = wait;
    client->leader_is_stale = false;
    client_unlock(client);
    bool interrupted =
        ppoll(fds, ARRAY_SIZE(fds), to_timespec(timeout, &limit), NULL) < 0 && errno == EINTR;
    client_relock(client);
    client->leader = NULL;

    eventfd_t count;
    if (wait->is_woken)
        eventfd_read(client->wake_fd, &count);
    if (departure || fds[DAEMON].revents)
        connection_check_processes(client);
    if (fds[SOCKET].revents & ~POLLOUT)
        connection_read(client);
    return !interrupted;
}

static void look(tensord_client *client)
{
    if (!STAILQ_EMPTY(&client->connection.departures))
        connection_check_processes(client);
    connection_read(client);
}

static tensord_wait_result run(tensord_client *client, struct wait *wait, int64_t timeout)
{
    int64_t deadline = timeout >= DURATION_MAX ? TENSORD_FOREVER : monotonic_now() + timeout;
    bool has_looked = false;
    for (bool interrupted = false;;) {
        for (tensord_op *op; (op = chore_for(client, wait));)
            op_do_chore(op);
        connection_flush(client);
        if (wait->is_over(client, wait->op))
            return TENSORD_READY;
        if (interrupted && wait->is_interruptible)
            return TENSORD_INTERRUPTED;

        int64_t left = deadline == TENSORD_FOREVER ? deadline : deadline - monotonic_now();
        if (left > 0)
            interrupted = !(client->leader ? follow : lead)(client, wait, left);
        else if (has_looked)
            return TENSORD_TIMED_OUT;
        else
            look(client);
        has_looked = true;
    }
}

tensord_wait_result client_wait(tensord_client *client, struct wait *wait, int64_t timeout)
{
    if (wait->op)
        wait->op->waiters++;
    tensord_wait_result result = run(client, wait, MAX(timeout, 0));
    if (wait->op)
        wait->op->waiters--;
    return result;
}

/* The daemon holds back its answer to a batched publish until it has more to say. */
static void ask_for_answer(tensord_op *op)
{
    if (op->type->is_publish && op->flags & TENSORD_MORE && !op->has_ended &&
        connection_is(op->client, op_epoch(op))) {
        op->flags &= ~(uint64_t)TENSORD_MORE;
        connection_finish(op->client, 0, STATUS_OK, NULL);
    }
}

static tensord_wait_result wait_for(tensord_op *op, struct wait *wait, int64_t timeout)
{
    tensord_client *client = op->client;
    if (!client_lock(client))
        return TENSORD_READY;
    wait->op = op;
    wait->is_interruptible = true;
    ask_for_answer(op);
    tensord_wait_result result =
        wait->is_over(client, op) ? TENSORD_READY : client_wait(client, wait, timeout);
    client_leave(client);
    return result;
}

tensord_wait_result tensord_wait(tensord_op *op, int64_t timeout)
{
    return wait_for(op, &(struct wait){.is_over = op_has_ended}, timeout);
}

static bool is_released(const tensord_client *client, const tensord_op *op)
{
    return op_has_ended(client, op) && (op->release || !(op->flags & TENSORD_LEND));
}

tensord_wait_result tensord_wait_released(tensord_op *op, int64_t timeout)
{
    return wait_for(op, &(struct wait){.is_over = is_released}, timeout);
}

static bool has_events(const tensord_client *client, const tensord_op *op)
{
    (void)op;
    return !TAILQ_EMPTY(&client->events) || client->wake_is_pending || client->closed;
}

size_t tensord_poll(tensord_client *client, struct tensord_event *events, size_t capacity,
                    int64_t timeout)
{
    if (!client_lock(client))
        return 0;
    client_wait(client, &(struct wait){.is_over = has_events, .is_interruptible = true}, timeout);
    client->wake_is_pending = false;
    size_t count = 0;
    while (count < capacity && ops_take_event(client, &events[count]))
        count++;
    client_leave(client);
    return count;
}

void tensord_wake(tensord_client *client)
{
    if (!client_lock(client))
        return;
    client->wake_is_pending = true;
    client_leave(client);
}

static bool is_sent(const tensord_client *client, const tensord_op *op)
{
    (void)op;
    return !stream_unsent(&client->connection.stream);
}

void client_send(tensord_client *client)
{
    connection_flush(client);
    if (client->connection.is_blocked)
        client_wait(client, &(struct wait){.is_over = is_sent}, CLIENT_PATIENCE);
}

void tensord_flush(tensord_client *client)
{
    if (!client_lock(client))
        return;
    client_send(client);
    client_leave(client);
}

static void watch(tensord_client *client, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events};
    if (fd >= 0 && epoll_ctl(client->epoll_fd, EPOLL_CTL_MOD, fd, &event) < 0)
        epoll_ctl(client->epoll_fd, EPOLL_CTL_ADD, fd, &event);
}

void client_watch(tensord_client *client)
{
    struct connection *connection = &client->connection;
    client->leader_is_stale = true;
    if (client->epoll_fd < 0)
        return;
    watch(client, client->ready_fd, EPOLLIN);
    watch(client, connection->socket, EPOLLIN | (connection->is_blocked ? EPOLLOUT : 0));
    watch(client, connection->pidfd, EPOLLIN);
    struct departure *departure;
    STAILQ_FOREACH (departure, &connection->departures, links)
        watch(client, departure->pidfd, EPOLLIN);
}

void client_unwatch(tensord_client *client, int fd)
{
    client->leader_is_stale = true;
    if (client->epoll_fd >= 0)
        epoll_ctl(client->epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

int tensord_fd(tensord_client *client)
{
    if (!client_lock(client))
        return -1;
    if (client->ready_fd < 0)
        client->ready_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (client->ready_fd >= 0 && client->epoll_fd < 0) {
        client->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
        client_watch(client);
    }
    int fd = client->epoll_fd;
    client_leave(client);
    return fd;
}
