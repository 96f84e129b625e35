/* Reading shards and replicas from a list of hosts, and subscriptions, against real daemons. */
#include "tests/unit/client/hosts.h"

#include <signal.h>
#include <stdlib.h>

#define GATHER(op, ...) \
    tensord_gather(reader, TENSORD_OPTIONS(gather, .name = "x", __VA_ARGS__), op, &failure)
#define BRIEFLY .timeout_ns = 300 * MILLISECOND
#define ONLY_W .parts = &(struct tensord_part){.name = "w"}, .part_count = 1

static void assert_read(tensord_op *op, int64_t step, uint32_t value)
{
    assert_ok(outcome(op));
    ck_assert_int_eq(tensord_op_result(op)->step, step);
    ck_assert(has_only(op, value));
    tensord_op_free(op);
}

static void publish_step(const char *run, int64_t step, uint32_t value, uint32_t keep_last)
{
    for (uint32_t rank = 0; rank < HOSTS; rank++)
        publish_rank(&hosts[rank], run, step, rank, HOSTS, value, .keep_last = keep_last);
}

static void publish_plain(struct host *host, int64_t step, uint32_t value)
{
    assert_ok(
        tensord_publish(host->client,
                        TENSORD_OPTIONS(publish, .name = "x", .step = step, .flags = TENSORD_KEEP,
                                        .dtype = TENSORD_UINT32, .data = &value),
                        NULL, &failure));
}

static uint64_t drop(struct host *host, int64_t step, uint64_t flags)
{
    tensord_op *op;
    assert_ok(tensord_remove(host->client,
                             TENSORD_OPTIONS(key, .name = "x", .step = step, .flags = flags), &op,
                             &failure));
    uint64_t count = tensord_op_result(op)->count;
    tensord_op_free(op);
    return count;
}

START_TEST(a_reader_waits_for_the_last_rank_and_says_what_is_missing)
{
    tensord_op *op;
    assert_fails(GATHER(NULL, ALL_HOSTS, BRIEFLY), DEADLINE_EXCEEDED, "no host has \"x\" step 0");
    publish_rank(&hosts[2], .rank = 0, .ranks = 4, .value = 7);
    publish_rank(&hosts[2], .rank = 3, .ranks = 4, .value = 7);
    assert_fails(GATHER(NULL, ALL_HOSTS, .flags = TENSORD_NO_WAIT), NOT_FOUND,
                 "lacks ranks 1-2 of 4, and so \"w\"[1:3, 0:4096]");
    publish_rank(&hosts[0], .rank = 1, .ranks = 4, .value = 7);
    assert_fails(
        GATHER(NULL, ALL_HOSTS, .timeout_ns = SECOND), DEADLINE_EXCEEDED,
        "step 0 of run \"a\" is incomplete: it lacks rank 2 of 4, and so \"w\"[2:3, 0:4096]");
    assert_ok(GATHER(&op, ALL_HOSTS, .mode = TENSORD_STAT));
    ck_assert(tensord_op_result(op)->ranks == 4 && tensord_op_result(op)->ranks_found == 3);
    ck_assert_uint_eq(tensord_op_part(op, 0)->dims[0], 4);
    tensord_op_free(op);
    assert_fails(RECEIVE(NULL, .peer = peers[2], .name = "x"), FAILED_PRECONDITION, "in shards");

    assert_ok(GATHER(&op, ALL_HOSTS, .flags = TENSORD_ASYNC));
    ck_assert_int_eq(tensord_wait(op, 50 * MILLISECOND), TENSORD_TIMED_OUT);
    publish_rank(&hosts[1], .rank = 2, .ranks = 4, .value = 7);
    assert_ok(outcome(op));
    ck_assert_str_eq(tensord_op_result(op)->run, "a");
    ck_assert_str_eq(tensord_op_result(op)->source, peers[2]);
    assert_read(op, 0, 7);
    for (size_t i = 0; i < HOSTS; i++)
        assert_no_reports(&hosts[i]);
}

