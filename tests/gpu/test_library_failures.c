/* However a transfer ends, no copy is still queued, and a failure loses nothing. */
#include "tests/gpu/suite.h"

#define SIZE (3 * MIB)

enum ending {
    BY_CANCEL,
    BY_FREE,
    BY_CLOSE,
    BY_DEATH, /* of the client's own daemon */
    ENDINGS,
};

struct attempt {
    enum ending ending;
    tensord_client *client;
    tensord_op *op;
    tensord_wait_result (*wait)(tensord_op *op, int64_t timeout);
    int64_t queued_at_end;
};

static void *try_to_end(void *argument)
{
    struct attempt *attempt = argument;
    if (attempt->ending == BY_FREE)
        tensord_op_free(attempt->op);
    else if (attempt->ending == BY_CLOSE)
        tensord_disconnect(attempt->client);
    else
        attempt->wait(attempt->op, PATIENCE);
    attempt->queued_at_end = test_driver.count("queued");
    return NULL;
}

static void assert_waits_for_the_copy(struct attempt attempt)
{
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, try_to_end, &attempt), 0);
    usleep(A_WHILE / MICROSECOND);
    test_driver.release_library();
    pthread_join(thread, NULL);
    ck_assert_int_eq(attempt.queued_at_end, 0);
}

START_TEST(no_receive_ends_while_a_copy_is_queued)
{
    enum ending ending = _i % ENDINGS;
    struct guarded from = pattern_on_gpu(SIZE, 1);
    struct guarded to = blank_on_gpu(SIZE);
    struct held_stream held = hold_new_stream(); /* so that the client's thread does the copying */
    publish_pattern("x", 0, SIZE, 1);
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    test_driver.hold_library(1);
    tensord_op *op = start_flow(_i / ENDINGS, from, to, held.stream);
    test_hold_release(held.hold);
    eventually(writer, test_driver.count("copies") >= 2);
    if (ending == BY_CANCEL)
        tensord_cancel(op);
    if (ending == BY_DEATH)
        host_kill(&hosts[1]);
    assert_waits_for_the_copy((struct attempt){ending, reader, op, tensord_wait, 0});

    /* A thread that is slow to end it may come too late. */
    guarded_clear(to);
    bool has_failed = ending != BY_FREE && tensord_op_status(op, NULL);
    ck_assert(has_failed || ending != BY_CANCEL);
    if (ending != BY_FREE)
        tensord_op_free(op);
    if (has_failed && ending != BY_DEATH)
        assert_still_published(SIZE, 1);
    tensord_disconnect(reader);
    ck_assert(guarded_is_all(to, GUARDED_BLANK));
}

START_TEST(no_loan_is_released_while_a_copy_is_queued)
{
    const enum ending endings[] = {BY_CANCEL, BY_CLOSE, BY_DEATH};
    struct guarded from = pattern_on_gpu(SIZE, 1);
    tensord_op *loan;
    tensord_op *op;
    assert_ok(PUBLISH(&loan, FROM_GPU(from, TENSORD_LEND)));
    test_driver.hold_library(1);
    assert_ok(RECEIVE(&op, .flags = TENSORD_ASYNC, .peer = peers[0], .name = "x"));
    eventually(reader, test_driver.count("copies") >= 2);
    if (endings[_i] == BY_CANCEL) {
        tensord_cancel(op);
        assert_fails(outcome(op), CANCELLED, "");
        assert_ok(tensord_remove(writer, TENSORD_OPTIONS(key, .name = "x"), NULL, &failure));
    }
    if (endings[_i] == BY_DEATH)
        host_kill(&hosts[0]);
    assert_waits_for_the_copy(
        (struct attempt){endings[_i], writer, loan, tensord_wait_released, 0});
    ck_assert_int_ne(tensord_op_release(loan), TENSORD_NOT_RELEASED);
    guarded_free(from);
    if (outcome(op) == TENSORD_OK)
        ck_assert(has_pattern(tensord_op_result(op)->tensor->data, SIZE, 1));
    tensord_op_free(op);
    tensord_op_free(loan);
}

