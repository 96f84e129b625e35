/* Broadcasts along a chain of real daemons, from `home`. */
#include "tests/unit/client/streaming.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    HOSTS = 3,
    SIZE = 5 * MIB + 3,
};

static struct running_daemon daemons[HOSTS];
static tensord_client *clients[HOSTS];
static struct tensord_daemon_info infos[HOSTS + 1];
static const char *hosts[HOSTS];

static void start_host(size_t i, const char *setting)
{
    daemon_start(&daemons[i], setting);
    clients[i] = connect_with_thread(&daemons[i]);
    tensord_daemon_info(clients[i], &infos[i]);
    hosts[i] = infos[i].address;
}

static void start_chain(void)
{
    for (size_t i = 0; i < HOSTS; i++)
        start_host(i, NULL);
    tensord_daemon_info(writer, &infos[HOSTS]);
}

static void end_chain(void)
{
    for (size_t i = 0; i < HOSTS; i++) {
        tensord_close(clients[i]);
        daemon_remove(&daemons[i]);
    }
}

#define JOIN(i, op, ...)                                                                        \
    tensord_receive_broadcast(clients[i],                                                       \
                              TENSORD_OPTIONS(broadcast, .peer = infos[HOSTS].address,          \
                                              .name = "x", .hosts = hosts, .host_count = HOSTS, \
                                              __VA_ARGS__),                                     \
                              op, &failure)

static void publish_for(uint32_t readers, size_t size)
{
    void *data = fill_pattern(malloc(size + 1), size, 1);
    assert_ok(PUBLISH(NULL, .name = "x", .readers = readers, BYTES(data, size)));
    free(data);
}

START_TEST(the_source_sends_once_and_nothing_stays)
{
    const size_t size = _i ? SIZE : 0;
    tensord_op *ops[HOSTS];
    for (size_t i = HOSTS; i--;)
        assert_ok(JOIN(i, &ops[i], .flags = TENSORD_ASYNC | TENSORD_CHECKSUM));
    publish_for(HOSTS, size);
    for (size_t i = 0; i < HOSTS; i++) {
        assert_ok(outcome(ops[i]));
        ck_assert_pstr_eq(tensord_op_result(ops[i])->warning, NULL);
        assert_pattern(ops[i], size, 1);
    }
    for (size_t i = 0; i < HOSTS; i++)
        wait_until_empty(clients[i]);
    wait_until_empty(writer);
}

START_TEST(parts_land_in_their_destinations)
{
    tensord_block *source = pattern_block(writer, SIZE, 2);
    uint8_t small[100];
    const struct tensord_item items[] = {{"small", BYTES(fill_pattern(small, 100, 3), 100)},
                                         {"large", BYTES(tensord_block_data(source), SIZE)},
                                         {"unwanted", BYTES(small, 50)},
                                         {"tied", BYTES(tensord_block_data(source), SIZE)}};
    assert_ok(PUBLISH(NULL, .name = "x", .readers = HOSTS, .flags = TENSORD_GROUP, .items = items,
                      .item_count = ARRAY_SIZE(items)));
    tensord_block_free(source);
    for (size_t i = 0; i < HOSTS; i++) {
        uint8_t *large = malloc(2 * SIZE);
        const struct tensord_range halves[] = {{large + SIZE, .length = 1000},
                                               {large + SIZE + 1000, .length = SIZE - 1000}};
        const struct tensord_part parts[] = {{"tied", .data = large, .bytes = SIZE},
                                             {"large", .ranges = halves, .range_count = 2},
                                             {.name = "small"}};
        tensord_op *op;
        assert_ok(JOIN(i, &op, .parts = parts, .part_count = ARRAY_SIZE(parts)));
        ck_assert(has_pattern(large, SIZE, 2) && has_pattern(large + SIZE, SIZE, 2));
        ck_assert(has_pattern(tensord_op_part(op, 2)->data, 100, 3) &&
                  !tensord_op_result(op)->warning);
        tensord_op_free(op);
        free(large);
        /* What it offers outlives it. */
        tensord_disconnect(clients[i]);
    }
    wait_until_empty(writer);
}

/* _i: the middle host never joins, or is dead. */
START_TEST(a_broken_chain_costs_one_warning_and_keeps_nothing)
{
    tensord_op *op;
    publish_for(2, SIZE);
    if (_i)
        daemon_end(&daemons[1], SIGKILL);
    assert_ok(JOIN(0, &op, .patience_ns = 50 * MILLISECOND));
    assert_pattern(op, SIZE, 1);
    assert_ok(JOIN(2, &op, .patience_ns = 50 * MILLISECOND));
    ck_assert_ptr_nonnull(strstr(tensord_op_result(op)->warning, hosts[1]));
    assert_pattern(op, SIZE, 1);
    wait_until_empty(clients[0]);
    wait_until_empty(writer);
}

START_TEST(offers_that_nobody_takes_give_way_at_a_limit)
{
    tensord_close(clients[0]);
    daemon_end(&daemons[0], SIGTERM);
    start_host(0, "limits.memory=8M");
    for (int round = 0; round < 3; round++) {
        tensord_op *op;
        publish_for(1, SIZE);
        assert_ok(JOIN(0, &op, .patience_ns = PATIENCE));
        assert_pattern(op, SIZE, 1);
    }
}

START_TEST(a_reader_must_know_its_place)
{
    const struct tensord_part sliced = {.slices = &(struct tensord_slice){0, 0, 1},
                                        .slice_count = 1};
    assert_fails(tensord_receive_broadcast(
                     reader,
                     TENSORD_OPTIONS(broadcast, .name = "x", .hosts = hosts, .host_count = HOSTS),
                     NULL, &failure),
                 INVALID_ARGUMENT, "rank");
    assert_fails(JOIN(0, NULL, .position = HOSTS + 1), INVALID_ARGUMENT, "rank");
    assert_fails(JOIN(0, NULL, .parts = &sliced, .part_count = 1), INVALID_ARGUMENT, "slice");
    assert_fails(JOIN(0, NULL, .timeout_ns = MILLISECOND), DEADLINE_EXCEEDED, "");
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_checked_fixture(tests, start_chain, end_chain);
    tcase_add_loop_test(tests, the_source_sends_once_and_nothing_stays, 0, 2);
    tcase_add_test(tests, parts_land_in_their_destinations);
    tcase_add_loop_test(tests, a_broken_chain_costs_one_warning_and_keeps_nothing, 0, 2);
    tcase_add_test(tests, offers_that_nobody_takes_give_way_at_a_limit);
    tcase_add_test(tests, a_reader_must_know_its_place);
}
