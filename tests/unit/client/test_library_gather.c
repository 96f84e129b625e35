/* Gathering shards, against a real daemon. Every element holds its own place in the joined tensor.
 */
#include "tests/unit/client/running_daemon.h"

#include <stdio.h>
#include <stdlib.h>

#define GATHER(op, ...) tensord_gather(reader, TENSORD_OPTIONS(gather, __VA_ARGS__), op, &failure)

enum {
    RANK = 3,
    SHARDS = 3,
    ELEMENTS_MAX = 12 * 12 * 12,
};

static const struct tensord_source sources[SHARDS] = {{.name = "0"}, {.name = "1"}, {.name = "2"}};

/* Writes the elements of a box of a tensor with the shape `dims`, and counts them. */
static size_t fill_box(uint16_t *data, const uint64_t *dims, const struct tensord_slice *box)
{
    size_t count = 0;
    for (uint64_t i = box[0].start; i < box[0].stop; i++)
        for (uint64_t j = box[1].start; j < box[1].stop; j++)
            for (uint64_t k = box[2].start; k < box[2].stop; k++)
                data[count++] = (uint16_t)((i * dims[1] + j) * dims[2] + k);
    return count;
}

/* Cuts a random shape along `dim` into shards, some of them empty. In a group, "w" and "tied" are
 * the shard, and "own" is its number. */
static void publish_shards(uint64_t *random, uint64_t *dims, size_t dim, bool as_groups,
                           int64_t step)
{
    uint64_t cuts[SHARDS + 1] = {0};
    for (size_t i = 0; i < SHARDS; i++)
        cuts[i + 1] = cuts[i] + next_random(random) % 4 + (i == 1);
    for (size_t i = 0; i < RANK; i++)
        dims[i] = i == dim ? cuts[SHARDS] : 1 + next_random(random) % 4;
    for (uint32_t i = 0; i < SHARDS; i++) {
        static uint16_t data[ELEMENTS_MAX];
        struct tensord_slice box[RANK] = {{0, 0, dims[0]}, {1, 0, dims[1]}, {2, 0, dims[2]}};
        uint64_t shape[RANK] = {dims[0], dims[1], dims[2]};
        box[dim] = (struct tensord_slice){dim, cuts[i], cuts[i + 1]};
        shape[dim] = cuts[i + 1] - cuts[i];
        fill_box(data, dims, box);
        const struct tensord_item items[] = {{"w", TENSORD_UINT16, RANK, shape, .data = data},
                                             {"own", TENSORD_UINT32, .data = &i},
                                             {"tied", TENSORD_UINT16, RANK, shape, .data = data}};
        if (as_groups)
            assert_ok(PUBLISH(NULL, .name = sources[i].name, .step = step, .flags = TENSORD_GROUP,
                              .items = items, .item_count = ARRAY_SIZE(items)));
        else
            assert_ok(PUBLISH(NULL, .name = sources[i].name, .step = step, .dtype = TENSORD_UINT16,
                              .rank = RANK, .dims = shape, .data = data));
    }
}

static size_t count_free_shards(int64_t step)
{
    size_t count = 0;
    for (size_t i = 0; i < SHARDS; i++) {
        tensord_op *op;
        count += !tensord_receive(reader,
                                  TENSORD_OPTIONS(receive, .name = sources[i].name, .step = step,
                                                  .flags = TENSORD_NO_WAIT | TENSORD_CONFIRM_LATER),
                                  &op, NULL);
        tensord_op_free(op);
    }
    return count;
}

enum place {
    PLACE_NEW,
    PLACE_PLAIN,
    PLACE_STRIDED,
    PLACES
};

static struct tensord_part part_in(enum place place, uint16_t *room, size_t count,
                                   struct tensord_range *range)
{
    *range = (struct tensord_range){room, 0, count ? 2 : 0, count, 4, NULL};
    if (place == PLACE_STRIDED)
        return (struct tensord_part){.ranges = range, .range_count = 1};
    return (struct tensord_part){.data = place == PLACE_PLAIN ? room : NULL, .bytes = 2 * count};
}

