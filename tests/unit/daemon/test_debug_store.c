/* Tables in the store, and the stacks that are made from them. */
#include "common/text.h"
#include "daemon/report/call_stack.h"
#include "tests/unit/daemon/report_fixture.h"
#include "tests/unit/suite.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define TEXT(literal) bytes_of_string(literal)
#define DEEP 1000

static struct call_stack shown;

static void show(struct debug_ticket *ticket, int64_t handle, size_t budget, bool with_source)
{
    struct bytes encoded = debug_stack_encode(&(struct stack_request){
        ticket, handle, ROLE_FAILED, "node1", "train.py", 42, "ann", with_source, budget, {0}});
    ck_assert_uint_le(encoded.size, budget);
    call_stack_release(&shown);
    ck_assert(call_stack_render(&shown, encoded, ROLE_FAILED));
    free((void *)encoded.data);
}

static struct debug_ticket *add_line(const char *text, size_t start, size_t end)
{
    struct stack_frame frame = {.file = TEXT("model.py"),
                                .line = 9,
                                .function = TEXT("forward"),
                                .text = TEXT(text),
                                .start = start,
                                .end = end};
    return fixture_add_stack(&frame, 1);
}

/* Too large to be decoded on the loop. */
static struct debug_ticket *add_large(void)
{
    static char text[3 * MIB];
    memset(text, 'x', sizeof(text) - 1);
    return add_line(text, 0, 0);
}

START_TEST(a_small_table_is_usable_at_once)
{
    struct debug_ticket *ticket = add_line("    y = f(x)", 8, 12);
    char *line = debug_stack_line(ticket, 0);
    ck_assert_str_eq(line, "model.py:9 in forward");
    free(line);
    show(ticket, 0, KIB, false);
    ck_assert_str_eq(shown.text, "\n  failed on node1 in train.py (pid 42):"
                                 "\n    File \"model.py\", line 9, in forward");
    ck_assert_ptr_null(strstr(shown.json_text, "f(x)"));
    show(ticket, 5, KIB, true);
    assert_contains(shown.text, "no call stack: handle 5 is not in its debug table");
    debug_ticket_release(ticket);
}
END_TEST

START_TEST(a_large_table_is_usable_once_loaded)
{
    struct debug_ticket *ticket = add_large();
    show(ticket, 0, KIB, true);
    assert_contains(shown.text, "(pid 42):\n    no call stack: handle 0, but its debug table was "
                                "still loading");
    fixture_finish_loads();
    ck_assert_int_eq(fixture.last_load.status, STATUS_OK);
    show(ticket, 0, KIB, true);
    assert_contains(shown.text, "line 9, in forward\n      xxxx");
    debug_ticket_release(ticket);
}
END_TEST

START_TEST(equal_tables_are_held_once_and_outlive_their_first_holder)
{
    fixture.settings.limits.debug_tables = 8 * MIB;
    struct debug_ticket *tickets[8];
    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++) {
        tickets[i] = add_large();
        fixture_finish_loads();
        ck_assert_int_eq(fixture.last_load.status, STATUS_OK);
    }
    struct debug_ticket *other = add_line("other", 0, 0);
    ck_assert_uint_eq(fixture.context.counters.debug_tables, 2);
    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++) {
        show(tickets[i], 0, KIB, true);
        assert_contains(shown.text, "xxxx");
        debug_ticket_release(tickets[i]);
    }
    debug_ticket_release(other);
}
END_TEST

START_TEST(the_limit_names_its_key_and_frees_up_again)
{
    fixture.settings.limits.debug_tables = 16 * KIB;
    ck_assert_ptr_null(add_large());
    ck_assert_int_eq(fixture.last_load.status, STATUS_RESOURCE_EXHAUSTED);
    assert_contains(fixture.last_load.message, "limits.debug_tables");

    struct debug_ticket *tickets[64];
    size_t count = 0;
    do {
        ck_assert_uint_lt(count, ARRAY_SIZE(tickets));
        tickets[count] = add_line(text_of_size(count).text, 0, 0);
        count++;
        fixture_finish_loads();
    } while (fixture.last_load.status == STATUS_OK);
    ck_assert_uint_gt(count, 4);
    assert_contains(fixture.last_load.message, "limits.debug_tables");
    while (count > 0)
        debug_ticket_release(tickets[--count]);
    debug_ticket_release(add_line("again", 0, 0));
    fixture_finish_loads();
    ck_assert_int_eq(fixture.last_load.status, STATUS_OK);
}
END_TEST

START_TEST(tickets_may_go_while_they_load)
{
    for (int i = 0; i < 3; i++)
        debug_ticket_release(add_large());
    fixture_finish_loads();
    ck_assert_int_eq(fixture.last_load.status, STATUS_CANCELLED);
}
END_TEST

