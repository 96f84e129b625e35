#include "client/cli/bench/hardware_report.h"

#include "client/cli/columns.h"
#include "client/cli/output.h"
#include "common/checks.h"
#include "common/units.h"

#include <errno.h>
#include <time.h>

#define DEFAULT_SIZES "4K,64K,1M,16M,128M"
#define SERVE_REMEDY "run this release's `tensorctl bench --serve` on the peer, as the same user"

const struct flag full_flag = {"full", NULL, "measure every rail to PEER, and write a report", 0};
const struct flag report_flag = {"output", "FILE", "the report; default tensord-report-TIME.json",
                                 'o'};
const struct flag trial_sizes_flag = {"size", "SIZES", "default " DEFAULT_SIZES, 0};

static bool parse_sizes(struct hardware_report *report, const char *text, struct error *error)
{
    struct word_list list = {0};
    bool are_good = word_list_split(&list, text, error) &&
                    (list.count <= TRIAL_SIZES_MAX ||
                     error_set(error, STATUS_INVALID_ARGUMENT, "--size takes at most %d sizes",
                               TRIAL_SIZES_MAX));
    for (size_t i = 0; are_good && i < list.count; i++) {
        struct bench_plan plan = report->plan;
        are_good =
            units_parse_size(list.words[i], &plan.size, error) || error_prefix(error, "--size");
        plan_fill_defaults(&plan, 1);
        are_good = are_good && plan_check(&plan, error);
        report->sizes[report->size_count++] = plan.size;
    }
    word_list_release(&list);
    return are_good;
}

static bool open_file(struct hardware_report *report, const char *path, struct error *error)
{
    if (!path) {
        strftime(report->path, sizeof(report->path), "tensord-report-%Y%m%dT%H%M%SZ.json",
                 gmtime(&(time_t){time(NULL)}));
    } else if (strcmp(path, "-") == 0) {
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "--output takes a file; --json prints the report too");
    } else {
        snprintf(report->path, sizeof(report->path), "%s", path);
    }
    report->file = fopen(path ?: report->path, path ? "we" : "wxe");
    return report->file || error_set_errno(error, errno, "cannot write %s", report->path);
}

bool hardware_report_prepare(struct hardware_report *report, struct session *session,
                             struct error *error)
{
    const struct invocation *call = session->call;
    const struct flag *const *dependent =
        FLAGS(&report_flag, &trial_sizes_flag, &bench_depth_flag, &bench_count_flag,
              &bench_duration_flag, &namespace_flag);
    for (; *dependent; dependent++)
        if (!flag_needs(call, *dependent, &full_flag, error))
            return false;
    if (!flag_is_set(call, &full_flag))
        return true;
    if (!call->arguments[0])
        return error_set(error, STATUS_INVALID_ARGUMENT, "--full needs a PEER");
    report->session = session;
    return bench_parse_plan(session, &report->plan, error) &&
           parse_sizes(report, flag_value(call, &trial_sizes_flag) ?: DEFAULT_SIZES, error) &&
           open_file(report, flag_value(call, &report_flag), error);
}

static const json_t *resends_of(const json_t *facts, const json_t *wanted)
{
    const json_t *checks = json_object_get(facts, "checks");
    for (size_t i = 0; i < json_array_size(checks); i++) {
        const json_t *check = json_array_get(checks, i);
        if (json_equal(json_object_get(check, "device"), json_object_get(wanted, "device")) &&
            member_integer(check, "port") == member_integer(wanted, "port") &&
            json_object_get(check, "counters"))
            return json_object_get(check, "counters");
    }
    return NULL;
}

static void add_resends(json_t *rows, const json_t *before, const json_t *after)
{
    const json_t *checks = json_object_get(after, "checks");
    for (size_t i = 0; i < json_array_size(checks); i++) {
        const json_t *check = json_array_get(checks, i);
        const char *name;
        json_t *total;
        json_object_foreach (json_object_get(check, "counters"), name, total) {
            /* The peer's numbers may be anything. */
            json_int_t earlier = MAX(member_integer(resends_of(before, check), name), 0);
            json_int_t during = MAX(json_integer_value(total), earlier) - earlier;
            json_array_append_new(
                rows, json_pack("{ss ss sI ss sI sO}", "host", member_text(after, "name"), "device",
                                member_text(check, "device"), "port",
                                (json_int_t)member_integer(check, "port"), "counter", name,
                                "during", during, "total", total));
        }
    }
}

