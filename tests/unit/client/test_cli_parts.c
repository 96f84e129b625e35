#include "client/cli/bench/pattern.h"
#include "client/cli/shape.h"
#include "common/tensor.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

static struct error error;
static uint8_t file[4096];

START_TEST(shapes_are_read_as_people_type_them)
{
    static const char *const good[] = {"2,3", "2x3", "(2, 3)", " [2 3] ", "2, 3,", "2 X 3"};
    static const char *const bad[] = {"2,,3", "-1,3", "(2,3", "2.5", "2,3)", "x", "2;3"};
    uint64_t dims[TENSOR_DIMS_MAX];
    size_t rank;
    for (size_t i = 0; i < ARRAY_SIZE(good); i++)
        ck_assert_msg(shape_parse(good[i], dims, &rank, &error) && rank == 2 && dims[0] == 2 &&
                          dims[1] == 3,
                      "%s", good[i]);
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
        ck_assert_msg(!shape_parse(bad[i], dims, &rank, &error), "%s", bad[i]);
    ck_assert(shape_parse("()", dims, &rank, &error) && rank == 0);
    ck_assert(shape_parse("", dims, &rank, &error) && rank == 0);
}
END_TEST

START_TEST(the_benchmark_sees_any_wrong_byte)
{
    enum {
        START = 64,
        SIZE = 203
    };
    pattern_fill(file, START + SIZE);
    uint8_t *data = file + START;
    ck_assert(pattern_matches(data, SIZE, START, 8));
    ck_assert(!pattern_matches(data, SIZE, 0, 4096));
    for (size_t i = 0; i < SIZE; i++) {
        data[i] ^= 1;
        ck_assert(!pattern_matches(data, SIZE, START, 8));
        bool is_sampled = i % 64 < 8 || i >= 192;
        ck_assert(pattern_matches(data, SIZE, START, 64) == !is_sampled);
        data[i] ^= 1;
    }
}
END_TEST

START_TEST(the_benchmark_scatters_every_block_once)
{
    enum {
        COUNT = 1000
    };
    uint32_t *order = pattern_order(COUNT, 1);
    bool seen[COUNT] = {0};
    size_t neighbours = 0;
    for (size_t i = 0; i < COUNT; i++) {
        ck_assert(order[i] < COUNT && !seen[order[i]]);
        seen[order[i]] = true;
        neighbours += i > 0 && order[i] == order[i - 1] + 1;
    }
    ck_assert_uint_lt(neighbours, 10);
    free(order);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, shapes_are_read_as_people_type_them);
    tcase_add_test(tests, the_benchmark_sees_any_wrong_byte);
    tcase_add_test(tests, the_benchmark_scatters_every_block_once);
}
