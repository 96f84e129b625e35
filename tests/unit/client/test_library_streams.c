/* Streams, against a real daemon. The clients have progress threads, so one thread plays them all.
 */
#include "tests/unit/client/streaming.h"

#include <stdlib.h>

#define PRODUCE(client, op, ...)                                                                \
    assert_ok(tensord_publish_stream(                                                           \
        client, TENSORD_OPTIONS(stream, .name = "s", .window = STREAM_WINDOW, __VA_ARGS__), op, \
        &failure))

static void start_threads(void)
{
    assert_ok(tensord_start_thread(writer, NULL, &failure));
    assert_ok(tensord_start_thread(reader, NULL, &failure));
}

static tensord_op *consume(tensord_client *client)
{
    tensord_op *stream;
    assert_ok(
        tensord_receive_stream(client, TENSORD_OPTIONS(stream, .name = "s"), &stream, &failure));
    return stream;
}

static void expect_item(tensord_op *stream, int number, int expected_run)
{
    int run;
    assert_ok(read_item(stream, number, &run));
    ck_assert_int_eq(run, expected_run);
}

static void finish(tensord_op *stream)
{
    assert_ok(tensord_finish(stream, NULL, NULL, &failure));
}

static void expect_success(tensord_op *stream)
{
    assert_ok(outcome(stream));
    tensord_op_free(stream);
}

START_TEST(a_stream_holds_one_window_and_leaves_nothing)
{
    tensord_op *out;
    PRODUCE(writer, &out, .readers = 1);
    for (int i = 0; i < 4; i++)
        assert_ok(write_item(out, 1, i));
    ck_assert_int_eq(tensord_stream_wait(out, STREAM_ITEM_BYTES, 20 * MILLISECOND),
                     TENSORD_TIMED_OUT);
    tensord_op *in = consume(reader);
    for (int i = 0; i < 50; i++) {
        expect_item(in, i, 1);
        if (i + 4 < 50)
            assert_ok(write_item(out, 1, i + 4));
        ck_assert_uint_le(memory_of(writer).used_bytes, 2 * STREAM_WINDOW);
    }
    finish(out);
    assert_fails(write_item(out, 1, 50), FAILED_PRECONDITION, "finished");
    expect_item(in, 0, -1);
    expect_success(out);
    expect_success(in);
    ck_assert_uint_eq(count_keys(writer), 0);
    ck_assert_uint_eq(memory_of(writer).used_bytes + memory_of(reader).used_bytes, 0);
}

START_TEST(small_tensors_share_a_piece_unless_a_name_repeats)
{
    tensord_op *out;
    tensord_op *piece;
    tensord_group *group;
    tensord_block *own = pattern_block(writer, 8, 3);
    PRODUCE(writer, &out, .metadata = "{}", .metadata_size = 2);
    const char *names[] = {"a", "b", "a"};
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        assert_ok(tensord_stream_write(
            out, &(struct tensord_item){names[i], BYTES(tensord_block_data(own), 8)},
            i == 1 ? TENSORD_HAND_OVER : 0, &failure));
    tensord_block_free(own);
    assert_fails(
        tensord_stream_write(out, &(struct tensord_item){"\xff", BYTES(names, 8)}, 0, &failure),
        INVALID_ARGUMENT, "UTF-8");
    finish(out);
    tensord_op *in = consume(reader);
    for (size_t count = 2; count; count--) {
        size_t size;
        assert_ok(tensord_stream_read(in, &piece, &failure));
        assert_ok(tensord_op_group(piece, &group, &failure));
        tensord_group_metadata(group, &size);
        ck_assert(tensord_group_count(group) == count && size == (count == 2 ? 2 : 0));
        const uint8_t *payload = tensord_op_result(piece)->tensor->data;
        ck_assert(has_pattern(payload + tensord_group_at(group, count - 1)->offset, 8, 3));
        tensord_group_free(group);
        tensord_op_free(piece);
    }
    expect_item(in, 0, -1);
    expect_success(out);
    expect_success(in);
}

START_TEST(an_empty_stream_waits_for_nobody)
{
    tensord_op *out;
    PRODUCE(writer, &out, .readers = 1);
    finish(out);
    expect_success(out);
    tensord_op *in = consume(reader);
    expect_item(in, 0, -1);
    expect_success(in);
    wait_until_empty(writer);
}

/* _i: how it leaves. */
START_TEST(a_reader_that_leaves_blocks_nobody)
{
    tensord_op *out;
    PRODUCE(writer, &out, .readers = 3);
    tensord_op *stays = consume(reader);
    tensord_client *clients[] = {daemon_connect(&home), daemon_connect(&home)};
    tensord_op *leaves[] = {consume(clients[0]), consume(clients[1])};
    for (int i = 0; i < 30; i++) {
        assert_ok(write_item(out, 1, i));
        expect_item(stays, i, 1);
        for (size_t j = 0; j < 2 && i <= 2; j++)
            expect_item(leaves[j], i, 1);
        for (size_t j = 0; j < 2 && i == 2; j++) {
            if (_i == 0)
                tensord_cancel(leaves[j]);
            else if (_i == 1)
                tensord_disconnect(clients[j]);
            tensord_op_free(leaves[j]);
        }
    }
    finish(out);
    expect_item(stays, 0, -1);
    expect_success(out);
    expect_success(stays);
    ck_assert_uint_eq(count_keys(writer), 0);
    tensord_close(clients[0]);
    tensord_close(clients[1]);
}