/* What failed for the driver's sake must say so, with nothing queued, and work the next time. */
static bool must_try_again(tensord_status status)
{
    if (status == TENSORD_OK)
        return false;
    assert_fails(status, INTERNAL, "CUDA_ERROR_UNKNOWN");
    return true;
}

static tensord_status run_flow(enum flow flow, struct guarded from, struct guarded to, void *stream)
{
    tensord_op *op;
    tensord_status status = try_flow(flow, from, to, stream, &op);
    if (!status)
        status = outcome(op);
    tensord_op_free(op);
    return status;
}

/* Mapped memory and a stream of the caller's make the library use the most calls. */
static void move_once(enum flow flow, uint64_t flags, struct guarded from, struct guarded to)
{
    void *stream = to.gpu->stream;
    for (int tries = 0; must_try_again(PUBLISH(NULL, FROM_GPU(from, flags), .stream = stream));)
        ck_assert(!tries++ && test_driver.count("queued") == 0);
    for (int tries = 0; must_try_again(run_flow(flow, from, to, stream));)
        ck_assert(!tries++ && (flags & TENSORD_LEND || test_driver.count("queued") == 0));
    ck_assert(guarded_has(to, 1));
    /* Nothing has waited for other streams. An unpinned copy waits only for its own. */
    ck_assert_int_eq(test_driver.count("synchronising_calls"),
                     test_driver.count("unpinned_copies"));
    if (flow == FLOW_COPY)
        assert_still_published(from.size, 1);
    wait_until_empty(writer);
    guarded_clear(to);
    connect_again();
}

START_TEST(every_call_of_the_driver_may_fail_once)
{
#define NAME_OF(name, ...) #name,
    const char *const calls[] = {CUDA_CALLS(NAME_OF)};
    const struct {
        enum flow flow;
        uint64_t flags;
        size_t size;
    } ways[] = {
        {FLOW_RECEIVE, 0, 100 * KIB},
        {FLOW_GATHER, TENSORD_LEND, 100 * KIB},
        {FLOW_BROADCAST, TENSORD_LEND | TENSORD_CHECKSUM, 256 * KIB},
        {FLOW_COPY, 0, 256 * KIB},
    };
    struct guarded from = guarded_new(gpu_numbered(0), TEST_MEMORY_MAPPED, ways[_i].size);
    struct guarded to = blank_on_gpu(from.size);
    int failures = 0;
    guarded_fill(from, 1);
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
        for (int nth = 1;; nth++, failures++) {
            test_driver.reset();
            test_driver.fail_call(calls[i], nth, NV_ERROR_UNKNOWN);
            move_once(ways[_i].flow, ways[_i].flags, from, to);
            if (!test_driver.count("injected_failures"))
                break;
        }
    }
    ck_assert_int_gt(failures, 50);
}

/* A wait that fails may not have waited. */
START_TEST(a_failure_in_the_middle_leaves_nothing_queued_and_loses_nothing)
{
    struct guarded to = blank_on_gpu(SLICED);
    publish_pattern("x", 0, SLICED, 1);
    test_driver.fail_call(_i ? "cuStreamSynchronize" : "cuMemcpyAsync", 3, NV_ERROR_UNKNOWN);
    assert_fails(RECEIVE(NULL, INTO_GPU(to, 0)), INTERNAL, "cannot copy to the GPU");
    ck_assert_int_eq(test_driver.count("queued"), 0);
    assert_still_published(SLICED, 1);
}

