#include "common/json_members.h"
#include "daemon/doctor/tcp_checks.h"
#include "tests/unit/suite.h"

static const struct {
    int64_t round_trip;
    uint64_t send_buffer;
    uint64_t receive_buffer;
    const char *tightest;
    bool passes;
} cases[] = {
    {100 * MICROSECOND, 4 * MIB, 6 * MIB, "tcp_rmem", true},
    {50 * MILLISECOND, 4 * MIB, 6 * MIB, "tcp_rmem", false},
    {50 * MILLISECOND, 4 * MIB, 32 * MIB, "tcp_wmem", false},
    {50 * MILLISECOND, 128 * MIB, 256 * MIB, "limits.arriving", true},
    {300 * MILLISECOND, GIB, GIB, "limits.arriving", false},
};

START_TEST(the_limit_that_holds_back_a_10_gigabit_link_is_named)
{
    struct tcp_facts facts = {
        .peer = "node2",
        .lanes = 2,
        .rate = 1.25e9,
        .round_trip = cases[_i].round_trip,
        .arriving = 256 * MIB,
        .send_buffer = cases[_i].send_buffer,
        .receive_buffer = cases[_i].receive_buffer,
    };
    json_t *checks = json_array();
    check_tcp_facts(&facts, checks);
    const json_t *window = json_array_get(checks, json_array_size(checks) - 1);
    ck_assert_ptr_nonnull(strstr(member_text(window, "detail"), cases[_i].tightest));
    ck_assert_int_eq(member_is_true(window, "ok"), cases[_i].passes);
    json_decref(checks);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_limit_that_holds_back_a_10_gigabit_link_is_named, 0,
                        ARRAY_SIZE(cases));
}