START_TEST(the_producer_stops_when_every_reader_has_left)
{
    tensord_op *out;
    PRODUCE(writer, &out, .readers = 1);
    tensord_op *in = consume(reader);
    assert_ok(write_item(out, 1, 0));
    expect_item(in, 0, 1);
    tensord_op_free(in);
    tensord_status status = TENSORD_OK;
    for (int i = 1; !status; i++)
        status = write_item(out, 1, i);
    assert_fails(status, ABORTED, "every reader has left");
    tensord_op_free(out);
    ck_assert_uint_eq(count_keys(writer), 0);

    /* A reader that had all the tensors spoils nothing, and one that had none keeps its place. */
    in = consume(reader);
    PRODUCE(writer, &out, .readers = 1);
    assert_ok(write_item(out, 2, 0));
    ck_assert_int_eq(tensord_stream_wait(in, 0, PATIENCE), TENSORD_READY);
    tensord_op_free(in);
    in = consume(reader);
    expect_item(in, 0, 2);
    tensord_op_free(in);
    finish(out);
    expect_success(out);
}

/* _i: how many tensors the next run has sent by the time that the slow reader goes on. */
START_TEST(a_slow_reader_gets_its_own_runs_error)
{
    tensord_op *out;
    int run;
    PRODUCE(writer, &out, .readers = 1);
    tensord_client *slow = daemon_connect(&home);
    tensord_op *in = consume(slow);
    for (int i = 0; i < 4; i++)
        assert_ok(write_item(out, 1, i));
    expect_item(in, 0, 1);
    expect_item(in, 1, 1);
    assert_ok(tensord_finish(
        out, TENSORD_OPTIONS(fail, .code = TENSORD_NOT_FOUND, .message = "no such layer"), NULL,
        &failure));
    assert_fails(outcome(out), NOT_FOUND, "no such layer");
    tensord_op_free(out);

    PRODUCE(writer, &out, .readers = 1);
    for (int i = 0; i < _i; i++)
        assert_ok(write_item(out, 2, i));
    synchronise(writer);
    ck_assert_int_eq(read_item(in, 2, &run), TENSORD_NOT_FOUND);
    ck_assert_msg(strstr(tensord_error_report(failure), __FILE__), "%s",
                  tensord_error_report(failure));
    assert_fails(TENSORD_NOT_FOUND, NOT_FOUND, "no such layer");
    tensord_op_free(in);
    tensord_close(slow);

    in = consume(reader);
    finish(out);
    for (int i = 0; i < _i; i++)
        expect_item(in, i, 2);
    expect_item(in, 0, -1);
    expect_success(out);
    expect_success(in);
}

START_TEST(a_producer_that_nobody_reads_times_out_and_says_so)
{
    tensord_op *out;
    int run;
    PRODUCE(writer, &out, .timeout_ns = 20 * MILLISECOND);
    for (int i = 0; i < 4; i++)
        assert_ok(write_item(out, 1, i));
    assert_fails(write_item(out, 1, 4), DEADLINE_EXCEEDED, "nobody read");
    tensord_op *in = consume(reader);
    assert_fails(read_item(in, 0, &run), DEADLINE_EXCEEDED, "nobody read");
    tensord_op_free(in);
    tensord_op_free(out);
    ck_assert_uint_eq(count_keys(writer), 0);
}

START_TEST(a_second_producer_of_one_name_fails_alone)
{
    tensord_op *first;
    tensord_op *second;
    PRODUCE(writer, &first, .readers = 1);
    assert_ok(write_item(first, 1, 0));
    synchronise(writer);
    PRODUCE(reader, &second, .readers = 1);
    assert_ok(write_item(second, 2, 0));
    assert_fails(outcome(second), ALREADY_EXISTS, "s/0");
    tensord_op_free(second);
    tensord_op *in = consume(reader);
    expect_item(in, 0, 1);
    finish(first);
    expect_item(in, 0, -1);
    expect_success(first);
    expect_success(in);
}

START_TEST(an_event_loop_hears_when_a_stream_is_ready)
{
    tensord_op *out;
    tensord_op *in = consume(reader);
    struct tensord_event event;
    tensord_notify(in, 7);
    ck_assert_int_eq(tensord_stream_wait(in, 0, 0), TENSORD_TIMED_OUT);
    PRODUCE(writer, &out, .flags = TENSORD_NOTIFY);
    for (int i = 0; i < 4; i++)
        assert_ok(write_item(out, 1, i));
    ck_assert_uint_eq(tensord_poll(reader, &event, 1, PATIENCE), 1);
    ck_assert(event.kind == TENSORD_EVENT_READY && event.op == in && event.tag == 7);
    ck_assert_int_eq(tensord_stream_wait(out, STREAM_ITEM_BYTES, 0), TENSORD_TIMED_OUT);
    expect_item(in, 0, 1);
    ck_assert_uint_eq(tensord_poll(writer, &event, 1, PATIENCE), 1);
    ck_assert(event.kind == TENSORD_EVENT_READY && event.op == out);
    tensord_op_free(out);
    tensord_op_free(in);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_checked_fixture(tests, start_threads, NULL);
    tcase_add_test(tests, a_stream_holds_one_window_and_leaves_nothing);
    tcase_add_test(tests, small_tensors_share_a_piece_unless_a_name_repeats);
    tcase_add_test(tests, an_empty_stream_waits_for_nobody);
    tcase_add_loop_test(tests, a_reader_that_leaves_blocks_nobody, 0, 3);
    tcase_add_test(tests, the_producer_stops_when_every_reader_has_left);
    tcase_add_loop_test(tests, a_slow_reader_gets_its_own_runs_error, 1, 5);
    tcase_add_test(tests, a_producer_that_nobody_reads_times_out_and_says_so);
    tcase_add_test(tests, a_second_producer_of_one_name_fails_alone);
    tcase_add_test(tests, an_event_loop_hears_when_a_stream_is_ready);
}