START_TEST(any_slice_of_joined_shards_lands_in_any_destination)
{
    uint64_t random = _i + 1;
    tensord_block *shared = pattern_block(reader, 2 * 4 * ELEMENTS_MAX, 0);
    static uint16_t ordinary[2 * 2 * ELEMENTS_MAX];
    for (int step = 0; step < 150; step++) {
        uint64_t dims[RANK];
        size_t dim = next_random(&random) % RANK;
        bool as_groups = next_random(&random) % 3;
        publish_shards(&random, dims, dim, as_groups, step);

        struct tensord_slice boxes[2][RANK];
        static uint16_t expected[2][ELEMENTS_MAX];
        struct tensord_part parts[2];
        struct tensord_range ranges[2];
        size_t counts[2];
        bool are_same = next_random(&random) % 2;
        for (size_t p = 0; p < 2; p++) {
            for (size_t i = 0; i < RANK; i++) {
                uint64_t start = next_random(&random) % 2 ? 0 : next_random(&random) % dims[i];
                uint64_t cut =
                    next_random(&random) % 2 ? 0 : next_random(&random) % (dims[i] - start + 1);
                boxes[p][i] =
                    p && are_same ? boxes[0][i] : (struct tensord_slice){i, start, dims[i] - cut};
            }
            counts[p] = fill_box(expected[p], dims, boxes[p]);
            uint16_t *room = next_random(&random) % 2 ? ordinary : tensord_block_data(shared);
            parts[p] = part_in(next_random(&random) % PLACES, room + p * 2 * ELEMENTS_MAX,
                               counts[p], &ranges[p]);
            parts[p].name = !as_groups ? NULL : p ? "tied" : "w";
            parts[p].slices = boxes[p];
            parts[p].slice_count = RANK;
        }
        struct tensord_join join = {NULL, (int64_t)dim - (step % 2 ? RANK : 0)};
        tensord_op *op;
        assert_ok(GATHER(&op, .step = step, .sources = sources, .source_count = SHARDS,
                         .joins = &join, .join_count = 1, .parts = parts, .part_count = 2));
        for (size_t p = 0; p < 2; p++) {
            const struct tensord_tensor *got = tensord_op_part(op, p);
            const uint16_t *data = parts[p].ranges ? ranges[p].base : got->data;
            bool is_right = got->bytes == 2 * counts[p] &&
                            got->dims[dim] == boxes[p][dim].stop - boxes[p][dim].start;
            for (size_t i = 0; i < counts[p]; i++)
                is_right &= data[parts[p].ranges ? 2 * i : i] == expected[p][i];
            if (!is_right)
                ck_abort_msg("seed %d, step %d: part %zu is wrong", _i, step, p);
        }
        ck_assert_uint_le(tensord_op_result(op)->received, 2 * (counts[0] + counts[1]));
        tensord_op_free(op);
        ck_assert_uint_eq(count_free_shards(step), 0);
    }
    tensord_block_free(shared);
}

START_TEST(opening_describes_and_a_later_gather_reads)
{
    uint64_t random = 5;
    uint64_t dims[RANK];
    publish_shards(&random, dims, 1, true, 0);
    const struct tensord_join joins[] = {{"w", 1}, {"tied", 1}};
    tensord_op *opened;
    tensord_op *op;
    assert_ok(GATHER(&opened, .mode = TENSORD_OPEN, .sources = sources, .source_count = SHARDS,
                     .joins = joins, .join_count = 2));
    ck_assert(tensord_op_result(opened)->count == 3 && tensord_op_result(opened)->is_group);
    ck_assert_mem_eq(tensord_op_part(opened, 0)->dims, dims, sizeof(dims));
    ck_assert_uint_eq(tensord_op_part(opened, 0)->offset, tensord_op_part(opened, 2)->offset);
    ck_assert_uint_eq(count_free_shards(0), SHARDS);

    assert_ok(GATHER(&op, .opened = opened));
    tensord_op_free(opened);
    ck_assert_ptr_eq(tensord_op_part(op, 0)->data, tensord_op_part(op, 2)->data);
    ck_assert_str_eq(tensord_op_part(op, 1)->name, "own");
    ck_assert_uint_eq(*(uint32_t *)tensord_op_part(op, 1)->data, 0);
    ck_assert_uint_eq(tensord_op_result(op)->received, tensord_op_part(op, 0)->bytes + 4);
    tensord_group *group;
    assert_ok(tensord_op_group(op, &group, &failure));
    tensord_group_free(group);
    tensord_op_free(op);
    ck_assert_uint_eq(count_free_shards(0), 0);
}

