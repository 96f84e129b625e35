#include "daemon/transport/tcp/pump.h"

#include "daemon/transport/content.h"
#include "daemon/transport/tcp/conduit.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* The most that one step moves, which bounds the wait of the other direction and of a stop. */
#define STEP_MAX MIB
/* While small tensors are moving too, it takes short steps and offers its CPU after each. That
 * costs a quarter of the bandwidth, so it ends soon after they do. */
#define GENTLE_STEP (256 * KIB)
#define GENTLE_STEPS 8
/* A lent piece this large gets a system call of its own. */
#define LARGE_PIECE (128 * KIB)
/* Pieces that are smaller than this, on average, are cheaper to copy than to lend. */
#define SMALL_PIECE (3 * KIB)
/* So that the loop and the clients get a CPU first, and small tensors do not wait for bulk. */
#define NICENESS 5

struct flow {
    struct stretch ring[PUMP_DEPTH];
    uint64_t queued;
    uint64_t finished;
};

struct pump {
    struct tcp_socket *socket;
    int notify_fd;
    int wake_fd;
    pthread_t thread;
    bool has_thread;
    atomic_bool has_company;

    /* Over everything below. A stretch that is queued and unfinished is the thread's own. */
    pthread_mutex_t lock;
    struct flow flows[2];
    uint64_t awaited_out;
    bool is_asleep;
    bool has_news;
    bool is_stopping;
    bool has_failed;
    struct error failure;
};

/* What the thread knows without the lock. */
struct shift {
    struct stretch *current[2];
    struct conduit conduit;
    struct error error;
    unsigned gentle_steps;
};

static uint64_t step_size(const struct shift *shift)
{
    return shift->gentle_steps ? GENTLE_STEP : STEP_MAX;
}

struct parts {
    size_t count;
    uint64_t bytes;
    struct piece first;
    struct iovec items[IOV_MAX];
};

/* The next step's worth of the stretch, in which a large lent piece stands alone. */
static void list_parts(struct stretch *stretch, uint64_t limit, struct parts *parts)
{
    uint64_t size = MIN(stretch->size, limit);
    parts->count = parts->bytes = 0;
    while (parts->bytes < size && parts->count < IOV_MAX) {
        struct piece piece =
            range_walk_at(&stretch->walk, stretch->position + parts->bytes, size - parts->bytes);
        bool stands_alone = stretch->is_lent && piece.length >= LARGE_PIECE;
        if (parts->count == 0)
            parts->first = piece;
        else if (stands_alone)
            return;
        parts->items[parts->count++] = (struct iovec){piece_data(piece), piece.length};
        parts->bytes += piece.length;
        if (stands_alone)
            return;
    }
}

static ssize_t send_some(struct pump *pump, struct shift *shift, struct stretch *stretch)
{
    if (shift->conduit.held)
        return conduit_drain(&shift->conduit, pump->socket, &shift->error);
    struct parts parts;
    list_parts(stretch, step_size(shift), &parts);
    if (stretch->is_lent && parts.count == 1) {
        const struct memory *memory = parts.first.memory;
        return tcp_socket_lend(pump->socket, memory->fd, parts.first.offset, parts.bytes,
                               &shift->error);
    }
    if (stretch->is_lent && parts.bytes >= parts.count * SMALL_PIECE &&
        conduit_fill(&shift->conduit, parts.items, parts.count))
        return conduit_drain(&shift->conduit, pump->socket, &shift->error);
    return tcp_socket_write(pump->socket, parts.items, parts.count, &shift->error);
}

static ssize_t receive_some(struct pump *pump, struct shift *shift, struct stretch *stretch)
{
    struct parts parts;
    list_parts(stretch, step_size(shift), &parts);
    return tcp_socket_read(pump->socket, parts.items, parts.count, &shift->error);
}

static ssize_t step(struct pump *pump, struct shift *shift, enum direction direction)
{
    struct stretch *stretch = shift->current[direction];
    if (!stretch)
        return 0;
    ssize_t moved = direction == DIRECTION_OUT ? send_some(pump, shift, stretch)
                                               : receive_some(pump, shift, stretch);
    if (moved > 0) {
        stretch->position += (uint64_t)moved;
        stretch->size -= (uint64_t)moved;
    }
    return moved;
}

/* Hands in what is finished and takes what is next. False once the pump is stopping. */
static bool take_stock(struct pump *pump, struct shift *shift, bool wants_sleep)
{
    bool must_notify = false;
    pthread_mutex_lock(&pump->lock);
    for (enum direction direction = DIRECTION_OUT; direction <= DIRECTION_IN; direction++) {
        struct flow *flow = &pump->flows[direction];
        if (shift->current[direction] && shift->current[direction]->size == 0) {
            flow->finished++;
            must_notify |= direction == DIRECTION_IN || flow->finished <= pump->awaited_out;
        }
        shift->current[direction] =
            flow->finished < flow->queued ? &flow->ring[flow->finished % PUMP_DEPTH] : NULL;
    }
    pump->is_asleep = wants_sleep;
    bool goes_on = !pump->is_stopping;
    pthread_mutex_unlock(&pump->lock);
    if (must_notify)
        eventfd_write(pump->notify_fd, 1);
    return goes_on;
}

