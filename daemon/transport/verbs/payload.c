/* Tensors on their way: exposing buffers, and cutting writes into chunks for the lanes. */
#include "daemon/transport/verbs/pin.h"
#include "daemon/transport/verbs/rdma_channel.h"
#include "daemon/transport/verbs/target.h"

#include <stdlib.h>

/* Content up to this size goes on the ordered lane, so it needs only that lane's rail. */
#define SMALL_CONTENT (16 * KIB)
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

struct write {
    struct rdma_channel *channel;
    struct outbound *outbound;
    enum write_state state;
    bool small;
    size_t chunks_in_flight;
    struct range_walk source;
    struct target target;
    struct pin_wait wait;
    TAILQ_ENTRY(write) in_all;
    TAILQ_ENTRY(write) in_queue; /* small, bulk_by_age or finished */
    TAILQ_ENTRY(write) in_turns;
};

struct exposing {
    struct rdma_channel *channel;
    struct inbound *inbound;
    struct pin_wait wait;
    LIST_ENTRY(exposing) link;
};

struct channel_keys {
    struct target_keys keys;
    struct device *const *devices;
};

void payload_init(struct content *content)
{
    TAILQ_INIT(&content->all);
    TAILQ_INIT(&content->small);
    TAILQ_INIT(&content->bulk_by_age);
    TAILQ_INIT(&content->bulk_by_turn);
    TAILQ_INIT(&content->finished);
}

static const struct pin *pin_on_rail(const struct target_keys *keys, const void *memory,
                                     size_t rail)
{
    return pin_find(memory, CONTAINER_OF(keys, struct channel_keys, keys)->devices[rail]);
}

/* Devices may have different limits, and the setting may have changed between two pins. */
static uint64_t common_part_size(const struct target_keys *keys, const void *memory)
{
    uint64_t divisor = 0;
    for (size_t rail = 0; rail < keys->rail_count; rail++) {
        for (uint64_t other = pin_on_rail(keys, memory, rail)->part_size; other;) {
            uint64_t rest = divisor % other;
            divisor = other;
            other = rest;
        }
    }
    return divisor;
}

static uint32_t key_at(const struct target_keys *keys, const void *memory, uint64_t offset,
                       size_t rail)
{
    const struct pin *pin = pin_on_rail(keys, memory, rail);
    return pin->parts[offset / pin->part_size]->rkey;
}

static bool describe(struct inbound *inbound, const struct pin_wait *wait, struct error *error)
{
    struct channel_keys keys = {{wait->device_count, common_part_size, key_at}, wait->devices};
    return target_describe(inbound->ranges, inbound->bytes, &keys.keys, &inbound->target, error);
}

static void on_buffer_pinned(struct pin_wait *wait, const struct error *failure)
{
    struct exposing *exposing = CONTAINER_OF(wait, struct exposing, wait);
    struct rdma_channel *channel = exposing->channel;
    struct inbound *inbound = exposing->inbound;
    struct error error;
    bool ready = channel->state == CHANNEL_READY;
    if (ready && !failure && !describe(inbound, wait, &error))
        failure = &error;
    LIST_REMOVE(exposing, link);
    free(exposing);
    if (ready)
        channel->base.events->exposed(channel->base.owner, inbound, failure);
}

enum exposure payload_expose(struct rdma_channel *channel, struct inbound *inbound,
                             struct error *error)
{
    inbound->target = (struct wire_target){0};
    if (!inbound->bytes)
        return EXPOSURE_READY;
    struct pin_wait wait = {
        .ranges = inbound->ranges,
        .devices = channel->devices,
        .device_count = inbound->bytes <= SMALL_CONTENT ? 1 : channel->device_count,
        .done = on_buffer_pinned,
    };
    enum pin_result result = pins_acquire(&wait, error);
    if (result != PINS_PENDING)
        return result == PINS_READY && describe(inbound, &wait, error) ? EXPOSURE_READY
                                                                       : EXPOSURE_FAILED;
    /* Only a wait needs to be allocated. */
    pins_cancel(&wait);
    struct exposing *exposing = malloc(sizeof(*exposing));
    if (!exposing) {
        error_no_memory(error);
        return EXPOSURE_FAILED;
    }
    *exposing = (struct exposing){.channel = channel, .inbound = inbound, .wait = wait};
    LIST_INSERT_HEAD(&channel->content.exposing, exposing, link);
    result = pins_acquire(&exposing->wait, error);
    AUDIT(result == PINS_PENDING);
    return EXPOSURE_PENDING;
}

