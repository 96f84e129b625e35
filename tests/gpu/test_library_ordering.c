/* A transfer comes after the caller's stream, and waits for no other. */
#include "tests/gpu/suite.h"

/* Large enough for the copy engine, since loading the kernel may wait for every stream. */
#define SIZE (3 * MIB)
#define FILLED 0x5a

enum stream_kind {
    NULL_STREAM,
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    BLOCKING_STREAM,
    NON_BLOCKING_STREAM,
    STREAM_KINDS,
};

/* A stream that will fill the memory, once it is released. */
static struct held_stream fill_later(struct guarded memory, enum stream_kind kind)
{
    void *stream = kind <= PER_THREAD_STREAM ? (void *)(uintptr_t)kind
                                             : test_gpu_stream(memory.gpu, kind == BLOCKING_STREAM);
    struct held_stream held = {stream, test_gpu_hold(memory.gpu, stream)};
    test_gpu_queue_fill(memory.gpu, memory.data, FILLED, memory.size, stream);
    return held;
}

static void *release_after_a_while(void *hold)
{
    usleep(A_WHILE / MICROSECOND);
    test_hold_release(hold);
    return NULL;
}

static pthread_t release_soon(struct held_stream held)
{
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, release_after_a_while, held.hold), 0);
    return thread;
}

/* Into host memory, so that only the publisher's side is tested. */
static void assert_filled(tensord_op *op)
{
    assert_ok(outcome(op));
    const struct tensord_result *result = tensord_op_result(op);
    const uint8_t *last = (uint8_t *)result->tensor->data + result->received - SIZE;
    ck_assert(*last == FILLED && memcmp(last, last + 1, SIZE - 1) == 0);
    tensord_op_free(op);
}

START_TEST(a_snapshot_comes_after_the_stream_and_is_whole_at_return)
{
    struct guarded from = blank_on_gpu(SIZE);
    for (enum stream_kind kind = 0; kind < STREAM_KINDS; kind++) {
        struct held_stream held = fill_later(from, kind);
        pthread_t releaser = release_soon(held);
        tensord_op *op;
        assert_ok(
            PUBLISH(NULL, FROM_GPU(from, TENSORD_ASYNC), .stream = held.stream, .step = kind));
        guarded_clear(from);
        pthread_join(releaser, NULL);
        assert_ok(RECEIVE(&op, .peer = peers[0], .name = "x", .step = kind));
        assert_filled(op);
    }
}

START_TEST(an_item_of_a_stream_comes_after_the_gpu_s_stream)
{
    struct guarded from = blank_on_gpu(SIZE);
    struct held_stream held = fill_later(from, _i ? NON_BLOCKING_STREAM : PER_THREAD_STREAM);
    pthread_t releaser = release_soon(held);
    tensord_op *out;
    tensord_op *in;
    tensord_op *piece;
    assert_ok(tensord_start_thread(writer, NULL, &failure));
    assert_ok(tensord_publish_stream(writer, TENSORD_OPTIONS(stream, .name = "x"), &out, &failure));
    assert_ok(tensord_stream_write_gpu(out, &(struct tensord_item){"w", BYTES(from.data, SIZE)},
                                       held.stream, &failure));
    guarded_clear(from);
    pthread_join(releaser, NULL);
    assert_ok(tensord_finish(out, NULL, NULL, &failure));
    assert_ok(tensord_receive_stream(reader, TENSORD_OPTIONS(stream, .peer = peers[0], .name = "x"),
                                     &in, &failure));
    assert_ok(tensord_stream_read(in, &piece, &failure));
    assert_filled(piece);
    tensord_op_free(in);
    tensord_op_free(out);
}

START_TEST(a_loan_returns_at_once_and_is_read_after_the_stream)
{
    struct guarded from = blank_on_gpu(SIZE);
    for (enum stream_kind kind = 0; kind < STREAM_KINDS; kind++) {
        struct held_stream held = fill_later(from, kind);
        tensord_op *loan;
        tensord_op *op;
        assert_ok(PUBLISH(&loan, FROM_GPU(from, TENSORD_LEND), .stream = held.stream));
        assert_ok(RECEIVE(&op, .flags = TENSORD_ASYNC, .peer = peers[0], .name = "x"));
        ck_assert_int_eq(tensord_wait(op, A_WHILE), TENSORD_TIMED_OUT);
        test_hold_release(held.hold);
        assert_filled(op);
        ck_assert_int_eq(wait_for_release(loan), TENSORD_RELEASE_READ);
        tensord_op_free(loan);
        guarded_clear(from);
    }
}

