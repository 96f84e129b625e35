#include "common/wire.h"
#include "daemon/transport/verbs/lane.h"

#include <event2/event.h>
#include <stdlib.h>

#define POLL_BATCH 32
#define RECEIVE_CHAIN 64U

void lane_post_receives(struct lane *lane)
{
    /* A write with an immediate uses up a receive, but puts nothing in it. */
    struct ibv_recv_wr chain[RECEIVE_CHAIN];
    while (lane->receives_posted < lane->pair.local.receives) {
        uint32_t count = MIN(lane->pair.local.receives - lane->receives_posted, RECEIVE_CHAIN);
        for (uint32_t i = 0; i < count; i++)
            chain[i] = (struct ibv_recv_wr){.wr_id = LANE_RECEIVE_ID,
                                            .next = i + 1 < count ? &chain[i + 1] : NULL};
        struct ibv_recv_wr *refused;
        int failure = ibv_post_recv(lane->pair.verbs, chain, &refused);
        if (failure) {
            lane_fail(lane, "cannot post a receive: %s", strerror(abs(failure)));
            return;
        }
        lane->receives_posted += count;
    }
}

static void on_probe(struct lane *lane, uint32_t size)
{
    if (size != LANE_PROBE_PACKETS * lane->pair.mtu) {
        lane_fail(lane, "the peer's probe has %u bytes", size);
        return;
    }
    lane->state = LANE_READY;
    lane_post_receives(lane);
    if (lane_is_live(lane))
        lane->events->probed(lane->owner, lane);
}

static void on_ack(struct lane *lane)
{
    lane->checks_without_ack = 0;
    /* Post receives before the credit is used, since using it can bring the next ACK. */
    lane_post_receives(lane);
    if (!credits_return(&lane->credits))
        lane_fail(lane, "the peer sent an ACK for nothing");
}

/* Call it after the handler, because the ACK lets the peer overwrite what the handler reads. */
static void count_write(struct lane *lane, uint32_t slots)
{
    lane->ledger->received++;
    if (!lane_is_live(lane) || !batch_add(&lane->unacknowledged, lane->pair.local.receives, slots))
        return;
    lane->unacknowledged = (struct batch){0};
    lane_post_receives(lane);
    lane->acks_owed++;
}

static void on_messages(struct lane *lane, uint32_t size)
{
    size_t slot_size = lane_slot_size(lane);
    size_t offset = lane->next_slot_in * slot_size;
    if (!size || size > RING_SLOTS * slot_size - offset) {
        lane_fail(lane, "the peer wrote %u bytes of messages outside the ring", size);
        return;
    }
    uint32_t slots = (uint32_t)howmany(size, slot_size);
    lane->next_slot_in = (lane->next_slot_in + slots) % RING_SLOTS;
    lane->events->messages(lane->owner, (struct bytes){lane_area(lane)->ring + offset, size});
    count_write(lane, slots);
}

static void on_content(struct lane *lane, uint32_t index, uint32_t size)
{
    uint32_t *tally = &lane_area(lane)->tallies[lane->ledger->received % (LANE_RECEIVES_MAX + 1)];
    uint64_t bytes = (uint64_t)*tally + size;
    *tally = 0;
    lane->ledger->received_bytes += bytes;
    lane->events->content(lane->owner, index, bytes);
    count_write(lane, 0);
}

static void on_receive(struct lane *lane, const struct ibv_wc *completion)
{
    AUDIT(lane->receives_posted > 0);
    lane->receives_posted--;
    if (completion->opcode != IBV_WC_RECV_RDMA_WITH_IMM)
        lane_fail(lane, "the peer sent something other than a write");
    else if (lane->state == LANE_PROBING)
        on_probe(lane, completion->byte_len);
    else if (completion->imm_data == WIRE_IMMEDIATE_ACK)
        on_ack(lane);
    else if (completion->imm_data == WIRE_IMMEDIATE_MESSAGE)
        on_messages(lane, completion->byte_len);
    else
        on_content(lane, completion->imm_data, completion->byte_len);
}

static void on_completion(struct lane *lane, const struct ibv_wc *completion)
{
    bool is_receive = completion->wr_id == LANE_RECEIVE_ID;
    if (completion->status != IBV_WC_SUCCESS)
        lane_fail(lane, "a %s failed: %s (status %d, vendor error 0x%x)",
                  is_receive ? "receive" : "write", ibv_wc_status_str(completion->status),
                  completion->status, completion->vendor_err);
    else if (is_receive)
        on_receive(lane, completion);
    else
        lane_retire(lane, completion->wr_id);
}

/* Takes one queue's worth at most, so that a busy peer cannot keep the loop here. False if nothing
 * had completed. */
static bool take_completions(struct lane *lane)
{
    struct ibv_cq *queue = lane->pair.completions;
    int taken = 0;
    for (int count = POLL_BATCH; count == POLL_BATCH && taken < queue->cqe && lane_is_live(lane);
         taken += count) {
        struct ibv_wc completions[POLL_BATCH];
        count = ibv_poll_cq(queue, POLL_BATCH, completions);
        if (count < 0)
            lane_fail(lane, "cannot poll the completion queue");
        for (int i = 0; i < count && lane_is_live(lane); i++)
            on_completion(lane, &completions[i]);
    }
    if (taken > 0 && lane_is_live(lane))
        lane->events->polled(lane->owner, lane);
    return taken > 0;
}

/* While the loop stays awake anyway, a lane that was busy a moment ago is polled on every turn, and
 * its completions cost no interrupt. */
static bool keeps_polling(struct lane *lane, bool was_busy)
{
    const struct context *context = lane->pair.device->context;
    if (!context->is_polling)
        return false;
    int64_t time = monotonic_now();
    if (was_busy)
        lane->busy_until = time + context->settings->busy_poll;
    return time < lane->busy_until && event_add(lane->poller, &(struct timeval){0}) == 0;
}

void lane_poll(struct lane *lane)
{
    if (!lane_is_live(lane))
        return;
    struct ibv_cq *queue = lane->pair.completions;
    AUDIT(lane->last_staged - lane->last_retired + lane->receives_posted <= (uint64_t)queue->cqe);
    /* Poll before arming: mlx5 interrupts at once if it is armed with entries unread. */
    bool was_busy = take_completions(lane);
    if (!lane_is_live(lane) || keeps_polling(lane, was_busy))
        return;
    int failure = ibv_req_notify_cq(queue, 0);
    if (failure)
        lane_fail(lane, "cannot arm the completion queue: %s", strerror(abs(failure)));
    /* What completed before the arming may raise no event. */
    take_completions(lane);
}
