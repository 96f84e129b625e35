/* Threads share two clients, and move GPU memory in random ways, while calls of the driver fail,
 * copies stall, and daemons are upgraded and killed. TENSORD_CHAOS_SEEDS says how many seeds run,
 * from TENSORD_CHAOS_SEED on. A seed fixes the choices, but not the threads' timing. */
#include "tests/gpu/suite.h"

#include <inttypes.h>

#define WORKERS 3
#define EPOCHS 4
#define ROUNDS 12
#define MEMORY_BYTES (5 * MIB / 2)
#define FAIL_RATE 0.004

struct worker {
    pthread_t thread;
    uint64_t random;
    char name[16];
    int64_t step;
    struct guarded from;
    struct guarded to;
    uint8_t *source; /* what `from` has */
    void *stream;
    int successes;
};

/* One transfer: `count` pieces, which lie elsewhere at each end. */
struct round {
    struct worker *worker;
    struct tensord_range from;
    struct tensord_range to;
    uint64_t bytes;
    tensord_client *client; /* the reader's */
    tensord_error *error;
};

static char source[sizeof(hosts->address)];
static char own_socket[sizeof(home.socket)];
static _Atomic bool has_killed;
static _Atomic int working;

static uint64_t below(uint64_t *random, uint64_t limit)
{
    return next_random(random) % limit;
}

#define PICK(limit) below(&round->worker->random, limit)

static void choose_pieces(struct round *round)
{
    const uint64_t limits[] = {100, 64 * KIB, MIB, MEMORY_BYTES - 8 * KIB};
    uint64_t limit = limits[PICK(ARRAY_SIZE(limits))];
    uint64_t count = PICK(2) ? 1 : 1 + PICK(MIN(limit, 500));
    uint64_t length = (limit - PICK(limit / 4)) / count ?: 1;
    round->bytes = count * length;
    for (int side = 0; side < 2; side++) {
        uint64_t stride = length + PICK(8);
        *(side ? &round->to : &round->from) = (struct tensord_range){
            (side ? round->worker->to : round->worker->from).data,
            PICK(MEMORY_BYTES - count * stride), length, count, .stride = stride};
    }
}

/* `packed` is NULL for the worker's destination, where all else must be blank. */
static void assert_exact(const struct round *round, const uint8_t *packed)
{
    const struct worker *worker = round->worker;
    uint8_t *expected = memset(malloc(MEMORY_BYTES), GUARDED_BLANK, MEMORY_BYTES);
    for (uint64_t i = 0; i < round->from.count; i++)
        memcpy(expected + (packed ? i * round->to.length : round->to.offset + i * round->to.stride),
               worker->source + round->from.offset + i * round->from.stride, round->from.length);
    ck_assert_msg(packed ? !memcmp(packed, expected, round->bytes)
                         : guarded_equals(worker->to, expected),
                  "%s has wrong bytes at step %" PRId64, worker->name, worker->step);
    free(expected);
}

/* Fails the test unless the driver, a kill or `asked_for` explains the status. */
static tensord_status explain(struct round *round, tensord_status status, tensord_status asked_for)
{
    const char *message = status ? tensord_error_message(round->error) : "";
    /* Soon after a restart, a deadline may come before the new link. */
    bool had_no_link = status == TENSORD_UNAVAILABLE && asked_for == TENSORD_DEADLINE_EXCEEDED;
    ck_assert_msg(!status || status == asked_for || has_killed || had_no_link ||
                      (status == TENSORD_INTERNAL && strstr(message, "CUDA_ERROR_UNKNOWN")),
                  "%s, step %" PRId64 ": %s: %.1000s", round->worker->name, round->worker->step,
                  tensord_status_name(status), message);
    tensord_error_free(round->error);
    round->error = NULL;
    return status;
}

/* Some receives would wait for a dead host to come back. Frees nothing. */
static tensord_status finish(struct round *round, tensord_op *op)
{
    int64_t give_up = monotonic_now() + PATIENCE;
    while (tensord_wait(op, A_WHILE) != TENSORD_READY) {
        ck_assert_msg(monotonic_now() < give_up, "%s hangs at step %" PRId64, round->worker->name,
                      round->worker->step);
        if (has_killed)
            tensord_cancel(op);
    }
    return tensord_op_status(op, &round->error);
}

#define KEY .name = round->worker->name, .step = round->worker->step