START_TEST(a_faulted_context_fails_its_own_transfers_and_loses_nothing)
{
    struct guarded memory = pattern_on_gpu(SLICED, 1);
    struct guarded sound = guarded_new(other_gpu(), TEST_MEMORY_DEVICE, SLICED);
    tensord_op *loan;
    tensord_op *op;
    assert_ok(PUBLISH(&loan, FROM_GPU(memory, TENSORD_LEND), .step = 1));
    publish_pattern("x", 0, SLICED, 2);
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    test_driver.hold_library(2);
    assert_ok(RECEIVE(&op, INTO_GPU(memory, TENSORD_ASYNC)));
    eventually(writer, test_driver.count("copies") == 3);
    test_driver.fault(0);
    test_driver.release_library();
    assert_fails(outcome(op), INTERNAL, "ILLEGAL_ADDRESS");
    tensord_op_free(op);

    assert_fails(RECEIVE(NULL, INTO_GPU(sound, 0), .step = 1), INTERNAL, "ILLEGAL_ADDRESS");
    assert_fails(PUBLISH(NULL, FROM_GPU(memory, 0), .step = 2), INTERNAL, "ILLEGAL_ADDRESS");
    assert_ok(RECEIVE(&op, INTO_GPU(sound, 0)));
    assert_arrives(op, sound, 2);
    tensord_op_free(loan);
}

START_TEST(a_failed_pin_or_a_missing_kernel_is_only_slow_and_says_so)
{
    const char *phrase = _i ? "one by one" : "cannot be pinned";
    struct guarded from = pattern_on_gpu(2 * MIB + 100 * KIB, 1);
    struct guarded to = blank_on_gpu(from.size);
    const struct tensord_range halves[] = {{from.data, .length = 2 * MIB},
                                           {from.data, 2 * MIB, .length = 100 * KIB}};
    tensord_op *op;
    test_driver.profile(_i ? "no-kernel" : "no-pin");
    assert_ok(PUBLISH(&op, .flags = TENSORD_GPU, .name = "x", BYTES(NULL, from.size), .readers = 3,
                      .ranges = halves, .range_count = 2));
    ck_assert(strstr(tensord_op_result(op)->warning ?: "", phrase));
    tensord_op_free(op);
    for (enum flow flow = 0; flow < FLOWS; flow++) {
        guarded_clear(to);
        op = start_flow(flow, from, to, NULL);
        assert_ok(outcome(op));
        /* This copy is one long piece, which needs no kernel. */
        ck_assert((_i && flow == FLOW_COPY) ||
                  strstr(tensord_op_result(op)->warning ?: "", phrase));
        assert_arrives(op, to, 1);
    }
    assert_ok(PUBLISH(NULL, FROM_GPU(from, TENSORD_LEND), .step = 1));
    assert_ok(RECEIVE(&op, .peer = peers[0], .name = "x", .step = 1));
    assert_pattern(op, from.size, 1);
    eventually(reader, count_staged(&hosts[0], "failed_pin") == 2 &&
                           count_staged(&hosts[1], "failed_pin") == FLOWS - _i);
}

START_TEST(trimming_unpins_before_it_unmaps)
{
    struct guarded to = blank_on_gpu(SIZE);
    for (int64_t step = 0; step < 2; step++) {
        tensord_op *op;
        publish_pattern("x", step, SIZE, step);
        assert_ok(RECEIVE(&op, INTO_GPU(to, 0), .step = step));
        assert_arrives(op, to, step);
        ck_assert(!test_driver.count || test_driver.count("pinned_bytes") >= (int64_t)MIB);
        tensord_trim(reader);
        ck_assert_uint_eq(memory_of(reader).regions, 0);
        eventually(reader, !test_driver.count || test_driver.count("pinned_bytes") == 0);
    }
}

START_TEST(a_limit_on_host_memory_fails_the_transfer_and_loses_nothing)
{
    struct guarded memory = pattern_on_gpu(SLICED, 1);
    start_again_with("limits.memory_per_user=10M");
    tensord_block *others[] = {pattern_block(writer, 8 * MIB, 0),
                               pattern_block(reader, 10 * MIB, 0)};
    assert_fails(PUBLISH(NULL, FROM_GPU(memory, 0)), RESOURCE_EXHAUSTED, "memory_per_user");
    tensord_block_free(others[0]);
    assert_ok(PUBLISH(NULL, FROM_GPU(memory, 0)));
    guarded_clear(memory);
    assert_fails(RECEIVE(NULL, INTO_GPU(memory, 0)), RESOURCE_EXHAUSTED, "memory_per_user");
    tensord_block_free(others[1]);
    assert_ok(RECEIVE(NULL, INTO_GPU(memory, 0)));
    ck_assert(guarded_has(memory, 1));
}