/* Replaces the facts under `key` by newer ones, and notes how the counters of resends grew. */
static bool update_facts(struct session *session, json_t *answer, const char *key)
{
    bool is_peer = strcmp(key, "there") == 0;
    struct error error;
    json_t *facts = is_peer ? bench_ask_facts(session, session->call->arguments[0], &error)
                            : host_facts(session, &error);
    if (!facts) {
        checks_add(json_object_get(answer, "checks"), is_peer ? "other end" : "diagnosis",
                   is_peer ? SERVE_REMEDY : "read the daemon's log", "%s: %s",
                   status_name(error.status), error.message);
        return false;
    }
    const json_t *before = json_object_get(answer, key);
    if (before)
        add_resends(json_object_get(answer, "resends"), before, facts);
    json_object_set_new(answer, key, facts);
    return true;
}

static void adopt_failed_checks(json_t *checks, const json_t *facts)
{
    const json_t *theirs = json_object_get(facts, "checks");
    for (size_t i = 0; i < json_array_size(theirs); i++) {
        const json_t *check = json_array_get(theirs, i);
        if (!member_is_true(check, "ok"))
            checks_add(checks, member_text(check, "check"), member_text(check, "remedy"),
                       "on %s: %s", member_text(facts, "name"), member_text(check, "detail"));
    }
}

void hardware_report_fill(struct hardware_report *report, json_t *answer)
{
    struct session *session = report->session;
    json_object_set_new(answer, "peer", json_of_string(session->call->arguments[0]));
    json_object_set_new(answer, "runs", json_array());
    json_object_set_new(answer, "resends", json_array());
    if (!update_facts(session, answer, "here") || !update_facts(session, answer, "there"))
        return;
    trials_run(report, answer);
    update_facts(session, answer, "here");
    update_facts(session, answer, "there");
    adopt_failed_checks(json_object_get(answer, "checks"), json_object_get(answer, "there"));
}

static void cell_gigabits(FILE *cell, const json_t *row, const char *key)
{
    if (json_object_get(row, key))
        fprintf(cell, "%.2f", member_number(row, key));
}

static void cell_percent(FILE *cell, const json_t *row, const char *key)
{
    if (json_object_get(row, key))
        fprintf(cell, "%.0f%%", 100 * member_number(row, key));
}

static void print_tables(const json_t *answer)
{
    print_columns("Runs",
                  COLUMNS({"RAIL", "rail", cell_plain}, {"DIRECTION", "direction", cell_plain},
                          {"SIZE", "size", cell_size}, {"BLOCK", "block", cell_size},
                          {"Gb/s", "gbps", cell_gigabits},
                          {"OF PORT RATE", "share_of_port_rate", cell_percent},
                          {"MEDIAN us", "median_us", cell_gigabits},
                          {"STATUS", "status", cell_plain}),
                  json_object_get(answer, "runs"));
    print_columns("Retransmits",
                  COLUMNS({"HOST", "host", cell_plain}, {"DEVICE", "device", cell_plain},
                          {"PORT", "port", cell_plain}, {"COUNTER", "counter", cell_plain},
                          {"DURING RUNS", "during", cell_plain}, {"TOTAL", "total", cell_plain}),
                  json_object_get(answer, "resends"));
}

bool hardware_report_finish(struct hardware_report *report, json_t *answer, struct error *error)
{
    bool is_for_people = !flag_is_set(report->session->call, &json_flag);
    if (is_for_people)
        print_tables(answer);
    bool is_printed = json_print(report->file, answer, JSON_INDENT(1) | JSON_REAL_PRECISION(15)) &&
                      fputc('\n', report->file) != EOF;
    if (fclose(report->file) != 0 || !is_printed)
        return error_set_errno(error, errno, "cannot write %s", report->path);
    print_line(is_for_people ? stdout : stderr, "The report is in %s", report->path);
    return true;
}
