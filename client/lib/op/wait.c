#include "client/lib/op/wait.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define FIRST_AWAITING_AFTER (100 * MILLISECOND)
#define AWAITING_INTERVAL (500 * MILLISECOND)

static struct timespec *time_until(int64_t deadline, struct timespec *storage)
{
    if (deadline == TENSORD_FOREVER)
        return NULL;
    int64_t left = MAX(deadline - monotonic_now(), 0);
    *storage = (struct timespec){left / SECOND, left % SECOND};
    return storage;
}

static bool follow(tensord_client *client, struct wait *wait, int64_t deadline)
{
    struct timespec limit = {.tv_sec = DURATION_MAX / SECOND};
    time_until(deadline, &limit);
    wait->is_woken = 0;
    TAILQ_INSERT_TAIL(&client->followers, wait, links);
    client_unlock(client);
    /* Without a timeout, SA_RESTART would hide the signal. */
    bool interrupted =
        syscall(SYS_futex, &wait->is_woken, FUTEX_WAIT_PRIVATE, 0, &limit) < 0 && errno == EINTR;
    client_relock(client);
    TAILQ_REMOVE(&client->followers, wait, links);
    return !interrupted;
}

static bool lead(tensord_client *client, struct wait *wait, int64_t deadline)
{
    struct connection *connection = &client->connection;
    struct dying_daemon *dying = STAILQ_FIRST(&connection->dying);
    enum {
        SOCKET,
        WAKE,
        DYING,
        DAEMON
    };
    struct pollfd fds[] = {
        [SOCKET] = {connection->socket, POLLIN | (connection->is_blocked ? POLLOUT : 0), 0},
        [WAKE] = {client->wake_fd, POLLIN, 0},
        [DYING] = {dying ? dying->pidfd : -1, POLLIN, 0},
        [DAEMON] = {connection->pidfd, POLLIN, 0},
    };
    struct timespec storage;
    client->leader_until = MIN(deadline, client_next_timer(client));
    const struct timespec *limit = time_until(client->leader_until, &storage);

    wait->is_woken = 0;
    client->leader = wait;
    client->leader_is_stale = false;
    client_unlock(client);
    bool interrupted = ppoll(fds, ARRAY_SIZE(fds), limit, NULL) < 0 && errno == EINTR;
    client_relock(client);
    client->leader = NULL;

    eventfd_t count;
    if (wait->is_woken)
        eventfd_read(client->wake_fd, &count);
    if (fds[DYING].revents || fds[DAEMON].revents)
        connection_check_processes(connection);
    if (fds[SOCKET].revents & ~POLLOUT)
        connection_read(connection);
    return !interrupted;
}

bool client_sleep(tensord_client *client, struct wait *wait, int64_t deadline)
{
    return (client->leader || wait->never_leads ? follow : lead)(client, wait, deadline);
}

static void run_timers(tensord_client *client)
{
    struct loop_descriptors *loop = &client->loop;
    int64_t next = MIN(client_next_timer(client), loop->timer_expiry);
    int64_t now = next == TENSORD_FOREVER ? 0 : monotonic_now();
    if (next > now && SLIST_EMPTY(&client->memory.mappings.in_children))
        return;
    if (loop->timer_expiry <= now) {
        loop->timer_expiry = TENSORD_FOREVER;
        timerfd_settime(loop->timer, 0, &(struct itimerspec){0}, NULL);
    }
    /* First, in case it was this process that slept, and not the daemon. */
    connection_read(&client->connection);
    if (!STAILQ_EMPTY(&client->connection.dying))
        connection_check_processes(&client->connection);
    for (struct ordered_node *first;
         (first = ordered_first(&client->timers)) && first->major <= now;) {
        tensord_op *op = op_ref(CONTAINER_OF(first, tensord_op, timer));
        op_task *on_timer = op->on_timer;
        op_clear_timer(op);
        on_timer(op);
        op_unref(op);
    }
    memory_tidy(&client->memory);
}

void client_work(tensord_client *client, const struct wait *wait)
{
    run_timers(client);
    for (tensord_op *op; (op = client_task_for(client, wait));)
        op_run_task(op);
    connection_flush(&client->connection);
}

static void look(tensord_client *client)
{
    struct connection *connection = &client->connection;
    /* An event loop also wakes for the end of the daemon's process. */
    if ((!connection_read(connection) && client->loop.epoll >= 0) ||
        !STAILQ_EMPTY(&connection->dying))
        connection_check_processes(connection);
}

static const tensord_op *first_asked_receive(const tensord_op *op)
{
    while (op && op_is_flow(op)) {
        const tensord_op *child;
        TAILQ_FOREACH (child, &op->children, siblings)
            if (child->state == OP_ASKED && child->type->is_receive)
                break;
        op = child;
    }
    return op && op->state == OP_ASKED && op->type->is_receive ? op : NULL;
}

/* A receive that was only asked for early holds nobody up, so the daemon can find a deadlock only
 * if it hears which one a thread is blocked on. Returns when to tell it next. */
