/* Posting, polling and events. */
#include "tests/bench/costless/objects.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>

static struct costless_channel *channel_of(const struct costless_queue *queue)
{
    return (struct costless_channel *)queue->verbs.channel;
}

static void complete(struct ibv_cq *cq, const struct ibv_wc *entry)
{
    struct costless_queue *queue = (struct costless_queue *)cq;
    queue->entries[queue->pushed++ & queue->mask] = *entry;
    if (!queue->is_armed || queue->is_due)
        return;
    queue->is_armed = false;
    queue->is_due = true;
    TAILQ_INSERT_TAIL(&channel_of(queue)->due, queue, link);
    eventfd_write(cq->channel->fd, 1);
}

static uint8_t *address_in(const struct costless_registration *registration, uint64_t address)
{
    return (uint8_t *)registration->verbs.addr + (address - registration->iova);
}

static enum ibv_wc_status deliver(const struct ibv_send_wr *request, struct costless_pair *peer)
{
    if (!peer || (peer->verbs.state != IBV_QPS_RTR && peer->verbs.state != IBV_QPS_RTS))
        return IBV_WC_RETRY_EXC_ERR;
    const struct costless_registration *target =
        costless_objects[request->wr.rdma.rkey % OBJECTS_MAX];
    if (!target || target->verbs.pd != peer->verbs.pd)
        return IBV_WC_REM_ACCESS_ERR;
    uint32_t length = 0;
    for (int i = 0; i < request->num_sge; i++) {
        const struct ibv_sge *piece = &request->sg_list[i];
        if (target->is_written)
            memcpy(address_in(target, request->wr.rdma.remote_addr) + length,
                   request->send_flags & IBV_SEND_INLINE
                       ? (const uint8_t *)(uintptr_t)piece->addr
                       : address_in(costless_objects[piece->lkey], piece->addr),
                   piece->length);
        length += piece->length;
    }
    if (request->opcode != IBV_WR_RDMA_WRITE_WITH_IMM)
        return IBV_WC_SUCCESS;
    if (peer->receives_used == peer->receives_posted)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    complete(peer->verbs.recv_cq,
             &(struct ibv_wc){.wr_id = peer->receive_ids[peer->receives_used++ & peer->mask],
                              .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                              .byte_len = length,
                              .imm_data = request->imm_data,
                              .qp_num = peer->verbs.qp_num,
                              .wc_flags = IBV_WC_WITH_IMM});
    return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    (void)refused;
    pthread_mutex_lock(&costless_lock);
    struct costless_pair *peer = costless_objects[((struct costless_pair *)qp)->peer];
    for (; request; request = request->next) {
        enum ibv_wc_status status = deliver(request, peer);
        if (status != IBV_WC_SUCCESS || request->send_flags & IBV_SEND_SIGNALED)
            complete(qp->send_cq, &(struct ibv_wc){.wr_id = request->wr_id,
                                                   .status = status,
                                                   .opcode = IBV_WC_RDMA_WRITE,
                                                   .qp_num = qp->qp_num});
    }
    pthread_mutex_unlock(&costless_lock);
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    (void)refused;
    struct costless_pair *pair = (struct costless_pair *)qp;
    for (; request; request = request->next)
        pair->receive_ids[pair->receives_posted++ & pair->mask] = request->wr_id;
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries)
{
    struct costless_queue *queue = (struct costless_queue *)cq;
    int count = 0;
    while (count < room && queue->polled != queue->pushed)
        entries[count++] = queue->entries[queue->polled++ & queue->mask];
    return count;
}

static int arm(struct ibv_cq *cq, int solicited_only)
{
    (void)solicited_only;
    ((struct costless_queue *)cq)->is_armed = cq->channel != NULL;
    return 0;
}

const struct ibv_context_ops costless_traffic = {
    .post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq, .req_notify_cq = arm};

void costless_take_event(struct costless_queue *queue)
{
    eventfd_t one;
    eventfd_read(queue->verbs.channel->fd, &one);
    TAILQ_REMOVE(&channel_of(queue)->due, queue, link);
    queue->is_due = false;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    pthread_mutex_lock(&costless_lock);
    struct costless_queue *queue = TAILQ_FIRST(&((struct costless_channel *)channel)->due);
    if (queue) {
        costless_take_event(queue);
        *cq = &queue->verbs;
        *cq_context = queue->verbs.cq_context;
    }
    pthread_mutex_unlock(&costless_lock);
    errno = EAGAIN;
    return queue ? 0 : -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
    (void)cq, (void)nevents;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    (void)context, (void)event;
    errno = EAGAIN;
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    (void)event;
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
    (void)event;
    return "an event";
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    (void)status;
    return "refused by a costless adapter";
}
