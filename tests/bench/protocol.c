/* How many transfers a second one core of the protocol code can do.
 *
 * Two rendezvous instances share a thread. A transfer is a publish, a receive that hits the cache,
 * content and SETTLE, and every message is encoded and decoded. No payload moves. Each daemon's
 * CPU time is counted apart, since in use each has a core of its own. Prints JSON. */
#include "common/dtype.h"
#include "daemon/config/config.h"
#include "tests/bench/protocol_end.h"

#include <stdio.h>
#include <stdlib.h>

#define IN_FLIGHT 64
#define BATCHES 2000
#define TENSOR_BYTES 4096

struct side {
    struct protocol_end end;
    struct counters counters;
    uint8_t sent[2UL * IN_FLIGHT * 1024];
    size_t sent_size;
    struct outbound *writes[IN_FLIGHT];
    uint32_t written[IN_FLIGHT];
    size_t write_count;
};

static struct side sender;
static struct side reader;

static void send_message(void *link, const struct wire_message *message, bool lazy)
{
    (void)lazy;
    struct side *side = link;
    side->sent_size +=
        wire_encode(message, side->sent + side->sent_size, sizeof(side->sent) - side->sent_size);
    require(side->sent_size <= sizeof(side->sent));
}

static enum exposure expose(void *link, struct inbound *inbound, struct error *failure)
{
    (void)link;
    (void)failure;
    inbound->target.rkey = 1;
    return EXPOSURE_READY;
}

static bool start_write(void *link, struct outbound *outbound, struct error *failure)
{
    (void)failure;
    struct side *side = link;
    side->writes[side->write_count++] = outbound;
    return true;
}

static void deliver(struct side *from, struct side *to)
{
    require(end_read(&to->end, (struct bytes){from->sent, from->sent_size}) == from->sent_size);
    from->sent_size = 0;
}

static void run_batch(const struct tensor_meta *meta, int64_t first_step)
{
    const struct range whole = {.length = TENSOR_BYTES, .count = 1};
    int64_t start = cpu_time();
    for (int64_t step = first_step; step < first_step + IN_FLIGHT; step++)
        end_receive(&reader.end, step, meta, &whole);
    int64_t asked = cpu_time();
    for (int64_t step = first_step; step < first_step + IN_FLIGHT; step++)
        end_publish(&sender.end, step, meta, &whole);
    deliver(&reader, &sender);
    for (size_t i = 0; i < sender.write_count; i++) {
        sender.written[i] = sender.writes[i]->index;
        sender.writes[i]->posted = TENSOR_BYTES;
        rendezvous_on_written(sender.end.peer, sender.writes[i], NULL);
    }
    end_finish_turn(&sender.end);
    int64_t served = cpu_time();
    for (size_t i = 0; i < sender.write_count; i++)
        rendezvous_on_content(reader.end.peer, sender.written[i], TENSOR_BYTES);
    sender.write_count = 0;
    deliver(&sender, &reader);
    end_finish_turn(&reader.end);
    sender.end.busy += served - asked;
    reader.end.busy += asked - start + cpu_time() - served;
}

int main(void)
{
    static const struct link_io link_io = {
        .send = send_message, .expose = expose, .write = start_write};
    static struct settings settings;
    require(config_load(&(struct config_source){0}, &settings, &bench_error));
    end_start(&sender.end, 1, &settings, &sender.counters, &link_io);
    end_start(&reader.end, 2, &settings, &reader.counters, &link_io);
    struct tensor_meta meta;
    require(tensor_meta_init(&meta, DTYPE_UINT8, (uint64_t[]){TENSOR_BYTES}, 1, 0, &bench_error));

    int64_t step = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (int batch = 0; batch < BATCHES; batch++, step += IN_FLIGHT)
            run_batch(&meta, step);
        end_finish_round(&sender.end, round, (uint64_t)BATCHES * IN_FLIGHT);
        end_finish_round(&reader.end, round, (uint64_t)BATCHES * IN_FLIGHT);
    }
    require(reader.end.successes == (uint64_t)step);
    double sender_ns = end_median(&sender.end);
    double reader_ns = end_median(&reader.end);
    printf("{\"sender_ns\": %.0f, \"reader_ns\": %.0f, \"transfers_per_second\": %.0f, "
           "\"transfers_per_second_both_ends\": %.0f}\n",
           sender_ns, reader_ns, SECOND / MAX(sender_ns, reader_ns),
           SECOND / (sender_ns + reader_ns));
    return EXIT_SUCCESS;
}