static int64_t tell_awaiting(tensord_client *client, tensord_op *op, int64_t time)
{
    struct connection *connection = &client->connection;
    if (!op || !op->type->is_receive || !(connection->features & LOCAL_FEATURE_INSIGHT))
        return TENSORD_FOREVER;
    if (!op->tells_awaiting_at)
        op->tells_awaiting_at = time + FIRST_AWAITING_AFTER;
    if (time < op->tells_awaiting_at)
        return op->tells_awaiting_at;
    const tensord_op *receive = first_asked_receive(op);
    if (receive && connection_is(connection, op_epoch(receive)) && !connection->is_blocked) {
        Pb__Awaiting awaiting = PB__AWAITING__INIT;
        awaiting.target = op_id(receive);
        Pb__Request request = REQUEST(AWAITING, .awaiting = &awaiting);
        connection_tell(connection, &request, -1);
    }
    return op->tells_awaiting_at = time + AWAITING_INTERVAL;
}

static tensord_wait_result run(tensord_client *client, struct wait *wait, int64_t timeout)
{
    int64_t deadline = timeout >= DURATION_MAX ? TENSORD_FOREVER : monotonic_now() + timeout;
    bool has_looked = false;
    for (bool interrupted = false;; has_looked = true) {
        client_work(client, wait);
        if (wait->is_over(client, wait))
            return TENSORD_READY;
        if (interrupted && wait->is_interruptible)
            return TENSORD_INTERRUPTED;
        int64_t time = monotonic_now();
        if (deadline > time) {
            int64_t next_word = tell_awaiting(client, wait->op, time);
            interrupted = !client_sleep(client, wait, MIN(deadline, next_word));
        } else if (has_looked) {
            return TENSORD_TIMED_OUT;
        } else {
            look(client);
        }
    }
}

tensord_wait_result client_wait(tensord_client *client, struct wait *wait, int64_t timeout)
{
    bool claims_tasks = wait->op && !wait->skips_tasks;
    if (claims_tasks)
        wait->op->waiters++;
    tensord_wait_result result = run(client, wait, MAX(timeout, 0));
    if (claims_tasks)
        wait->op->waiters--;
    return result;
}

/* The daemon holds back its answer to a batched publish until it has more to say. */
static void ask_for_answer(tensord_op *op)
{
    struct connection *connection = &op->client->connection;
    if (op->flags & TENSORD_MORE && op->hold == HOLD_UNTIL_RELEASE && op->state == OP_ASKED &&
        connection_is(connection, op_epoch(op))) {
        op->flags &= ~(uint64_t)TENSORD_MORE;
        connection_finish(connection, 0, &(struct op_outcome){0});
    }
}

tensord_wait_result client_wait_in_call(struct wait *wait, int64_t timeout)
{
    tensord_client *client = wait->op->client;
    if (!client_lock(client))
        return TENSORD_READY;
    wait->is_interruptible = true;
    wait->skips_tasks = client->thread && timeout <= 0;
    ask_for_answer(wait->op);
    tensord_wait_result result =
        wait->is_over(client, wait) ? TENSORD_READY : client_wait(client, wait, timeout);
    client_leave(client);
    return result;
}

bool wait_op_has_ended(const tensord_client *client, const struct wait *wait)
{
    (void)client;
    return op_has_ended(wait->op);
}

tensord_wait_result tensord_wait(tensord_op *op, int64_t timeout)
{
    return client_wait_in_call(&(struct wait){.is_over = wait_op_has_ended, .op = op}, timeout);
}

static bool is_released(const tensord_client *client, const struct wait *wait)
{
    return wait_op_has_ended(client, wait) &&
           (wait->op->release || !(wait->op->flags & TENSORD_LEND));
}

tensord_wait_result tensord_wait_released(tensord_op *op, int64_t timeout)
{
    return client_wait_in_call(&(struct wait){.is_over = is_released, .op = op}, timeout);
}

static bool is_idle(const tensord_client *client, const struct wait *wait)
{
    (void)client;
    return !wait->op->is_busy;
}

void op_wait_until_idle(tensord_op *op)
{
    if (op->is_busy)
        client_wait(op->client, &(struct wait){.is_over = is_idle, .op = op, .skips_tasks = true},
                    TENSORD_FOREVER);
}

static bool is_sent(const tensord_client *client, const struct wait *wait)
{
    (void)wait;
    return !frames_unsent(&client->connection.frames);
}

void client_send(tensord_client *client)
{
    struct connection *connection = &client->connection;
    connection_flush(connection);
    /* An event loop sends the rest when its descriptor says that there is room. */
    if (!connection->is_blocked || client->loop.epoll >= 0 || connection_is_frozen(connection))
        return;
    connection_probe(connection);
    client_wait(client, &(struct wait){.is_over = is_sent, .skips_tasks = client->thread},
                CONNECTION_PATIENCE);
}

void tensord_flush(tensord_client *client)
{
    if (!client_lock(client))
        return;
    client_send(client);
    client_leave(client);
}
