/* Large content. The sender cuts it into chunks, announces each on the ordered lane, and has a bulk
 * lane's thread send its bytes. The receiver checks the announcement on the loop, has its own
 * thread read the bytes into place, and answers FRAME_READ, which frees the source and opens the
 * window.
 *
 * The kernel reads a lent chunk's pages as late as the receiver's read, even after a reset, when
 * the source may hold something else. So such a chunk counts only after FRAME_INTACT, by which the
 * sender says that it still held the source when FRAME_READ came. */
#include "daemon/transport/tcp/internal.h"
#include "daemon/transport/tcp/pump.h"
#include "daemon/transport/tcp/window.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Less than this is not worth a second lane, nor the round trip that lending costs. */
#define CHUNK_WORTHWHILE (256 * KIB)

struct outgoing_chunk {
    struct outbound *outbound;
    uint64_t number;
    int64_t posted_at;
    uint32_t size;
    bool is_lent;
    bool filled_window;
};

struct incoming_chunk {
    uint32_t index;
    uint32_t size;
    bool is_lent;
};

/* The counts of chunks only grow, and each is at most the one before it. */
struct bulk_lane {
    struct pump *pump;
    uint8_t number;

    struct outgoing_chunk sent[PUMP_DEPTH];
    uint64_t posted;
    uint64_t read_by_peer;
    uint64_t retired;
    uint64_t bytes_in_flight;

    struct incoming_chunk coming[PUMP_DEPTH];
    uint64_t announced;
    uint64_t arrived;
    uint64_t reported;
};

struct bulk {
    int notify_fd;
    struct event *notified;
    uint64_t chunks_posted;
    struct window window;
    bool must_wake;
    unsigned lane_count;
    struct bulk_lane lanes[];
};

static void retire_sent(struct tcp_channel *tcp, struct bulk_lane *lane, uint64_t finished)
{
    for (; lane->retired < MIN(finished, lane->read_by_peer); lane->retired++) {
        const struct outgoing_chunk *chunk = &lane->sent[lane->retired % PUMP_DEPTH];
        if (chunk->is_lent)
            tcp_queue_frame(tcp, (struct frame){.type = FRAME_INTACT, .lane = lane->number}, 0);
        lane->bytes_in_flight -= chunk->size;
        tcp->context->counters.tcp_sent_bytes += chunk->size;
        if (tcp->is_encrypted)
            tcp->context->counters.copied_bytes += chunk->size;
        window_on_answer(&tcp->bulk->window, chunk->size, monotonic_now() - chunk->posted_at,
                         chunk->filled_window);
        large_writes_retire(&tcp->large_writes, chunk->outbound);
    }
}

/* Reports the chunks that are in, up to the first that still waits for FRAME_INTACT. */
static void report_arrived(struct tcp_channel *tcp, struct bulk_lane *lane)
{
    while (lane->reported < lane->arrived && tcp_is_working(tcp)) {
        struct incoming_chunk chunk = lane->coming[lane->reported % PUMP_DEPTH];
        if (chunk.is_lent)
            return;
        lane->reported++;
        tcp->context->counters.tcp_received_bytes += chunk.size;
        if (tcp->is_encrypted)
            tcp->context->counters.copied_bytes += chunk.size;
        tcp->channel.events->content(tcp->channel.owner, chunk.index, chunk.size);
    }
}

static void serve_lane(struct tcp_channel *tcp, struct bulk_lane *lane)
{
    struct pump_progress progress;
    struct error error;
    if (!pump_poll(lane->pump, lane->read_by_peer, &progress, &error)) {
        tcp_break(tcp, &error);
        return;
    }
    retire_sent(tcp, lane, progress.finished[DIRECTION_OUT]);
    for (; lane->arrived < progress.finished[DIRECTION_IN]; lane->arrived++)
        tcp_queue_frame(tcp, (struct frame){.type = FRAME_READ, .lane = lane->number}, 0);
    report_arrived(tcp, lane);
}

static void on_notified(evutil_socket_t fd, short what, void *argument)
{
    struct tcp_channel *tcp = argument;
    if (what & EV_READ)
        eventfd_read(fd, &(eventfd_t){0});
    for (unsigned i = 0; i < tcp->bulk->lane_count && tcp_is_working(tcp); i++)
        serve_lane(tcp, &tcp->bulk->lanes[i]);
    tcp_report_written(tcp);
    tcp_flush(tcp);
}

