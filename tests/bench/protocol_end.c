#include "tests/bench/protocol_end.h"

#include <err.h>
#include <stdlib.h>

struct error bench_error;

void require(bool condition)
{
    if (!condition)
        errx(EXIT_FAILURE, "the benchmark failed: %s", bench_error.message);
}

static int64_t read_clock(void *host)
{
    (void)host;
    return monotonic_now();
}

static void set_alarm(void *host, int64_t time)
{
    struct protocol_end *end = host;
    end->wake_time = time;
}

static void free_ranges(struct range_list *ranges)
{
    free(ranges);
}

static void on_done(struct caller *caller, uint64_t tag, const struct outcome *outcome)
{
    (void)tag;
    require(!outcome->failure);
    CONTAINER_OF(caller, struct protocol_end, caller)->successes++;
}

static void on_released(struct caller *caller, uint64_t tag, enum release_reason reason,
                        bool is_snapshot)
{
    (void)caller, (void)tag, (void)is_snapshot;
    require(reason == RELEASE_READ);
}

void end_start(struct protocol_end *end, uint64_t boot, const struct settings *settings,
               struct counters *counters, const struct link_io *link_io)
{
    static const struct rendezvous_io io = {.now = read_clock,
                                            .wake_at = set_alarm,
                                            .free_ranges = free_ranges,
                                            .done = on_done,
                                            .released = on_released};
    end->caller = (struct caller){.references = 1, .user = "trainer"};
    end->rv = rendezvous_new(&io, end, boot, settings, counters);
    end->caller.account = account_hold(end->rv, bytes_of_string(end->caller.user));
    end->peer = rendezvous_peer_new(end->rv, 3 - boot, "other");
    rendezvous_link_up(end->peer, link_io, end, "none", 1);
    end->route = rendezvous_route_new(end->rv, "other");
    rendezvous_route_bind(end->route, end->peer);
}

static struct range_list *list_of(const struct range *range)
{
    struct range_list *list = range_list_new(1, range->indexes ? range->count : 0, &bench_error);
    require(list && range_list_add(list, range, UINT64_MAX, &bench_error));
    return list;
}

static struct call call_for(struct protocol_end *end, int64_t step)
{
    return (struct call){{.caller = &end->caller},
                         (uint64_t)step + 1,
                         {.name = bytes_of_string("layers.17.attention/kv"), .step = step}};
}

void end_publish(struct protocol_end *end, int64_t step, const struct tensor_meta *meta,
                 const struct range *range)
{
    struct call call = call_for(end, step);
    struct publish_request request = {.meta = meta, .ranges = list_of(range)};
    require(rendezvous_publish(end->rv, &call, &request, &bench_error));
}

void end_receive(struct protocol_end *end, int64_t step, const struct tensor_meta *meta,
                 const struct range *range)
{
    struct call call = call_for(end, step);
    struct receive_request request = {
        .route = end->route, .buffer = list_of(range), .expected = meta};
    require(rendezvous_receive(end->rv, &call, &request, &bench_error));
}

size_t end_read(struct protocol_end *end, struct bytes stream)
{
    size_t at = 0;
    for (size_t size; at < stream.size; at += size) {
        struct bytes rest = {stream.data + at, stream.size - at};
        require(wire_frame_size(rest, &size, &bench_error));
        if (!size || size > rest.size)
            break;
        struct wire_message message;
        struct wire_storage storage;
        require(wire_decode((struct bytes){rest.data, size}, &message, &storage, &bench_error));
        rendezvous_on_message(end->peer, &message);
        wire_storage_release(&storage);
    }
    return at;
}

void end_finish_turn(struct protocol_end *end)
{
    rendezvous_on_events_written(end->rv, &end->caller, 0);
    if (monotonic_now() >= end->wake_time)
        rendezvous_on_time(end->rv);
}

void end_finish_round(struct protocol_end *end, int round, uint64_t units)
{
    end->per_round[round] = (double)end->busy / (double)units;
    end->busy = 0;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double end_median(struct protocol_end *end)
{
    qsort(end->per_round, ROUNDS, sizeof(*end->per_round), compare_times);
    return end->per_round[ROUNDS / 2];
}

int64_t cpu_time(void)
{
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}