START_TEST(a_missing_or_damaged_table_leaves_a_note)
{
    show(NULL, 0, KIB, true);
    assert_contains(shown.text, "(pid 42):\n    no call stack: none was recorded");
    show(NULL, 3, KIB, true);
    assert_contains(shown.text, "handle 3, but its debug table is missing");

    struct debug_ticket *ticket =
        fixture_add_source((struct debug_source){.fd = -1, .handle_map = TEXT("\x80\x02(")});
    fixture_finish_loads();
    ck_assert_int_eq(fixture.last_load.status, STATUS_INVALID_ARGUMENT);
    show(ticket, 3, KIB, true);
    assert_contains(shown.text, "was refused: damaged handle map: the pickle is cut short");
    ck_assert_ptr_null(debug_stack_line(ticket, 3));
    debug_ticket_release(ticket);
}
END_TEST

START_TEST(a_silent_pipe_is_refused_and_closed)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    struct debug_ticket *ticket = fixture_add_source((struct debug_source){.fd = ends[0]});
    fixture_finish_loads();
    assert_contains(fixture.last_load.message, "not a regular file");
    ck_assert_int_eq(fcntl(ends[0], F_GETFD), -1);
    debug_ticket_release(ticket);
}
END_TEST

static json_int_t number_in(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

START_TEST(a_deep_stack_loses_its_middle_at_any_budget)
{
    static struct stack_frame frames[DEEP];
    for (size_t i = 0; i < DEEP; i++)
        frames[i] = (struct stack_frame){TEXT("Block"),
                                         TEXT("inner"),
                                         TEXT("forward"),
                                         TEXT("deep.py"),
                                         (int64_t)i + 1,
                                         TEXT("self.inner(x)"),
                                         0,
                                         0};
    struct debug_ticket *ticket = fixture_add_stack(frames, DEEP);
    for (size_t budget = 256; budget < 8 * KIB; budget += 61) {
        show(ticket, 0, budget, true);
        const json_t *kept = json_object_get(shown.json, "frames");
        json_int_t omitted = number_in(shown.json, "omitted");
        ck_assert_int_eq(omitted + (json_int_t)json_array_size(kept), DEEP);
        json_int_t omitted_at = number_in(shown.json, "omitted_at");
        ck_assert(omitted_at > 0 && omitted_at < DEEP - omitted);
        for (json_int_t i = 0; i < DEEP - omitted; i++)
            ck_assert_int_eq(number_in(json_array_get(kept, (size_t)i), "line"),
                             1 + i + (i >= omitted_at ? omitted : 0));
        assert_contains(shown.text, " frames left out ...\n");
    }
    for (size_t budget = 0; budget < 256; budget++)
        show(ticket, 0, budget, true);
    debug_ticket_release(ticket);
}
END_TEST

static const struct {
    const char *line;
    size_t start;
    size_t end;
    const char *expected;
} underlines[] = {
    {"\t  y = f(x)\r\n", 7, 11, "\n      y = f(x)\n          ~~~~ <--- HERE"},
    {"\xc3\xa9 = \xce\xbb(x)", 5, 6, "\n      \xc3\xa9 = \xce\xbb(x)\n          ~ <--- HERE"},
    {"\x1b f(\n  x)", 2, 9, "\n      \\x1b f(\n           ~~ <--- HERE\n    |   x)"},
    {"\xe9\x87\x8d = f(x)", 6, 7, "\n      \xe9\x87\x8d = f(x)\n           ~ <--- HERE"},
};

START_TEST(the_underline_is_under_the_range)
{
    struct debug_ticket *ticket =
        add_line(underlines[_i].line, underlines[_i].start, underlines[_i].end);
    show(ticket, 0, KIB, true);
    assert_contains(shown.text, underlines[_i].expected);
    debug_ticket_release(ticket);
}
END_TEST

START_TEST(a_long_line_is_shown_around_its_range)
{
    char line[2000];
    snprintf(line, sizeof(line), "%0900d culprit %0900d", 0, 0);
    struct debug_ticket *ticket = add_line(line, 901, 908);
    show(ticket, 0, KIB, true);
    assert_contains(shown.json_text, "\"text\":\"culprit\"");
    debug_ticket_release(ticket);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, report_fixture_open, report_fixture_close);
    tcase_add_test(tests, a_small_table_is_usable_at_once);
    tcase_add_test(tests, a_large_table_is_usable_once_loaded);
    tcase_add_test(tests, equal_tables_are_held_once_and_outlive_their_first_holder);
    tcase_add_test(tests, the_limit_names_its_key_and_frees_up_again);
    tcase_add_test(tests, tickets_may_go_while_they_load);
    tcase_add_test(tests, a_missing_or_damaged_table_leaves_a_note);
    tcase_add_test(tests, a_silent_pipe_is_refused_and_closed);
    tcase_add_test(tests, a_deep_stack_loses_its_middle_at_any_budget);
    tcase_add_loop_test(tests, the_underline_is_under_the_range, 0, ARRAY_SIZE(underlines));
    tcase_add_test(tests, a_long_line_is_shown_around_its_range);
}
