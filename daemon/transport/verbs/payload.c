/* Tensors on their way out: cutting writes into chunks, for the lanes that join their memory at
 * this end to the buffer at the other. */
#include "daemon/transport/verbs/rdma_channel.h"
#include "daemon/transport/verbs/target.h"

#include <stdlib.h>

/* The send entries that must be free to stage a segment that is not a chunk's last: one for it, one
 * for the chunk's tally and one for the last segment. */
#define SENDS_TO_GO_ON 3
/* A small tensor queues behind the bulk that is on the wire, and another tends to follow it. So for
 * this many chunks after one, chunks and windows are smaller by this factor. */
#define GENTLE_CHUNKS 32
#define GENTLE_FACTOR 4

enum write_state {
    WRITE_PINNING,
    WRITE_QUEUED,
    WRITE_DRAINING, /* no more will be posted */
    WRITE_FINISHED,
};

/* The writes that can use the same lanes. So one that waits for busy rails holds up no write that
 * has others. It exists only while it has a write. */
struct write_queue {
    TAILQ_ENTRY(write_queue) link;
    bool is_small;
    rail_set own_rails;
    rail_set peer_rails;
    struct write_list by_age;
    struct write_list by_turn;
    bool oldest_is_next;
};

struct write {
    struct rdma_channel *channel;
    struct outbound *outbound;
    enum write_state state;
    bool is_small;
    bool was_stopped;
    size_t chunks_in_flight;
    struct range_walk source;
    struct target target;
    struct pin_wait wait;
    struct write_queue *queue;
    TAILQ_ENTRY(write) in_all;
    TAILQ_ENTRY(write) in_queue; /* by_age or finished */
    TAILQ_ENTRY(write) in_turns;
};

void payload_init(struct writes *writes)
{
    TAILQ_INIT(&writes->all);
    TAILQ_INIT(&writes->finished);
    TAILQ_INIT(&writes->queues);
}

void payload_mark_pins(const struct writes *writes)
{
    const struct write *write;
    TAILQ_FOREACH (write, &writes->all, in_all)
        pins_mark(&write->wait);
}

static struct write_queue *queue_for(struct writes *writes, const struct write *write)
{
    struct write_queue *queue;
    TAILQ_FOREACH (queue, &writes->queues, link)
        if (queue->is_small == write->is_small && queue->own_rails == write->wait.rails &&
            queue->peer_rails == write->target.rails)
            return queue;
    queue = writes->spare_queue ? writes->spare_queue : malloc(sizeof(*queue));
    writes->spare_queue = NULL;
    if (!queue)
        return NULL;
    *queue = (struct write_queue){.is_small = write->is_small,
                                  .own_rails = write->wait.rails,
                                  .peer_rails = write->target.rails};
    TAILQ_INIT(&queue->by_age);
    TAILQ_INIT(&queue->by_turn);
    TAILQ_INSERT_TAIL(&writes->queues, queue, link);
    return queue;
}

static bool enqueue(struct write *write, struct error *error)
{
    struct writes *writes = &write->channel->writes;
    if (!(write->queue = queue_for(writes, write)))
        return error_no_memory(error);
    write->state = WRITE_QUEUED;
    writes->bulk_count += !write->is_small;
    TAILQ_INSERT_TAIL(&write->queue->by_age, write, in_queue);
    TAILQ_INSERT_TAIL(&write->queue->by_turn, write, in_turns);
    return true;
}

static void dequeue(struct write *write)
{
    struct writes *writes = &write->channel->writes;
    struct write_queue *queue = write->queue;
    pins_cancel(&write->wait);
    if (!queue)
        return;
    write->queue = NULL;
    writes->bulk_count -= !write->is_small;
    TAILQ_REMOVE(&queue->by_age, write, in_queue);
    TAILQ_REMOVE(&queue->by_turn, write, in_turns);
    if (TAILQ_EMPTY(&queue->by_age)) {
        TAILQ_REMOVE(&writes->queues, queue, link);
        free(writes->spare_queue);
        writes->spare_queue = queue;
    }
}

