/* Staging takes a bounded window, overlaps the network, and counts a reader only at its end. */
#include "tests/gpu/suite.h"

#define WINDOW (64 * MIB)
#define TABLE (3 * MIB) /* of the kernel, for each copy at once */

/* A large tensor that costs little to make and to check: one run, again and again. */
#define RUN (4 * MIB + 8)

static void assert_runs(struct guarded memory, uint64_t seed)
{
    void *expected = fill_pattern(malloc(RUN), RUN, seed);
    void *run = malloc(RUN);
    for (size_t at = 0; at < memory.size; at += RUN) {
        test_gpu_copy(memory.gpu, run, memory.data + at, RUN);
        ck_assert_msg(memcmp(run, expected, RUN) == 0, "the run at byte %zu is wrong", at);
    }
    free(run);
    free(expected);
}

/* Idle regions stay for a minute, so what a client has now is the most that it has had. */
static void assert_held_at_most(uint64_t by_writer, uint64_t by_reader)
{
    ck_assert_uint_le(memory_of(writer).region_bytes, by_writer);
    ck_assert_uint_le(memory_of(reader).region_bytes, by_reader);
    if (test_driver.count) {
        ck_assert_uint_le(test_driver.count("most_pinned_bytes"),
                          by_writer + by_reader + 2 * TABLE);
        ck_assert_int_eq(test_driver.count("unpinned_copies"), 0);
    }
}

/* The short last slice has a small region of its own. */
START_TEST(a_large_loan_and_its_receive_take_a_window_each)
{
    struct guarded from = pattern_on_gpu(RUN, 1);
    struct guarded to = blank_on_gpu(128 * RUN);
    assert_ok(PUBLISH(NULL, .flags = TENSORD_GPU | TENSORD_LEND, .name = "x", BYTES(NULL, to.size),
                      LIST(range, {from.data, .length = RUN, .count = 128})));
    assert_ok(RECEIVE(NULL, INTO_GPU(to, 0)));
    assert_runs(to, 1);
    assert_held_at_most(WINDOW + MIB, WINDOW + MIB);
}

/* Each would take four slices, and the stream keeps them all from landing. */
START_TEST(the_sources_of_a_gather_share_one_window)
{
    enum {
        SOURCES = 40
    };
    struct guarded to = blank_on_gpu(SOURCES * RUN);
    tensord_block *block = pattern_block(writer, RUN, 1);
    struct tensord_source sources[SOURCES];
    char names[SOURCES][12];
    tensord_op *op;
    for (int i = 0; i < SOURCES; i++) {
        snprintf(names[i], sizeof(names[i]), "%d", i);
        sources[i] = (struct tensord_source){.peer = peers[0], .name = names[i]};
        assert_ok(PUBLISH(NULL, .flags = TENSORD_LEND, .name = names[i],
                          BYTES(tensord_block_data(block), RUN)));
    }
    struct held_stream held = hold_new_stream();
    assert_ok(GATHER(&op, .flags = TENSORD_GPU | TENSORD_ASYNC, .stream = held.stream,
                     .sources = sources, .source_count = SOURCES, LIST(join, {NULL, 0}),
                     LIST(part, PART_IN(NULL, to))));
    eventually(reader, bytes_arrived() >= WINDOW);
    ck_assert_int_eq(tensord_wait(op, A_WHILE), TENSORD_TIMED_OUT);
    test_hold_release(held.hold);
    assert_ok(outcome(op));
    tensord_op_free(op);
    assert_runs(to, 1);
    assert_held_at_most(2 * RUN, WINDOW + MIB);
    wait_until_empty(writer);
    tensord_block_free(block);
}

static void *write_stream(void *argument)
{
    const struct guarded *item = argument;
    tensord_op *stream;
    assert_ok(tensord_publish_stream(
        writer, TENSORD_OPTIONS(stream, .name = "x", .window = 2 * RUN), &stream, &failure));
    for (int i = 0; i < 32; i++)
        assert_ok(tensord_stream_write_gpu(
            stream, &(struct tensord_item){"w", BYTES(item->data, RUN)}, NULL, &failure));
    assert_ok(tensord_finish(stream, NULL, NULL, &failure));
    assert_ok(outcome(stream));
    tensord_op_free(stream);
    return NULL;
}

