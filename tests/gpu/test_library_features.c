/* Groups, slices, shards, index lists, streams, broadcasts, deltas, queues and copies, on GPUs. */
#include "tests/gpu/suite.h"

#define ROWS 1536
#define ROW_BYTES 4096

#define ITEM_OF(key, memory) ((struct tensord_item){key, BYTES((memory).data, (memory).size)})

static tensord_group *open_group(void)
{
    tensord_op *op;
    tensord_group *group;
    assert_ok(RECEIVE(&op, .peer = peers[0], .name = "x", .mode = TENSORD_OPEN));
    assert_ok(tensord_op_group(op, &group, &failure));
    tensord_op_free(op);
    return group;
}

/* Some rows and columns of the pattern, as a matrix with rows of ROW_BYTES. The caller frees it. */
static uint8_t *box_of(uint64_t seed, struct tensord_slice rows, struct tensord_slice columns)
{
    uint8_t *bytes = fill_pattern(malloc(ROWS * ROW_BYTES), ROWS * ROW_BYTES, seed);
    size_t width = columns.stop - columns.start;
    for (size_t row = rows.start; row < rows.stop; row++)
        memmove(bytes + (row - rows.start) * width, bytes + row * ROW_BYTES + columns.start, width);
    return bytes;
}

static void assert_has_box(struct guarded memory, uint64_t seed, const struct tensord_slice box[2])
{
    uint8_t *expected = box_of(seed, box[0], box[1]);
    ck_assert(guarded_equals(memory, expected));
    free(expected);
}

START_TEST(a_group_is_read_in_parts_and_slices)
{
    const struct tensord_slice box[] = {{0, 5, 1505}, {1, 100, 3100}};
    struct guarded matrix = pattern_on_gpu(ROWS * ROW_BYTES, 1);
    struct guarded far = guarded_fill(guarded_new(other_gpu(), TEST_MEMORY_DEVICE, 777), 2);
    uint8_t on_host[100];
    struct tensord_item copied = {"host", BYTES(fill_pattern(on_host, 100, 3), 100), .copy = true};
    assert_ok(PUBLISH(
        NULL, .flags = TENSORD_GPU | TENSORD_GROUP | (_i ? TENSORD_LEND : 0), .name = "x",
        LIST(item, {"w", TENSORD_UINT8, TENSORD_SHAPE(ROWS, ROW_BYTES), .data = matrix.data},
             ITEM_OF("far", far), ITEM_OF("tied", far), copied)));
    struct guarded sliced = blank_on_gpu(1500 * 3000);
    struct guarded near = blank_on_gpu(far.size);
    struct guarded twin = guarded_new(other_gpu(), TEST_MEMORY_DEVICE, far.size);
    tensord_group *group = open_group();
    tensord_op *op;
    assert_ok(RECEIVE(&op, .flags = TENSORD_GPU, .group = group,
                      LIST(part, {"w", box, 2, sliced.data, .bytes = sliced.size},
                           PART_IN("far", near), PART_IN("tied", twin), {.name = "host"})));
    tensord_group_free(group);
    assert_has_box(sliced, 1, box);
    ck_assert(guarded_has(near, 2) && guarded_has(twin, 2));
    ck_assert(has_pattern(tensord_op_part(op, 3)->data, 100, 3));
    ck_assert(tensord_op_part(op, 0)->data == sliced.data);
    ck_assert_uint_eq(tensord_op_result(op)->received, sliced.size + far.size + 100);
    tensord_op_free(op);
    wait_until_empty(writer);
}

START_TEST(a_whole_group_on_a_gpu_has_no_contents_list)
{
    struct guarded from = pattern_on_gpu(1000, 1);
    struct guarded to = blank_on_gpu(_i ? SLICED : 64 * KIB);
    tensord_op *op;
    tensord_group *group;
    assert_ok(PUBLISH(NULL, .flags = TENSORD_GPU | TENSORD_GROUP, .name = "x",
                      LIST(item, ITEM_OF("w", from))));
    assert_ok(RECEIVE(&op, INTO_GPU(to, 0)));
    assert_fails(tensord_op_group(op, &group, &failure), FAILED_PRECONDITION, "");
    uint8_t *payload = guarded_read(to);
    ck_assert(has_pattern(payload + tensord_op_result(op)->received - from.size, from.size, 1));
    free(payload);
    tensord_op_free(op);
}

