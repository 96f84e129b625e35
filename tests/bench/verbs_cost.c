/* The CPU time of the real verbs transport and protocol code, over adapters that cost nothing. It
 * is no bandwidth: no tensor's bytes move, and neither a provider nor a client's socket is counted.
 *
 * Two daemons' loops take turns on one thread, joined by eight rails, with default settings. Each
 * end's time is counted apart. Prints JSON. An argument picks one workload by its name. */
#include "common/byte_queue.h"
#include "common/dtype.h"
#include "daemon/config/config.h"
#include "daemon/transport/memory.h"
#include "daemon/transport/verbs/rdma.h"
#include "tests/bench/costless/adapters.h"
#include "tests/bench/protocol_end.h"

#include <event2/event.h>
#include <event2/thread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REGION_SIZE (4 * GIB)
#define BLOCKS_MAX 256
#define SETUP_PATIENCE (60 * SECOND)
#define EIGHT_ADAPTERS_BYTES_PER_NS 400.0

/* A tensor is `blocks` pieces of `length` bytes, which if several are scattered at both ends. */
static const struct workload {
    const char *name;
    uint64_t length, blocks, in_flight, per_round;
} workloads[] = {
    {"4 KiB tensors", 4 * KIB, 1, 64, 40000},
    {"1 MiB tensors", MIB, 1, 64, 40000},
    {"32 MiB tensors", 32 * MIB, 1, 4, 4000},
    {"scattered 32 KiB blocks", 32 * KIB, BLOCKS_MAX, 8, 4000},
};

struct side {
    struct protocol_end end;
    struct context context;
    struct channel *channel;
    struct memory *memory;
    struct side *other;
    struct byte_queue setup; /* from the other end: a size, and then a message of that size */
    struct byte_queue partial;
    bool is_ready;
    int64_t next_step;
    uint32_t order[BLOCKS_MAX];
};

static struct side sender, reader;

static void send_message(void *link, const struct wire_message *message, bool lazy)
{
    (void)lazy;
    struct channel *channel = ((struct side *)link)->channel;
    uint8_t encoded[8 * KIB];
    size_t size = wire_encode(message, encoded, sizeof(encoded));
    require(size && size <= sizeof(encoded));
    channel->ops->send(channel, (struct bytes){encoded, size});
}

static enum exposure expose(void *link, struct inbound *inbound, struct error *error)
{
    struct channel *channel = ((struct side *)link)->channel;
    return channel->ops->expose(channel, inbound, error);
}

static bool start_write(void *link, struct outbound *outbound, struct error *error)
{
    struct channel *channel = ((struct side *)link)->channel;
    return channel->ops->write(channel, outbound, error);
}

static void stop_write(void *link, struct outbound *outbound)
{
    struct channel *channel = ((struct side *)link)->channel;
    channel->ops->stop_write(channel, outbound);
}

static void on_messages(void *owner, struct bytes stream)
{
    struct side *side = owner;
    if (!byte_queue_size(&side->partial)) {
        size_t read = end_read(&side->end, stream);
        require(byte_queue_append(&side->partial,
                                  (struct bytes){stream.data + read, stream.size - read}));
        return;
    }
    require(byte_queue_append(&side->partial, stream));
    byte_queue_consume(&side->partial, end_read(&side->end, byte_queue_peek(&side->partial)));
}

static struct inbound *find_inbound(void *owner, uint32_t index)
{
    return rendezvous_find_inbound(((struct side *)owner)->end.peer, index);
}

static void on_content(void *owner, uint32_t index, uint64_t bytes)
{
    rendezvous_on_content(((struct side *)owner)->end.peer, index, bytes);
}

static void on_exposed(void *owner, struct inbound *inbound, const struct error *error)
{
    rendezvous_on_exposed(((struct side *)owner)->end.peer, inbound, error);
}

static void on_written(void *owner, struct outbound *outbound, const struct error *error)
{
    rendezvous_on_written(((struct side *)owner)->end.peer, outbound, error);
}

static void on_failed(void *owner, const struct error *error)
{
    (void)owner;
    bench_error = *error;
    require(false);
}

static void send_setup(void *owner, struct bytes message)
{
    struct byte_queue *queue = &((struct side *)owner)->other->setup;
    struct bytes size = {(const uint8_t *)&message.size, sizeof(message.size)};
    require(byte_queue_append(queue, size) && byte_queue_append(queue, message));
}

static void on_ready(void *owner)
{
    ((struct side *)owner)->is_ready = true;
}

static void start(struct side *side, struct side *other, const struct settings *settings)
{
    static const struct channel_events events = {.messages = on_messages,
                                                 .find_inbound = find_inbound,
                                                 .content = on_content,
                                                 .exposed = on_exposed,
                                                 .written = on_written,
                                                 .failed = on_failed};
    static const struct rdma_setup_events setup = {.send_setup = send_setup, .ready = on_ready};
    static const struct link_io link_io = {
        .send = send_message, .expose = expose, .write = start_write, .stop_write = stop_write};
    struct context *context = &side->context;
    side->other = other;
    *context = (struct context){
        .base = event_base_new(), .settings = settings, .boot = side == &sender ? 1 : 2};
    require(context->base);
    context->workers = workers_new(context->base, 2, &bench_error);
    require(context->workers);
    struct rdma *rdma = rdma_new(context, &bench_error);
    require(rdma);
    side->channel = rdma_channel_new(rdma, side == &sender, &events, &setup, side, &bench_error);
    require(side->channel);
    end_start(&side->end, context->boot, settings, &context->counters, &link_io);

    int fd = memfd_create("region", 0);
    require(ftruncate(fd, REGION_SIZE) == 0);
    side->memory = memory_open(context, fd, REGION_SIZE, NULL, NULL, NULL, &bench_error);
    require(side->memory);
    for (uint32_t i = 0; i < BLOCKS_MAX; i++)
        side->order[i] = (i * (side == &sender ? 37 : 101)) % BLOCKS_MAX;
}

