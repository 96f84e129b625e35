#include "daemon/transport/tcp/pump.h"

#include "daemon/transport/content.h"
#include "daemon/transport/tcp/splice_pipe.h"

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
#include <sys/syscall.h>
#include <unistd.h>

/* The most that one step moves, which bounds the wait of the other direction and of a stop. */
#define STEP_MAX MIB
/* While small tensors are moving too, the thread takes short steps and yields its CPU after each.
 * That costs a quarter of the bandwidth, so it lasts only this many steps after the last one. */
#define YIELDING_STEP_MAX (256 * KIB)
#define YIELDING_STEPS 8
/* A lent piece this large gets a system call of its own. */
#define LARGE_PIECE (128 * KIB)
/* Pieces that are smaller than this, on average, are cheaper to copy than to lend. */
#define SMALL_PIECE (3 * KIB)
/* So that the loop and the clients get a CPU first, and small tensors do not wait for bulk. */
#define NICENESS 5

struct chunk_queue {
    struct pump_chunk ring[PUMP_DEPTH];
    uint64_t queued;
    uint64_t finished;
};

struct pump {
    struct tcp_socket *socket;
    int notify_fd;
    int wake_fd;
    pthread_t thread;
    bool has_thread;
    atomic_bool saw_small_tensor;

    /* Guards the fields below. Only the thread touches a chunk that is queued and unfinished. */
    pthread_mutex_t lock;
    struct chunk_queue queues[2];
    uint64_t awaited_out;
    bool is_asleep;
    bool has_news;
    bool is_stopping;
    bool has_failed;
    struct error failure;
};

/* Private to the thread, so it needs no lock. */
struct thread_state {
    struct pump_chunk *current[2];
    struct splice_pipe pipe;
    struct error error;
    unsigned yielding_steps;
};

static uint64_t step_size(const struct thread_state *state)
{
    return state->yielding_steps ? YIELDING_STEP_MAX : STEP_MAX;
}

struct io_vector {
    size_t count;
    uint64_t bytes;
    struct piece first;
    struct iovec items[IOV_MAX];
};