static tensord_status start_reading(struct round *round, enum flow flow, int64_t timeout,
                                    tensord_op **op)
{
    const uint64_t flags = TENSORD_GPU | TENSORD_ASYNC;
    const uint64_t checksum = PICK(8) ? 0 : TENSORD_CHECKSUM;
    const struct tensord_part part = {.ranges = &round->to, .range_count = 1};
    const char *const from[] = {source};
#define FOR_ALL KEY, .stream = round->worker->stream, .timeout_ns = timeout
#define START(call, kind, ...) \
    call(round->client, TENSORD_OPTIONS(kind, FOR_ALL, __VA_ARGS__), op, &round->error)
    if (flow == FLOW_RECEIVE)
        return START(tensord_receive, receive, .flags = flags | checksum, .peer = source,
                     LIST(range, round->to));
    if (flow == FLOW_GATHER)
        return START(tensord_gather, gather, .flags = flags | checksum, .hosts = from,
                     .host_count = 1, LIST(part, part));
    if (flow == FLOW_BROADCAST)
        return START(tensord_receive_broadcast, broadcast, .flags = flags, .peer = source,
                     .hosts = from, .host_count = 1, .position = 1, LIST(part, part));
    return START(tensord_copy, copy, .flags = flags, .to = &round->to, .to_count = 1,
                 .from = &round->from, .from_count = 1);
}

static void sleep_for(void *microseconds)
{
    usleep((uintptr_t)microseconds);
}

/* Unlike a hold it ends by itself, since loading the kernel may wait for every stream. */
static void delay_stream(const struct worker *worker, uintptr_t microseconds)
{
    test_gpu_enter(worker->to.gpu);
    CUDA_MUST(cu.cuLaunchHostFunc(worker->stream, sleep_for, (void *)microseconds));
    test_gpu_leave();
}

enum ending {
    LEFT_ALONE,
    CANCELLED,
    FREED,
    CLOSED,
    TIMED_OUT,
    ENDINGS,
};

/* TENSORD_UNKNOWN if it may or may not have counted: it was freed, or it is a broadcast, which
 * succeeds even if its deadline passes before the source has counted it. */
static tensord_status read_into_gpu(struct round *round, enum flow flow)
{
    struct worker *worker = round->worker;
    enum ending ending = PICK(2) ? LEFT_ALONE : PICK(ENDINGS);
    tensord_client *own = NULL;
    tensord_op *op;
    if (ending == CLOSED &&
        tensord_connect(TENSORD_OPTIONS(connect, .socket = own_socket), &own, NULL) == TENSORD_OK)
        round->client = own;
    if (!PICK(3))
        delay_stream(worker, PICK(20000));
    test_gpu_queue_fill(worker->to.gpu, worker->to.data, GUARDED_BLANK, MEMORY_BYTES,
                        worker->stream);
    int64_t moment = 1 + (int64_t)PICK(20 * MILLISECOND);
    tensord_status status =
        start_reading(round, flow, ending == TIMED_OUT ? moment : PATIENCE, &op);
    if (op && ending)
        tensord_wait(op, (int64_t)PICK(moment));
    if (ending == CANCELLED)
        tensord_cancel(op);
    tensord_close(own);
    if (op && ending != FREED)
        status = finish(round, op);
    explain(round, status,
            ending == TIMED_OUT ? TENSORD_DEADLINE_EXCEEDED
            : ending            ? TENSORD_CANCELLED
                                : TENSORD_OK);
    tensord_op_free(op);
    test_gpu_synchronize(worker->to.gpu, worker->stream);
    if (op && ending == FREED)
        return TENSORD_UNKNOWN;
    if (!status)
        assert_exact(round, NULL);
    worker->successes += !status;
    return !status && flow == FLOW_BROADCAST && ending == TIMED_OUT ? TENSORD_UNKNOWN : status;
}

/* The share must still be there. */
static void read_into_host(struct round *round)
{
    for (tensord_status status = TENSORD_UNKNOWN; status && !has_killed;) {
        tensord_op *op;
        status = tensord_receive(
            reader, TENSORD_OPTIONS(receive, .flags = TENSORD_ASYNC, .peer = source, KEY), &op,
            &round->error);
        status = explain(round, status ?: finish(round, op), TENSORD_OK);
        if (!status)
            assert_exact(round, tensord_op_result(op)->tensor->data);
        tensord_op_free(op);
    }
}

