#include "common/dtype.h"
#include "common/text.h"
#include "daemon/report/log.h"
#include "daemon/report/reports.h"
#include "daemon/report/storms.h"
#include "tests/unit/daemon/report_fixture.h"
#include "tests/unit/suite.h"

#include <event2/event.h>
#include <stdlib.h>

#define TEXT(literal) bytes_of_string(literal)
#define HOSTILE "a\n2025-01-01T00:00:00.000Z info: b\r\x1b[2J\xc2\x9b\xe2\x80\xa8\xff\xe2\x82"

static struct reports *reports;
static struct failure failure;
static struct report report;

static void set_stack(struct bytes *stack, struct stack_request request,
                      const struct stack_frame *frames, size_t count)
{
    struct debug_ticket *ticket = fixture_add_stack(frames, count);
    request.ticket = ticket;
    request.with_source = true;
    request.budget = 2 * KIB;
    free((void *)stack->data);
    *stack = debug_stack_encode(&request);
    debug_ticket_release(ticket);
}

static void set_reader(uint32_t pid, int64_t line)
{
    struct stack_frame frame = {
        .file = TEXT("decode.py"), .line = line, .function = TEXT("next_token")};
    set_stack(&failure.reader_stack,
              (struct stack_request){.host = "node2", .process = "decode.py", .pid = pid}, &frame,
              1);
}

static void open_reports(void)
{
    static struct tensor_meta meta = {.rank = 2, .dims = {2, 32}, .bytes = 128};
    meta.dtype = dtype_by_name("float16")->id;
    report_fixture_open();
    reports = reports_new(&fixture.context, &fixture.last_load);
    failure = (struct failure){.status = STATUS_RESOURCE_EXHAUSTED,
                               .message = TEXT("out of memory in attention"),
                               .key = {TEXT("ann"), TEXT("layer3/kv"), 812},
                               .meta = &meta,
                               .source = "node1",
                               .destination = "node2",
                               .transport = "rdma",
                               .phase = "waiting for the publish",
                               .waited = 1240 * MILLISECOND,
                               .reader = TEXT("ann"),
                               .producer = TEXT("bob")};
    set_reader(4411, 88);
}

static void close_reports(void)
{
    reports_free(reports);
    free((void *)failure.reader_stack.data);
    free((void *)failure.producer_stack.data);
    report_fixture_close();
}

