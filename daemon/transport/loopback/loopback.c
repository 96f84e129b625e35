/* Small content is copied on the loop. Large content is cut into chunks, and the copies in progress
 * take turns at a few worker jobs, so that a short one does not wait for a long one to end. */
#include "daemon/transport/loopback/loopback.h"

#include "common/byte_queue.h"
#include "daemon/transport/content.h"
#include "daemon/transport/large_writes.h"

#include <event2/event.h>
#include <sched.h>
#include <stdlib.h>

#define JOBS_MAX 8
#define CHUNK_MIN (512 * KIB)
#define CHUNK_MAX (8 * MIB)

struct copy_job {
    struct job job;
    struct loopback *loopback;
    struct outbound *outbound; /* NULL: the slot is free */
    struct range_walk from;
    struct range_walk to;
    uint64_t position;
    uint64_t offset; /* of the write in `to` */
    uint64_t size;
};

struct loopback {
    struct channel channel;
    struct context *context;
    struct event *turn;
    struct byte_queue messages;
    struct byte_queue delivering; /* not `messages`, to which handlers append meanwhile */
    struct outbound_queue empty_writes;
    struct outbound_queue small_writes;
    struct large_writes large_writes;
    struct copy_job chunks[JOBS_MAX];
    unsigned jobs_allowed;
    unsigned jobs_running;
    bool is_broken;
    bool is_failure_told;
    bool is_closing;
    struct error failure;
};

static struct loopback *loopback_of(struct channel *channel)
{
    return CONTAINER_OF(channel, struct loopback, channel);
}

static bool is_working(const struct loopback *loopback)
{
    return !loopback->is_broken && !loopback->is_closing;
}

static void take_turn_soon(struct loopback *loopback)
{
    event_active(loopback->turn, EV_TIMEOUT, 0);
}

/* `failure` has been filled. */
static void break_down(struct loopback *loopback)
{
    loopback->is_broken = true;
    take_turn_soon(loopback);
}

static void copy_content(struct range_walk *from, struct range_walk *to, uint64_t position,
                         uint64_t offset, uint64_t size)
{
    for (uint64_t end = position + size; position < end;) {
        struct piece piece = range_walk_at(from, position, end - position);
        content_scatter(to, offset + position, piece_data(piece), piece.length);
        position += piece.length;
    }
}

static void report_content(struct loopback *loopback, uint32_t index, uint64_t size)
{
    loopback->context->counters.local_bytes += size;
    loopback->context->counters.copied_bytes += size;
    if (is_working(loopback))
        loopback->channel.events->content(loopback->channel.owner, index, size);
}

static void report_written(struct loopback *loopback, struct outbound *outbound)
{
    if (is_working(loopback))
        loopback->channel.events->written(loopback->channel.owner, outbound, NULL);
}

static void run_chunk(struct job *job)
{
    struct copy_job *chunk = CONTAINER_OF(job, struct copy_job, job);
    copy_content(&chunk->from, &chunk->to, chunk->position, chunk->offset, chunk->size);
}

static void finish_chunk(struct job *job)
{
    struct copy_job *chunk = CONTAINER_OF(job, struct copy_job, job);
    struct loopback *loopback = chunk->loopback;
    report_content(loopback, chunk->outbound->index, chunk->size);
    large_writes_retire(&loopback->large_writes, chunk->outbound);
    chunk->outbound = NULL;
    loopback->jobs_running--;
    take_turn_soon(loopback);
}

static void start_chunk(struct loopback *loopback, struct copy_job *chunk,
                        struct outbound *outbound)
{
    uint64_t share =
        MIN(MAX(howmany(outbound->bytes, loopback->jobs_allowed), CHUNK_MIN), CHUNK_MAX);
    uint64_t size = MIN(share, outbound->bytes - outbound->posted);
    struct inbound *inbound =
        content_admit(&loopback->channel, outbound->index, outbound->offset + outbound->posted,
                      size, &loopback->failure);
    if (!inbound) {
        break_down(loopback);
        return;
    }
    *chunk = (struct copy_job){
        .job = {.run = run_chunk, .finish = finish_chunk},
        .loopback = loopback,
        .outbound = outbound,
        .from = walk_of_outbound(outbound),
        .to = {.layout = inbound->ranges},
        .position = outbound->posted,
        .offset = outbound->offset,
        .size = size,
    };
    large_writes_post(&loopback->large_writes, outbound, size);
    loopback->jobs_running++;
    workers_submit(loopback->context->workers, QUEUE_COMPUTE, &chunk->job);
}

static void start_chunks(struct loopback *loopback)
{
    for (unsigned i = 0; i < loopback->jobs_allowed; i++) {
        struct outbound *outbound = large_writes_next(&loopback->large_writes);
        if (outbound && is_working(loopback) && !loopback->chunks[i].outbound)
            start_chunk(loopback, &loopback->chunks[i], outbound);
    }
}

static void copy_small(struct loopback *loopback, struct outbound *outbound)
{
    struct inbound *inbound = content_admit(&loopback->channel, outbound->index, outbound->offset,
                                            outbound->bytes, &loopback->failure);
    if (!inbound) {
        break_down(loopback);
        return;
    }
    struct range_walk from = walk_of_outbound(outbound);
    copy_content(&from, &(struct range_walk){.layout = inbound->ranges}, 0, outbound->offset,
                 outbound->bytes);
    outbound->posted = outbound->bytes;
    report_content(loopback, outbound->index, outbound->bytes);
    report_written(loopback, outbound);
}

