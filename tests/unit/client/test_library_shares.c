/* A call that fails has used no share. */
#include "tests/unit/client/running_daemon.h"

#include <poll.h>
#include <signal.h>

static void assert_still_there(const char *name)
{
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = name, .timeout_ns = PATIENCE / 3));
    assert_pattern(op, 8, 1);
}

START_TEST(a_confirmation_can_be_promised_and_taken_back)
{
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER));
    tensord_confirm(op);
    ck_assert(tensord_hold(op));
    publish_pattern("x", 0, 8, 1);
    assert_ok(outcome(op));
    ck_assert(tensord_hold(op));
    tensord_op_free(op);
    assert_still_there("x");

    assert_ok(RECEIVE(&op, .name = "y", .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER));
    tensord_confirm(op);
    publish_pattern("y", 0, 8, 1);
    assert_ok(outcome(op));
    ck_assert(!tensord_hold(op));
    tensord_op_free(op);
    wait_until_empty(reader);
}

START_TEST(a_cancel_that_crosses_a_success_gives_the_share_back)
{
    uint8_t room[8];
    tensord_op *op;
    publish_pattern("x", 0, 8, 1);
    tensord_block_free(pattern_block(reader, 8, 0));
    int fd = tensord_fd(reader);
    synchronise(reader);
    assert_ok(
        RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER, BYTES(room, 8)));
    tensord_confirm(op);
    ck_assert_int_eq(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 60000), 1);
    tensord_cancel(op);
    assert_fails(outcome(op), CANCELLED, "");
    tensord_op_free(op);
    assert_still_there("x");
}

START_TEST(a_mapping_can_be_given_back)
{
    tensord_op *op;
    publish_pattern("x", 0, 8, 1);
    assert_ok(RECEIVE(&op, .name = "x", .mode = TENSORD_MAP));
    assert_fails(tensord_finish(op, NULL, NULL, &failure), FAILED_PRECONDITION, "");
    assert_ok(tensord_finish(op, TENSORD_OPTIONS(fail, .code = TENSORD_CANCELLED), NULL, &failure));
    tensord_op_free(op);
    assert_still_there("x");
}

START_TEST(calls_give_up_on_a_frozen_daemon_where_that_loses_nothing)
{
    daemon_end(&home, SIGTERM);
    daemon_start(&home, "timeouts.grace=10ms");
    publish_pattern("x", 0, 8, 1);
    publish_pattern("plain", 0, 8, 1);
    tensord_block *shared = pattern_block(reader, 8, 0);
    uint8_t room[8] = {0};
    uint8_t plain_room[8];
    tensord_op *ops[5];
    const int64_t soon = 100 * MILLISECOND;
    synchronise(reader);
    daemon_freeze(&home);
#define STARTED .flags = TENSORD_ASYNC, .timeout_ns = soon
    assert_ok(RECEIVE(&ops[0], STARTED, .name = "x", .mode = TENSORD_STAT));
    assert_ok(tensord_query(reader, TENSORD_OPTIONS(query, STARTED, .topic = "status"), &ops[1],
                            &failure));
    assert_ok(
        tensord_gather(reader,
                       TENSORD_OPTIONS(gather, STARTED, .name = "x",
                                       .sources = &(struct tensord_source){0}, .source_count = 1),
                       &ops[2], &failure));
    assert_ok(RECEIVE(&ops[3], STARTED, .name = "plain", BYTES(plain_room, 8)));
    assert_ok(RECEIVE(&ops[4], STARTED, .name = "never", BYTES(tensord_block_data(shared), 8)));
    assert_fails(RECEIVE(NULL, .name = "x", .timeout_ns = soon, BYTES(room, 8)), DEADLINE_EXCEEDED,
                 "does not answer");
    for (size_t i = 0; i < 3; i++)
        assert_fails(outcome(ops[i]), DEADLINE_EXCEEDED, "does not answer");
    ck_assert(!tensord_op_done(ops[3]) && !tensord_op_done(ops[4]));

    kill(home.pid, SIGCONT);
    assert_fails(outcome(ops[4]), DEADLINE_EXCEEDED, "");
    assert_still_there("x");
    ck_assert_mem_eq(room, (uint8_t[8]){0}, 8);
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        tensord_op_free(ops[i]);
    tensord_block_free(shared);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_test(tests, a_confirmation_can_be_promised_and_taken_back);
    tcase_add_test(tests, a_cancel_that_crosses_a_success_gives_the_share_back);
    tcase_add_test(tests, a_mapping_can_be_given_back);
    tcase_add_test(tests, calls_give_up_on_a_frozen_daemon_where_that_loses_nothing);
}