static void assert_comes_after(tensord_op *op, struct guarded to, struct held_stream held)
{
    ck_assert_int_eq(tensord_wait(op, A_WHILE), TENSORD_TIMED_OUT);
    ck_assert(guarded_is_all(to, GUARDED_BLANK));
    test_hold_release(held.hold);
    assert_ok(outcome(op));
    test_gpu_synchronize(to.gpu, held.stream);
    assert_arrives(op, to, 1);
    guarded_clear(to);
}

START_TEST(a_receive_comes_after_the_stream)
{
    struct guarded to = blank_on_gpu(_i ? SIZE : MIB);
    for (enum stream_kind kind = 0; kind < STREAM_KINDS; kind++) {
        struct held_stream held = fill_later(to, kind);
        tensord_op *op;
        publish_pattern("x", kind, to.size, 1);
        assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_ASYNC), .stream = held.stream, .step = kind));
        assert_comes_after(op, to, held);
    }
}

START_TEST(flows_come_after_the_stream)
{
    struct guarded from = pattern_on_gpu(SIZE, 1);
    struct guarded to = blank_on_gpu(SIZE);
    assert_ok(PUBLISH(NULL, FROM_GPU(from, TENSORD_KEEP)));
    for (enum flow flow = 0; flow < FLOWS; flow++) {
        struct held_stream held = fill_later(to, _i ? NON_BLOCKING_STREAM : PER_THREAD_STREAM);
        assert_comes_after(start_flow(flow, from, to, held.stream), to, held);
    }
}

START_TEST(a_fence_has_the_work_of_several_streams_when_they_were_added)
{
    struct guarded to = blank_on_gpu(SIZE);
    struct guarded elsewhere = guarded_new(other_gpu(), TEST_MEMORY_DEVICE, 1);
    struct held_stream first = fill_later(to, NON_BLOCKING_STREAM);
    struct test_hold *second = test_gpu_hold(other_gpu(), NULL);
    tensord_fence *fence = NULL;
    tensord_op *op;
    assert_ok(tensord_fence_add(reader, &fence, to.data, first.stream, &failure));
    assert_ok(tensord_fence_add(reader, &fence, elsewhere.data, NULL, &failure));
    struct test_hold *later = test_gpu_hold(to.gpu, first.stream);
    publish_pattern("x", 0, SIZE, 1);
    assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_ASYNC), .fence = fence));
    tensord_fence_free(fence);
    test_hold_release(_i ? first.hold : second);
    ck_assert_int_eq(tensord_wait(op, A_WHILE), TENSORD_TIMED_OUT);
    test_hold_release(_i ? second : first.hold);
    assert_arrives(op, to, 1);
    test_hold_release(later);
}

START_TEST(a_stream_that_is_behind_holds_up_no_other_transfer)
{
    struct guarded from = pattern_on_gpu(SIZE, 1);
    struct guarded to = blank_on_gpu(SIZE);
    struct guarded late = blank_on_gpu(SIZE);
    void *stream = test_gpu_stream(to.gpu, false);
    struct test_hold *legacy = test_gpu_hold(to.gpu, NULL);
    tensord_op *waiting;
    assert_ok(PUBLISH(NULL, FROM_GPU(from, TENSORD_LEND)));
    assert_ok(RECEIVE(&waiting, INTO_GPU(late, TENSORD_ASYNC)));
    for (int64_t step = 1; step <= 2; step++) {
        assert_ok(PUBLISH(NULL, FROM_GPU(from, step == 1 ? TENSORD_LEND : 0), .stream = stream,
                          .step = step));
        assert_ok(RECEIVE(NULL, INTO_GPU(to, 0), .stream = stream, .step = step));
        ck_assert(guarded_has(to, 1));
        guarded_clear(to);
    }
    ck_assert(!tensord_op_done(waiting));
    ck_assert(!test_driver.count || test_driver.count("synchronising_calls") == 0);
    test_hold_release(legacy);
    assert_arrives(waiting, late, 1);
}