static void write_free(struct writes *writes, struct write *write)
{
    dequeue(write);
    target_release(&write->target);
    TAILQ_REMOVE(&writes->all, write, in_all);
    free(writes->spare);
    writes->spare = write;
}

static void end_write(struct write *write, const struct error *error)
{
    struct rdma_channel *channel = write->channel;
    struct outbound *outbound = write->outbound;
    write_free(&channel->writes, write);
    channel->base.events->written(channel->base.owner, outbound, error);
}

static void on_source_pinned(struct pin_wait *wait, const struct error *failure)
{
    struct write *write = CONTAINER_OF(wait, struct write, wait);
    struct rdma_channel *channel = write->channel;
    struct error error;
    if (channel->state != CHANNEL_READY)
        return;
    /* If its devices have all gone, it finds no lane, and the reader asks again. */
    if (failure && wait->rails)
        end_write(write, failure);
    else if (!enqueue(write, &error))
        end_write(write, &error);
    else
        channel_pump(channel);
}

/* This end's rails that lead from the source to the buffer. */
static rail_set rails_towards(const struct rdma_channel *channel, const struct write *write)
{
    const struct range_list *source = write->outbound->layout;
    rail_set able = source->is_on_gpu ? rails_proven_for(channel, source) : ALL_RAILS;
    const struct lane *ordered = channel->ordered;
    if (write->is_small && ordered && lane_joins(ordered, able, write->target.rails))
        return RAIL_BIT(ordered->own_rail);
    rail_set rails = 0;
    for (size_t i = 0; i < channel->bulk_count; i++)
        if (lane_joins(channel->bulk[i], able, write->target.rails))
            rails |= RAIL_BIT(channel->bulk[i]->own_rail);
    return rails;
}

static uint64_t start_of_selection(const struct range_list *selection)
{
    uint64_t start = UINT64_MAX;
    for (size_t i = 0; i < selection->count; i++)
        start = MIN(start, selection->ranges[i].offset);
    return start;
}

static enum pin_result prepare(struct rdma_channel *channel, struct write *write,
                               struct error *error)
{
    const struct outbound *outbound = write->outbound;
    write->is_small = outbound->bytes <= SMALL_CONTENT;
    if (!outbound->bytes) {
        write->wait.rails = write->target.rails = ALL_RAILS;
        return PINS_READY;
    }
    if (!target_read(&write->target, &outbound->target, outbound->offset + outbound->bytes, error))
        return PINS_FAILED;
    write->wait = (struct pin_wait){
        .ranges = outbound->layout,
        .start = outbound->selection ? start_of_selection(outbound->selection) : 0,
        .end = outbound->selection ? outbound->selection->end : outbound->bytes,
        .bytes = outbound->bytes,
        .devices = channel->devices,
        .rails = rails_for_memory(channel, outbound->layout, outbound->bytes,
                                  rails_towards(channel, write)),
        .done = on_source_pinned,
    };
    if (write->wait.rails)
        return pins_acquire(&write->wait, error);
    return outbound->layout->is_on_gpu ? refuse_for_no_rail(error) : PINS_READY;
}

bool payload_write(struct rdma_channel *channel, struct outbound *outbound, struct error *error)
{
    struct writes *writes = &channel->writes;
    if (outbound->index >= WIRE_IMMEDIATE_ACK)
        return error_set(error, STATUS_INVALID_ARGUMENT, "request index %u is reserved",
                         outbound->index);
    struct write *write = writes->spare ? writes->spare : malloc(sizeof(*write));
    if (!write)
        return error_no_memory(error);
    writes->spare = NULL;
    *write = (struct write){
        .channel = channel,
        .outbound = outbound,
        .source = {.layout = outbound->layout, .selection = outbound->selection},
    };
    TAILQ_INSERT_TAIL(&writes->all, write, in_all);
    enum pin_result result = prepare(channel, write, error);
    if (result == PINS_FAILED || (result == PINS_READY && !enqueue(write, error))) {
        write_free(writes, write);
        return false;
    }
    outbound->transport_data = write;
    return true;
}