START_TEST(a_stream_takes_its_own_window)
{
    struct guarded from = pattern_on_gpu(RUN, 1);
    struct guarded to = blank_on_gpu(32 * RUN);
    pthread_t thread;
    tensord_op *stream;
    ck_assert_int_eq(pthread_create(&thread, NULL, write_stream, &from), 0);
    assert_ok(tensord_receive_stream(
        reader, TENSORD_OPTIONS(stream, .flags = TENSORD_GPU, .peer = peers[0], .name = "x"),
        &stream, &failure));
    for (uint8_t *next = to.data;; next += RUN) {
        tensord_op *piece;
        assert_ok(tensord_stream_read(stream, &piece, &failure));
        if (!piece)
            break;
        const struct tensord_result *result = tensord_op_result(piece);
        struct tensord_range item = {result->tensor->data, result->received - RUN, .length = RUN};
        assert_ok(
            tensord_copy(reader,
                         TENSORD_OPTIONS(copy, .to = &(struct tensord_range){next, .length = RUN},
                                         .to_count = 1, .from = &item, .from_count = 1),
                         NULL, &failure));
        tensord_op_free(piece);
    }
    tensord_op_free(stream);
    pthread_join(thread, NULL);
    assert_runs(to, 1);
    assert_held_at_most(8 * RUN, 8 * RUN);
}

/* The third slice's copy stalls. Two have landed by then, three more are here, and three are not.
 */
START_TEST(a_receive_copies_while_later_slices_arrive)
{
    struct guarded to = blank_on_gpu(SLICED);
    tensord_op *op;
    publish_pattern("x", 0, SLICED, 1);
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    test_driver.hold_library(2);
    assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_ASYNC)));
    eventually(writer, test_driver.count("copies") == 3 && bytes_arrived() >= 6 * MIB);
    ck_assert_int_eq(test_driver.count("queued"), 1);
    ck_assert_uint_lt(bytes_arrived(), 7 * MIB);
    uint8_t *so_far = guarded_read(to);
    ck_assert(has_pattern(so_far, 2 * MIB, 1));
    free(so_far);
    test_driver.release_library();
    assert_arrives(op, to, 1);
}

START_TEST(a_loan_sends_slices_while_later_ones_are_copied)
{
    struct guarded from = pattern_on_gpu(SLICED, 1);
    tensord_op *op;
    assert_ok(PUBLISH(NULL, FROM_GPU(from, TENSORD_LEND)));
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    test_driver.hold_library(2);
    assert_ok(RECEIVE(&op, .flags = TENSORD_ASYNC, .peer = peers[0], .name = "x"));
    eventually(reader, test_driver.count("copies") == 3 &&
                           host_counter(&hosts[0], "tcp_sent_bytes") >= 2 * (int64_t)MIB);
    ck_assert_int_eq(test_driver.count("queued"), 1);
    test_driver.release_library();
    assert_pattern(op, SLICED, 1);
}

START_TEST(one_kernel_gathers_a_hundred_thousand_blocks)
{
    enum {
        COUNT = 100000,
        LENGTH = 48,
        STRIDE = 64
    };
    struct guarded from = pattern_on_gpu(COUNT * STRIDE, 1);
    struct guarded to = blank_on_gpu(from.size);
    uint32_t *indexes = malloc(COUNT * sizeof(*indexes));
    uint8_t *expected = guarded_read(from);
    tensord_op *op;
    for (uint32_t i = 0; i < COUNT; i++) {
        indexes[i] = i * 7919 % COUNT;
        memset(expected + i * STRIDE + LENGTH, GUARDED_BLANK, STRIDE - LENGTH);
    }
    assert_ok(PUBLISH(&op, .flags = TENSORD_GPU, .name = "x", BYTES(NULL, COUNT * LENGTH),
                      LIST(range, {from.data, 0, LENGTH, COUNT, STRIDE, indexes})));
    ck_assert_pstr_eq(tensord_op_result(op)->warning, NULL);
    tensord_op_free(op);
    ck_assert(!test_driver.count ||
              (test_driver.count("kernels") == 1 && test_driver.count("kernel_pieces") == COUNT));
    assert_ok(RECEIVE(&op, .flags = TENSORD_GPU, .peer = peers[0], .name = "x",
                      LIST(range, {to.data, 0, LENGTH, COUNT, STRIDE, indexes})));
    ck_assert_pstr_eq(tensord_op_result(op)->warning, NULL);
    tensord_op_free(op);
    /* One more for each slice. */
    ck_assert(!test_driver.count ||
              (test_driver.count("kernels") == 6 && test_driver.count("copies") == 0));
    ck_assert(guarded_equals(to, expected));
    free(expected);
    free(indexes);
}