START_TEST(runs_never_mix_and_the_newest_step_is_complete)
{
    tensord_op *op;
    publish_step("a", 9, 1, 0);
    publish_rank(&hosts[0], "a", 10, 0, HOSTS, .value = 2);
    publish_rank(&hosts[1], "a", 10, 1, HOSTS, .value = 2);
    publish_rank(&hosts[2], "b", 10, 2, HOSTS, .value = 3);
    assert_fails(GATHER(NULL, ALL_HOSTS, .step = 10, .flags = TENSORD_NO_WAIT), NOT_FOUND,
                 "run \"a\" is incomplete");
    assert_ok(GATHER(&op, ALL_HOSTS, .flags = TENSORD_NEWEST));
    assert_read(op, 9, 1);

    publish_step("b", 5, 5, 0);
    publish_step("b", 4, 4, 0);
    assert_ok(GATHER(&op, ALL_HOSTS, .flags = TENSORD_NEWEST));
    assert_read(op, 5, 5);
    assert_ok(GATHER(&op, ALL_HOSTS, .step = 9));
    assert_read(op, 9, 1);

    ck_assert_uint_eq(drop(&hosts[0], 10, 0), 1);
    publish_rank(&hosts[0], "c", 0, 0, HOSTS, .keep_last = 2);
    ck_assert_uint_eq(count_keys(hosts[0].client), 1);
    ck_assert_uint_eq(drop(&hosts[1], 0, TENSORD_ALL_STEPS), 4);
}

static void publish_boxes(uint32_t rank, uint64_t length, uint64_t start, const char *tree)
{
    static const uint8_t data[8];
    const struct tensord_item items[] = {{"w", TENSORD_UINT8, 1, (uint64_t[]){2}, .data = data},
                                         {"tied", TENSORD_UINT8, 1, (uint64_t[]){2}, .data = data},
                                         {"own", TENSORD_UINT8, 1, &length, .data = data + 2}};
    const struct tensord_shard box = {(uint64_t[]){6}, &start};
    assert_ok(PUBLISH(NULL, .name = "x", .flags = TENSORD_GROUP | TENSORD_KEEP, .items = items,
                      .item_count = 3, .shards = ((struct tensord_shard[]){box, box, {0}}),
                      .shard_rank = rank, .shard_ranks = 2, .run = "a", .tree = tree,
                      .tree_size = strlen(tree)));
}

START_TEST(an_opened_step_lists_whole_tensors_and_refuses_holes)
{
    static const char *const local[] = {"local", ""};
    publish_boxes(0, 1, 0, "first");
    publish_boxes(1, 3, 4, "second");
    tensord_op *opened;
    tensord_group *group;
    struct tensord_shard shard;
    size_t size;
    assert_ok(GATHER(&opened, .hosts = local, .host_count = 2, .mode = TENSORD_OPEN));
    assert_ok(tensord_op_group(opened, &group, &failure));
    ck_assert_uint_eq(tensord_group_find(group, "w")->dims[0], 6);
    ck_assert_uint_eq(tensord_group_at(group, 0)->offset, tensord_group_at(group, 1)->offset);
    ck_assert_mem_eq(tensord_group_tree(group, &size), "first", 5);
    tensord_group_free(group);
    assert_ok(tensord_op_source_group(opened, 1, &group, &failure));
    ck_assert_mem_eq(tensord_group_tree(group, &size), "second", 6);
    ck_assert(tensord_group_shard(group, 0, &shard) && shard.offset[0] == 4);
    tensord_group_free(group);
    assert_fails(tensord_op_source_group(opened, 2, &group, &failure), OUT_OF_RANGE, "only 2");

    struct tensord_part part = {"w", &(struct tensord_slice){0, 1, 6}, .slice_count = 1};
    assert_fails(GATHER(NULL, .opened = opened, .parts = &part, .part_count = 1),
                 FAILED_PRECONDITION, "\"w\": no rank of 2 has published [2:4]");
    part.slices = &(struct tensord_slice){0, 4, 6};
    assert_ok(GATHER(NULL, .opened = opened, .parts = &part, .part_count = 1));
    part = (struct tensord_part){.name = "own"};
    assert_fails(GATHER(NULL, .opened = opened, .parts = &part, .part_count = 1),
                 FAILED_PRECONDITION, "rank 0 says that it is uint8[1], and rank 1 that it is");
    const struct tensord_pick pick = {0, 0, (uint64_t[]){6}, 1};
    assert_fails(GATHER(NULL, .opened = opened, ONLY_W, .picks = &pick, .pick_count = 1),
                 OUT_OF_RANGE, "6 is not within dimension 0");
    tensord_op_free(opened);
}

