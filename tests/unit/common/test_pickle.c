#include "common/callstack/opcodes.h"
#include "common/callstack/pickle.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

#define PICKLE(body)                                                  \
    {                                                                 \
        (const uint8_t *)"\x80\x02" body, sizeof("\x80\x02" body) - 1 \
    }
#define INT_LIST "c" PICKLE_INT_LIST_GLOBAL

static struct arena arena;
static struct value result;
static struct error error;

static bool unpickle(struct bytes input, size_t budget)
{
    arena_release(&arena);
    arena_init(&arena, budget);
    return pickle_read(input, &arena, &result, &error);
}

static const struct {
    struct bytes input;
    int64_t value;
} integers[] = {
    {PICKLE("K\xff."), 255},
    {PICKLE("M\xff\xff."), 65535},
    {PICKLE("J\xff\xff\xff\xff."), -1},
    {PICKLE("J\xff\xff\xff\x7f."), INT32_MAX},
    {PICKLE("\x8a\x00."), 0},
    {PICKLE("\x8a\x05\x00\x00\x00\x00\xff."), -(1LL << 32)},
    {PICKLE("\x8a\x08\x00\x00\x00\x00\x00\x00\x00\x80."), INT64_MIN},
};

START_TEST(reads_integers)
{
    ck_assert(unpickle(integers[_i].input, MIB));
    ck_assert_int_eq(result.type, VALUE_INTEGER);
    ck_assert_int_eq(result.integer, integers[_i].value);
}
END_TEST

START_TEST(a_memoised_tuple_stays_one_object)
{
    ck_assert(unpickle((struct bytes)PICKLE("K\x01N\x86q\x00h\x00K\x01N\x86\x87."), MIB));
    ck_assert(value_is_tuple(&result, 3));
    const struct value *items = result.sequence->items;
    ck_assert_ptr_eq(items[0].sequence, items[1].sequence);
    ck_assert_ptr_ne(items[0].sequence, items[2].sequence);
}
END_TEST

static const struct bytes int_list = PICKLE(INT_LIST "(](K\x07K\x09"
                                                     "etR.");

START_TEST(reads_a_list_of_integers)
{
    ck_assert(unpickle(int_list, MIB));
    ck_assert_int_eq(result.type, VALUE_INT_LIST);
    ck_assert_uint_eq(result.size, 2);
    ck_assert_int_eq(result.sequence->items[1].integer, 9);
}
END_TEST

START_TEST(refuses_every_prefix)
{
    for (size_t size = 0; size < int_list.size; size++)
        ck_assert(!unpickle((struct bytes){int_list.data, size}, MIB));
}
END_TEST

static const struct {
    struct bytes input;
    const char *cause;
} refusals[] = {
    {{(const uint8_t *)"\x80\x04N.", 4}, "protocol 2"},
    {PICKLE("cmath\nsqrt\n(K\x04tR."), "global other than"},
    {PICKLE("]q\x00(h\x00"
            "e."),
     "cycle"},
    {PICKLE("(h\x00tq\x00."), "cycle"},
    {PICKLE("](]e."), "other than integers"},
    {PICKLE("Nq\x05."), "count up"},
    {PICKLE("Nr\xff\xff\xff\xff."), "count up"},
    {PICKLE("X\xff\xff\xff\xff."), "cut short"},
    {PICKLE("\x8a\x09\x00\x00\x00\x00\x00\x00\x00\x00\x01."), "64 bits"},
    {PICKLE("Nt."), "MARK"},
    {PICKLE("N\x86."), "lacks an item"},
    {PICKLE("(N\x86."), "lacks an item"},
    {PICKLE(INT_LIST "N\x85R."), "REDUCE"},
    {PICKLE(INT_LIST "."), "one finished value"},
    {PICKLE("NN."), "one finished value"},
    {PICKLE("}."), "opcode 0x7d"},
};

START_TEST(refuses_with_the_cause)
{
    ck_assert(!unpickle(refusals[_i].input, MIB));
    ck_assert_int_eq(error.status, STATUS_INVALID_ARGUMENT);
    ck_assert_msg(strstr(error.message, refusals[_i].cause), "%s", error.message);
}
END_TEST

/* None, and then one opcode many times. */
static bool unpickle_repeated(enum pickle_opcode opcode, size_t count, size_t budget)
{
    uint8_t *input = malloc(count + 4);
    memcpy(input, (uint8_t[]){PICKLE_PROTO, PICKLE_PROTOCOL, PICKLE_NONE}, 3);
    memset(input + 3, opcode, count);
    input[count + 3] = PICKLE_STOP;
    bool done = unpickle((struct bytes){input, count + 4}, budget);
    free(input);
    return done;
}

START_TEST(depth_is_limited)
{
    ck_assert(unpickle_repeated(PICKLE_TUPLE1, PICKLE_DEPTH_MAX, MIB));
    ck_assert(!unpickle_repeated(PICKLE_TUPLE1, PICKLE_DEPTH_MAX + 1, MIB));
    ck_assert_str_eq(error.message, "tuples are nested more than 16384 deep");
}
END_TEST

START_TEST(memory_is_limited)
{
    ck_assert(!unpickle_repeated(_i ? PICKLE_MARK : PICKLE_EMPTY_TUPLE, MIB, MIB));
    ck_assert_int_eq(error.status, STATUS_RESOURCE_EXHAUSTED);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, reads_integers, 0, ARRAY_SIZE(integers));
    tcase_add_test(tests, a_memoised_tuple_stays_one_object);
    tcase_add_test(tests, reads_a_list_of_integers);
    tcase_add_test(tests, refuses_every_prefix);
    tcase_add_loop_test(tests, refuses_with_the_cause, 0, ARRAY_SIZE(refusals));
    tcase_add_test(tests, depth_is_limited);
    tcase_add_loop_test(tests, memory_is_limited, 0, 2);
}