struct tcp_remains *bulk_remains(const struct bulk *bulk)
{
    size_t most = (size_t)2 * PUMP_DEPTH * bulk->lane_count;
    struct tcp_remains *remains = calloc(1, sizeof(*remains) + most * sizeof(*remains->chunks));
    for (unsigned i = 0; remains && i < bulk->lane_count; i++) {
        const struct bulk_lane *lane = &bulk->lanes[i];
        remains->announced_here += lane->announced;
        for (uint64_t at = lane->retired; at < lane->posted; at++) {
            const struct outgoing_chunk *chunk = &lane->sent[at % PUMP_DEPTH];
            remains->chunks[remains->count++] = (struct unfinished_chunk){
                .outbound = chunk->outbound, .number = chunk->number, .size = chunk->size};
        }
        for (uint64_t at = lane->reported; at < lane->announced; at++) {
            const struct incoming_chunk *chunk = &lane->coming[at % PUMP_DEPTH];
            remains->chunks[remains->count++] =
                (struct unfinished_chunk){.index = chunk->index, .size = chunk->size};
        }
    }
    return remains;
}

void bulk_stop(struct bulk *bulk)
{
    if (bulk->notified)
        event_free(bulk->notified);
    bulk->notified = NULL;
    for (unsigned i = 0; i < bulk->lane_count; i++)
        pump_stop(bulk->lanes[i].pump);
}

void bulk_free(struct bulk *bulk)
{
    for (unsigned i = 0; i < bulk->lane_count; i++)
        pump_free(bulk->lanes[i].pump);
    if (bulk->notify_fd >= 0)
        close(bulk->notify_fd);
    free(bulk);
}

static bool equip(struct tcp_channel *tcp, struct bulk *bulk, struct error *error)
{
    bulk->window = window_new();
    bulk->notify_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bulk->notify_fd < 0)
        return error_set_errno(error, errno, "cannot make bulk lanes");
    for (; bulk->lane_count < tcp->streams; bulk->lane_count++) {
        struct bulk_lane *lane = &bulk->lanes[bulk->lane_count];
        lane->number = (uint8_t)(bulk->lane_count + 1);
        if (!(lane->pump = pump_new(bulk->notify_fd)))
            return error_no_memory(error);
    }
    bulk->notified =
        event_new(tcp->context->base, bulk->notify_fd, EV_READ | EV_PERSIST, on_notified, tcp);
    return (bulk->notified && event_add(bulk->notified, NULL) == 0) || error_no_memory(error);
}

static bool make_bulk(struct tcp_channel *tcp, struct error *error)
{
    struct bulk *bulk = calloc(1, sizeof(*bulk) + tcp->streams * sizeof(struct bulk_lane));
    if (!bulk)
        return error_no_memory(error);
    if (!equip(tcp, bulk, error)) {
        bulk_stop(bulk);
        bulk_free(bulk);
        return false;
    }
    tcp->bulk = bulk;
    return true;
}

/* The other end may use a lane before this end has been given its connection. */
static struct bulk_lane *find_lane(struct tcp_channel *tcp, unsigned number, struct error *error)
{
    if (number < 1 || number > tcp->streams) {
        error_set(error, STATUS_INTERNAL, "the link has no bulk lane %u", number);
        return NULL;
    }
    return tcp->bulk || make_bulk(tcp, error) ? &tcp->bulk->lanes[number - 1] : NULL;
}

bool bulk_add_lane(struct tcp_channel *tcp, unsigned number, struct tcp_socket *socket,
                   struct error *error)
{
    struct bulk_lane *lane = find_lane(tcp, number, error);
    if (lane && !pump_has_socket(lane->pump))
        return pump_start(lane->pump, socket, error);
    if (lane)
        error_set(error, STATUS_INTERNAL, "bulk lane %u was connected twice", number);
    tcp_socket_free(socket);
    return false;
}

static struct bulk_lane *emptiest_lane(struct bulk *bulk)
{
    struct bulk_lane *best = NULL;
    for (struct bulk_lane *lane = bulk->lanes; lane < bulk->lanes + bulk->lane_count; lane++) {
        bool has_room = pump_has_socket(lane->pump) && lane->bytes_in_flight < bulk->window.bytes &&
                        lane->posted - lane->retired < PUMP_DEPTH;
        if (has_room && (!best || lane->bytes_in_flight < best->bytes_in_flight))
            best = lane;
    }
    return best;
}

