#include "tests/lab/strict/completions.h"

#include "tests/lab/strict/memory.h"
#include "tests/lab/strict/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <unistd.h>

#define RXE_COMPLETIONS_MAX 32767
/* How long a destroy waits for another thread to acknowledge events. libibverbs waits for ever. */
#define ACKNOWLEDGE_MILLISECONDS 10000

/* The program's descriptor is an epoll set of Soft-RoCE's channel and `due_fd`. */
struct channel {
    struct ibv_comp_channel shown;
    struct ibv_comp_channel *real;
    int due_fd; /* an eventfd that counts `due` */
    TAILQ_HEAD(, completion_queue) due;
};

static struct channel *channel_of(struct ibv_comp_channel *shown)
{
    return shown ? CONTAINER_OF(shown, struct channel, shown) : NULL;
}

static bool watch(const struct channel *channel, int fd)
{
    struct epoll_event readable = {.events = EPOLLIN};
    return epoll_ctl(channel->shown.fd, EPOLL_CTL_ADD, fd, &readable) == 0;
}

static int free_channel(struct channel *channel)
{
    int failure = REAL(ibv_destroy_comp_channel)(channel->real);
    close(channel->shown.fd);
    close(channel->due_fd);
    free(channel);
    return failure;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *real = REAL(ibv_create_comp_channel)(context);
    if (!real)
        return NULL;
    struct channel *channel = allocate(sizeof(*channel));
    *channel = (struct channel){
        .shown = {.context = context, .fd = epoll_create1(EPOLL_CLOEXEC)},
        .real = real,
        .due_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE),
    };
    TAILQ_INIT(&channel->due);
    if (!watch(channel, real->fd) || !watch(channel, channel->due_fd) ||
        fcntl(real->fd, F_SETFL, O_NONBLOCK) < 0) {
        free_channel(channel);
        errno = EMFILE;
        return NULL;
    }
    LOCKED;
    struct adapter *adapter = record_of(context);
    adapter->children++;
    return &channel->shown;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    LOCKED;
    if (channel->refcnt)
        return finding(EBUSY, "a completion channel is destroyed before its queues");
    struct adapter *adapter = record_of(channel->context);
    adapter->children--;
    return free_channel(channel_of(channel));
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    struct adapter *adapter = adapter_of(context);
    const struct profile *profile = adapter->profile;
    if (cqe < 1 || cqe > profile->max_cqe || comp_vector < 0 || comp_vector >= profile->vectors) {
        errno = EINVAL;
        return NULL;
    }
    await_firmware();
    size_t entries = next_power_of_two(cqe + 1);
    struct ibv_mr *charge = NULL;
    if (!ballast_charge(adapter, entries * profile->completion_bytes, &charge))
        return NULL;
    struct ibv_cq *verbs =
        REAL(ibv_create_cq)(context, MIN(entries - 1, RXE_COMPLETIONS_MAX), cq_context,
                            channel ? channel_of(channel)->real : NULL, 0);
    if (!verbs) {
        ballast_refund(charge);
        return NULL;
    }
    verbs->cqe = (int)entries - 1;

    struct completion_queue *queue = allocate(sizeof(*queue));
    *queue = (struct completion_queue){
        .verbs = verbs, .adapter = adapter, .channel = channel_of(channel), .charge = charge};
    LOCKED;
    record_add(queue);
    adapter->children++;
    if (channel)
        channel->refcnt++;
    return verbs;
}

static void raise_event(struct completion_queue *queue)
{
    if (!queue->channel || queue->event_due)
        return;
    queue->event_due = true;
    TAILQ_INSERT_TAIL(&queue->channel->due, queue, due_link);
    eventfd_write(queue->channel->due_fd, 1);
}

static void take_event(struct completion_queue *queue)
{
    eventfd_t one;
    eventfd_read(queue->channel->due_fd, &one);
    TAILQ_REMOVE(&queue->channel->due, queue, due_link);
    queue->event_due = false;
}

