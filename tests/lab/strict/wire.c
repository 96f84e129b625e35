#include "tests/lab/strict/wire.h"

#include "tests/lab/strict/fabric.h"

#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <xxhash.h>

#define HOLD_ONE_DOORBELL_IN 4
#define HOLD_MAX (3 * MILLISECOND)
#define RECEIVE_BIT (1ULL << 63)
#define PIECES_MAX 32

/* A copy of a send request. Inline bytes follow its pieces. */
struct work {
    struct ibv_send_wr request;
    bool is_watched;
    uint64_t source_hash;
    struct ibv_sge pieces[];
};

static LIST_HEAD(, strict_pair) holding;
static pthread_cond_t holding_grew = PTHREAD_COND_INITIALIZER;

static struct work *work_of(struct ibv_send_wr *request)
{
    return CONTAINER_OF(request, struct work, request);
}

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static bool hash_source(const struct strict_pair *pair, const struct work *work, uint64_t *hash)
{
    *hash = 0;
    for (int i = 0; i < work->request.num_sge; i++) {
        const void *bytes = domain_resolve(pair->domain, &work->pieces[i]);
        if (!bytes)
            return false;
        *hash = XXH64(bytes, work->pieces[i].length, *hash);
    }
    return true;
}

static void check_source(const struct strict_pair *pair, const struct work *work)
{
    uint64_t hash;
    if (work->is_watched && hash_source(pair, work, &hash) && hash != work->source_hash)
        finding(EINVAL,
                "the source of a write changed before the adapter had read it "
                "(%u bytes at 0x%" PRIx64 ")",
                work->pieces[0].length, work->pieces[0].addr);
}

/* Nothing tells when such a write has landed, so it may pass others like it. */
static bool may_overtake(const struct ibv_send_wr *request)
{
    return request->opcode == IBV_WR_RDMA_WRITE && request->wr.rdma.rkey & KEY_RELAXED &&
           !(request->send_flags & (IBV_SEND_SIGNALED | IBV_SEND_FENCE));
}

static void reverse_relaxed_runs(struct ibv_send_wr **link)
{
    for (; *link; link = &(*link)->next) {
        struct ibv_send_wr *first = *link;
        while (may_overtake(first) && first->next && may_overtake(first->next)) {
            struct ibv_send_wr *moved = first->next;
            first->next = moved->next;
            moved->next = *link;
            *link = moved;
        }
        /* A flush completes every request, and those completions must stay in order. */
        uint64_t serial = first->wr_id;
        for (; *link != first; link = &(*link)->next)
            (*link)->wr_id = serial++;
        first->wr_id = serial;
    }
}

void wire_discard(struct strict_pair *pair)
{
    if (pair->release_time)
        LIST_REMOVE(pair, holding_link);
    pair->release_time = 0;
    while (pair->held) {
        struct work *work = work_of(pair->held);
        pair->held = work->request.next;
        free(work);
    }
}

int wire_release(struct strict_pair *pair)
{
    if (!pair->held)
        return 0;
    reverse_relaxed_runs(&pair->held);
    for (struct ibv_send_wr *request = pair->held; request; request = request->next) {
        if (pair->state != IBV_QPS_ERR)
            check_source(pair, work_of(request));
        request->wr.rdma.rkey &= ~KEY_RELAXED;
        for (int i = 0; i < request->num_sge; i++)
            request->sg_list[i].lkey &= ~KEY_RELAXED;
    }
    struct ibv_send_wr *refused;
    int failure = pair->domain->adapter->real.post_send(pair->verbs, pair->held, &refused);
    wire_discard(pair);
    return failure;
}

static void *release_in_time(void *unused)
{
    LOCKED;
    for (;;) {
        struct strict_pair *next = NULL, *pair;
        LIST_FOREACH (pair, &holding, holding_link)
            if (!next || pair->release_time < next->release_time)
                next = pair;
        if (!next) {
            pthread_cond_wait(&holding_grew, &layer_mutex);
        } else if (next->release_time > now()) {
            struct timespec until = {next->release_time / SECOND, next->release_time % SECOND};
            pthread_cond_clockwait(&holding_grew, &layer_mutex, CLOCK_MONOTONIC, &until);
        } else {
            wire_release(next);
        }
    }
    return unused;
}

static void start_releaser(void)
{
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    pthread_t thread;
    if (pthread_create(&thread, NULL, release_in_time, NULL))
        errx(EXIT_FAILURE, "strict adapter: cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
}

static void hold(struct strict_pair *pair)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_releaser);
    pair->release_time = now() + random_below(HOLD_MAX);
    LIST_INSERT_HEAD(&holding, pair, holding_link);
    pthread_cond_signal(&holding_grew);
}

static int check_pieces(const struct strict_pair *pair, const struct ibv_sge *pieces, int count,
                        uint32_t granted, bool is_inline)
{
    if ((uint32_t)count > granted)
        return finding(ENOMEM, "a request has %d pieces, and %u were granted", count, granted);
    uint64_t length = 0;
    for (int i = 0; i < count; i++) {
        /* To a ConnectX that means 2 GiB, and only its provider's check keeps it from the wire. */
        if (!pieces[i].length)
            return finding(EINVAL, "a request has a piece of no bytes");
        if (!is_inline && !domain_resolve(pair->domain, &pieces[i]))
            return EINVAL;
        length += pieces[i].length;
    }
    if (length > (is_inline ? pair->granted.max_inline_data : MESSAGE_MAX))
        return finding(ENOMEM, "%" PRIu64 " bytes are more than %s", length,
                       is_inline ? "were granted inline" : "max_msg_sz");
    return 0;
}