/* The next step's worth of the chunk, in which a large lent piece stands alone. */
static void list_parts(struct pump_chunk *chunk, uint64_t limit, struct io_vector *parts)
{
    uint64_t size = MIN(chunk->size, limit);
    parts->count = parts->bytes = 0;
    while (parts->bytes < size && parts->count < IOV_MAX) {
        struct piece piece =
            range_walk_at(&chunk->walk, chunk->position + parts->bytes, size - parts->bytes);
        bool stands_alone = chunk->is_lent && piece.length >= LARGE_PIECE;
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

static ssize_t send_some(struct pump *pump, struct thread_state *state, struct pump_chunk *chunk)
{
    if (state->pipe.held)
        return splice_pipe_drain(&state->pipe, pump->socket, &state->error);
    struct io_vector parts;
    list_parts(chunk, step_size(state), &parts);
    if (chunk->is_lent && parts.count == 1) {
        const struct memory *memory = parts.first.memory;
        return tcp_socket_lend(pump->socket, memory->fd, parts.first.offset, parts.bytes,
                               &state->error);
    }
    if (chunk->is_lent && parts.bytes >= parts.count * SMALL_PIECE &&
        splice_pipe_fill(&state->pipe, parts.items, parts.count))
        return splice_pipe_drain(&state->pipe, pump->socket, &state->error);
    return tcp_socket_write(pump->socket, parts.items, parts.count, &state->error);
}

static ssize_t receive_some(struct pump *pump, struct thread_state *state, struct pump_chunk *chunk)
{
    struct io_vector parts;
    list_parts(chunk, step_size(state), &parts);
    return tcp_socket_read(pump->socket, parts.items, parts.count, &state->error);
}

static ssize_t step(struct pump *pump, struct thread_state *state, enum direction direction)
{
    struct pump_chunk *chunk = state->current[direction];
    if (!chunk)
        return 0;
    ssize_t moved = direction == DIRECTION_OUT ? send_some(pump, state, chunk)
                                               : receive_some(pump, state, chunk);
    if (moved > 0) {
        chunk->position += (uint64_t)moved;
        chunk->size -= (uint64_t)moved;
    }
    return moved;
}

/* Counts the finished chunks and takes the next ones. False once the pump is stopping. */
static bool advance_queues(struct pump *pump, struct thread_state *state, bool wants_sleep)
{
    bool must_notify = false;
    pthread_mutex_lock(&pump->lock);
    for (enum direction direction = DIRECTION_OUT; direction <= DIRECTION_IN; direction++) {
        struct chunk_queue *queue = &pump->queues[direction];
        if (state->current[direction] && state->current[direction]->size == 0) {
            queue->finished++;
            must_notify |= direction == DIRECTION_IN || queue->finished <= pump->awaited_out;
        }
        state->current[direction] =
            queue->finished < queue->queued ? &queue->ring[queue->finished % PUMP_DEPTH] : NULL;
    }
    pump->is_asleep = wants_sleep;
    bool goes_on = !pump->is_stopping;
    pthread_mutex_unlock(&pump->lock);
    if (must_notify)
        eventfd_write(pump->notify_fd, 1);
    return goes_on;
}

static void wait_for_work(struct pump *pump, const struct thread_state *state)
{
    short events = (short)((state->current[DIRECTION_OUT] ? POLLOUT : 0) |
                           (state->current[DIRECTION_IN] ? POLLIN : 0));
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

static void yield_to_small_tensors(struct pump *pump, struct thread_state *state)
{
    if (atomic_exchange_explicit(&pump->saw_small_tensor, false, memory_order_relaxed))
        state->yielding_steps = YIELDING_STEPS;
    if (state->yielding_steps) {
        state->yielding_steps--;
        sched_yield();
    }
}

static void *run(void *argument)
{
    struct pump *pump = argument;
    pthread_setname_np(pthread_self(), "tensord-bulk");
    id_t self = (id_t)syscall(SYS_gettid);
    setpriority(PRIO_PROCESS, self, getpriority(PRIO_PROCESS, self) + NICENESS);

    struct thread_state state = {0};
    bool is_stuck = false;
    while (true) {
        const struct pump_chunk *was_reading = state.current[DIRECTION_IN];
        if (!advance_queues(pump, &state, is_stuck))
            break;
        if (!state.current[DIRECTION_OUT])
            splice_pipe_close(&state.pipe);
        /* TLS may already hold the start of a new chunk, which poll would not show. */
        if (is_stuck && was_reading == state.current[DIRECTION_IN])
            wait_for_work(pump, &state);
        ssize_t sent = step(pump, &state, DIRECTION_OUT);
        ssize_t received = sent < 0 ? -1 : step(pump, &state, DIRECTION_IN);
        if (received < 0) {
            give_up(pump, &state.error);
            break;
        }
        is_stuck = sent == 0 && received == 0;
        if (!is_stuck)
            yield_to_small_tensors(pump, &state);
    }
    splice_pipe_close(&state.pipe);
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

/* Returns 0 or an errno. The thread takes no signal, so sendfile's SIGPIPE does no harm. */
static int start_thread(struct pump *pump)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&pump->thread, NULL, run, pump);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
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

void pump_queue(struct pump *pump, enum direction direction, const struct pump_chunk *chunk)
{
    struct chunk_queue *queue = &pump->queues[direction];
    pthread_mutex_lock(&pump->lock);
    AUDIT(queue->queued - queue->finished < PUMP_DEPTH && chunk->size > 0);
    pump->has_news |= queue->queued == queue->finished;
    queue->ring[queue->queued++ % PUMP_DEPTH] = *chunk;
    pthread_mutex_unlock(&pump->lock);
}

void pump_be_gentle(struct pump *pump)
{
    atomic_store_explicit(&pump->saw_small_tensor, true, memory_order_relaxed);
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
        .finished = {pump->queues[DIRECTION_OUT].finished, pump->queues[DIRECTION_IN].finished},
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