START_TEST(bad_shards_are_refused)
{
    const struct tensord_item item = {"w", TENSORD_UINT8, 1, (uint64_t[]){2}, .data = "ab"};
#define ONE_ITEM .name = "x", .flags = TENSORD_GROUP, .items = &item, .item_count = 1
    const struct tensord_shard box = {(uint64_t[]){4}, (uint64_t[]){3}};
    assert_fails(PUBLISH(NULL, ONE_ITEM, .shards = &box, .shard_ranks = 1, .run = "a"),
                 INVALID_ARGUMENT, "\"w\": 2 elements from 3 on do not fit in dimension 0");
    assert_fails(PUBLISH(NULL, ONE_ITEM, .shards = &box), INVALID_ARGUMENT, "count of ranks");
    assert_fails(PUBLISH(NULL, ONE_ITEM, .shard_ranks = 1), INVALID_ARGUMENT, "need a run");
    assert_fails(PUBLISH(NULL, ONE_ITEM, .shard_ranks = 1, .run = "a/b"), INVALID_ARGUMENT,
                 "slash");
    assert_fails(PUBLISH(NULL, ONE_ITEM, .shard_rank = 2, .shard_ranks = 2, .run = "a"),
                 INVALID_ARGUMENT, "no rank 2 of 2");
    assert_fails(GATHER(NULL, .hosts = peers), INVALID_ARGUMENT, "hosts");
    assert_fails(GATHER(NULL, ALL_HOSTS, .space = "closed"), PERMISSION_DENIED, "does not grant");
}

START_TEST(a_failed_rank_fails_its_readers)
{
    tensord_op *op;
    publish_rank(&hosts[0], .rank = 0, .ranks = 2);
    assert_ok(GATHER(&op, ALL_HOSTS, .flags = TENSORD_ASYNC));
    assert_ok(tensord_fail(
        hosts[1].client,
        TENSORD_OPTIONS(fail, .name = "x", .code = TENSORD_INTERNAL, .message = "the loss is NaN"),
        NULL, &failure));
    assert_fails(outcome(op), INTERNAL, "the loss is NaN");
    tensord_op_free(op);
}

/* First ranks that are replicas, and then plain publications. */
START_TEST(replicas_share_the_reads_and_stand_in_for_each_other)
{
    const struct tensord_part part = {.name = _i ? NULL : "w"};
    tensord_op *op;
    tensord_op *opened;
    for (uint32_t i = 0; i < HOSTS; i++) {
        if (_i)
            publish_plain(&hosts[i], 0, 7);
        else
            publish_rank(&hosts[i], .rank = i, .ranks = HOSTS, .value = 7, .is_replica = true);
    }
    for (int i = 0; i < 60; i++) {
        assert_ok(GATHER(&op, ALL_HOSTS));
        assert_read(op, 0, 7);
    }
    for (size_t i = 0; i < HOSTS; i++)
        ck_assert_int_ge(host_counter(&hosts[i], "content_writes"), 3);

    assert_ok(GATHER(&opened, ALL_HOSTS, .mode = TENSORD_OPEN));
    host_kill(&hosts[0]);
    drop(&hosts[1], 0, 0);
    assert_ok(GATHER(&op, .opened = opened));
    assert_read(op, 0, 7);
    assert_ok(GATHER(&op, ALL_HOSTS));
    assert_read(op, 0, 7);
    assert_ok(tensord_gather(
        writer, TENSORD_OPTIONS(gather, .name = "x", ALL_HOSTS, .parts = &part, .part_count = 1),
        &op, &failure));
    assert_read(op, 0, 7);
    /* To a new client, the lost ranks might have had keys of their own. */
    if (!_i)
        assert_fails(tensord_gather(writer,
                                    TENSORD_OPTIONS(gather, .name = "x", ALL_HOSTS,
                                                    .flags = TENSORD_FAIL_FAST),
                                    NULL, &failure),
                     UNAVAILABLE, "ranks 0-1");
    host_kill(&hosts[2]);
    ck_assert_int_ne(tensord_gather(reader, TENSORD_OPTIONS(gather, .opened = opened), NULL, NULL),
                     TENSORD_OK);
    tensord_op_free(opened);
}