static void stop_posting(struct write *write)
{
    dequeue(write);
    write->state = write->chunks_in_flight ? WRITE_DRAINING : WRITE_FINISHED;
    if (write->state == WRITE_FINISHED) {
        TAILQ_INSERT_TAIL(&write->channel->writes.finished, write, in_queue);
        channel_announce_later(write->channel);
    }
}

void payload_stop_write(struct outbound *outbound)
{
    struct write *write = outbound->transport_data;
    write->was_stopped = true;
    if (write->state < WRITE_DRAINING)
        stop_posting(write);
}

bool payload_holds_up_stop(const struct lane *lane)
{
    for (uint32_t at = lane->first_chunk; at != lane->chunks_end; at++) {
        const struct write *write = lane->chunks[at & lane->chunk_mask].tag;
        if (write->was_stopped)
            return true;
    }
    return false;
}

static struct write_segment next_segment(struct write *write, const struct lane *lane,
                                         uint64_t position, uint64_t limit, const struct pin **pin)
{
    if (!limit)
        return (struct write_segment){0};
    struct piece source = range_walk_at(&write->source, position, limit);
    const struct memory *memory = source.memory;
    if (!*pin || (*pin)->memory != memory)
        *pin = pin_find(memory, lane->pair.device);
    const struct pin_part *part = pin_part_at(*pin, source.offset);
    uint64_t part_end = (uint64_t)(part - (*pin)->parts + 1) * (*pin)->part_size;
    limit = MIN(source.length, part_end - source.offset);
    struct target_piece target =
        target_at(&write->target, write->outbound->offset + position, limit, lane->peer_rail);
    return (struct write_segment){
        .pointer = memory->kind == MEMORY_MEMFD ? memory->base + source.offset : NULL,
        .source = source.offset,
        .target = target.address,
        .source_key = part->registration->lkey,
        .target_key = target.key,
        .length = (uint32_t)target.length,
    };
}

static uint64_t paced(const struct write *write, uint64_t bytes)
{
    bool is_gentle = !write->is_small && write->channel->writes.gentle_chunks;
    return is_gentle ? howmany(bytes, GENTLE_FACTOR) : bytes;
}

static uint64_t next_chunk_size(const struct write *write, const struct lane *lane)
{
    return MIN(write->outbound->bytes - write->outbound->posted, paced(write, lane->pacing.chunk));
}

static bool has_room(const struct lane *lane, const struct write *write)
{
    return lane_room(lane) >= SENDS_TO_GO_ON &&
           lane->bytes_in_flight + next_chunk_size(write, lane) <=
               paced(write, lane->pacing.window);
}

static void stage_chunk(struct write *write, struct lane *lane)
{
    struct outbound *outbound = write->outbound;
    struct chunk chunk = {.index = outbound->index, .tag = write};
    uint64_t size = next_chunk_size(write, lane);
    for (const struct pin *pin = NULL;;) {
        uint64_t left = size - chunk.bytes;
        struct write_segment segment =
            next_segment(write, lane, outbound->posted + chunk.bytes, left, &pin);
        bool is_last = segment.length == left && !lane_wants_plain_write(lane, &segment);
        if (is_last || lane_room(lane) < SENDS_TO_GO_ON) {
            lane_stage_last(lane, &chunk, &segment);
            break;
        }
        lane_stage_segment(lane, &chunk, &segment);
    }
    write->chunks_in_flight += chunk.holds_source;
    write->channel->context->counters.rdma_sent_bytes += chunk.bytes;
    outbound->posted += chunk.bytes;
    if (outbound->posted == outbound->bytes)
        stop_posting(write);
}

