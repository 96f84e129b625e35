#include "client/cli/bench/pattern.h"
#include "client/cli/shape.h"
#include "client/cli/slicing.h"
#include "tests/unit/suite.h"

#include <stdio.h>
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

/* What each text selects of a tensor of 4 x 5 x 6, as DIM=START:STOP; or a part of the error. */
static const char *const slicings[][2] = {
    {"1:3", "0=1:3 "},
    {" [ :2 , 1: ] ", "0=0:2 1=1:5 "},
    {":,:,-2:-1", "0=0:4 1=0:5 2=4:5 "},
    {"...,2:", "2=2:6 "},
    {"-4:4,...,:0", "0=0:4 2=0:0 "},
    {"3:1", "0=3:3 "},
    {"...", ""},
    {":5", "5 is outside dimension 0, which has 4"},
    {":,-6:", "-6 is outside dimension 1"},
    {"-99999999999999999999:", "is outside"},
    {":,:,:,:", "has 4 dimensions"},
    {"", "START:STOP"},
    {"2", "START:STOP"},
    {"0:4:2", "START:STOP"},
    {"...,...", "START:STOP"},
    {"[0:1", "START:STOP"},
    {"0.5:1", "START:STOP"},
};

START_TEST(slices_are_read_as_in_python)
{
    const struct tensord_tensor tensor = {TENSORD_SHAPE(4, 5, 6)};
    const char *expected = slicings[_i][1];
    struct slicing slicing;
    struct tensord_slice slices[3];
    if (!slicing_parse(slicings[_i][0], &slicing, &error) ||
        !slicing_resolve(&slicing, &tensor, slices, &error)) {
        ck_assert_msg(*expected && strstr(error.message, expected), "%s", error.message);
        return;
    }
    char text[64] = "";
    for (size_t i = 0; i < slicing.count; i++)
        snprintf(text + strlen(text), sizeof(text) - strlen(text), "%d=%d:%d ", (int)slices[i].dim,
                 (int)slices[i].start, (int)slices[i].stop);
    ck_assert_str_eq(text, expected);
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
    tcase_add_loop_test(tests, slices_are_read_as_in_python, 0, ARRAY_SIZE(slicings));
    tcase_add_test(tests, the_benchmark_sees_any_wrong_byte);
    tcase_add_test(tests, the_benchmark_scatters_every_block_once);
}
