/* Pushing and pulling, against real daemons. An item is one number. */
#include "tests/unit/client/hosts.h"
#include "tests/unit/client/streaming.h"

#include <signal.h>

#define PUSH(client, op, number, ...)                                           \
    tensord_push(client,                                                        \
                 TENSORD_OPTIONS(publish, .name = "q", .dtype = TENSORD_UINT32, \
                                 .data = &(uint32_t){number}, __VA_ARGS__),     \
                 op, &failure)
#define PULL(client, op, ...) \
    tensord_pull(client, TENSORD_OPTIONS(pull, .name = "q", ALL_HOSTS, __VA_ARGS__), op, &failure)

static uint32_t number_of(const tensord_op *op)
{
    return *(const uint32_t *)tensord_op_result(op)->tensor->data;
}

static uint32_t pull_number(tensord_client *client)
{
    tensord_op *op;
    assert_ok(PULL(client, &op, .timeout_ns = PATIENCE));
    uint32_t number = number_of(op);
    tensord_op_free(op);
    return number;
}

START_TEST(each_item_goes_to_one_consumer)
{
    enum {
        ITEMS = 240,
        AT_ONCE = 6
    };
    tensord_client *neighbour = daemon_connect(&hosts[0].daemon);
    tensord_client *producers[] = {hosts[0].client, neighbour, hosts[1].client, hosts[2].client};
    tensord_client *consumers[] = {connect_with_thread(&home), connect_with_thread(&home),
                                   connect_with_thread(&hosts[1].daemon)};
    for (uint32_t i = 0; i < ITEMS; i++)
        assert_ok(PUSH(producers[i % ARRAY_SIZE(producers)], NULL, i, .flags = 0));
    tensord_close(neighbour);
    bool seen[ITEMS] = {0};
    for (size_t round = 0; round < ITEMS / AT_ONCE; round++) {
        tensord_op *ops[AT_ONCE];
        for (size_t i = 0; i < AT_ONCE; i++)
            assert_ok(PULL(consumers[i % ARRAY_SIZE(consumers)], &ops[i], .flags = TENSORD_ASYNC));
        for (size_t i = 0; i < AT_ONCE; i++) {
            assert_ok(outcome(ops[i]));
            ck_assert(!seen[number_of(ops[i])]);
            seen[number_of(ops[i])] = true;
            tensord_op_free(ops[i]);
        }
    }
    assert_fails(PULL(reader, NULL, .flags = TENSORD_NO_WAIT), NOT_FOUND, "no host has an item");
    assert_fails(PULL(reader, NULL, .timeout_ns = 100 * MILLISECOND), DEADLINE_EXCEEDED, "\"q\"");
    for (size_t i = 0; i < HOSTS; i++) {
        tensord_close(consumers[i]);
        wait_until_empty(hosts[i].client);
        assert_no_reports(&hosts[i]);
    }
}

START_TEST(a_busy_host_starves_no_other_and_a_dead_one_is_passed_over)
{
    for (uint32_t i = 0; i < 100; i++)
        assert_ok(PUSH(hosts[0].client, NULL, i, .flags = 0));
    ck_assert_uint_eq(pull_number(reader), 0);
    assert_ok(PUSH(hosts[1].client, NULL, 1000, .flags = 0));
    uint32_t next = 1;
    for (uint32_t number; (number = pull_number(reader)) != 1000; next++)
        ck_assert_uint_eq(number, next);
    ck_assert_uint_lt(next, 20);

    host_kill(&hosts[0]);
    tensord_op *op;
    assert_ok(PULL(reader, &op, .flags = TENSORD_ASYNC));
    ck_assert_int_eq(tensord_wait(op, 100 * MILLISECOND), TENSORD_TIMED_OUT);
    assert_ok(PUSH(hosts[2].client, NULL, 2000, .flags = 0));
    assert_ok(outcome(op));
    ck_assert_uint_eq(number_of(op), 2000);
    ck_assert_str_eq(tensord_op_result(op)->source, peers[2]);
    tensord_op_free(op);
}

