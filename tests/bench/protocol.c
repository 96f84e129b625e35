/* How many transfers a second one core of the protocol code can do.
 *
 * Two rendezvous instances share a thread. A transfer is a publish, a receive that hits the cache,
 * content and SETTLE, and every message is encoded and decoded. No payload moves. Each daemon's
 * time is counted apart, since in use each has a core of its own. Prints JSON. */
#include "common/dtype.h"
#include "daemon/rendezvous/link.h"
#include "daemon/rendezvous/rendezvous.h"

#include <stdio.h>
#include <stdlib.h>

#define IN_FLIGHT 64
#define ROUNDS 9
#define BATCHES 2000
#define TENSOR_BYTES 4096

struct side {
    struct rendezvous *rv;
    struct counters counters;
    struct rv_peer *peer;
    struct caller caller;
    uint8_t sent[2UL * IN_FLIGHT * 1024];
    size_t sent_size;
    struct outbound *writes[IN_FLIGHT];
    uint32_t written[IN_FLIGHT];
    size_t write_count;
    int64_t busy;
};

static struct side sender;
static struct side reader;
static struct error error;
static uint64_t successes;

static void require(bool condition)
{
    if (!condition) {
        fprintf(stderr, "protocol benchmark failed: %s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

static int64_t read_clock(void *host)
{
    (void)host;
    return monotonic_now();
}

static void ignore_alarm(void *host, int64_t time)
{
    (void)host;
    (void)time;
}

static void free_ranges(struct range_list *ranges)
{
    free(ranges);
}

static void on_done(struct caller *caller, uint64_t tag, const struct outcome *outcome)
{
    (void)tag;
    require(!outcome->failure);
    successes += caller == &reader.caller;
}

static void on_released(struct caller *caller, uint64_t tag, enum release_reason reason,
                        bool is_snapshot)
{
    (void)caller;
    (void)tag;
    (void)is_snapshot;
    require(reason == RELEASE_READ);
}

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
    for (size_t at = 0, size; at < from->sent_size; at += size) {
        struct wire_message message;
        struct wire_storage storage;
        require(
            wire_frame_size((struct bytes){from->sent + at, from->sent_size - at}, &size, &error) &&
            wire_decode((struct bytes){from->sent + at, size}, &message, &storage, &error));
        rendezvous_on_message(to->peer, &message);
        wire_storage_release(&storage);
    }
    from->sent_size = 0;
}

static struct range_list *one_range(void)
{
    struct range_list *list = range_list_new(1, 0, &error);
    require(list && range_list_add(list, &(struct range){.length = TENSOR_BYTES, .count = 1},
                                   TENSOR_BYTES, &error));
    return list;
}

static struct call call_for(struct side *side, int64_t step)
{
    return (struct call){{.caller = &side->caller},
                         (uint64_t)step + 1,
                         {.name = bytes_of_string("layers.17.attention/kv"), .step = step}};
}

static void run_batch(struct rv_route *route, const struct tensor_meta *meta, int64_t first_step)
{
    int64_t start = monotonic_now();
    for (int64_t step = first_step; step < first_step + IN_FLIGHT; step++) {
        struct call call = call_for(&reader, step);
        struct receive_request request = {.route = route, .buffer = one_range(), .expected = meta};
        require(rendezvous_receive(reader.rv, &call, &request, &error));
    }
    int64_t asked = monotonic_now();
    for (int64_t step = first_step; step < first_step + IN_FLIGHT; step++) {
        struct call call = call_for(&sender, step);
        struct publish_request request = {.meta = meta, .ranges = one_range()};
        require(rendezvous_publish(sender.rv, &call, &request, &error));
    }
    deliver(&reader, &sender);
    for (size_t i = 0; i < sender.write_count; i++) {
        sender.written[i] = sender.writes[i]->index;
        sender.writes[i]->posted = TENSOR_BYTES;
        rendezvous_on_written(sender.peer, sender.writes[i], NULL);
    }
    int64_t served = monotonic_now();
    for (size_t i = 0; i < sender.write_count; i++)
        rendezvous_on_content(reader.peer, sender.written[i], TENSOR_BYTES);
    rendezvous_on_events_written(reader.rv, &reader.caller, 0);
    sender.write_count = 0;
    deliver(&sender, &reader);
    sender.busy += served - asked;
    reader.busy += asked - start + monotonic_now() - served;
}

static void start(struct side *side, uint64_t boot)
{
    static const struct settings settings = {
        .name = "node",
        .timeouts = {.receive = 60 * SECOND, .ttl = 3600 * SECOND, .history = 600 * SECOND},
        .limits = {.bookkeeping = GIB,
                   .user_share = 90,
                   .arriving = GIB,
                   .tensors = MIB,
                   .parked_requests = MIB,
                   .receives = MIB,
                   .metadata_cache = 65536,
                   .history = 65536},
    };
    static const struct rendezvous_io io = {.now = read_clock,
                                            .wake_at = ignore_alarm,
                                            .free_ranges = free_ranges,
                                            .done = on_done,
                                            .released = on_released};
    static const struct link_io link_io = {
        .send = send_message, .expose = expose, .write = start_write};
    side->caller = (struct caller){.references = 1, .user = "trainer"};
    side->rv = rendezvous_new(&io, side, boot, &settings, &side->counters);
    side->caller.account = account_hold(side->rv, bytes_of_string(side->caller.user));
    side->peer = rendezvous_peer_new(side->rv, 3 - boot, "other");
    rendezvous_link_up(side->peer, &link_io, side, "none", 1);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times)
{
    qsort(times, ROUNDS, sizeof(*times), compare_times);
    return times[ROUNDS / 2];
}

int main(void)
{
    start(&sender, 1);
    start(&reader, 2);
    struct rv_route *route = rendezvous_route_new(reader.rv, "other");
    rendezvous_route_bind(route, reader.peer);
    struct tensor_meta meta;
    require(tensor_meta_init(&meta, DTYPE_UINT8, (uint64_t[]){TENSOR_BYTES}, 1, 0, &error));

    double sender_times[ROUNDS];
    double reader_times[ROUNDS];
    int64_t step = 0;
    for (int round = 0; round < ROUNDS; round++) {
        sender.busy = reader.busy = 0;
        for (int batch = 0; batch < BATCHES; batch++, step += IN_FLIGHT)
            run_batch(route, &meta, step);
        sender_times[round] = (double)sender.busy / BATCHES / IN_FLIGHT;
        reader_times[round] = (double)reader.busy / BATCHES / IN_FLIGHT;
    }
    require(successes == (uint64_t)step);
    double sender_ns = median(sender_times);
    double reader_ns = median(reader_times);
    printf("{\"sender_ns\": %.0f, \"reader_ns\": %.0f, \"transfers_per_second\": %.0f, "
           "\"transfers_per_second_both_ends\": %.0f}\n",
           sender_ns, reader_ns, SECOND / MAX(sender_ns, reader_ns),
           SECOND / (sender_ns + reader_ns));
    return EXIT_SUCCESS;
}