START_TEST(more_pieces_than_one_launch_takes)
{
    enum {
        COUNT = 140000
    };
    struct guarded from = pattern_on_gpu(COUNT * 4, 1);
    uint8_t *source = guarded_read(from);
    tensord_op *op;
    assert_ok(PUBLISH(NULL, .flags = TENSORD_GPU, .name = "x", BYTES(NULL, COUNT * 3),
                      LIST(range, {from.data, 1, 3, COUNT, .stride = 4})));
    assert_ok(RECEIVE(&op, .peer = peers[0], .name = "x"));
    for (size_t i = 0; i < COUNT; i++)
        memmove(source + 3 * i, source + 4 * i + 1, 3);
    ck_assert(memcmp(tensord_op_result(op)->tensor->data, source, COUNT * 3) == 0);
    tensord_op_free(op);
    free(source);
}

START_TEST(a_reader_counts_only_once_its_last_copy_has_landed)
{
    struct guarded to = blank_on_gpu(_i / FLOW_COPY ? 3 * MIB : 256 * KIB);
    enum flow flow = _i % FLOW_COPY;
    int64_t copies = (int64_t)howmany(to.size, flow == FLOW_BROADCAST ? 256 * KIB : MIB);
    tensord_block *block = pattern_block(writer, to.size, 1);
    tensord_op *loan;
    assert_ok(PUBLISH(&loan, .flags = TENSORD_LEND, .name = "x",
                      BYTES(tensord_block_data(block), to.size)));
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    test_driver.hold_library(copies - 1);
    tensord_op *op = start_flow(flow, to, to, NULL);
    eventually(writer, test_driver.count("copies") == copies || tensord_op_done(op));
    ck_assert_int_eq(tensord_wait_released(loan, A_WHILE), TENSORD_TIMED_OUT);
    ck_assert(!tensord_op_done(op));
    test_driver.release_library();
    assert_arrives(op, to, 1);
    ck_assert_int_eq(wait_for_release(loan), TENSORD_RELEASE_READ);
    tensord_op_free(loan);
    tensord_block_free(block);
}

START_TEST(a_share_that_is_held_can_be_given_back)
{
    struct guarded to = blank_on_gpu(_i ? SLICED : 1000);
    publish_pattern("x", 0, to.size, 1);
    for (int keeps = 0; keeps < 2; keeps++) {
        tensord_op *op;
        assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_CONFIRM_LATER)));
        ck_assert_uint_eq(count_keys(writer), 1);
        assert_ok(
            tensord_finish(op, TENSORD_OPTIONS(fail, .code = keeps ? TENSORD_OK : TENSORD_ABORTED),
                           NULL, &failure));
        assert_arrives(op, to, 1);
        guarded_clear(to);
    }
    wait_until_empty(writer);
}

