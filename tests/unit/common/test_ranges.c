#include "common/ranges.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

#define STREAM_MAX 4096

static struct error error;

/* A random list, and beside it the offset of each byte of its stream. */
static struct range_list *random_list(unsigned *seed, uint64_t limit, uint64_t *offsets)
{
    struct range_list *list = range_list_new(6, 6 * 8UL, &error);
    for (int made = 0; made < 6; made++) {
        uint32_t indexes[8];
        struct range range = {.indexes = rand_r(seed) % 2 ? indexes : NULL};
        range.offset = (uint64_t)rand_r(seed) % limit;
        range.length = (uint64_t)rand_r(seed) % 9;
        range.count = (uint64_t)rand_r(seed) % 8;
        range.stride = (uint64_t)rand_r(seed) % 12;
        uint64_t end = 0;
        uint64_t *next = offsets + list->bytes;
        for (uint64_t i = 0; i < range.count; i++) {
            indexes[i] = (uint32_t)rand_r(seed) % 8;
            uint64_t start = range.offset + range.stride * (range.indexes ? indexes[i] : i);
            for (uint64_t at = start; at < start + range.length; at++) {
                *next++ = at;
                end = MAX(end, at + 1);
            }
        }
        ck_assert(range_list_add(list, &range, limit, &error) == (end <= limit));
    }
    return list;
}

START_TEST(a_slice_has_the_bytes_of_its_part_of_the_stream)
{
    static uint64_t offsets[STREAM_MAX];
    for (unsigned round = 0; round < 2000; round++) {
        unsigned seed = round;
        struct range_list *list = random_list(&seed, 400, offsets);
        if (list->bytes) {
            uint64_t start = (uint64_t)rand_r(&seed) % list->bytes;
            uint64_t bytes = 1 + (uint64_t)rand_r(&seed) % (list->bytes - start);
            struct range_list *slice = range_list_slice(list, start, bytes, &error);
            struct range_walk walk = {.layout = slice};
            uint64_t same = 0;
            while (same < bytes && range_walk_at(&walk, same, 1).offset == offsets[start + same])
                same++;
            ck_assert(slice->bytes == bytes && same == bytes && slice->count <= list->count + 2);
            free(slice);
        }
        free(list);
    }
}
END_TEST

START_TEST(walk_agrees_with_listing_every_byte)
{
    static uint64_t in_memory[STREAM_MAX];
    static uint64_t in_stream[STREAM_MAX];
    for (unsigned round = 0; round < 200; round++) {
        unsigned seed = round;
        struct range_list *layout = random_list(&seed, 400, in_memory);
        struct range_list *selection =
            layout->bytes ? random_list(&seed, layout->bytes, in_stream) : NULL;
        struct range_list *copy = range_list_copy(layout, &error);
        free(layout);
        struct range_walk walk = {.layout = copy, .selection = selection};
        for (uint64_t tries = 0; selection && tries < selection->bytes; tries++) {
            uint64_t position = (uint64_t)rand_r(&seed) % selection->bytes;
            struct piece piece = range_walk_at(&walk, position, 5);
            ck_assert(piece.length >= 1 && piece.length <= MIN(5, selection->bytes - position));
            for (uint64_t i = 0; i < piece.length; i++)
                ck_assert(piece.offset + i == in_memory[in_stream[position + i]]);
        }
        free(copy);
        free(selection);
    }
}
END_TEST

static const struct range refused[] = {
    {.offset = UINT64_MAX, .length = 2, .count = 1},
    {.length = 1, .count = 3, .stride = 1ULL << 63},
    {.length = 1ULL << 40, .count = 1ULL << 40},
    {.length = 1, .count = RANGE_LIST_PIECES_MAX + 1, .stride = 2},
    {.length = 1, .count = 1, .stride = 1ULL << 40, .indexes = (const uint32_t[]){1U << 30}},
};

START_TEST(overflow_and_excess_are_refused)
{
    struct range_list *list = range_list_new(1, 1, &error);
    ck_assert(!range_list_add(list, &refused[_i], UINT64_MAX, &error));
    ck_assert_uint_eq(list->bytes, 0);
    free(list);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, walk_agrees_with_listing_every_byte);
    tcase_add_test(tests, a_slice_has_the_bytes_of_its_part_of_the_stream);
    tcase_add_loop_test(tests, overflow_and_excess_are_refused, 0, ARRAY_SIZE(refused));
}
