#include "client/cli/bench/bench.h"

#include "client/cli/columns.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "common/units.h"

#include <strings.h>

#define RUNS_MAX 96
#define DEFAULT_BYTES_IN_FLIGHT (64 * MIB)

const struct flag serve_flag = {"serve", NULL, "be the other end, until interrupted", 0};
static const struct flag test_flag = {"test", "TESTS", "of latency,rate,bandwidth; default: all",
                                      0};
static const struct flag size_flag = {"size", "SIZES", "as 8,4K,1G; default 8, 4K and 16M, by test",
                                      0};
const struct flag bench_depth_flag = {"depth", "N", "receives in flight; default 1 to 256, by size",
                                      0};
static const struct flag block_flag = {"block", "SIZE",
                                       "scatter each tensor in blocks, at both ends", 0};
const struct flag bench_count_flag = {"count", "N", "time this many transfers", 0};
const struct flag bench_duration_flag = {"duration", "SECONDS", "or about this long; default 1", 0};
static const struct flag copy_flag = {"copy", NULL, "publish snapshots instead of lending", 0};
static const struct flag map_flag = {"map", NULL,
                                     "map each tensor and touch every page; local only", 0};
static const struct flag verify_all_flag = {"verify-all", NULL, "compare every byte, on the clock",
                                            0};

static const struct test {
    const char *name;
    const char *default_size;
    bool is_round_trip;
} tests[] = {{"latency", "8", true}, {"rate", "4K", false}, {"bandwidth", "16M", false}};

struct schedule {
    size_t count;
    struct bench_plan plans[RUNS_MAX];
    const char *names[RUNS_MAX];
};

static bool add_run(struct schedule *schedule, const struct test *test, const char *size,
                    struct bench_plan plan, struct error *error)
{
    if (schedule->count == RUNS_MAX)
        return error_set(error, STATUS_INVALID_ARGUMENT, "that makes more than %d runs", RUNS_MAX);
    if (!units_parse_size(size, &plan.size, error))
        return error_prefix(error, "--size");
    plan.is_round_trip = test->is_round_trip;
    plan_fill_defaults(&plan, DEFAULT_BYTES_IN_FLIGHT);
    schedule->names[schedule->count] = test->name;
    schedule->plans[schedule->count++] = plan;
    return plan_check(&plan, error);
}

static bool add_test(struct schedule *schedule, const char *name, const char *sizes,
                     const struct bench_plan *plan, struct error *error)
{
    const struct test *test = tests;
    while (test < tests + ARRAY_SIZE(tests) && strcasecmp(test->name, name) != 0)
        test++;
    if (test == tests + ARRAY_SIZE(tests))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "unknown test \"%s\"; there are latency, rate and bandwidth", name);
    if (plan->maps && test->is_round_trip)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--map is not for the latency test");
    struct word_list list = {0};
    bool is_added = word_list_split(&list, sizes ? sizes : test->default_size, error);
    for (size_t i = 0; is_added && i < list.count; i++)
        is_added = add_run(schedule, test, list.words[i], *plan, error);
    word_list_release(&list);
    return is_added;
}

bool bench_parse_plan(const struct session *session, struct bench_plan *plan, struct error *error)
{
    const struct invocation *call = session->call;
    int64_t depth = 0;
    int64_t count = 0;
    int64_t duration = SECOND;
    if (!flags_exclude(call, &bench_count_flag, &bench_duration_flag, error) ||
        !flags_exclude(call, &map_flag, &block_flag, error) ||
        !flag_integer(call, &bench_depth_flag, 1, BENCH_DEPTH_MAX, &depth, error) ||
        !flag_integer(call, &bench_count_flag, 1, UINT32_MAX, &count, error) ||
        !flag_duration(call, &bench_duration_flag, &duration, error))
        return false;
    *plan = (struct bench_plan){
        .depth = (uint64_t)depth,
        .copies = flag_is_set(call, &copy_flag),
        .has_checksum = flag_is_set(call, &checksum_flag),
        .timeout = (uint64_t)session->settings.timeout,
        .maps = flag_is_set(call, &map_flag),
        .verifies_all = flag_is_set(call, &verify_all_flag),
        .count = (uint64_t)count,
        .duration = (uint64_t)duration,
    };
    if (plan->maps && strcmp(call->arguments[0], "local") != 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "--map works only with the peer `local`");
    const char *block = flag_value(call, &block_flag);
    return !block || units_parse_size(block, &plan->block_size, error) ||
           error_prefix(error, "--block");
}