START_TEST(a_receive_that_gives_up_on_its_stream_writes_and_loses_nothing)
{
    struct guarded to = blank_on_gpu(_i ? SLICED : MIB);
    struct held_stream held = hold_new_stream();
    tensord_op *op;
    publish_pattern("x", 0, to.size, 1);
    assert_ok(
        RECEIVE(NULL, .peer = peers[0], .name = "x", .mode = TENSORD_STAT)); /* for the link */
    assert_fails(RECEIVE(NULL, INTO_GPU(to, 0), .stream = held.stream, .timeout_ns = A_WHILE),
                 DEADLINE_EXCEEDED, "");
    ck_assert_uint_eq(count_keys(writer), 1);
    for (int ending = 0; ending < 3; ending++) {
        uint64_t before = bytes_arrived();
        assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_ASYNC), .stream = held.stream));
        eventually(reader, bytes_arrived() >= before + MIB);
        ck_assert_uint_eq(count_keys(writer), 1);
        if (ending == 1)
            tensord_cancel(op);
        if (ending == 2)
            tensord_disconnect(reader);
        if (ending)
            assert_fails(outcome(op), CANCELLED, "");
        tensord_op_free(op);
    }
    test_hold_release(held.hold);
    test_gpu_synchronize(to.gpu, held.stream);
    assert_still_published(to.size, 1);
    ck_assert(guarded_is_all(to, GUARDED_BLANK));
}

START_TEST(a_capturing_stream_is_refused_and_no_capture_is_spoilt)
{
    struct guarded from = pattern_on_gpu(100 * KIB, 1);
    struct guarded to = blank_on_gpu(from.size);
    void *capturing = test_gpu_stream(to.gpu, false);
    void *stream = test_gpu_stream(to.gpu, false);
    void *graph;
    test_gpu_enter(to.gpu);
    CUDA_MUST(cu.cuStreamBeginCapture_v2(capturing, NV_STREAM_CAPTURE_MODE_GLOBAL));
    test_gpu_leave();
    assert_fails(PUBLISH(NULL, FROM_GPU(from, 0), .stream = capturing), FAILED_PRECONDITION,
                 "capturing");
    assert_fails(RECEIVE(NULL, INTO_GPU(to, 0), .stream = capturing), FAILED_PRECONDITION,
                 "capturing");
    assert_ok(PUBLISH(NULL, FROM_GPU(from, _i ? TENSORD_LEND : 0), .stream = stream));
    assert_ok(RECEIVE(NULL, INTO_GPU(to, 0), .stream = stream));
    test_gpu_enter(to.gpu);
    CUDA_MUST(cu.cuStreamEndCapture(capturing, &graph));
    CUDA_MUST(cu.cuGraphDestroy(graph));
    test_gpu_leave();
    ck_assert(guarded_has(to, 1));
}

void add_gpu_tests(void)
{
    add_gpu_test(a_snapshot_comes_after_the_stream_and_is_whole_at_return, ANY_DRIVER, 1);
    add_gpu_test(an_item_of_a_stream_comes_after_the_gpu_s_stream, ANY_DRIVER, 2);
    add_gpu_test(a_loan_returns_at_once_and_is_read_after_the_stream, ANY_DRIVER, 1);
    add_gpu_test(a_receive_comes_after_the_stream, ANY_DRIVER, 2);
    add_gpu_test(flows_come_after_the_stream, ANY_DRIVER, 2);
    add_gpu_test(a_fence_has_the_work_of_several_streams_when_they_were_added, ANY_DRIVER, 2);
    add_gpu_test(a_stream_that_is_behind_holds_up_no_other_transfer, ANY_DRIVER, 1);
    add_gpu_test(a_receive_that_gives_up_on_its_stream_writes_and_loses_nothing, ANY_DRIVER, 2);
    add_gpu_test(a_capturing_stream_is_refused_and_no_capture_is_spoilt, ANY_DRIVER, 2);
}
