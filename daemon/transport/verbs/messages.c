/* A channel's two streams: its owner's messages, and its own about paths. They travel on the
 * ordered lane, or on a bulk lane while that one is stalled or gone.
 *
 * A write begins with its position in its stream, and a bit for which stream that is. Release 0.1.0
 * has one stream, which never moves, and no such header. */
#include "common/framing.h"
#include "daemon/transport/verbs/rdma_channel.h"

#include <endian.h>

#define SETUP_STREAM (1ULL << 63)
#define RESENDABLE ((size_t)RING_SLOTS * RING_SLOT_SIZE)

void channel_send_message(struct rdma_channel *channel, struct bytes message)
{
    struct stream *stream = &channel->messages.owners;
    struct error error;
    if (stream_end(stream) - stream->sent >
        MAX(channel->context->settings->limits.bookkeeping, WIRE_FRAME_MAX))
        error_set(&error, STATUS_RESOURCE_EXHAUSTED,
                  "the messages that wait for the peer exceed limits.bookkeeping");
    else if (!byte_queue_append(&stream->kept, message))
        error_no_memory(&error);
    else
        return;
    channel_fail(channel, &error);
}

void channel_send_setup(struct rdma_channel *channel, const struct setup_message *message)
{
    uint8_t packed[SETUP_MESSAGE_MAX];
    size_t size = setup_message_write(message, packed);
    if (channel->state == CHANNEL_SETTING_UP) {
        channel->setup_events->send_setup(channel->base.owner, (struct bytes){packed, size});
    } else if (channel->state == CHANNEL_READY) {
        struct byte_queue *queue = &channel->messages.setup.kept;
        uint8_t *room = byte_queue_size(queue) < WIRE_FRAME_MAX ? framing_add(queue, size) : NULL;
        if (room)
            memcpy(room, packed, size);
        else
            channel_give_up(channel, "messages about RDMA paths cannot be queued");
        channel->is_pump_due = true;
        channel_announce_later(channel);
    }
}

static void read_setup(struct rdma_channel *channel, struct bytes bytes)
{
    struct byte_queue *input = &channel->messages.setup_input;
    if (!byte_queue_append(input, bytes))
        channel_give_up(channel, "out of memory");
    for (struct bytes body; channel->state == CHANNEL_READY;) {
        if (framing_body_size(input) > SETUP_MESSAGE_MAX)
            channel_give_up(channel, "the peer sent too long a message about RDMA paths");
        else if (framing_take(input, &body))
            setup_on_message(channel, body);
        else
            break;
    }
}

void channel_on_messages(struct rdma_channel *channel, struct bytes write)
{
    struct messages *messages = &channel->messages;
    if (channel->state != CHANNEL_READY)
        return;
    uint64_t header = messages->owners.received;
    if (channel_has_paths(channel)) {
        header = UINT64_MAX;
        if (write.size >= sizeof(header)) {
            memcpy(&header, write.data, sizeof(header));
            header = le64toh(header);
            write = (struct bytes){write.data + sizeof(header), write.size - sizeof(header)};
        }
    }
    bool is_setup = header & SETUP_STREAM;
    if (!stream_receive(is_setup ? &messages->setup : &messages->owners, header & ~SETUP_STREAM,
                        &write))
        channel_give_up(channel, "the peer's messages over RDMA have a gap");
    else if (is_setup)
        read_setup(channel, write);
    else if (write.size)
        channel->base.events->messages(channel->base.owner, write);
}

/* An idle lane on a dead cable looks healthy, so one that shares a rail with a stalled lane is only
 * the second choice. NULL if all have stalled. */
static struct lane *healthiest_bulk_lane(const struct rdma_channel *channel)
{
    rail_set own_suspects = 0;
    rail_set peer_suspects = 0;
    for (size_t i = 0; i <= channel->bulk_count; i++) {
        const struct lane *lane = i ? channel->bulk[i - 1] : channel->ordered;
        if (lane && lane_is_stalled(lane)) {
            own_suspects |= RAIL_BIT(lane->own_rail);
            peer_suspects |= RAIL_BIT(lane->peer_rail);
        }
    }
    struct lane *best = NULL;
    for (size_t i = 0; i < channel->bulk_count; i++) {
        struct lane *lane = channel->bulk[i];
        if (lane_is_stalled(lane))
            continue;
        if (lane_joins(lane, ~own_suspects, ~peer_suspects))
            return lane;
        best = lane;
    }
    return best;
}

void messages_choose_lane(struct rdma_channel *channel)
{
    struct messages *messages = &channel->messages;
    struct lane *lane = channel->ordered;
    if (channel_has_paths(channel) && (!lane || lane_is_stalled(lane))) {
        lane = messages->lane;
        if (!lane || lane_is_stalled(lane))
            lane = healthiest_bulk_lane(channel);
    }
    if (lane && lane != messages->lane) {
        messages->lane = lane;
        stream_rewind(&messages->owners);
        stream_rewind(&messages->setup);
    }
}

static bool stage_from(struct rdma_channel *channel, struct stream *stream, uint64_t stream_bit)
{
    bool can_move = channel_has_paths(channel);
    uint64_t header = htole64(stream->sent | stream_bit);
    size_t taken = lane_stage_messages(
        channel->messages.lane, (struct bytes){(uint8_t *)&header, can_move ? sizeof(header) : 0},
        stream_unsent(stream));
    stream_advance(stream, taken, can_move ? RESENDABLE : 0);
    return taken != 0;
}

bool messages_stage(struct rdma_channel *channel)
{
    struct messages *messages = &channel->messages;
    if (!messages->lane)
        return false;
    if (messages->setup.sent < stream_end(&messages->setup))
        return stage_from(channel, &messages->setup, SETUP_STREAM);
    return messages->owners.sent < messages->flushed_end &&
           stage_from(channel, &messages->owners, 0);
}

void messages_release(struct messages *messages, struct workers *workers)
{
    workers_release(workers, &messages->owners.kept);
    byte_queue_release(&messages->setup.kept);
    byte_queue_release(&messages->setup_input);
}