static void play(struct round *round)
{
    struct worker *worker = round->worker;
    uint64_t flags = TENSORD_GPU | (PICK(2) ? TENSORD_LEND : 0) | (PICK(8) ? 0 : TENSORD_CHECKSUM);
    enum flow flow = PICK(FLOWS);
    tensord_op *publish;
    choose_pieces(round);
    round->client = PICK(4) ? reader : writer;
    if (explain(
            round,
            tensord_publish(writer,
                            TENSORD_OPTIONS(publish, .flags = flags, KEY, BYTES(NULL, round->bytes),
                                            LIST(range, round->from)),
                            &publish, &round->error),
            TENSORD_OK))
        return;
    tensord_status status = read_into_gpu(round, flow);
    guarded_clear(worker->to);
    if (flow == FLOW_COPY || (status && status != TENSORD_UNKNOWN))
        read_into_host(round);
    if (status == TENSORD_UNKNOWN || has_killed)
        tensord_remove(writer, TENSORD_OPTIONS(key, KEY), NULL, NULL);
    /* What a killed reader had claimed stays until its lease ends. */
    for (int64_t give_up = monotonic_now() + PATIENCE;
         !has_killed && tensord_wait_released(publish, A_WHILE) != TENSORD_READY;)
        ck_assert_msg(monotonic_now() < give_up,
                      "%s's loan stays after step %" PRId64 ", flow %d: %s", worker->name,
                      worker->step, flow, tensord_status_name(status));
    tensord_op_free(publish);
    ck_assert_msg(guarded_is_all(worker->to, GUARDED_BLANK), "%s was written after step %" PRId64,
                  worker->name, worker->step);
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    for (int i = 0; i < ROUNDS && !has_killed; i++, worker->step++)
        play(&(struct round){worker, .bytes = 0});
    working--;
    return NULL;
}

/* The first epoch has no kill, so every seed moves something. */
static void disturb(uint64_t *random, int epoch)
{
    struct host *victim = &hosts[below(random, 2)];
    uint64_t turn_to_strike = below(random, 40);
    for (uint64_t turn = 0; working; turn++) {
        if (test_driver.hold_library && !below(random, 4))
            test_driver.hold_library((int64_t)below(random, 3));
        usleep(below(random, 5000));
        if (turn == turn_to_strike && epoch % 2) {
            has_killed = true;
            host_kill(victim);
        } else if (turn == turn_to_strike) {
            host_upgrade(victim);
        }
        if (test_driver.release_library)
            test_driver.release_library();
        usleep(below(random, 5000));
    }
}

static void assert_nothing_is_left(void)
{
    for (struct host *host = hosts; host < hosts + 2; host++)
        if (!host->daemon.pid)
            host_start(host);
    if (has_killed)
        assert_ok(tensord_remove(writer, TENSORD_OPTIONS(key, .flags = TENSORD_PREFIX, .name = ""),
                                 NULL, &failure));
    eventually(reader, !count_keys(writer));
    eventually(reader, !host_counter(&hosts[1], "receives"));
    eventually(reader, !memory_of(reader).used_bytes);
    has_killed = false;
}

static void prepare(struct worker *worker, int number, uint64_t *random)
{
    struct test_gpu *gpu = test_gpu_open(number % test_gpu_count());
    *worker = (struct worker){
        .random = next_random(random),
        .from = guarded_fill(guarded_new(gpu, below(random, 3), MEMORY_BYTES), number),
        .to = guarded_new(gpu, below(random, 3), MEMORY_BYTES),
        .stream = test_gpu_stream(gpu, false),
    };
    worker->source = guarded_read(worker->from);
    snprintf(worker->name, sizeof(worker->name), "w%d", number);
}

static int setting(const char *name, int fallback)
{
    return getenv(name) ? (int)strtol(getenv(name), NULL, 10) : fallback;
}

START_TEST(chaos)
{
    uint64_t random = setting("TENSORD_CHAOS_SEED", 1) + _i;
    struct worker workers[WORKERS];
    int successes = 0;
    strcpy(source, peers[0]);
    strcpy(own_socket, hosts[1].daemon.socket);
    if (test_driver.seed) {
        test_driver.seed(random);
        test_driver.fail_rate(FAIL_RATE);
    }
    if (random % 2)
        assert_ok(tensord_start_thread(reader, NULL, &failure));
    for (int i = 0; i < WORKERS; i++)
        prepare(&workers[i], i, &random);
    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        working = WORKERS;
        for (int i = 0; i < WORKERS; i++)
            ck_assert_int_eq(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
        disturb(&random, epoch);
        for (int i = 0; i < WORKERS; i++)
            pthread_join(workers[i].thread, NULL);
        assert_nothing_is_left();
    }
    connect_again();
    for (struct worker *worker = workers; worker < workers + WORKERS; worker++) {
        ck_assert(guarded_equals(worker->from, worker->source));
        successes += worker->successes;
        free(worker->source);
        test_gpu_close(worker->to.gpu);
    }
    ck_assert_int_ge(successes, ROUNDS);
}

void add_gpu_tests(void)
{
    add_gpu_test(chaos, ANY_DRIVER, setting("TENSORD_CHAOS_SEEDS", 4));
}
