/* A destination that cannot hold the result is an error, and uses no share. */
#include "client/lib/memory/spans.h"
#include "tests/unit/client/running_daemon.h"

#include <stdlib.h>

static struct tensord_range random_range(uint64_t *random, uint8_t *base, uint32_t *indexes)
{
    struct tensord_range range = {base,
                                  next_random(random) % 64,
                                  next_random(random) % 5,
                                  1 + next_random(random) % 4,
                                  4 * (next_random(random) % 4),
                                  NULL};
    if (next_random(random) % 3 == 0) {
        for (size_t i = 0; i < range.count; i++)
            indexes[i] = next_random(random) % 12;
        range.indexes = indexes;
    }
    return range;
}

START_TEST(ranges_are_apart_exactly_if_no_byte_is_named_twice)
{
    uint64_t random = 1;
    size_t apart = 0;
    for (int round = 0; round < 30000; round++) {
        uint8_t uses[256] = {0};
        uint32_t indexes[4][4];
        struct tensord_range ranges[4];
        size_t count = 1 + next_random(&random) % 4;
        bool is_apart = true;
        for (size_t i = 0; i < count; i++) {
            ranges[i] = random_range(&random, uses, indexes[i]);
            for (uint64_t at = 0; at < ranges[i].count * ranges[i].length; at++)
                is_apart &=
                    !range_piece(&ranges[i], at / ranges[i].length)[at % ranges[i].length]++;
        }
        if (is_apart != (tensord_ranges_apart(ranges, count, NULL) == TENSORD_OK))
            ck_abort_msg("round %d fails", round);
        apart += is_apart;
    }
    ck_assert(apart > 5000 && apart < 25000);
}

/* "a" and "same" are equal but not tied, and "tied" is "a". */
static tensord_group *publish_and_open(size_t size)
{
    uint8_t *data = malloc(3 * size);
    const struct tensord_item items[] = {
        {"a", BYTES(fill_pattern(data, size, 1), size)},
        {"tied", BYTES(data, size)},
        {"same", BYTES(fill_pattern(data + size, size, 1), size)},
        {"other", BYTES(fill_pattern(data + 2 * size, size, 1), size)}};
    data[3 * size - 1]++;
    assert_ok(PUBLISH(NULL, .name = "x", .flags = TENSORD_GROUP, .items = items,
                      .item_count = ARRAY_SIZE(items)));
    free(data);
    tensord_op *op;
    tensord_group *group;
    assert_ok(RECEIVE(&op, .name = "x", .mode = TENSORD_OPEN));
    assert_ok(tensord_op_group(op, &group, &failure));
    tensord_op_free(op);
    return group;
}

enum way {
    WAY_GROUP,
    WAY_GATHER,
    WAY_BROADCAST,
    WAYS
};

static tensord_status read_parts(enum way way, tensord_group *group,
                                 const struct tensord_part *parts, size_t count)
{
    if (way == WAY_GROUP)
        return RECEIVE(NULL, .group = group, .parts = parts, .part_count = count);
    if (way == WAY_GATHER)
        return tensord_gather(
            reader,
            TENSORD_OPTIONS(gather, .name = "x", .sources = &(struct tensord_source){0},
                            .source_count = 1, .parts = parts, .part_count = count),
            NULL, &failure);
    return tensord_receive_broadcast(
        reader,
        TENSORD_OPTIONS(broadcast, .name = "x", .hosts = (const char *[]){"local"}, .host_count = 1,
                        .position = 1, .parts = parts, .part_count = count),
        NULL, &failure);
}

/* _i: the way, and whether the memory is large and shared. */
START_TEST(tied_destinations_take_only_equal_tensors)
{
    enum way way = _i % WAYS;
    size_t size = _i < WAYS ? 100 : MIB;
    tensord_group *group = publish_and_open(size);
    tensord_block *block = pattern_block(reader, 2 * size, 0);
    uint8_t ordinary[200];
    uint8_t *room = _i < WAYS ? ordinary : tensord_block_data(block);
    const struct tensord_part differ[] = {{"a", .data = room, .bytes = size},
                                          {"other", .data = room, .bytes = size}};
    const struct tensord_part overlap[] = {{"a", .data = room, .bytes = size},
                                           {"tied", .data = room + size - 1, .bytes = size}};
    const struct tensord_part equal[] = {
        {"a", .data = room, .bytes = size},
        {"same", .ranges = &(struct tensord_range){room, .length = size}, .range_count = 1},
        {"tied", .data = room, .bytes = size},
        {"a", .data = room + size, .bytes = size}};
    assert_fails(read_parts(way, group, differ, 2), INVALID_ARGUMENT, "\"a\" and \"other\"");
    assert_fails(read_parts(way, group, overlap, 2), INVALID_ARGUMENT, "overlap");
    assert_ok(read_parts(way, group, equal, 4));
    ck_assert(has_pattern(room, size, 1) && has_pattern(room + size, size, 1));
    wait_until_empty(reader);
    tensord_group_free(group);
    tensord_block_free(block);
}

START_TEST(ranges_of_one_destination_may_not_overlap)
{
    uint8_t room[16];
    publish_pattern("x", 0, 16, 1);
    const struct tensord_range overlap[] = {{room, .length = 9}, {room, 8, .length = 7}};
    const struct tensord_range columns[] = {{room, 0, 2, 4, 4, NULL}, {room, 2, 2, 4, 4, NULL}};
    assert_fails(RECEIVE(NULL, .name = "x", .ranges = overlap, .range_count = 2), INVALID_ARGUMENT,
                 "overlap");
    assert_ok(
        RECEIVE(NULL, .name = "x", .ranges = columns, .range_count = 2, .flags = TENSORD_NO_WAIT));
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_test(tests, ranges_are_apart_exactly_if_no_byte_is_named_twice);
    tcase_add_loop_test(tests, tied_destinations_take_only_equal_tensors, 0, 2 * WAYS);
    tcase_add_test(tests, ranges_of_one_destination_may_not_overlap);
}