/* A peek holds no share, so it starts over with the step that has taken the other's place. */
START_TEST(a_reader_finishes_a_step_that_keep_last_evicts)
{
    struct guarded steps[] = {pattern_on_gpu(SLICED, 0), pattern_on_gpu(SLICED, 1)};
    struct guarded to = blank_on_gpu(SLICED);
    tensord_mode mode = _i & 1 ? TENSORD_PEEK : TENSORD_READ;
    uint64_t flags = _i & 4 ? TENSORD_LEND : TENSORD_KEEP;
    tensord_op *op;
    assert_ok(PUBLISH(NULL, FROM_GPU(steps[0], flags), .keep_last = 1));
    struct held_stream held = hold_new_stream();
    if (_i & 2)
        assert_ok(GATHER(&op, .flags = TENSORD_GPU | TENSORD_ASYNC | TENSORD_NEWEST, .name = "x",
                         .mode = mode, .stream = held.stream, LIST(source, {.peer = peers[0]}),
                         LIST(part, PART_IN(NULL, to))));
    else
        assert_ok(RECEIVE(&op, INTO_GPU(to, TENSORD_ASYNC | TENSORD_NEWEST), .mode = mode,
                          .stream = held.stream));
    eventually(reader, bytes_arrived() >= WINDOW_OF_SLICED);
    assert_ok(PUBLISH(NULL, FROM_GPU(steps[1], flags), .step = 1, .keep_last = 1));
    test_hold_release(held.hold);
    assert_ok(outcome(op));
    ck_assert_int_eq(tensord_op_result(op)->step, mode == TENSORD_PEEK);
    assert_arrives(op, to, mode == TENSORD_PEEK);
}

START_TEST(a_drop_aborts_a_reader_in_the_middle)
{
    struct guarded to = blank_on_gpu(SLICED);
    struct held_stream held = hold_new_stream();
    publish_pattern("x", 0, SLICED, 1);
    tensord_op *op = start_flow(_i, to, to, held.stream);
    eventually(reader, bytes_arrived() >= WINDOW_OF_SLICED);
    assert_ok(tensord_remove(writer, TENSORD_OPTIONS(key, .name = "x"), NULL, &failure));
    test_hold_release(held.hold);
    assert_fails(outcome(op), ABORTED, "dropped");
    tensord_op_free(op);
}

START_TEST(a_reader_that_loses_the_share_writes_nothing_and_waits_for_the_next)
{
    struct guarded to[] = {blank_on_gpu(SLICED), blank_on_gpu(SLICED)};
    tensord_op *winner;
    tensord_op *loser;
    publish_pattern("x", 0, SLICED, 1);
    assert_ok(RECEIVE(&winner, INTO_GPU(to[0], TENSORD_CONFIRM_LATER)));
    assert_ok(RECEIVE(&loser, INTO_GPU(to[1], TENSORD_ASYNC)));
    eventually(reader, bytes_arrived() >= SLICED + WINDOW_OF_SLICED);
    tensord_confirm(winner);
    assert_arrives(winner, to[0], 1);
    wait_until_empty(writer);
    ck_assert_int_eq(tensord_wait(loser, A_WHILE), TENSORD_TIMED_OUT);
    ck_assert(guarded_is_all(to[1], GUARDED_BLANK));
    publish_pattern("x", 0, SLICED, 2);
    assert_arrives(loser, to[1], 2);
}

void add_gpu_tests(void)
{
    add_gpu_test(a_large_loan_and_its_receive_take_a_window_each, ANY_DRIVER, 1);
    add_gpu_test(the_sources_of_a_gather_share_one_window, ANY_DRIVER, 1);
    add_gpu_test(a_stream_takes_its_own_window, ANY_DRIVER, 1);
    add_gpu_test(a_receive_copies_while_later_slices_arrive, TEST_DRIVER, 1);
    add_gpu_test(a_loan_sends_slices_while_later_ones_are_copied, TEST_DRIVER, 1);
    add_gpu_test(one_kernel_gathers_a_hundred_thousand_blocks, ANY_DRIVER, 1);
    add_gpu_test(more_pieces_than_one_launch_takes, ANY_DRIVER, 1);
    add_gpu_test(a_reader_counts_only_once_its_last_copy_has_landed, TEST_DRIVER, 2 * FLOW_COPY);
    add_gpu_test(a_share_that_is_held_can_be_given_back, ANY_DRIVER, 2);
    add_gpu_test(a_reader_finishes_a_step_that_keep_last_evicts, ANY_DRIVER, 8);
    add_gpu_test(a_drop_aborts_a_reader_in_the_middle, ANY_DRIVER, FLOW_GATHER + 1);
    add_gpu_test(a_reader_that_loses_the_share_writes_nothing_and_waits_for_the_next, ANY_DRIVER,
                 1);
}