START_TEST(tied_destinations_must_be_equal)
{
    struct guarded first = pattern_on_gpu(9 * MIB, 1);
    struct guarded second = pattern_on_gpu(first.size, 1);
    struct guarded to = blank_on_gpu(first.size);
    bool differs = _i;
    if (differs)
        test_gpu_copy(second.gpu, second.data + second.size - 4, "else", 4);
    assert_ok(PUBLISH(NULL, .flags = TENSORD_GPU | TENSORD_GROUP, .name = "x",
                      LIST(item, ITEM_OF("a", first), ITEM_OF("b", second))));
    tensord_group *group = open_group();
    tensord_status status = RECEIVE(NULL, .flags = TENSORD_GPU, .group = group,
                                    LIST(part, PART_IN("a", to), PART_IN("b", to)));
    if (differs) {
        assert_fails(status, INVALID_ARGUMENT, "they differ");
        status = RECEIVE(NULL, .flags = TENSORD_GPU, .group = group, LIST(part, PART_IN("a", to)));
    }
    assert_ok(status);
    ck_assert(guarded_has(to, 1));
    tensord_group_free(group);
    wait_until_empty(writer);
}

/* Each rank has half of the columns. */
static void publish_half(tensord_client *client, uint32_t rank, uint64_t flags, bool is_shard)
{
    struct tensord_slice columns = {1, rank * ROW_BYTES / 2, (rank + 1) * ROW_BYTES / 2};
    struct guarded half = blank_on_gpu(ROWS * ROW_BYTES / 2);
    uint8_t *bytes = box_of(1, (struct tensord_slice){0, 0, ROWS}, columns);
    test_gpu_copy(half.gpu, half.data, bytes, half.size);
    free(bytes);
    struct tensord_shard shard = {(uint64_t[]){ROWS, ROW_BYTES}, (uint64_t[]){0, columns.start}};
    struct tensord_publish_options *options = TENSORD_OPTIONS(
        publish, .flags = TENSORD_GPU | TENSORD_GROUP | flags, .name = "x",
        LIST(item, {"w", TENSORD_UINT8, TENSORD_SHAPE(ROWS, ROW_BYTES / 2), .data = half.data}));
    if (is_shard) {
        options->shards = &shard;
        options->shard_rank = rank;
        options->shard_ranks = 2;
        options->run = "a";
    }
    assert_ok(tensord_publish(client, options, NULL, &failure));
}

/* A destination in pieces cannot take interleaved shards in place. */
START_TEST(shards_are_gathered_into_a_slice)
{
    const struct tensord_slice box[] = {{0, 1, 1501}, {1, 48, 4048}};
    struct guarded to = blank_on_gpu(1500 * 4000);
    bool has_hosts = _i % 2;
    struct tensord_part part = {"w", box, 2, to.data, .bytes = to.size};
    const struct tensord_range halves[] = {{to.data, .length = 1000},
                                           {to.data, 1000, .length = to.size - 1000}};
    if (_i / 2)
        part = (struct tensord_part){"w", box, 2, .ranges = halves, .range_count = 2};
    publish_half(writer, 0, 0, has_hosts);
    publish_half(reader, 1, TENSORD_LEND, has_hosts);
    if (has_hosts)
        assert_ok(GATHER(NULL, .flags = TENSORD_GPU, .name = "x", .hosts = peers, .host_count = 2,
                         LIST(part, part)));
    else
        assert_ok(GATHER(NULL, .flags = TENSORD_GPU, .name = "x", LIST(part, part),
                         LIST(source, {.peer = peers[0]}, {.peer = peers[1]}),
                         LIST(join, {NULL, 1})));
    assert_has_box(to, 1, box);
    wait_until_empty(writer);
    wait_until_empty(reader);
}

/* Blocks of an odd length straddle the slices. The lists are gone once the calls return. */
START_TEST(index_lists_and_selections_choose_blocks)
{
    enum {
        COUNT = 900,
        LENGTH = 4001,
        SKIPPED = 7
    };
    struct guarded from = pattern_on_gpu(ROWS * ROW_BYTES, 1);
    struct guarded to = blank_on_gpu(from.size);
    uint8_t *source = guarded_read(from);
    uint8_t *expected = guarded_read(to);
    uint32_t *lists = malloc(3 * COUNT * sizeof(*lists));
    uint32_t *published = lists;
    uint32_t *selected = lists + COUNT;
    uint32_t *filled = lists + 2 * COUNT;
    for (uint32_t i = 0; i < COUNT; i++) {
        published[i] = i * 5 % ROWS;
        selected[i] = i * 11 % COUNT;
        filled[i] = (i * 7 + 3) % ROWS;
    }
    for (uint32_t i = 0; i < COUNT - SKIPPED; i++)
        memcpy(expected + 2 + filled[i] * ROW_BYTES,
               source + 1 + published[selected[i]] * ROW_BYTES, LENGTH);
    tensord_op *op;
    assert_ok(PUBLISH(NULL, .flags = TENSORD_GPU | (_i ? TENSORD_LEND : 0), .name = "x",
                      BYTES(NULL, COUNT * LENGTH),
                      LIST(range, {from.data, 1, LENGTH, COUNT, ROW_BYTES, published})));
    assert_ok(RECEIVE(
        &op, .flags = TENSORD_GPU | TENSORD_ASYNC, .peer = peers[0], .name = "x",
        LIST(range, {to.data, 2, LENGTH, COUNT - SKIPPED, ROW_BYTES, filled}),
        .selection = &(struct tensord_range){NULL, 0, LENGTH, COUNT - SKIPPED, LENGTH, selected},
        .selection_count = 1));
    free(memset(lists, 0, 3 * COUNT * sizeof(*lists)));
    assert_ok(outcome(op));
    ck_assert(guarded_equals(to, expected));
    tensord_op_free(op);
    free(source);
    free(expected);
}