static bool check_serving_flags(const struct invocation *call, struct error *error)
{
    for (size_t i = 0; i < call->given_count; i++) {
        const struct flag *flag = call->given[i].flag;
        if (flag != &serve_flag && flag != &socket_flag && flag != &namespace_flag)
            return error_set(error, STATUS_INVALID_ARGUMENT,
                             "--%s belongs to the measuring end, not to --serve", flag->name);
    }
    return true;
}

static bool prepare(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    if (call->arguments[0] && !check_peer(call->arguments[0], error))
        return false;
    if (flag_is_set(call, &serve_flag))
        return check_serving_flags(call, error);
    if (!call->arguments[0])
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "missing argument; bench takes PEER or --serve");

    struct bench_plan plan;
    if (!bench_parse_plan(session, &plan, error))
        return false;
    const char *sizes = flag_value(call, &size_flag);
    const char *names = flag_value(call, &test_flag);
    if (!names)
        names = plan.maps || plan.block_size ? "bandwidth"
                : sizes                      ? "latency,bandwidth"
                                             : "latency,rate,bandwidth";
    struct word_list list = {0};
    bool is_added = word_list_split(&list, names, error);
    for (size_t i = 0; is_added && i < list.count; i++)
        is_added = add_test(state, list.words[i], sizes, &plan, error);
    word_list_release(&list);
    return is_added;
}

static void cell_bandwidth(FILE *cell, const json_t *row, const char *key)
{
    fprintf(cell, "%s/s", text_of_size((uint64_t)member_number(row, key)).text);
}

static void cell_tenths(FILE *cell, const json_t *row, const char *key)
{
    if (json_object_get(row, key))
        fprintf(cell, "%.1f", member_number(row, key));
}

static void print_results(const json_t *answer)
{
    print_line(stdout, "peer %s, transport %s", member_text(answer, "peer"),
               member_text(answer, "transport"));
    print_columns(NULL,
                  COLUMNS({"TEST", "test", cell_plain}, {"SIZE", "size", cell_size},
                          {"PUBLISH", "publish", cell_plain}, {"DEPTH", "depth", cell_plain},
                          {"COUNT", "count", cell_plain}, {"PER SECOND", "per_s", cell_tenths},
                          {"BANDWIDTH", "bytes_per_s", cell_bandwidth},
                          {"MEDIAN us", "median_us", cell_tenths},
                          {"P99 us", "p99_us", cell_tenths}),
                  json_object_get(answer, "results"));
}

static bool run_schedule(struct session *session, const struct schedule *schedule, json_t *results,
                         struct error *error)
{
    for (size_t i = 0; i < schedule->count; i++) {
        char label[96];
        snprintf(label, sizeof(label), "run %zu of %zu: %s of %s", i + 1, schedule->count,
                 schedule->names[i], text_of_size(schedule->plans[i].size).text);
        progress_note(label);
        json_t *result =
            bench_run(session, session->call->arguments[0], NULL, &schedule->plans[i], error);
        if (!result)
            return false;
        json_object_set_new(result, "test", json_string(schedule->names[i]));
        if (json_array_append_new(results, result) != 0)
            return error_no_memory(error);
    }
    progress_end();
    return true;
}

static bool measure_or_serve(struct session *session, void *state, struct error *error)
{
    const char *peer = session->call->arguments[0];
    if (flag_is_set(session->call, &serve_flag))
        return bench_serve(session, error);

    /* Asked afterwards, so that a link which fell back meanwhile is not reported as RDMA. */
    json_t *results = json_array();
    json_t *ping = run_schedule(session, state, results, error)
                       ? session_query(session, "ping", NULL, peer, error)
                       : NULL;
    if (!ping) {
        json_decref(results);
        return false;
    }
    json_t *answer = json_pack("{so ss so}", "peer", json_of_string(peer), "transport",
                               member_text(ping, "transport"), "results", results);
    json_decref(ping);
    if (flag_is_set(session->call, &json_flag))
        return print_json(answer, error);
    print_results(answer);
    json_decref(answer);
    return true;
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare, measure_or_serve, &(struct schedule){0}, error);
}

const struct command bench_command = {
    .name = "bench",
    .arguments = "(PEER | --serve [PEER])",
    .most_arguments = 1,
    .summary = "Measure latency, rate and bandwidth, with the data verified",
    .details = "Run `tensorctl bench --serve` on PEER first; `local` needs none. Tensors flow from "
               "there to\n"
               "here. With --serve, PEER is the way back, where this host cannot dial the other's "
               "address.\n",
    .flags = FLAGS(&serve_flag, &test_flag, &size_flag, &bench_depth_flag, &block_flag,
                   &bench_count_flag, &bench_duration_flag, &copy_flag, &map_flag, &checksum_flag,
                   &verify_all_flag, &timeout_flag, &namespace_flag, &json_flag),
    .run = run,
};