START_TEST(a_lost_rank_is_named_and_a_frozen_replica_is_passed_over)
{
    tensord_op *op;
    publish_step("a", 0, 1, 0);
    assert_ok(GATHER(&op, ALL_HOSTS, .mode = TENSORD_OPEN));
    host_kill(&hosts[1]);
    assert_fails(GATHER(NULL, .opened = op), UNAVAILABLE,
                 "\"w\": [1:2, 0:4096] is at rank 1 alone");
    tensord_op_free(op);
    assert_fails(GATHER(NULL, ALL_HOSTS, ONLY_W, .flags = TENSORD_FAIL_FAST), UNAVAILABLE,
                 "lacks rank 1 of 3, and so \"w\"[1:2, 0:4096]; 127.0.0.1");

    publish_plain(&hosts[0], 1, 5);
    publish_plain(&hosts[2], 1, 5);
    daemon_freeze(&hosts[2].daemon);
    assert_ok(GATHER(&op, ALL_HOSTS, .step = 1));
    assert_read(op, 1, 5);
    kill(hosts[2].daemon.pid, SIGCONT);
}

static tensord_subscription *subscribe(void)
{
    tensord_subscription *subscription;
    assert_ok(tensord_subscribe(reader, TENSORD_OPTIONS(subscribe, .name = "x", ALL_HOSTS),
                                &subscription, &failure));
    return subscription;
}

static void assert_next(tensord_subscription *subscription, int64_t step, uint32_t value)
{
    tensord_op *op;
    assert_ok(GATHER(&op, .subscription = subscription, .timeout_ns = PATIENCE));
    assert_read(op, step, value);
    assert_fails(GATHER(NULL, .subscription = subscription, .flags = TENSORD_NO_WAIT), NOT_FOUND,
                 "");
}

START_TEST(a_subscription_follows_rollbacks_and_restarts)
{
    tensord_subscription *subscription = subscribe();
    tensord_op *op;
    publish_step("a", 1, 1, 2);
    publish_step("a", 2, 2, 2);
    publish_rank(&hosts[0], "a", 3, 0, HOSTS, .value = 3, .keep_last = 2);
    assert_ok(GATHER(&op, .subscription = subscription, .flags = TENSORD_CONFIRM_LATER));
    assert_read(op, 2, 2); /* unconfirmed, so it comes again */
    assert_next(subscription, 2, 2);
    for (uint32_t rank = 1; rank < HOSTS; rank++)
        publish_rank(&hosts[rank], "a", 3, rank, HOSTS, .value = 3, .keep_last = 2);
    assert_next(subscription, 3, 3);

    for (size_t i = 0; i < HOSTS; i++)
        drop(&hosts[i], 0, TENSORD_ALL_STEPS);
    publish_step("a", 2, 4, 2);
    assert_next(subscription, 2, 4);

    host_kill(&hosts[1]);
    assert_ok(GATHER(&op, .subscription = subscription, .flags = TENSORD_ASYNC));
    assert_fails(GATHER(NULL, .subscription = subscription), FAILED_PRECONDITION, "another gather");
    tensord_subscription_free(subscription);
    ck_assert_int_eq(tensord_wait(op, 300 * MILLISECOND), TENSORD_TIMED_OUT);
    host_start(&hosts[1]);
    publish_step("b", 0, 5, 2);
    assert_read(op, 0, 5);
}

START_TEST(a_subscription_gives_a_replicated_step_once)
{
    tensord_subscription *subscription = subscribe();
    publish_plain(&hosts[1], 4, 4);
    publish_plain(&hosts[0], 5, 5);
    publish_plain(&hosts[0], 6, 6);
    publish_plain(&hosts[1], 5, 5);
    assert_next(subscription, 6, 6);
    publish_plain(&hosts[0], 7, 7);
    assert_next(subscription, 7, 7);
    publish_plain(&hosts[1], 6, 6);
    publish_plain(&hosts[1], 7, 7);
    assert_fails(GATHER(NULL, .subscription = subscription, BRIEFLY), DEADLINE_EXCEEDED,
                 "new step");
    publish_plain(&hosts[0], 1, 1);
    assert_next(subscription, 1, 1);
    tensord_subscription_free(subscription);
}