/* Returns EAGAIN while events are not acknowledged. */
static int try_destroy(struct ibv_cq *cq, int *result)
{
    LOCKED;
    struct completion_queue *queue = record_of(cq);
    if (!LIST_EMPTY(&queue->work_queues))
        return *result = finding(EBUSY, "a completion queue is destroyed before its queue pairs");
    if (queue->unacknowledged)
        return EAGAIN;
    if (queue->event_due)
        take_event(queue);
    if (queue->channel)
        queue->channel->shown.refcnt--;
    queue->adapter->children--;
    ballast_refund(queue->charge);
    record_remove(queue);
    free(queue);
    /* Still under the lock, so that no other thread reads an event of this queue's meanwhile. */
    *result = REAL(ibv_destroy_cq)(cq);
    return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    await_firmware();
    for (int waited = 0; waited < ACKNOWLEDGE_MILLISECONDS; waited++) {
        int result;
        if (try_destroy(cq, &result) != EAGAIN)
            return result;
        sleep_for(MILLISECOND);
    }
    return finding(EBUSY, "a completion queue is destroyed with events not acknowledged");
}

static struct completion_queue *next_event(struct channel *channel)
{
    LOCKED;
    struct completion_queue *queue = TAILQ_FIRST(&channel->due);
    if (queue) {
        take_event(queue);
    } else {
        struct ibv_cq *verbs;
        void *context;
        if (REAL(ibv_get_cq_event)(channel->real, &verbs, &context) < 0)
            return NULL;
        REAL(ibv_ack_cq_events)(verbs, 1);
        queue = record_of(verbs);
    }
    queue->unacknowledged++;
    return queue;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    struct completion_queue *queue;
    while (!(queue = next_event(channel_of(channel))))
        if (errno != EAGAIN || fcntl(channel->fd, F_GETFL) & O_NONBLOCK ||
            poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, -1) < 0)
            return -1;
    *cq = queue->verbs;
    *cq_context = queue->verbs->cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int nevents)
{
    LOCKED;
    struct completion_queue *queue = record_of(cq);
    if (nevents > queue->unacknowledged)
        finding(EINVAL, "more completion events are acknowledged than were read");
    queue->unacknowledged -= MIN(nevents, queue->unacknowledged);
}

static bool has_unread(struct completion_queue *queue)
{
    if (!queue->has_peeked)
        queue->has_peeked = queue->adapter->real.poll_cq(queue->verbs, 1, &queue->peeked) > 0;
    return queue->has_peeked;
}

/* An adapter is told how far the queue was read, and fires at once if there is more. Soft-RoCE
 * waits for the next entry. */
static int arm(struct completion_queue *queue)
{
    if (queue->solicited_only || !has_unread(queue)) {
        int failure = queue->adapter->real.req_notify_cq(queue->verbs, queue->solicited_only);
        if (failure || queue->solicited_only || !has_unread(queue))
            return failure;
    }
    raise_event(queue);
    return 0;
}

int completions_arm(struct ibv_cq *cq, int solicited_only)
{
    LOCKED;
    struct completion_queue *queue = record_of(cq);
    queue->solicited_only = solicited_only;
    queue->arms_in_next_poll = queue->adapter->profile->defers_arming;
    if (queue->arms_in_next_poll && queue->was_armed)
        return 0;
    queue->was_armed = true;
    return arm(queue);
}

/* Only these four fields of a failed completion mean anything (ibv_poll_cq(3)). */
static void scramble(struct ibv_wc *entry)
{
    *entry = (struct ibv_wc){
        .wr_id = entry->wr_id,
        .status = entry->status,
        .vendor_err = entry->vendor_err,
        .qp_num = entry->qp_num,
        .opcode = random_below(2) ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RDMA_WRITE,
        .byte_len = random_below(RAND_MAX),
        .imm_data = random_below(RAND_MAX),
        .wc_flags = random_below(RAND_MAX),
    };
}

int completions_poll(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
    LOCKED;
    struct completion_queue *queue = record_of(cq);
    int count = 0;
    while (count < room && has_unread(queue)) {
        queue->has_peeked = false;
        struct ibv_wc entry = queue->peeked;
        if (!wire_retire(queue, &entry))
            continue;
        if (entry.status != IBV_WC_SUCCESS)
            scramble(&entry);
        entries[count++] = entry;
    }
    if (queue->arms_in_next_poll) {
        queue->arms_in_next_poll = false;
        arm(queue);
    }
    return count;
}