/* Regions that were pinned before the restart are attached again. */
START_TEST(transfers_fail_with_their_daemon_and_work_after_its_restart)
{
    struct guarded from = pattern_on_gpu(SLICED, 1);
    struct guarded to = blank_on_gpu(SLICED);
    tensord_op *loan;
    tensord_op *op;
    assert_ok(PUBLISH(&loan, FROM_GPU(from, TENSORD_LEND)));
    struct held_stream held = hold_new_stream();
    assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_ASYNC), .stream = held.stream));
    eventually(reader, bytes_arrived() >= WINDOW_OF_SLICED);
    host_kill(&hosts[1]);
    host_kill(&hosts[0]);
    assert_fails(outcome(op), UNAVAILABLE, "");
    ck_assert_int_eq(wait_for_release(loan), TENSORD_RELEASE_STOPPED);
    tensord_op_free(op);
    tensord_op_free(loan);
    test_hold_release(held.hold);
    ck_assert(guarded_is_all(to, GUARDED_BLANK));

    host_start(&hosts[0]);
    host_start(&hosts[1]);
    assert_ok(PUBLISH(NULL, FROM_GPU(from, TENSORD_LEND)));
    assert_ok(RECEIVE(&op, INTO_GPU(to, 0)));
    assert_arrives(op, to, 1);
}

START_TEST(a_receive_ends_although_its_daemon_is_frozen)
{
    struct guarded to = blank_on_gpu(SLICED);
    publish_pattern("x", 0, SLICED, 1);
    struct held_stream held = hold_new_stream();
    tensord_op *op = start_flow(FLOW_RECEIVE, to, to, held.stream);
    eventually(reader, bytes_arrived() >= WINDOW_OF_SLICED);
    daemon_freeze(&hosts[1].daemon);
    test_hold_release(held.hold);
    ck_assert_int_eq(tensord_wait(op, A_WHILE), TENSORD_TIMED_OUT);
    tensord_cancel(op);
    assert_fails(outcome(op), CANCELLED, "");
    tensord_op_free(op);
    guarded_clear(to);
    kill(hosts[1].daemon.pid, SIGCONT);
    synchronise(reader);
    assert_still_published(SLICED, 1);
    ck_assert(guarded_is_all(to, GUARDED_BLANK));
}

void add_gpu_tests(void)
{
    add_gpu_test(no_receive_ends_while_a_copy_is_queued, TEST_DRIVER, FLOWS * ENDINGS);
    add_gpu_test(no_loan_is_released_while_a_copy_is_queued, TEST_DRIVER, 3);
    add_gpu_test(every_call_of_the_driver_may_fail_once, TEST_DRIVER, 4);
    add_gpu_test(a_failure_in_the_middle_leaves_nothing_queued_and_loses_nothing, TEST_DRIVER, 2);
    add_gpu_test(a_faulted_context_fails_its_own_transfers_and_loses_nothing, TEST_DRIVER, 1);
    add_gpu_test(a_failed_pin_or_a_missing_kernel_is_only_slow_and_says_so, TEST_DRIVER, 2);
    add_gpu_test(trimming_unpins_before_it_unmaps, ANY_DRIVER, 1);
    add_gpu_test(a_limit_on_host_memory_fails_the_transfer_and_loses_nothing, ANY_DRIVER, 1);
    add_gpu_test(transfers_fail_with_their_daemon_and_work_after_its_restart, ANY_DRIVER, 1);
    add_gpu_test(a_receive_ends_although_its_daemon_is_frozen, ANY_DRIVER, 1);
}