static void wait_for_work(struct pump *pump, const struct shift *shift)
{
    short events = (short)((shift->current[DIRECTION_OUT] ? POLLOUT : 0) |
                           (shift->current[DIRECTION_IN] ? POLLIN : 0));
    struct pollfd watched[] = {
        {.fd = pump->wake_fd, .events = POLLIN},
        {.fd = events ? pump->socket->fd : -1, .events = events},
    };
    if (poll(watched, ARRAY_SIZE(watched), -1) > 0 && watched[0].revents)
        eventfd_read(pump->wake_fd, &(eventfd_t){0});
}

static void give_up(struct pump *pump, const struct error *error)
{
    pthread_mutex_lock(&pump->lock);
    pump->has_failed = true;
    pump->failure = *error;
    pthread_mutex_unlock(&pump->lock);
    eventfd_write(pump->notify_fd, 1);
}

static void make_way(struct pump *pump, struct shift *shift)
{
    if (atomic_exchange_explicit(&pump->has_company, false, memory_order_relaxed))
        shift->gentle_steps = GENTLE_STEPS;
    if (shift->gentle_steps) {
        shift->gentle_steps--;
        sched_yield();
    }
}

static void *run(void *argument)
{
    struct pump *pump = argument;
    pthread_setname_np(pthread_self(), "tensord-bulk");
    id_t self = (id_t)gettid();
    setpriority(PRIO_PROCESS, self, getpriority(PRIO_PROCESS, self) + NICENESS);

    struct shift shift = {0};
    bool is_stuck = false;
    while (true) {
        const struct stretch *was_reading = shift.current[DIRECTION_IN];
        if (!take_stock(pump, &shift, is_stuck))
            break;
        if (!shift.current[DIRECTION_OUT])
            conduit_close(&shift.conduit);
        /* TLS may already hold the start of a new chunk, which poll would not show. */
        if (is_stuck && was_reading == shift.current[DIRECTION_IN])
            wait_for_work(pump, &shift);
        ssize_t sent = step(pump, &shift, DIRECTION_OUT);
        ssize_t received = sent < 0 ? -1 : step(pump, &shift, DIRECTION_IN);
        if (received < 0) {
            give_up(pump, &shift.error);
            break;
        }
        is_stuck = sent == 0 && received == 0;
        if (!is_stuck)
            make_way(pump, &shift);
    }
    conduit_close(&shift.conduit);
    return NULL;
}

struct pump *pump_new(int notify_fd)
{
    struct pump *pump = calloc(1, sizeof(*pump));
    if (pump) {
        pump->notify_fd = notify_fd;
        pump->wake_fd = -1;
        pthread_mutex_init(&pump->lock, NULL);
    }
    return pump;
}

/* Returns 0 or an errno. The thread takes no signal, which also stills sendfile's SIGPIPE. */
static int start_thread(struct pump *pump)
{
    pthread_attr_t attributes;
    sigset_t all;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    int failure = pthread_attr_setsigmask_np(&attributes, &all);
    if (!failure)
        failure = pthread_create(&pump->thread, &attributes, run, pump);
    pthread_attr_destroy(&attributes);
    return failure;
}

bool pump_start(struct pump *pump, struct tcp_socket *socket, struct error *error)
{
    pump->socket = socket;
    /* What is unsent at a reset is of no use, and would keep lent pages pinned. */
    setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
               sizeof(struct linger));
    pump->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int failure = pump->wake_fd < 0 ? errno : start_thread(pump);
    pump->has_thread = failure == 0;
    return pump->has_thread || error_set_errno(error, failure, "cannot start a bulk lane");
}

bool pump_has_socket(const struct pump *pump)
{
    return pump->socket != NULL;
}

void pump_queue(struct pump *pump, enum direction direction, const struct stretch *stretch)
{
    struct flow *flow = &pump->flows[direction];
    pthread_mutex_lock(&pump->lock);
    AUDIT(flow->queued - flow->finished < PUMP_DEPTH && stretch->size > 0);
    pump->has_news |= flow->queued == flow->finished;
    flow->ring[flow->queued++ % PUMP_DEPTH] = *stretch;
    pthread_mutex_unlock(&pump->lock);
}

void pump_be_gentle(struct pump *pump)
{
    atomic_store_explicit(&pump->has_company, true, memory_order_relaxed);
}

void pump_wake(struct pump *pump)
{
    pthread_mutex_lock(&pump->lock);
    bool must_wake = pump->has_news && pump->is_asleep;
    pump->has_news = false;
    pthread_mutex_unlock(&pump->lock);
    if (must_wake)
        eventfd_write(pump->wake_fd, 1);
}

bool pump_poll(struct pump *pump, uint64_t awaited_out, struct pump_progress *progress,
               struct error *error)
{
    pthread_mutex_lock(&pump->lock);
    pump->awaited_out = awaited_out;
    *progress = (struct pump_progress){
        .finished = {pump->flows[DIRECTION_OUT].finished, pump->flows[DIRECTION_IN].finished},
    };
    bool has_failed = pump->has_failed;
    if (has_failed)
        *error = pump->failure;
    pthread_mutex_unlock(&pump->lock);
    return !has_failed;
}

void pump_stop(struct pump *pump)
{
    pthread_mutex_lock(&pump->lock);
    pump->is_stopping = true;
    pthread_mutex_unlock(&pump->lock);
    if (pump->has_thread)
        eventfd_write(pump->wake_fd, 1);
}

void pump_free(struct pump *pump)
{
    if (pump->has_thread)
        pthread_join(pump->thread, NULL);
    if (pump->wake_fd >= 0)
        close(pump->wake_fd);
    tcp_socket_free(pump->socket);
    pthread_mutex_destroy(&pump->lock);
    free(pump);
}