/* Takes an entry for the request with `id`, which becomes the entry's serial number. */
static int take_entry(struct work_queue *queue, uint64_t *id)
{
    if (queue->posted - queue->retired == queue->size)
        return finding(ENOMEM, "a %s queue of %u is full: only a polled completion frees entries",
                       queue == &queue->pair->sends ? "send" : "receive", queue->size);
    struct completion_queue *completions = queue->completions;
    if (completions->outstanding == (unsigned)completions->verbs->cqe)
        return finding(ENOMEM, "a completion queue of %u could overrun when its work is flushed",
                       completions->outstanding);
    completions->outstanding++;
    queue->ids[++queue->posted % queue->size] = *id;
    *id = queue->posted;
    return 0;
}

static struct work *copy_request(const struct strict_pair *pair, const struct ibv_send_wr *request)
{
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    struct work *work = allocate(sizeof(*work) + request->num_sge * sizeof(*work->pieces) +
                                 (is_inline ? pair->granted.max_inline_data : 0));
    work->request = *request;
    work->request.next = NULL;
    work->request.sg_list = work->pieces;
    char *bytes = (char *)&work->pieces[request->num_sge];
    for (int i = 0; i < request->num_sge; i++) {
        struct ibv_sge *piece = &work->pieces[i];
        *piece = request->sg_list[i];
        if (is_inline) {
            memcpy(bytes, (const void *)(uintptr_t)piece->addr, piece->length);
            piece->addr = (uintptr_t)bytes;
            bytes += piece->length;
        }
    }
    if (pair->release_time && !is_inline && request->opcode != IBV_WR_RDMA_READ)
        work->is_watched = hash_source(pair, work, &work->source_hash);
    return work;
}

static int accept_send(struct strict_pair *pair, const struct ibv_send_wr *request)
{
    if (pair->state < IBV_QPS_RTS)
        return finding(EINVAL, "a send is posted before the queue pair is ready to send");
    uint64_t id = request->wr_id;
    int failure = check_pieces(pair, request->sg_list, request->num_sge, pair->granted.max_send_sge,
                               request->send_flags & IBV_SEND_INLINE)
                      ?: take_entry(&pair->sends, &id);
    if (failure)
        return failure;
    struct work *work = copy_request(pair, request);
    work->request.wr_id = id;
    if (pair->signals_all)
        work->request.send_flags |= IBV_SEND_SIGNALED;
    *(pair->held ? pair->held_end : &pair->held) = &work->request;
    pair->held_end = &work->request.next;
    return 0;
}

int wire_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    LOCKED;
    struct strict_pair *pair = record_of(qp);
    if (!pair->release_time && pair->state == IBV_QPS_RTS && !random_below(HOLD_ONE_DOORBELL_IN))
        hold(pair);
    int failure = 0;
    struct ibv_send_wr *first = request;
    while (request && !(failure = accept_send(pair, request)))
        request = request->next;
    if (!pair->held)
        wire_discard(pair);
    int real_failure = pair->release_time ? 0 : wire_release(pair);
    if (failure || real_failure)
        *refused = real_failure ? first : request;
    return real_failure ?: failure;
}

static int accept_receive(struct strict_pair *pair, const struct ibv_recv_wr *request)
{
    if (pair->state == IBV_QPS_RESET)
        return finding(EINVAL, "a receive is posted before the queue pair has a port");
    struct ibv_sge pieces[PIECES_MAX];
    struct ibv_recv_wr copy = {request->wr_id, NULL, pieces, request->num_sge};
    int failure =
        check_pieces(pair, request->sg_list, request->num_sge, pair->granted.max_recv_sge, false)
            ?: take_entry(&pair->receives, &copy.wr_id);
    if (failure)
        return failure;
    copy.wr_id |= RECEIVE_BIT;
    for (int i = 0; i < request->num_sge; i++) {
        pieces[i] = request->sg_list[i];
        pieces[i].lkey &= ~KEY_RELAXED;
    }
    struct ibv_recv_wr *refused;
    return pair->domain->adapter->real.post_recv(pair->verbs, &copy, &refused);
}

int wire_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    LOCKED;
    struct strict_pair *pair = record_of(qp);
    for (; request; request = request->next) {
        int failure = accept_receive(pair, request);
        if (failure) {
            *refused = request;
            return failure;
        }
    }
    return 0;
}

static struct work_queue *queue_of(struct completion_queue *completions, const struct ibv_wc *entry)
{
    struct work_queue *queue;
    LIST_FOREACH (queue, &completions->work_queues, link) {
        const struct strict_pair *pair = queue->pair;
        if ((pair->verbs->qp_num & REAL_NUMBER_MASK) == entry->qp_num &&
            queue == (entry->wr_id & RECEIVE_BIT ? &pair->receives : &pair->sends))
            break;
    }
    return queue;
}

bool wire_retire(struct completion_queue *completions, struct ibv_wc *entry)
{
    struct work_queue *queue = queue_of(completions, entry);
    uint64_t serial = entry->wr_id & ~RECEIVE_BIT;
    if (!queue || serial <= queue->retired)
        return false;
    completions->outstanding -= serial - queue->retired;
    queue->retired = serial;
    entry->wr_id = queue->ids[serial % queue->size];
    entry->qp_num = queue->pair->verbs->qp_num;
    if (entry->status != IBV_WC_SUCCESS) {
        queue->pair->state = IBV_QPS_ERR;
        wire_release(queue->pair);
    }
    return true;
}
