#include "common/aligned_map.h"
#include "common/framing.h"
#include "tests/unit/suite.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t size_of_frame(unsigned number)
{
    return number * 37 % 700;
}

/* _i is how many bytes each read brings. */
START_TEST(frames_come_out_whole_however_the_bytes_are_cut)
{
    struct byte_queue sent = {0}, arrived = {0};
    for (unsigned number = 0; number < 100; number++)
        memset(framing_add(&sent, size_of_frame(number)), (int)number, size_of_frame(number));
    unsigned taken = 0;
    while (byte_queue_size(&sent)) {
        size_t size = MIN((size_t)_i * _i * _i, byte_queue_size(&sent));
        ck_assert(byte_queue_take(&sent, byte_queue_reserve(&arrived, size), size));
        byte_queue_commit(&arrived, size);
        for (struct bytes body; framing_take(&arrived, &body); taken++) {
            uint8_t expected[700];
            memset(expected, (int)taken, sizeof(expected));
            ck_assert(body.data &&
                      bytes_equal(body, (struct bytes){expected, size_of_frame(taken)}));
        }
    }
    ck_assert_uint_eq(taken, 100);
    ck_assert_uint_eq(framing_missing(&arrived), FRAMING_HEADER_SIZE);
    byte_queue_release(&sent);
    byte_queue_release(&arrived);
}
END_TEST

START_TEST(a_header_tells_the_size_before_the_body_comes)
{
    struct byte_queue queue = {0};
    ck_assert(byte_queue_append(&queue, (struct bytes){(uint8_t[]){0xfe, 0xff, 0xff, 0xff, 7}, 5}));
    ck_assert_uint_eq(framing_body_size(&queue), UINT32_MAX - 1);
    ck_assert_uint_eq(framing_missing(&queue), UINT32_MAX - 2);
    ck_assert_ptr_null(byte_queue_reserve(&queue, SIZE_MAX));
    byte_queue_trim(&queue, 0);
    ck_assert_uint_eq(byte_queue_pop(&queue, 5).data[4], 7);
    byte_queue_trim(&queue, 0);
    ck_assert_uint_eq(queue.capacity, 0);
}
END_TEST

START_TEST(a_backlog_keeps_its_bytes_and_gives_back_what_has_left)
{
    struct byte_queue queue = {0};
    uint8_t expected[100000];
    unsigned added = 0, taken = 0;
    for (unsigned backlog = 200; backlog; backlog /= 3) {
        for (; added - taken < 2 * backlog; added++)
            memset(byte_queue_extend(&queue, sizeof(expected)), (int)added, sizeof(expected));
        for (; added - taken > backlog / 3; taken++) {
            memset(expected, (int)taken, sizeof(expected));
            ck_assert(bytes_equal(byte_queue_pop(&queue, sizeof(expected)),
                                  (struct bytes){expected, sizeof(expected)}));
            byte_queue_trim(&queue, 0);
            ck_assert_uint_lt(queue.start, 2 * MIB);
        }
    }
    ck_assert_uint_eq(queue.capacity, 0);
}
END_TEST

START_TEST(a_large_mapping_starts_at_a_huge_page)
{
    size_t size = HUGE_PAGE_SIZE + 1;
    int fd = memfd_create("test", 0);
    ck_assert_int_eq(ftruncate(fd, (off_t)size), 0);
    uint8_t *large = aligned_map(fd, size, PROT_READ | PROT_WRITE);
    uint8_t *small = aligned_map(fd, 1, PROT_READ);
    ck_assert(large && small && (uintptr_t)large % HUGE_PAGE_SIZE == 0);
    large[0] = large[size - 1] = 42;
    ck_assert_uint_eq(small[0], 42);
    ck_assert(!aligned_map(-1, size, PROT_READ) && errno == EBADF);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, frames_come_out_whole_however_the_bytes_are_cut, 1, 12);
    tcase_add_test(tests, a_header_tells_the_size_before_the_body_comes);
    tcase_add_test(tests, a_backlog_keeps_its_bytes_and_gives_back_what_has_left);
    tcase_add_test(tests, a_large_mapping_starts_at_a_huge_page);
}
