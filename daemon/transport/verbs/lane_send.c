#include "common/wire.h"
#include "daemon/transport/verbs/lane.h"

#include <stdlib.h>

#define SENDS_KEPT_FOR_ACKS 1
/* So that the peer can read, and return slots, while more of a long message is on its way. */
#define SLOTS_PER_WRITE_MAX (RING_SLOTS / 4)

static uint32_t free_sends(const struct lane *lane)
{
    return lane->pair.sends - (uint32_t)(lane->last_staged - lane->last_retired);
}

uint32_t lane_room(const struct lane *lane)
{
    if (lane->state != LANE_READY || !credits_has_receive(&lane->credits))
        return 0;
    return MAX(free_sends(lane), SENDS_KEPT_FOR_ACKS) - SENDS_KEPT_FOR_ACKS;
}

static void signal_last(struct lane *lane)
{
    lane->chain[lane->chain_length - 1].send_flags |= IBV_SEND_SIGNALED;
    lane->last_signalled = lane->last_staged;
    lane->unsignalled_bytes = 0;
}

static void ring_doorbell(struct lane *lane)
{
    size_t length = lane->chain_length;
    if (length && lane->last_tagged > lane->last_signalled)
        signal_last(lane);
    lane->chain_length = 0;
    if (!length || !lane_is_live(lane))
        return;
    struct counters *counters = &lane->pair.device->context->counters;
    counters->work_requests += length;
    counters->doorbells++;
    lane->chain[length - 1].next = NULL;
    struct ibv_send_wr *refused;
    int failure = ibv_post_send(lane->pair.verbs, lane->chain, &refused);
    if (failure)
        lane_fail(lane, "cannot post a write: %s", strerror(abs(failure)));
}

static bool goes_inline(const struct lane *lane, const struct write_segment *segment)
{
    return !segment->length || (segment->pointer && segment->length <= lane->pair.inline_size);
}

static struct ibv_send_wr *stage(struct lane *lane, const struct write_segment *segment)
{
    AUDIT(free_sends(lane) > 0);
    AUDIT(segment->length <= MIN(lane->local.rail->max_message, lane->remote.rail->max_message));
    if (lane->chain_length == LANE_CHAIN_MAX)
        ring_doorbell(lane);
    struct ibv_send_wr *request = &lane->chain[lane->chain_length];
    struct ibv_sge *source = &lane->sources[lane->chain_length++];
    bool copied = segment->length && goes_inline(lane, segment);
    *source = (struct ibv_sge){copied ? (uintptr_t)segment->pointer : segment->source,
                               segment->length, segment->source_key};
    /* Field by field: clearing all 128 bytes would be much of the cost of a scattered block. */
    request->wr_id = ++lane->last_staged;
    request->next = request + 1;
    request->sg_list = source;
    request->num_sge = segment->length != 0; /* to mlx5, an entry of length 0 means 2 GiB */
    request->opcode = IBV_WR_RDMA_WRITE;
    request->send_flags = copied ? IBV_SEND_INLINE : 0;
    request->wr.rdma.remote_addr = segment->target;
    request->wr.rdma.rkey = segment->target_key;
    /* Only a completion frees entries, so a full queue must always have one coming. */
    if (lane->last_staged - lane->last_signalled >= lane->pair.sends / 2)
        signal_last(lane);
    return request;
}

static void stage_with_immediate(struct lane *lane, const struct write_segment *segment,
                                 uint32_t immediate)
{
    struct ibv_send_wr *request = stage(lane, segment);
    request->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request->imm_data = immediate; /* in host order, as TensorFlow sends it */
}

static struct write_segment between_areas(const struct lane *lane, size_t from, size_t to,
                                          size_t length)
{
    return (struct write_segment){
        .pointer = lane->pair.area + from,
        .source = from,
        .target = to,
        .source_key = lane->pair.registration->lkey,
        .target_key = lane->pair.remote.key,
        .length = (uint32_t)length,
    };
}

static struct write_segment nothing(const struct lane *lane)
{
    return between_areas(lane, 0, 0, 0);
}

static void take_credit(struct lane *lane, uint32_t slots, struct counted_write write)
{
    struct lane_ledger *ledger = lane->ledger;
    credits_take(&lane->credits, slots);
    ledger->latest[ledger->sent++ % ARRAY_SIZE(ledger->latest)] = write;
    ledger->sent_bytes += write.bytes;
}

void lane_probe(struct lane *lane)
{
    /* Messages may follow at once, and overtake it. So on the ordered lane it goes to the peer's
     * outgoing ring, which the peer leaves alone until it has seen the probe's completion. */
    size_t ring = offsetof(struct lane_area, ring);
    size_t from = lane->ordered ? offsetof(struct lane_area, probe_out) : ring;
    size_t to = lane->ordered ? offsetof(struct lane_area, ring_out) : ring;
    struct write_segment probe =
        between_areas(lane, from, to, (size_t)LANE_PROBE_PACKETS * lane->pair.mtu);
    /* No ACK can be due yet, so the probe uses a receive that is set aside for ACKs. */
    stage_with_immediate(lane, &probe, WIRE_IMMEDIATE_MESSAGE);
    signal_last(lane);
    ring_doorbell(lane);
}