static void write_free(struct content *content, struct write *write)
{
    pins_cancel(&write->wait);
    target_release(&write->target);
    TAILQ_REMOVE(&content->all, write, in_all);
    free(content->spare);
    content->spare = write;
}

static void end_write(struct write *write, const struct error *error)
{
    struct rdma_channel *channel = write->channel;
    struct outbound *outbound = write->outbound;
    write_free(&channel->content, write);
    channel->base.events->written(channel->base.owner, outbound, error);
}

static void enqueue(struct content *content, struct write *write)
{
    write->state = WRITE_QUEUED;
    TAILQ_INSERT_TAIL(write->small ? &content->small : &content->bulk_by_age, write, in_queue);
    if (!write->small)
        TAILQ_INSERT_TAIL(&content->bulk_by_turn, write, in_turns);
}

static void on_source_pinned(struct pin_wait *wait, const struct error *error)
{
    struct write *write = CONTAINER_OF(wait, struct write, wait);
    struct rdma_channel *channel = write->channel;
    if (channel->state != CHANNEL_READY)
        return;
    if (error) {
        end_write(write, error);
        return;
    }
    enqueue(&channel->content, write);
    channel_pump(channel);
}

static enum pin_result prepare(struct rdma_channel *channel, struct write *write,
                               struct error *error)
{
    const struct outbound *outbound = write->outbound;
    write->small = outbound->bytes <= SMALL_CONTENT;
    if (!outbound->bytes)
        return PINS_READY;
    if (!target_read(&write->target, &outbound->target, outbound->bytes, error))
        return PINS_FAILED;
    write->small |= write->target.rail_count < channel->peer_rail_count;
    write->wait = (struct pin_wait){
        .ranges = outbound->layout,
        .devices = channel->devices,
        .device_count = write->small ? 1 : channel->device_count,
        .done = on_source_pinned,
    };
    return pins_acquire(&write->wait, error);
}

bool payload_write(struct rdma_channel *channel, struct outbound *outbound, struct error *error)
{
    struct content *content = &channel->content;
    if (outbound->index >= WIRE_IMMEDIATE_ACK)
        return error_set(error, STATUS_INVALID_ARGUMENT, "request index %u is reserved",
                         outbound->index);
    struct write *write = content->spare ? content->spare : malloc(sizeof(*write));
    if (!write)
        return error_no_memory(error);
    content->spare = NULL;
    *write = (struct write){
        .channel = channel,
        .outbound = outbound,
        .source = {.layout = outbound->layout, .selection = outbound->selection},
    };
    TAILQ_INSERT_TAIL(&content->all, write, in_all);
    enum pin_result result = prepare(channel, write, error);
    if (result == PINS_FAILED) {
        write_free(content, write);
        return false;
    }
    if (result == PINS_READY)
        enqueue(content, write);
    outbound->transport_data = write;
    return true;
}

static void stop_posting(struct write *write)
{
    struct content *content = &write->channel->content;
    pins_cancel(&write->wait);
    if (write->state == WRITE_QUEUED) {
        TAILQ_REMOVE(write->small ? &content->small : &content->bulk_by_age, write, in_queue);
        if (!write->small)
            TAILQ_REMOVE(&content->bulk_by_turn, write, in_turns);
    }
    write->state = write->chunks_in_flight ? WRITE_DRAINING : WRITE_FINISHED;
    if (write->state == WRITE_FINISHED) {
        TAILQ_INSERT_TAIL(&content->finished, write, in_queue);
        channel_announce_later(write->channel);
    }
}

void payload_stop_write(struct outbound *outbound)
{
    struct write *write = outbound->transport_data;
    if (write->state < WRITE_DRAINING)
        stop_posting(write);
}