static tensord_status copy(const struct tensord_range *to, const struct tensord_range *from)
{
    return tensord_copy(
        reader, TENSORD_OPTIONS(copy, .to = to, .to_count = 1, .from = from, .from_count = 1), NULL,
        &failure);
}

START_TEST(a_copy_goes_between_any_two_memories)
{
    const size_t size = _i ? 17 * MIB + 1 : 1000;
    struct guarded here = blank_on_gpu(size);
    struct guarded there = guarded_new(other_gpu(), TEST_MEMORY_DEVICE, size);
    uint8_t *ordinary = fill_pattern(malloc(size), size, 1);
    tensord_block *stage;
    assert_ok(tensord_alloc_stage(reader, size, &stage, &failure));
    const struct tensord_range on_host = {ordinary, .length = size};
    const struct tensord_range staged = {tensord_block_data(stage), .length = size};
    assert_ok(copy(RANGE_OF(here), &on_host));
    assert_ok(copy(RANGE_OF(there), RANGE_OF(here)));
    assert_ok(copy(&staged, RANGE_OF(there)));
    guarded_clear(here);
    assert_ok(copy(RANGE_OF(here), &staged));
    memset(ordinary, 0, size);
    assert_ok(copy(&on_host, RANGE_OF(here)));
    ck_assert(has_pattern(ordinary, size, 1) && guarded_has(here, 1) && guarded_has(there, 1));
    assert_fails(copy(RANGE_OF(here), &(struct tensord_range){ordinary, .length = size - 1}),
                 INVALID_ARGUMENT, "the source has");
    tensord_block_free(stage);
    free(ordinary);
}

START_TEST(a_queue_takes_items_from_a_gpu_and_gives_them_to_one)
{
    struct guarded items[] = {pattern_on_gpu(3 * MIB, 0), pattern_on_gpu(3 * MIB, 1),
                              pattern_on_gpu(3 * MIB, 2)};
    struct guarded to = blank_on_gpu(3 * MIB);
    assert_ok(tensord_start_thread(writer, NULL, &failure));
    for (size_t i = 0; i < ARRAY_SIZE(items); i++)
        assert_ok(tensord_push(
            writer,
            TENSORD_OPTIONS(publish, FROM_GPU(items[i], TENSORD_ASYNC | (i % 2 ? TENSORD_LEND : 0)),
                            .max_unread = 1),
            NULL, &failure));
    guarded_clear(items[2]);
    for (size_t i = 0; i < ARRAY_SIZE(items); i++) {
        tensord_op *op;
        assert_ok(tensord_pull(reader,
                               TENSORD_OPTIONS(pull, .flags = TENSORD_GPU, .name = "x",
                                               .hosts = peers, .host_count = 1),
                               &op, &failure));
        assert_ok(copy(RANGE_OF(to), &(struct tensord_range){tensord_op_result(op)->tensor->data,
                                                             .length = to.size}));
        assert_arrives(op, to, i);
    }
    ck_assert(!test_driver.count || test_driver.count("unpinned_copies") == 0);
}

START_TEST(a_broadcast_reaches_every_reader_s_gpu)
{
    struct guarded from = pattern_on_gpu(3 * MIB + 5, 1);
    struct guarded to[] = {blank_on_gpu(from.size), blank_on_gpu(from.size)};
    struct guarded twins[] = {blank_on_gpu(from.size), blank_on_gpu(from.size)};
    tensord_op *ops[2];
    host_start(&hosts[2]);
    assert_ok(PUBLISH(NULL, .flags = TENSORD_GPU | TENSORD_GROUP | (_i ? TENSORD_LEND : 0),
                      .name = "x", .readers = 2,
                      LIST(item, ITEM_OF("a", from), ITEM_OF("b", from))));
    for (size_t i = 0; i < 2; i++)
        assert_ok(tensord_receive_broadcast(
            hosts[i + 1].client,
            TENSORD_OPTIONS(broadcast, .flags = TENSORD_GPU | TENSORD_ASYNC, .peer = peers[0],
                            .name = "x", .hosts = peers + 1, .host_count = 2,
                            .patience_ns = PATIENCE,
                            LIST(part, PART_IN("a", to[i]), PART_IN("b", twins[i]))),
            &ops[i], &failure));
    for (size_t i = 0; i < 2; i++) {
        assert_arrives(ops[i], to[i], 1);
        ck_assert(guarded_has(twins[i], 1));
    }
    ck_assert_int_lt(host_counter(&hosts[0], "tcp_sent_bytes"), from.size * 3 / 2);
    wait_until_empty(writer);
}