START_TEST(a_gather_that_fails_uses_no_share)
{
    uint64_t random = 7;
    uint64_t dims[RANK];
    publish_shards(&random, dims, 0, true, 0);
#define ALL .sources = sources, .source_count = SHARDS
    assert_fails(GATHER(NULL, ALL, .joins = &(struct tensord_join){"own", 0}, .join_count = 1),
                 INVALID_ARGUMENT, "no dimension 0");
    assert_fails(GATHER(NULL, ALL, .joins = &(struct tensord_join){"w", 1}, .join_count = 1),
                 INVALID_ARGUMENT, "do not join");
    assert_fails(GATHER(NULL, ALL, .joins = &(struct tensord_join){"v", 0}, .join_count = 1),
                 NOT_FOUND, "\"v\"");
    assert_fails(GATHER(NULL, ALL, .parts = &(struct tensord_part){.name = "v"}, .part_count = 1),
                 NOT_FOUND, "\"v\"");
    assert_fails(GATHER(NULL, .name = "0"), INVALID_ARGUMENT, "one source");

    tensord_op *op;
    assert_ok(GATHER(&op, ALL, .flags = TENSORD_CONFIRM_LATER));
    ck_assert_uint_eq(count_free_shards(0), 0);
    assert_ok(tensord_finish(op, TENSORD_OPTIONS(fail, .code = TENSORD_ABORTED), NULL, &failure));
    tensord_op_free(op);
    assert_ok(GATHER(&op, ALL, .flags = TENSORD_CONFIRM_LATER));
    tensord_op_free(op);

    assert_ok(GATHER(&op, ALL, .mode = TENSORD_OPEN));
    assert_ok(tensord_remove(writer, TENSORD_OPTIONS(key, .name = "2"), NULL, &failure));
    assert_fails(GATHER(NULL, .opened = op), NOT_FOUND, "stale");
    tensord_op_free(op);
    assert_fails(GATHER(NULL, ALL, .timeout_ns = MILLISECOND), DEADLINE_EXCEEDED, "");
    assert_ok(PUBLISH(NULL, .name = "2", .flags = TENSORD_DEAD));
    assert_fails(GATHER(NULL, ALL), INVALID_ARGUMENT, "all dead");
    ck_assert_uint_eq(count_free_shards(0), SHARDS);
}

static void publish_number(const char *name, int64_t step)
{
    assert_ok(PUBLISH(NULL, .name = name, .step = step, .dtype = TENSORD_INT64, TENSORD_SHAPE(1),
                      .data = &step));
}

START_TEST(the_newest_step_is_one_that_every_source_has)
{
    tensord_op *op;
    publish_number("0", 3);
    publish_number("1", 2);
    assert_fails(GATHER(NULL, .sources = (struct tensord_source[]){{0}, {0}}, .source_count = 2,
                        .name = "0", .step = 3),
                 INVALID_ARGUMENT, "give the dim");
    assert_ok(GATHER(&op, .flags = TENSORD_NEWEST | TENSORD_ASYNC, .sources = sources,
                     .source_count = 2, .joins = &(struct tensord_join){0}, .join_count = 1));
    ck_assert_int_eq(tensord_wait(op, 20 * MILLISECOND), TENSORD_TIMED_OUT);
    /* Source 0 is open at step 3, which goes before the other has it. */
    assert_ok(tensord_remove(writer, TENSORD_OPTIONS(key, .name = "0", .step = 3), NULL, &failure));
    publish_number("1", 3);
    ck_assert_int_eq(tensord_wait(op, 20 * MILLISECOND), TENSORD_TIMED_OUT);
    publish_number("0", 4);
    publish_number("1", 4);
    assert_ok(outcome(op));
    ck_assert_int_eq(tensord_op_result(op)->step, 4);
    ck_assert_mem_eq(tensord_op_part(op, 0)->data, ((int64_t[]){4, 4}), 16);
    tensord_op_free(op);
    assert_ok(RECEIVE(NULL, .name = "1", .step = 3, .flags = TENSORD_NO_WAIT));
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_loop_test(tests, any_slice_of_joined_shards_lands_in_any_destination, 0, 3);
    tcase_add_test(tests, opening_describes_and_a_later_gather_reads);
    tcase_add_test(tests, a_gather_that_fails_uses_no_share);
    tcase_add_test(tests, the_newest_step_is_one_that_every_source_has);
}