/* Every path between the two memories has gone. The reader then offers the rails that it has now.
 */
static void declare_rest_lost(struct write *write)
{
    struct outbound *outbound = write->outbound;
    struct setup_message message = {.kind = SETUP_LOST, .lost_count = 1};
    message.lost[0] = (struct lost_content){outbound->index, outbound->bytes - outbound->posted};
    if (channel_has_paths(write->channel))
        channel_send_setup(write->channel, &message);
    else
        channel_give_up(write->channel, "the peer's buffer has no key for any RDMA path");
    outbound->posted = outbound->bytes;
    stop_posting(write);
}

/* The least loaded lane with room. Among equals, the one that has waited longest. */
static struct lane *choose_lane(struct rdma_channel *channel, const struct write *write,
                                bool *has_path)
{
    const struct write_queue *queue = write->queue;
    struct lane *best = channel->ordered;
    *has_path = queue->is_small && best && lane_joins(best, queue->own_rails, queue->peer_rails);
    if (*has_path)
        return has_room(best, write) ? best : NULL;
    best = NULL;
    size_t at = channel->writes.next_lane;
    for (size_t i = 0; i < channel->bulk_count && !(best && !best->bytes_in_flight); i++, at++) {
        if (at >= channel->bulk_count)
            at = 0;
        struct lane *lane = channel->bulk[at];
        if (!lane_joins(lane, queue->own_rails, queue->peer_rails))
            continue;
        *has_path = true;
        if ((!best || lane->bytes_in_flight < best->bytes_in_flight) && has_room(lane, write)) {
            best = lane;
            channel->writes.next_lane = at + 1;
        }
    }
    return best;
}

/* Every other bulk chunk is the oldest write's, and the rest go round. Going round alone would
 * finish equal tensors all at once, and leave the wire idle while their reader asks for more. */
static bool stage_from(struct rdma_channel *channel, struct write_queue *queue)
{
    struct writes *writes = &channel->writes;
    struct write *write =
        TAILQ_FIRST(queue->is_small || queue->oldest_is_next ? &queue->by_age : &queue->by_turn);
    bool has_path;
    struct lane *lane = choose_lane(channel, write, &has_path);
    if (!has_path)
        declare_rest_lost(write);
    if (!lane)
        return !has_path;
    queue->oldest_is_next = !queue->oldest_is_next;
    TAILQ_REMOVE(&queue->by_turn, write, in_turns);
    TAILQ_INSERT_TAIL(&queue->by_turn, write, in_turns);
    /* Queues that share lanes take turns too. */
    TAILQ_REMOVE(&writes->queues, queue, link);
    TAILQ_INSERT_TAIL(&writes->queues, queue, link);
    stage_chunk(write, lane);
    if (!write->is_small)
        writes->gentle_chunks -= writes->gentle_chunks > 0;
    else if (writes->bulk_count)
        writes->gentle_chunks = GENTLE_CHUNKS;
    return true;
}

bool payload_stage(struct rdma_channel *channel, bool is_small)
{
    struct write_queue *queue;
    TAILQ_FOREACH (queue, &channel->writes.queues, link)
        if (queue->is_small == is_small && stage_from(channel, queue))
            return true;
    return false;
}

void payload_on_retired(struct write *write)
{
    if (--write->chunks_in_flight == 0 && write->state == WRITE_DRAINING)
        end_write(write, NULL);
}

void payload_announce(struct rdma_channel *channel)
{
    struct write *write;
    while (channel->state == CHANNEL_READY && (write = TAILQ_FIRST(&channel->writes.finished))) {
        TAILQ_REMOVE(&channel->writes.finished, write, in_queue);
        end_write(write, NULL);
    }
}

void payload_release(struct writes *writes)
{
    for (struct write *write; (write = TAILQ_FIRST(&writes->all));)
        write_free(writes, write);
    free(writes->spare);
    free(writes->spare_queue);
    *writes = (struct writes){0};
}
