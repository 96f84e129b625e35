#include "client/lib/op/client.h"

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

bool client_is_inherited(const tensord_client *client, struct error *error)
{
    if (client->is_parent ? *client->is_parent : client->pid == getpid())
        return false;
    if (error)
        error_set(error, STATUS_FAILED_PRECONDITION,
                  "this connection belongs to the parent process: connect again after a fork");
    return true;
}

bool client_is_open(const tensord_client *client, struct error *error)
{
    return client->state == CLIENT_OPEN ||
           error_set(error, STATUS_FAILED_PRECONDITION, "the client is closed");
}

bool client_lock(tensord_client *client)
{
    if (!client || client_is_inherited(client, NULL))
        return false;
    client_relock(client);
    client->users++;
    client->calls++;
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

/* An operation's task is for the thread that waits for it, so that it delays no other. */
tensord_op *client_task_for(const tensord_client *client, const struct wait *wait)
{
    if (wait->skips_tasks)
        return NULL;
    if (wait->op && wait->op->task && !wait->op->is_busy)
        return wait->op;
    tensord_op *op;
    TAILQ_FOREACH (op, &client->tasks, task_links) {
        const tensord_op *root = op_root(op);
        if (!root->is_busy && (!root->waiters || root == wait->op))
            return op;
    }
    return NULL;
}

int64_t client_next_timer(const tensord_client *client)
{
    const struct ordered_node *first = ordered_first(&client->timers);
    const struct connection *connection = &client->connection;
    int64_t time = MIN(first ? first->major : TENSORD_FOREVER, memory_next_tidy(&client->memory));
    if (connection->socket < 0 && !STAILQ_EMPTY(&connection->dying))
        time = MIN(time, connection->last_read + CONNECTION_PATIENCE);
    return time;
}

static bool has_work(const tensord_client *client, const struct wait *wait)
{
    return wait->is_over(client, wait) || client_task_for(client, wait);
}

static void wake_waiters(tensord_client *client)
{
    struct wait *leader = client->leader;
    if (leader && !leader->is_woken &&
        (client->leader_is_stale || has_work(client, leader) ||
         client_next_timer(client) < client->leader_until)) {
        leader->is_woken = 1;
        eventfd_write(client->wake_fd, 1);
    }
    bool needs_leader = !leader;
    struct wait *wait;
    TAILQ_FOREACH (wait, &client->followers, links) {
        bool is_due = has_work(client, wait);
        bool takes_lead = needs_leader && !is_due && !wait->never_leads;
        if ((is_due || takes_lead) && !__atomic_exchange_n(&wait->is_woken, 1, __ATOMIC_RELAXED))
            syscall(SYS_futex, &wait->is_woken, FUTEX_WAKE_PRIVATE, 1);
        needs_leader &= !takes_lead;
    }
}

static void wake_event_loop(tensord_client *client)
{
    struct loop_descriptors *loop = &client->loop;
    bool is_ready = !TAILQ_EMPTY(&client->events) || client->wake_is_pending ||
                    (!client->thread && client_task_for(client, &(struct wait){0}));
    eventfd_t count;
    if (is_ready && !loop->is_ready)
        eventfd_write(loop->ready, 1);
    else if (!is_ready && loop->is_ready)
        eventfd_read(loop->ready, &count);
    loop->is_ready = is_ready;

    int64_t next = client_next_timer(client);
    if (next < loop->timer_expiry) {
        loop->timer_expiry = next;
        struct itimerspec expiry = {.it_value = {next / SECOND, next % SECOND}};
        timerfd_settime(loop->timer, TFD_TIMER_ABSTIME, &expiry, NULL);
    }
}

void client_unlock(tensord_client *client)
{
    if (client->connection.must_flush)
        connection_flush(&client->connection);
    wake_waiters(client);
    if (client->loop.epoll >= 0)
        wake_event_loop(client);
    pthread_mutex_unlock(&client->lock);
}

void client_leave(tensord_client *client)
{
    if (client->state == CLIENT_LINGERING && !client->memory.mappings.count) {
        client->state = CLIENT_CLOSED;
        connection_close(&client->connection);
    }
    bool is_last = --client->users == 0 && !client->memory.blocks;
    client_unlock(client);
    if (is_last)
        client->destroy(client);
}