static struct write_segment next_segment(struct write *write, const struct lane *lane,
                                         uint64_t position, uint64_t limit)
{
    if (!limit)
        return (struct write_segment){0};
    struct piece source = range_walk_at(&write->source, position, limit);
    const struct memory *memory = source.memory;
    const struct pin *pin = pin_find(memory, lane->pair.device);
    uint64_t part = source.offset / pin->part_size;
    limit = MIN(source.length, (part + 1) * pin->part_size - source.offset);
    struct target_piece target = target_at(&write->target, position, limit, lane->peer_key);
    return (struct write_segment){
        .pointer = memory->kind == MEMORY_MEMFD ? memory->base + source.offset : NULL,
        .source = source.offset,
        .target = target.address,
        .source_key = pin->parts[part]->lkey,
        .target_key = target.key,
        .length = (uint32_t)target.length,
    };
}

static uint64_t paced(const struct write *write, uint64_t bytes)
{
    bool is_gentle = !write->small && write->channel->content.gentle_chunks;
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
    for (;;) {
        uint64_t left = size - chunk.bytes;
        struct write_segment segment =
            next_segment(write, lane, outbound->posted + chunk.bytes, left);
        if (segment.length == left || lane_room(lane) < SENDS_TO_GO_ON) {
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

bool payload_stage_small(struct rdma_channel *channel)
{
    struct write *write = TAILQ_FIRST(&channel->content.small);
    if (!write || !has_room(channel->ordered, write))
        return false;
    stage_chunk(write, channel->ordered);
    if (!TAILQ_EMPTY(&channel->content.bulk_by_age))
        channel->content.gentle_chunks = GENTLE_CHUNKS;
    return true;
}

/* The least loaded lane with room. Among equals, the one that has waited longest. */
static struct lane *choose_lane(struct rdma_channel *channel, const struct write *write)
{
    struct content *content = &channel->content;
    struct lane *best = NULL;
    size_t first = content->next_lane;
    for (size_t i = 0; i < channel->bulk_count; i++) {
        size_t at = (first + i) % channel->bulk_count;
        struct lane *lane = channel->bulk[at];
        if (has_room(lane, write) && (!best || lane->bytes_in_flight < best->bytes_in_flight)) {
            best = lane;
            content->next_lane = at + 1;
        }
    }
    return best;
}

/* Every other chunk is the oldest write's, and the rest go round. Going round alone would finish
 * equal tensors all at once, and leave the wire idle while their reader asks for more. */
bool payload_stage_bulk(struct rdma_channel *channel)
{
    struct content *content = &channel->content;
    struct write *write =
        TAILQ_FIRST(content->oldest_is_next ? &content->bulk_by_age : &content->bulk_by_turn);
    struct lane *lane = write ? choose_lane(channel, write) : NULL;
    if (!lane)
        return false;
    content->oldest_is_next = !content->oldest_is_next;
    TAILQ_REMOVE(&content->bulk_by_turn, write, in_turns);
    TAILQ_INSERT_TAIL(&content->bulk_by_turn, write, in_turns);
    stage_chunk(write, lane);
    content->gentle_chunks -= content->gentle_chunks > 0;
    return true;
}

void payload_on_retired(struct rdma_channel *channel, struct write *write)
{
    if (--write->chunks_in_flight == 0 && write->state == WRITE_DRAINING &&
        channel->state == CHANNEL_READY)
        end_write(write, NULL);
}

void payload_announce(struct rdma_channel *channel)
{
    struct write *write;
    while (channel->state == CHANNEL_READY && (write = TAILQ_FIRST(&channel->content.finished))) {
        TAILQ_REMOVE(&channel->content.finished, write, in_queue);
        end_write(write, NULL);
    }
}

void payload_release(struct content *content)
{
    for (struct write *write; (write = TAILQ_FIRST(&content->all));)
        write_free(content, write);
    free(content->spare);
    struct exposing *exposing;
    struct exposing *next;
    LIST_FOREACH_SAFE (exposing, &content->exposing, link, next) {
        pins_cancel(&exposing->wait);
        free(exposing);
    }
    *content = (struct content){0};
    payload_init(content);
}