static size_t occurrences(const char *text, const char *part)
{
    size_t count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

static json_t *recent_for(const char *user)
{
    char *text = reports_recent(reports, user);
    json_t *recent = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    free(text);
    ck_assert_ptr_nonnull(recent);
    return recent;
}

static size_t kept_for(const char *user)
{
    json_t *recent = recent_for(user);
    size_t count = json_array_size(json_object_get(recent, "failures"));
    json_decref(recent);
    return count;
}

START_TEST(one_report_reaches_the_log_the_caller_and_the_list)
{
    struct stack_frame frames[] = {
        {TEXT("Model"), TEXT(""), TEXT("forward"), TEXT("model.py"), 20, TEXT(" block(x)"), 0, 0},
        {TEXT("Block"), TEXT("layers.3"), TEXT("forward"), TEXT("model.py"), 141,
         TEXT("    scores = q @ k"), 13, 18},
    };
    set_stack(&failure.producer_stack,
              (struct stack_request){
                  .role = ROLE_FAILED, .host = "node1", .process = "prefill.py", .pid = 977},
              frames, 2);
    failure.peer_view = TEXT("it was never published");
    reports_add(reports, &failure, &report);
    ck_assert_str_eq(report.text,
                     "transfer failed: RESOURCE_EXHAUSTED: out of memory in attention\n"
                     "  \"layer3/kv\" step 812, float16[2,32], node1 -> node2 over rdma, "
                     "waited 1.24 s\n"
                     "  namespace ann, user ann, phase: waiting for the publish\n"
                     "  as seen by node1: it was never published\n"
                     "  requested on node2 by decode.py (pid 4411):\n"
                     "    File \"decode.py\", line 88, in next_token\n"
                     "  failed on node1 in prefill.py (pid 977), module "
                     "top(Model).layers.3(Block):\n"
                     "    File \"model.py\", line 20, in forward\n"
                     "      block(x)\n"
                     "    File \"model.py\", line 141, in forward\n"
                     "      scores = q @ k\n"
                     "               ~~~~~ <--- HERE");
    assert_contains(fixture_log(), report.text);
    assert_contains(report.json, "\"dtype\":\"float16\",\"shape\":[2,32],\"bytes\":128");

    json_t *own = json_loads(report.json, 0, NULL);
    json_t *recent = recent_for("ann");
    json_t *kept = json_array_get(json_object_get(recent, "failures"), 0);
    ck_assert_str_eq(json_string_value(json_object_get(kept, "text")), report.text);
    ck_assert_uint_eq(json_object_size(own), json_object_size(kept) - 3);
    const char *key;
    json_t *value;
    json_object_foreach (own, key, value)
        ck_assert_msg(json_equal(value, json_object_get(kept, key)) || !strcmp(key, "time"), "%s",
                      key);
    json_decref(own);
    json_decref(recent);
}
END_TEST

START_TEST(a_failure_with_no_facts_is_still_reported)
{
    reports_add(reports, &(struct failure){.status = STATUS_ABORTED}, &report);
    ck_assert_str_eq(report.text, "transfer failed: ABORTED\n  \"\" step 0, waited 0 us");
    assert_contains(report.json, "\"reader\":null,\"producer\":null}");
    ck_assert_uint_eq(kept_for(""), 0);
}
END_TEST

START_TEST(a_damaged_stack_hides_nothing_else)
{
    failure.producer_stack = TEXT(strdup("\x0a\x7f short"));
    reports_add(reports, &failure, &report);
    assert_contains(report.text, "line 88, in next_token\n  failed:\n    no call stack: what the");
}
END_TEST

START_TEST(users_text_stays_text)
{
    log_configure(LEVEL_INFO, _i ? FORMAT_JSON : FORMAT_TEXT);
    struct bytes bad = TEXT(HOSTILE);
    struct stack_frame frame = {bad, bad, bad, bad, 1, bad, 35, 40};
    set_stack(&failure.reader_stack, (struct stack_request){.host = HOSTILE, .process = HOSTILE},
              &frame, 1);
    failure.message = failure.peer_view = failure.key.name = failure.key.space = bad;
    failure.source = failure.destination = HOSTILE;
    reports_add(reports, &failure, NULL);
    reports_add(reports, &failure, &report);
    json_t *own = json_loads(report.json, 0, NULL);
    assert_contains(json_string_value(json_object_get(own, "message")), "a\n2025");
    json_decref(own);
    for (const char *at = report.json; *at; at++)
        ck_assert_msg(*at >= ' ' && *at <= '~', "%s", report.json);
    reports_free(reports);
    reports = NULL;
    log_error("%s", HOSTILE);

    const char *log = fixture_log();
    for (const char *at = log; *at; at++)
        ck_assert_msg(*at == '\n' || (*at >= ' ' && *at <= '~'), "%s", log);
    ck_assert_uint_eq(occurrences(log, "\n") - occurrences(log, "\n  "), 3);
    for (const char *line = log; _i && *line; line = strchr(line, '\n') + 1) {
        json_t *entry = json_loadb(line, strcspn(line, "\n"), 0, NULL);
        ck_assert_str_eq(json_string_value(json_object_get(entry, "level")), "error");
        json_decref(entry);
    }
}
END_TEST

static int pending_events(void)
{
    return event_base_get_num_events(fixture.context.base, EVENT_BASE_COUNT_ADDED);
}

START_TEST(a_storm_is_logged_once_and_leaves_no_timer)
{
    int idle = pending_events();
    char name[32];
    char message[80];
    for (int i = 0; i < 5000; i++) {
        snprintf(name, sizeof(name), "%c/kv", 'a' + i % 26);
        snprintf(message, sizeof(message), "no \"%s\" in %s", name,
                 text_of_duration((int64_t)i * MILLISECOND).text);
        failure.key = (struct tensor_key){TEXT("ann"), TEXT(name), i};
        failure.message = TEXT(message);
        if (i % 1000 == 0)
            set_reader((uint32_t)i + 1, 88);
        reports_add(reports, &failure, i % 2 ? &report : NULL);
    }
    assert_contains(report.text, "\"h/kv\" step 4999");
    assert_contains(report.text, "(pid 4001)");
    json_t *recent = recent_for(NULL);
    json_int_t count = 0;
    ck_assert_int_eq(json_unpack(recent, "{s[{sI}!]}", "failures", "count", &count), 0);
    ck_assert_int_eq(count, 5000);
    json_decref(recent);

    while (pending_events() > idle)
        event_base_loop(fixture.context.base, EVLOOP_ONCE);
    ck_assert_uint_eq(occurrences(fixture_log(), "transfer failed"), 1);
    assert_contains(fixture.log, "error: 4999 more transfers failed alike in ");
    assert_contains(fixture.log, "; the last was \"h/kv\" step 4999\n");
    reports_add(reports, &failure, NULL);
    ck_assert_uint_eq(occurrences(fixture_log(), "transfer failed"), 2);
}
END_TEST

START_TEST(unlike_failures_are_each_logged)
{
    reports_add(reports, &failure, NULL);
    failure.status = _i == 0 ? STATUS_INTERNAL : failure.status;
    failure.phase = _i == 1 ? "moving the content" : failure.phase;
    failure.source = _i == 2 ? "node3" : failure.source;
    failure.reader = _i == 3 ? TEXT("eve") : failure.reader;
    failure.message = _i == 4 ? TEXT("the loss is NaN") : failure.message;
    set_reader(4411, _i == 5 ? 89 : 88);
    reports_add(reports, &failure, NULL);
    ck_assert_uint_eq(occurrences(fixture_log(), "transfer failed"), 2);
}
END_TEST

START_TEST(ever_new_wordings_are_still_a_storm)
{
    for (int i = 0; i < 200; i++) {
        char message[] = {(char)('a' + i / 26), (char)('a' + i % 26), '\0'};
        failure.message = TEXT(message);
        reports_add(reports, &failure, NULL);
    }
    ck_assert_uint_eq(occurrences(fixture_log(), "transfer failed"), STORM_WORDINGS_MAX);
}
END_TEST

START_TEST(the_list_is_private_and_bounded)
{
    reports_add(reports, &failure, NULL);
    failure.reader = failure.producer = TEXT("eve");
    for (int line = 1; line <= 2 * RECENT_MAX; line++) {
        set_reader(1, line);
        reports_add(reports, &failure, NULL);
    }
    ck_assert_uint_eq(kept_for("ann"), 1);
    ck_assert_uint_eq(kept_for("bob"), 1);
    ck_assert_uint_eq(kept_for("an"), 0);
    ck_assert_uint_eq(kept_for("eve"), RECENT_PER_OWNER);

    for (int user = 0; user < RECENT_MAX; user++) {
        struct short_text name = text_of_size((uint64_t)user);
        failure.reader = TEXT(name.text);
        reports_add(reports, &failure, NULL);
    }
    ck_assert_uint_eq(kept_for(NULL), RECENT_MAX);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, open_reports, close_reports);
    tcase_add_test(tests, one_report_reaches_the_log_the_caller_and_the_list);
    tcase_add_test(tests, a_failure_with_no_facts_is_still_reported);
    tcase_add_test(tests, a_damaged_stack_hides_nothing_else);
    tcase_add_loop_test(tests, users_text_stays_text, 0, 2);
    tcase_add_test(tests, a_storm_is_logged_once_and_leaves_no_timer);
    tcase_add_loop_test(tests, unlike_failures_are_each_logged, 0, 6);
    tcase_add_test(tests, ever_new_wordings_are_still_a_storm);
    tcase_add_test(tests, the_list_is_private_and_bounded);
}