size_t lane_stage_messages(struct lane *lane, struct bytes header, struct bytes stream)
{
    size_t slot_size = lane_slot_size(lane);
    uint32_t slots = MIN(credits_free_slots(&lane->credits), RING_SLOTS - lane->next_slot_out);
    if (!slots || !stream.size || !lane_room(lane))
        return 0;
    size_t size = MIN(header.size + stream.size, MIN(slots, SLOTS_PER_WRITE_MAX) * slot_size);
    /* The copy mirrors the peer's ring, so the ACK that frees a slot there frees it here. */
    size_t offset = lane->next_slot_out * slot_size;
    size_t from = lane_ring_out_offset(lane) + offset;
    memcpy(mempcpy(lane->pair.area + from, header.data, header.size), stream.data,
           size - header.size);
    struct write_segment segment =
        between_areas(lane, from, offsetof(struct lane_area, ring) + offset, size);
    stage_with_immediate(lane, &segment, WIRE_IMMEDIATE_MESSAGE);
    slots = (uint32_t)howmany(size, slot_size);
    take_credit(lane, slots, (struct counted_write){.index = WIRE_IMMEDIATE_MESSAGE});
    lane->next_slot_out = (lane->next_slot_out + slots) % RING_SLOTS;
    return size - header.size;
}

static void add_to_chunk(const struct lane *lane, struct chunk *chunk,
                         const struct write_segment *segment)
{
    chunk->bytes += segment->length;
    chunk->holds_source |= !goes_inline(lane, segment);
}

void lane_stage_segment(struct lane *lane, struct chunk *chunk, const struct write_segment *segment)
{
    stage(lane, segment);
    add_to_chunk(lane, chunk, segment);
}

static void stage_tally(struct lane *lane, uint32_t bytes)
{
    size_t number = lane->ledger->sent % (LANE_RECEIVES_MAX + 1);
    size_t offset = number * sizeof(bytes);
    lane_area(lane)->tallies_out[number] = bytes;
    struct write_segment tally =
        between_areas(lane, offsetof(struct lane_area, tallies_out) + offset,
                      offsetof(struct lane_area, tallies) + offset, sizeof(bytes));
    stage(lane, &tally);
}

void lane_stage_last(struct lane *lane, struct chunk *chunk, const struct write_segment *segment)
{
    if (chunk->bytes)
        stage_tally(lane, chunk->bytes);
    /* The key of an empty write may be anything, but it might as well be a good one. */
    struct write_segment last = segment->length ? *segment : nothing(lane);
    stage_with_immediate(lane, &last, chunk->index);
    add_to_chunk(lane, chunk, segment);
    take_credit(lane, 0, (struct counted_write){chunk->index, chunk->bytes});
    if (!chunk->holds_source)
        return;
    lane->chunks[lane->chunks_end++ & lane->chunk_mask] =
        (struct sent_chunk){lane->last_staged, chunk->tag, chunk->bytes};
    lane->last_tagged = lane->last_staged;
    lane->bytes_in_flight += chunk->bytes;
    /* The window opens in steps, so that it never drains. */
    lane->unsignalled_bytes += chunk->bytes;
    if (lane->unsignalled_bytes >= lane->pacing.window / 4)
        signal_last(lane);
}

void lane_post(struct lane *lane)
{
    for (; lane->acks_owed && lane_is_live(lane) && free_sends(lane); lane->acks_owed--) {
        struct write_segment empty = nothing(lane);
        stage_with_immediate(lane, &empty, WIRE_IMMEDIATE_ACK);
    }
    ring_doorbell(lane);
}

void lane_retire(struct lane *lane, uint64_t number)
{
    AUDIT(number > lane->last_retired && number <= lane->last_signalled);
    lane->checks_without_completion = 0;
    lane->last_retired = number;
    while (lane->first_chunk != lane->chunks_end && lane_is_live(lane)) {
        struct sent_chunk chunk = lane->chunks[lane->first_chunk & lane->chunk_mask];
        if (chunk.number > number)
            break;
        lane->first_chunk++;
        lane->bytes_in_flight -= chunk.bytes;
        lane->events->retired(lane->owner, chunk.tag);
    }
}

bool lane_check_progress(struct lane *lane, unsigned patience)
{
    /* Poll first: if this daemon was the one held up, the completion is already there. */
    lane_poll(lane);
    if (lane->state != LANE_READY)
        return false;
    bool sending = lane->last_staged > lane->last_retired;
    if (sending && lane->last_signalled == lane->last_retired) {
        struct write_segment empty = nothing(lane);
        stage(lane, &empty);
        signal_last(lane);
        ring_doorbell(lane);
    }
    if (sending && ++lane->checks_without_completion > patience)
        lane_fail(lane, "the path has stalled: no write completed within timeouts.peer");
    else if (lane->credits.full_count && ++lane->checks_without_ack > patience)
        lane_fail(lane, "the peer acknowledged nothing within timeouts.peer");
    return sending || lane->credits.full_count;
}