/* At the last step the destination does not hold what the delta was made for. */
START_TEST(a_delta_patches_a_gpu_whatever_it_holds)
{
    struct guarded from = pattern_on_gpu(18 * MIB, 1);
    struct guarded to = blank_on_gpu(from.size);
    tensord_subscription *steps;
    assert_ok(tensord_subscribe(
        reader, TENSORD_OPTIONS(subscribe, .name = "x", .hosts = peers, .host_count = 1), &steps,
        &failure));
    for (int64_t step = 0; step < 3; step++) {
        tensord_op *op;
        for (size_t at = step; at < from.size; at += MIB)
            test_gpu_copy(from.gpu, from.data + at, "changed", 7);
        if (step == 2)
            test_gpu_copy(to.gpu, to.data + 5 * MIB / 2, "spoilt", 6);
        assert_ok(PUBLISH(NULL, FROM_GPU(from, TENSORD_DELTA | TENSORD_KEEP), .step = step,
                          .keep_last = 2));
        assert_ok(GATHER(&op, .flags = TENSORD_GPU, .subscription = steps,
                         LIST(part, PART_IN(NULL, to))));
        uint8_t *expected = guarded_read(from);
        ck_assert(guarded_equals(to, expected));
        ck_assert(!step || tensord_op_result(op)->saved > from.size * 9 / 10);
        free(expected);
        tensord_op_free(op);
    }
    tensord_subscription_free(steps);
}

START_TEST(a_gather_turns_to_a_replica_in_the_middle)
{
    const char *replicas[] = {peers[0], hosts[2].address};
    struct guarded from = pattern_on_gpu(SLICED, 1);
    struct guarded to = blank_on_gpu(SLICED);
    tensord_op *op;
    host_start(&hosts[2]);
    publish_pattern("x", 0, SLICED, 1);
    tensord_client *second = daemon_connect(&hosts[2].daemon);
    assert_ok(tensord_publish(second, TENSORD_OPTIONS(publish, FROM_GPU(from, 0)), NULL, &failure));
    tensord_close(second);
    struct held_stream held = hold_new_stream();
    assert_ok(GATHER(&op, .flags = TENSORD_GPU | TENSORD_ASYNC, .name = "x", .hosts = replicas,
                     .host_count = 2, .stream = held.stream, LIST(part, PART_IN(NULL, to))));
    eventually(reader, bytes_arrived() >= WINDOW_OF_SLICED);
    size_t chosen = host_counter(&hosts[0], "tcp_sent_bytes") >= (int64_t)MIB ? 0 : 2;
    host_kill(&hosts[chosen]);
    test_hold_release(held.hold);
    assert_ok(outcome(op));
    ck_assert_str_eq(tensord_op_result(op)->source, peers[2 - chosen]);
    assert_arrives(op, to, 1);
    wait_until_empty(hosts[2 - chosen].client);
}

void add_gpu_tests(void)
{
    add_gpu_test(a_group_is_read_in_parts_and_slices, ANY_DRIVER, 2);
    add_gpu_test(a_whole_group_on_a_gpu_has_no_contents_list, ANY_DRIVER, 2);
    add_gpu_test(tied_destinations_must_be_equal, ANY_DRIVER, 2);
    add_gpu_test(shards_are_gathered_into_a_slice, ANY_DRIVER, 4);
    add_gpu_test(index_lists_and_selections_choose_blocks, ANY_DRIVER, 2);
    add_gpu_test(a_copy_goes_between_any_two_memories, ANY_DRIVER, 2);
    add_gpu_test(a_queue_takes_items_from_a_gpu_and_gives_them_to_one, ANY_DRIVER, 1);
    add_gpu_test(a_broadcast_reaches_every_reader_s_gpu, ANY_DRIVER, 2);
    add_gpu_test(a_delta_patches_a_gpu_whatever_it_holds, ANY_DRIVER, 1);
    add_gpu_test(a_gather_turns_to_a_replica_in_the_middle, ANY_DRIVER, 1);
}