START_TEST(what_is_dropped_or_ignored_gives_a_warning)
{
    tensord_op *op;
    const struct tensord_item item = {"w", TENSORD_UINT8, 1, (uint64_t[]){2}, .data = "ab"};
    const int64_t steps[] = {8, 10, 9, 1};
    for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
        assert_ok(PUBLISH(&op, ONE_ITEM, .step = steps[i], .keep_last = 2, .readers = 9));
        const char *warning = tensord_op_result(op)->warning;
        ck_assert(steps[i] == 1 ? warning && strstr(warning, "step 1 at once") : !warning);
        tensord_op_free(op);
    }
    const struct tensord_source twice[2] = {{0}};
    for (size_t joins = 0; joins < 2; joins++) {
        assert_ok(GATHER(&op, .step = 9, .sources = twice, .source_count = 2,
                         .joins = &(struct tensord_join){0}, .join_count = joins));
        const char *warning = tensord_op_result(op)->warning;
        ck_assert(joins ? !warning : warning && strstr(warning, "give the dim"));
        tensord_op_free(op);
    }
}

START_TEST(a_later_step_fetches_no_manifest)
{
    tensord_op *op;
    for (int64_t step = 0; step < 3; step++) {
        int64_t before = host_counter(&hosts[1], "content_writes");
        publish_step("a", step, 1, 0);
        assert_ok(GATHER(&op, ALL_HOSTS, .step = step));
        assert_read(op, step, 1);
        ck_assert_int_eq(host_counter(&hosts[1], "content_writes") - before, step ? 1 : 2);
    }
    int64_t before = host_counter(&hosts[1], "tcp_sent_bytes");
    const struct tensord_slice corner[] = {{0, 1, 3}, {1, 10, 20}};
    assert_ok(GATHER(NULL, ALL_HOSTS,
                     .parts = &(struct tensord_part){"w", corner, .slice_count = 2},
                     .part_count = 1));
    ck_assert_int_eq(host_counter(&hosts[1], "tcp_sent_bytes") - before, 10 * sizeof(uint32_t));
}

START_TEST(a_long_history_is_read_in_pages)
{
    tensord_op *op;
    for (uint32_t step = 0; step < 1500; step++)
        assert_ok(tensord_publish(hosts[0].client,
                                  TENSORD_OPTIONS(publish, .name = "x", .step = step,
                                                  .flags = TENSORD_KEEP | TENSORD_MORE,
                                                  .dtype = TENSORD_UINT32, .data = &step),
                                  NULL, &failure));
    synchronise(hosts[0].client);
    assert_ok(GATHER(&op, ALL_HOSTS, .flags = TENSORD_NEWEST));
    assert_read(op, 1499, 1499);
    assert_ok(GATHER(&op, ALL_HOSTS, .step = 1400, .flags = TENSORD_NO_WAIT));
    assert_read(op, 1400, 1400);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    use_hosts(tests);
    tcase_add_test(tests, a_reader_waits_for_the_last_rank_and_says_what_is_missing);
    tcase_add_test(tests, runs_never_mix_and_the_newest_step_is_complete);
    tcase_add_test(tests, an_opened_step_lists_whole_tensors_and_refuses_holes);
    tcase_add_test(tests, bad_shards_are_refused);
    tcase_add_test(tests, a_failed_rank_fails_its_readers);
    tcase_add_loop_test(tests, replicas_share_the_reads_and_stand_in_for_each_other, 0, 2);
    tcase_add_test(tests, a_lost_rank_is_named_and_a_frozen_replica_is_passed_over);
    tcase_add_test(tests, a_subscription_follows_rollbacks_and_restarts);
    tcase_add_test(tests, a_subscription_gives_a_replicated_step_once);
    tcase_add_test(tests, what_is_dropped_or_ignored_gives_a_warning);
    tcase_add_test(tests, a_later_step_fetches_no_manifest);
    tcase_add_test(tests, a_long_history_is_read_in_pages);
}