static void serve_writes(struct loopback *loopback)
{
    for (struct outbound *ended; (ended = large_writes_pop_ended(&loopback->large_writes));)
        report_written(loopback, ended);
    for (uint64_t spent = 0;
         is_working(loopback) && loopback->small_writes.first && spent < CONTENT_TURN_BUDGET;) {
        spent += loopback->small_writes.first->bytes;
        copy_small(loopback, outbound_queue_pop(&loopback->small_writes));
    }
    /* Every empty write goes in this turn, since none may arrive after a later message. */
    while (is_working(loopback) && loopback->empty_writes.first) {
        struct outbound *outbound = outbound_queue_pop(&loopback->empty_writes);
        report_content(loopback, outbound->index, 0);
        report_written(loopback, outbound);
    }
}

static void deliver_messages(struct loopback *loopback)
{
    if (byte_queue_size(&loopback->delivering) == 0) {
        struct byte_queue spare = loopback->delivering;
        loopback->delivering = loopback->messages;
        loopback->messages = spare;
    }
    struct bytes stream = byte_queue_peek(&loopback->delivering);
    stream.size = MIN(stream.size, CONTENT_TURN_BUDGET);
    if (!is_working(loopback) || stream.size == 0)
        return;
    loopback->channel.events->messages(loopback->channel.owner, stream);
    byte_queue_consume(&loopback->delivering, stream.size);
}

static void destroy(struct loopback *loopback)
{
    large_writes_release(&loopback->large_writes);
    struct channel channel = loopback->channel;
    workers_release(loopback->context->workers, &loopback->messages);
    workers_release(loopback->context->workers, &loopback->delivering);
    event_free(loopback->turn);
    free(loopback);
    channel.events->closed(channel.owner);
}

static bool has_backlog(const struct loopback *loopback)
{
    return loopback->small_writes.first || byte_queue_size(&loopback->delivering);
}

static void take_turn(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct loopback *loopback = argument;
    if (loopback->is_closing) {
        if (loopback->jobs_running == 0)
            destroy(loopback);
    } else if (loopback->is_broken) {
        if (!loopback->is_failure_told) {
            loopback->is_failure_told = true;
            loopback->channel.events->failed(loopback->channel.owner, &loopback->failure);
        }
    } else {
        start_chunks(loopback);
        serve_writes(loopback);
        bool was_behind = byte_queue_size(&loopback->delivering) > 0;
        deliver_messages(loopback);
        /* A timer lets the loop look at its sockets first, which an active event would not. */
        if (is_working(loopback) && (was_behind || has_backlog(loopback)))
            evtimer_add(loopback->turn, &(struct timeval){0});
    }
}

static void send_message(struct channel *channel, struct bytes message)
{
    struct loopback *loopback = loopback_of(channel);
    if (!is_working(loopback))
        return;
    if (!content_backlog_fits(loopback->context, byte_queue_size(&loopback->messages),
                              &loopback->failure)) {
        break_down(loopback);
    } else if (!byte_queue_append(&loopback->messages, message)) {
        error_no_memory(&loopback->failure);
        break_down(loopback);
    }
}

static void flush(struct channel *channel)
{
    struct loopback *loopback = loopback_of(channel);
    if (!evtimer_pending(loopback->turn, NULL))
        take_turn_soon(loopback);
}

static bool write_content(struct channel *channel, struct outbound *outbound, struct error *error)
{
    struct loopback *loopback = loopback_of(channel);
    outbound->posted = 0;
    if (outbound->bytes > CONTENT_SMALL_MAX)
        return large_writes_add(&loopback->large_writes, outbound, error);
    outbound_queue_push(outbound->bytes ? &loopback->small_writes : &loopback->empty_writes,
                        outbound);
    return true;
}

static void stop_write(struct channel *channel, struct outbound *outbound)
{
    struct loopback *loopback = loopback_of(channel);
    if (outbound->bytes > CONTENT_SMALL_MAX) {
        large_writes_stop(&loopback->large_writes, outbound);
        take_turn_soon(loopback);
    }
}

static void close_channel(struct channel *channel)
{
    struct loopback *loopback = loopback_of(channel);
    loopback->is_closing = true;
    take_turn_soon(loopback);
}

static const struct channel_ops loopback_ops = {
    .name = "local",
    .send = send_message,
    .flush = flush,
    .expose = content_expose,
    .write = write_content,
    .stop_write = stop_write,
    .close = close_channel,
};

static unsigned count_jobs_allowed(const struct settings *settings)
{
    cpu_set_t cpus;
    int64_t count = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : JOBS_MAX;
    return (unsigned)MAX(1, MIN(MIN(count, settings->workers), JOBS_MAX));
}

struct channel *loopback_channel_new(struct context *context, const struct channel_events *events,
                                     void *owner, struct error *error)
{
    struct loopback *loopback = calloc(1, sizeof(*loopback));
    if (!loopback || !(loopback->turn = evtimer_new(context->base, take_turn, loopback))) {
        free(loopback);
        error_no_memory(error);
        return NULL;
    }
    loopback->channel = (struct channel){&loopback_ops, events, owner};
    loopback->context = context;
    loopback->jobs_allowed = count_jobs_allowed(context->settings);
    large_writes_init(&loopback->large_writes);
    return &loopback->channel;
}