START_TEST(a_fast_producer_waits)
{
    tensord_client *producer = hosts[0].client;
    tensord_op *ops[3];
    for (uint32_t i = 0; i < 2; i++)
        assert_ok(PUSH(producer, NULL, i, .max_unread = 2));
    assert_fails(PUSH(producer, NULL, 9, .max_unread = 2, .timeout_ns = 30 * MILLISECOND),
                 DEADLINE_EXCEEDED, "2 items");
    for (uint32_t i = 0; i < 3; i++)
        assert_ok(PUSH(producer, &ops[i], 2 + i, .max_unread = 2, .flags = TENSORD_ASYNC));
    ck_assert_uint_eq(count_keys(producer), 2);
    tensord_cancel(ops[0]);
    assert_fails(outcome(ops[0]), CANCELLED, "cancelled");
    ck_assert_uint_eq(pull_number(reader), 0);
    assert_ok(outcome(ops[1]));
    ck_assert_int_eq(tensord_op_result(ops[1])->step, 2);
    ck_assert_uint_eq(pull_number(reader), 1);
    assert_ok(outcome(ops[2]));

    tensord_op *last;
    assert_ok(PUSH(producer, &last, 5, .max_unread = 2, .flags = TENSORD_ASYNC));
    if (_i)
        host_kill(&hosts[0]);
    else
        tensord_disconnect(producer);
    ck_assert_int_eq(outcome(last), _i ? TENSORD_UNAVAILABLE : TENSORD_CANCELLED);
    for (uint32_t i = 3; !_i && i < 5; i++)
        ck_assert_uint_eq(pull_number(reader), i);
    tensord_op_free(last);
    for (size_t i = 0; i < 3; i++)
        tensord_op_free(ops[i]);
}

START_TEST(an_unconfirmed_item_goes_to_the_next_consumer)
{
    tensord_client *doomed = daemon_connect(&home);
    tensord_op *held;
    tensord_op *waiting;
    const struct tensord_item item = {"n", TENSORD_UINT8, .data = "x"};
    assert_ok(
        tensord_push(hosts[0].client,
                     TENSORD_OPTIONS(publish, .name = "q", .flags = TENSORD_GROUP, .items = &item,
                                     .item_count = 1, .tree = "tree", .tree_size = 4),
                     NULL, &failure));
    assert_ok(PULL(doomed, &held, .flags = TENSORD_CONFIRM_LATER));
    assert_ok(PULL(reader, &waiting, .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER));
    ck_assert_int_eq(tensord_wait(waiting, 100 * MILLISECOND), TENSORD_TIMED_OUT);
    tensord_close(doomed);
    tensord_op_free(held);
    assert_ok(outcome(waiting));

    tensord_group *group;
    size_t size;
    assert_ok(tensord_op_group(waiting, &group, &failure));
    ck_assert_mem_eq(tensord_group_tree(group, &size), "tree", 4);
    tensord_group_free(group);
    ck_assert_uint_eq(count_keys(hosts[0].client), 1);
    assert_ok(tensord_finish(waiting, NULL, NULL, &failure));
    wait_until_empty(hosts[0].client);
    tensord_op_free(waiting);
}

START_TEST(items_have_no_steps_to_abort_or_drop)
{
    tensord_client *producer = hosts[0].client;
    assert_fails(PUSH(producer, NULL, 0, .step = 1), INVALID_ARGUMENT, "no step");
    assert_fails(PUSH(producer, NULL, 0, .flags = TENSORD_KEEP), INVALID_ARGUMENT, "flags");
    assert_ok(PUSH(producer, NULL, 0, .flags = 0));
    for (int64_t step = 0; step < 2; step++)
        assert_ok(tensord_fail(producer,
                               TENSORD_OPTIONS(fail, .flags = TENSORD_PREFIX, .name = "",
                                               .step = step, .code = TENSORD_ABORTED),
                               NULL, &failure));
    assert_fails(tensord_remove(producer, TENSORD_OPTIONS(key, .name = "q"), NULL, &failure),
                 NOT_FOUND, "");
    for (uint32_t i = 1; i < 3; i++)
        assert_ok(PUSH(producer, NULL, i, .flags = 0));
    for (uint32_t i = 0; i < 2; i++)
        ck_assert_uint_eq(pull_number(reader), i);
    assert_ok(tensord_remove(
        producer, TENSORD_OPTIONS(key, .name = "q", .flags = TENSORD_ALL_STEPS), NULL, &failure));
    assert_fails(PULL(reader, NULL, .flags = TENSORD_NO_WAIT), NOT_FOUND, "no host has an item");
}

START_TEST(a_pull_ends_although_its_daemon_is_frozen)
{
    daemon_freeze(&home);
    assert_fails(PULL(reader, NULL, .timeout_ns = 50 * MILLISECOND), DEADLINE_EXCEEDED,
                 "has not answered");
    kill(home.pid, SIGCONT);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    use_hosts(tests);
    tcase_add_test(tests, each_item_goes_to_one_consumer);
    tcase_add_test(tests, a_busy_host_starves_no_other_and_a_dead_one_is_passed_over);
    tcase_add_loop_test(tests, a_fast_producer_waits, 0, 2);
    tcase_add_test(tests, an_unconfirmed_item_goes_to_the_next_consumer);
    tcase_add_test(tests, items_have_no_steps_to_abort_or_drop);
    tcase_add_test(tests, a_pull_ends_although_its_daemon_is_frozen);
}