static void turn_loop(struct side *side)
{
    for (size_t size; byte_queue_take(&side->setup, &size, sizeof(size));)
        rdma_channel_on_setup(side->channel, byte_queue_pop(&side->setup, size));
    side->context.turn++;
    require(event_base_loop(side->context.base, EVLOOP_ONCE | EVLOOP_NONBLOCK) >= 0);
}

static bool has_all_rails(const struct side *side)
{
    json_t *rails = side->is_ready ? rdma_channel_rails(side->channel) : NULL;
    size_t count = json_array_size(rails);
    json_decref(rails);
    return count == COSTLESS_ADAPTERS;
}

static void connect_sides(void)
{
    int64_t deadline = monotonic_now() + SETUP_PATIENCE;
    while (!has_all_rails(&sender) || !has_all_rails(&reader)) {
        require(monotonic_now() < deadline ||
                error_set(&bench_error, STATUS_DEADLINE_EXCEEDED, "some rail did not come up"));
        turn_loop(&sender);
        turn_loop(&reader);
    }
    /* As daemon_run has it under load. */
    sender.context.is_polling = reader.context.is_polling = true;
}

/* Starts transfers until the reader has `in_flight`, or `last_step` is reached. */
static void take_turn(struct side *side, const struct workload *workload,
                      const struct tensor_meta *meta, int64_t last_step)
{
    int64_t began = cpu_time();
    int64_t limit = MIN((int64_t)(reader.end.successes + workload->in_flight), last_step);
    for (; side->next_step < limit; side->next_step++) {
        uint64_t slot = (uint64_t)side->next_step % workload->in_flight;
        struct range range = {.memory = side->memory,
                              .offset = slot * 2 * workload->length * workload->blocks,
                              .length = workload->length,
                              .count = workload->blocks,
                              .stride = 2 * workload->length,
                              .indexes = workload->blocks > 1 ? side->order : NULL};
        (side == &sender ? end_publish : end_receive)(&side->end, side->next_step, meta, &range);
    }
    turn_loop(side);
    end_finish_turn(&side->end);
    side->channel->ops->flush(side->channel);
    side->end.busy += cpu_time() - began;
}

static json_t *measure(const struct workload *workload)
{
    struct tensor_meta meta;
    uint64_t size = workload->length * workload->blocks;
    require(tensor_meta_init(&meta, DTYPE_UINT8, &size, 1, 0, &bench_error));
    struct counters before = sender.context.counters;
    for (int round = 0; round < ROUNDS; round++) {
        int64_t last_step = reader.next_step + (int64_t)workload->per_round;
        while ((int64_t)reader.end.successes < last_step) {
            take_turn(&reader, workload, &meta, last_step);
            take_turn(&sender, workload, &meta, last_step);
        }
        end_finish_round(&sender.end, round, workload->per_round * workload->blocks);
        end_finish_round(&reader.end, round, workload->per_round * workload->blocks);
    }
    const struct counters *after = &sender.context.counters;
    uint64_t tensors = ROUNDS * workload->per_round;
    require(after->rdma_sent_bytes - before.rdma_sent_bytes == tensors * size);
    double pieces = (double)(tensors * workload->blocks);
    double sender_ns = end_median(&sender.end), reader_ns = end_median(&reader.end);
    double wire_ns = (double)workload->length / EIGHT_ADAPTERS_BYTES_PER_NS;
    return json_pack("{sf sf sf sf sf}", "sender_ns", sender_ns, "reader_ns", reader_ns,
                     "cores_for_eight_adapters", MAX(sender_ns, reader_ns) / wire_ns,
                     "work_requests",
                     (double)(after->work_requests - before.work_requests) / pieces, "doorbells",
                     (double)(after->doorbells - before.doorbells) / pieces);
}

int main(int argc, char **argv)
{
    /* Each end waits out the other's turn, which it would not on a host of its own. */
    const struct config_source source = {.overrides = (const char *[]){"daemon.busy_poll=10ms"},
                                         .override_count = 1};
    static struct settings settings;
    require(evthread_use_pthreads() == 0 && config_load(&source, &settings, &bench_error));
    start(&sender, &reader, &settings);
    start(&reader, &sender, &settings);
    connect_sides();
    json_t *results = json_object();
    for (size_t i = 0; i < ARRAY_SIZE(workloads); i++)
        if (argc < 2 || strcmp(argv[1], workloads[i].name) == 0)
            json_object_set_new(results, workloads[i].name, measure(&workloads[i]));
    json_dumpf(results, stdout, JSON_INDENT(1) | JSON_REAL_PRECISION(4));
    puts("");
    return EXIT_SUCCESS;
}
