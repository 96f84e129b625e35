/* A lane's window on a modelled path: a queue that drains at a fixed rate, and a fixed round trip.
 */
#include "daemon/config/host.h"
#include "daemon/transport/tcp/pump.h"
#include "daemon/transport/tcp/window.h"
#include "tests/unit/suite.h"

#define DURATION (20 * SECOND)

static const struct path {
    double gigabits;
    int64_t round_trip;
} paths[] = {
    {0.1, MILLISECOND},     {1, 100 * MICROSECOND}, {100, 50 * MICROSECOND},
    {100, 2 * MILLISECOND}, {10, 50 * MILLISECOND}, {100, 50 * MILLISECOND},
    {1, 300 * MILLISECOND},
};

struct flight {
    uint64_t size;
    int64_t posted_at;
    int64_t answered_at;
    bool filled_window;
};

START_TEST(the_path_is_filled_and_a_cancel_waits_little)
{
    const struct path *path = &paths[_i];
    double bytes_per_ns = path->gigabits / 8;
    struct window window = window_new();
    struct flight flights[PUMP_DEPTH];
    uint64_t posted = 0, answered = 0, in_flight = 0, late_bytes = 0;
    int64_t wire_free_at = 0, longest_late_delay = 0;
    for (int64_t now = 0; now < DURATION;) {
        while (in_flight < window.bytes && posted - answered < PUMP_DEPTH) {
            uint64_t size = window_chunk_size(&window);
            in_flight += size;
            wire_free_at = MAX(wire_free_at, now) + (int64_t)((double)size / bytes_per_ns);
            flights[posted++ % PUMP_DEPTH] = (struct flight){
                size, now, wire_free_at + path->round_trip, in_flight >= window.bytes};
        }
        struct flight flight = flights[answered++ % PUMP_DEPTH];
        now = flight.answered_at;
        in_flight -= flight.size;
        window_on_answer(&window, flight.size, now - flight.posted_at, flight.filled_window);
        if (now > DURATION / 2) {
            late_bytes += flight.size;
            longest_late_delay = MAX(longest_late_delay, now - flight.posted_at);
        }
    }
    ck_assert_double_ge((double)late_bytes / (bytes_per_ns * DURATION / 2), 0.97);
    ck_assert_int_le(longest_late_delay, 3 * path->round_trip + 150 * MILLISECOND);
}
END_TEST

START_TEST(a_window_that_is_not_used_does_not_grow_for_ever)
{
    struct window window = window_new();
    for (int i = 0; i < 1000; i++)
        window_on_answer(&window, MIB, 50 * MILLISECOND, false);
    ck_assert_uint_eq(window.bytes, 8 * MIB);
}
END_TEST

START_TEST(lanes_follow_the_link_as_far_as_the_cores_allow)
{
    ck_assert_int_eq(host_tcp_streams(2, 100000), 2);
    ck_assert_int_eq(host_tcp_streams(8, 100000), 4);
    ck_assert_int_eq(host_tcp_streams(96, 100000), 10);
    ck_assert_int_eq(host_tcp_streams(96, 25000), 3);
    ck_assert_int_eq(host_tcp_streams(96, 1000), 2);
    ck_assert_int_eq(host_tcp_streams(96, 400000), 16);
    ck_assert_int_eq(host_tcp_streams(96, 0), 4);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_path_is_filled_and_a_cancel_waits_little, 0, ARRAY_SIZE(paths));
    tcase_add_test(tests, a_window_that_is_not_used_does_not_grow_for_ever);
    tcase_add_test(tests, lanes_follow_the_link_as_far_as_the_cores_allow);
}