static void post_chunk(struct tcp_channel *tcp, struct bulk_lane *lane, struct outbound *outbound)
{
    struct bulk *bulk = tcp->bulk;
    uint64_t share = MAX(howmany(outbound->bytes, bulk->lane_count), CHUNK_WORTHWHILE);
    uint64_t largest = roundup(MIN(share, window_chunk_size(&bulk->window)), 64 * KIB);
    uint32_t size = (uint32_t)MIN(largest, outbound->bytes - outbound->posted);
    bool is_lent = !tcp->is_encrypted && size >= CHUNK_WORTHWHILE;
    struct frame frame = {
        .type = FRAME_CHUNK,
        .lane = lane->number,
        .is_lent = is_lent,
        .index = outbound->index,
        .size = size,
        .position = outbound->offset + outbound->posted,
    };
    if (!tcp_queue_frame(tcp, frame, 0))
        return;
    pump_queue(lane->pump, DIRECTION_OUT,
               &(struct pump_chunk){walk_of_outbound(outbound), outbound->posted, size, is_lent});
    lane->bytes_in_flight += size;
    lane->sent[lane->posted++ % PUMP_DEPTH] = (struct outgoing_chunk){
        .outbound = outbound,
        .number = bulk->chunks_posted++,
        .posted_at = monotonic_now(),
        .size = size,
        .is_lent = is_lent,
        .filled_window = lane->bytes_in_flight >= bulk->window.bytes,
    };
    bulk->must_wake = true;
    large_writes_post(&tcp->large_writes, outbound, size);
}

void bulk_post(struct tcp_channel *tcp)
{
    while (tcp->bulk && tcp_is_working(tcp)) {
        struct outbound *outbound = large_writes_next(&tcp->large_writes);
        struct bulk_lane *lane = outbound ? emptiest_lane(tcp->bulk) : NULL;
        if (!lane)
            return;
        post_chunk(tcp, lane, outbound);
    }
}

void bulk_make_way(struct tcp_channel *tcp)
{
    for (unsigned i = 0; tcp->bulk && i < tcp->bulk->lane_count; i++)
        pump_be_gentle(tcp->bulk->lanes[i].pump);
}

void bulk_wake(struct tcp_channel *tcp)
{
    if (!tcp->bulk || !tcp->bulk->must_wake)
        return;
    tcp->bulk->must_wake = false;
    for (unsigned i = 0; i < tcp->bulk->lane_count; i++)
        pump_wake(tcp->bulk->lanes[i].pump);
}

static bool on_chunk(struct tcp_channel *tcp, struct bulk_lane *lane, const struct frame *frame,
                     struct error *error)
{
    if (frame->size == 0 || lane->announced - lane->reported == PUMP_DEPTH)
        return error_set(error, STATUS_INTERNAL,
                         "a chunk on bulk lane %u is empty, or one more than the lane holds",
                         lane->number);
    struct inbound *inbound =
        content_admit(&tcp->channel, frame->index, frame->position, frame->size, error);
    if (!inbound)
        return false;
    pump_queue(lane->pump, DIRECTION_IN,
               &(struct pump_chunk){walk_of_inbound(inbound), frame->position, frame->size, false});
    lane->coming[lane->announced++ % PUMP_DEPTH] =
        (struct incoming_chunk){frame->index, frame->size, frame->is_lent};
    tcp->bulk->must_wake = true;
    return true;
}

bool bulk_on_frame(struct tcp_channel *tcp, const struct frame *frame, struct error *error)
{
    struct bulk_lane *lane = find_lane(tcp, frame->lane, error);
    if (!lane)
        return false;
    /* The threads are woken, and answers sent, once for all the frames of this read. */
    event_active(tcp->bulk->notified, EV_TIMEOUT, 0);
    if (frame->type == FRAME_CHUNK)
        return on_chunk(tcp, lane, frame, error);
    if (frame->type == FRAME_READ && lane->read_by_peer < lane->posted) {
        /* Report `written` now: the reader's SETTLE may be the next frame. */
        lane->read_by_peer++;
        serve_lane(tcp, lane);
        tcp_report_written(tcp);
        return true;
    }
    if (frame->type == FRAME_INTACT && lane->reported < lane->arrived) {
        lane->coming[lane->reported % PUMP_DEPTH].is_lent = false;
        report_arrived(tcp, lane);
        return true;
    }
    return error_set(error, STATUS_INTERNAL, "an answer on bulk lane %u has no chunk to go with",
                     lane->number);
}
