/* The runs of `doctor --full`, and what they say about each rail. */
#include "client/cli/bench/hardware_report.h"

#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "common/checks.h"

#define BYTES_IN_FLIGHT (256 * MIB)
/* Smaller tensors travel with the messages, on whichever rail has those. */
#define RAIL_SIZE_MIN (64 * KIB)
#define SCATTER_BLOCK (32 * KIB)
#define ROUND_TRIP_SIZE 8
/* From this size on, a sound rail reaches this share of its port's rate. */
#define JUDGED_SIZE_MIN MIB
#define SOUND_SHARE 0.5

#define SLOW_REMEDY                                                                           \
    "compare with ib_write_bw between the same ports; if that is slow too, look at the PCIe " \
    "width and the retransmits in the report, and if not, attach the report to a bug"
#define FAILED_REMEDY "read both daemons' logs, and attach them and the report to a bug"

/* The runs on one rail, or on all together. */
struct series {
    const struct hardware_report *report;
    json_t *answer;
    const json_t *rail; /* of the link's status; NULL for all */
    char name[128];
    double port_gbps;                /* 0 if there is no port */
    double best_gbps[TASK_PUSH + 1]; /* among the sizes that are judged */
    uint64_t bytes;
    size_t runs;
};

static json_t *checks_of(const struct series *series)
{
    return json_object_get(series->answer, "checks");
}

/* The peer's entry in this daemon's status, or NULL. */
static json_t *describe_link(struct session *session, const json_t *answer)
{
    const char *name = member_text(json_object_get(answer, "there"), "name");
    json_t *status = session_query(session, "status", NULL, NULL, &(struct error){0});
    const json_t *peers = json_object_get(status, "peers");
    json_t *link = NULL;
    for (size_t i = 0; !link && i < json_array_size(peers); i++) {
        json_t *peer = json_array_get(peers, i);
        if (strcmp(member_text(peer, "state"), "up") == 0 &&
            (strcmp(member_text(peer, "name"), name) == 0 ||
             strcmp(member_text(peer, "name"), session->call->arguments[0]) == 0))
            link = json_incref(peer);
    }
    json_decref(status);
    return link;
}

static bool is_same_port(const json_t *a, const json_t *b)
{
    return strcmp(member_text(a, "device"), member_text(b, "device")) == 0 &&
           member_integer(a, "port") == member_integer(b, "port");
}

/* The sum of a member over the entries that are for the same port as `port`. */
static double sum_for_port(const json_t *entries, const json_t *port, const char *key)
{
    double sum = 0;
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (is_same_port(json_array_get(entries, i), port))
            sum += member_number(json_array_get(entries, i), key);
    return sum;
}

static double bytes_on_rail(const struct series *series)
{
    json_t *link = describe_link(series->report->session, series->answer);
    const json_t *rails = json_object_get(link, "rails");
    double bytes = sum_for_port(rails, series->rail, "sent_bytes") +
                   sum_for_port(rails, series->rail, "received_bytes");
    json_decref(link);
    return bytes;
}

static void note_figures(struct series *series, const struct bench_plan *plan, json_t *run)
{
    series->bytes += (uint64_t)member_integer(run, "count") * plan->size;
    series->runs++;
    if (plan->is_round_trip)
        return;
    double gbps = member_number(run, "bytes_per_s") * 8 / 1e9;
    json_object_set_new(run, "gbps", json_real(gbps));
    if (series->port_gbps > 0)
        json_object_set_new(run, "share_of_port_rate", json_real(gbps / series->port_gbps));
    if (plan->size >= JUDGED_SIZE_MIN)
        series->best_gbps[plan->task] = MAX(series->best_gbps[plan->task], gbps);
}

static bool try_plan(struct series *series, struct bench_plan plan)
{
    struct session *session = series->report->session;
    const char *direction = plan.is_round_trip       ? "round trip"
                            : plan.task == TASK_PUSH ? "out"
                                                     : "in";
    char label[256];
    snprintf(label, sizeof(label), "%s, %s, %s", series->name, direction,
             text_of_size(plan.size).text);
    progress_note(label);
    plan_fill_defaults(&plan, BYTES_IN_FLIGHT);
    struct error error = {0};
    json_t *run = bench_run(session, session->call->arguments[0],
                            series->rail ? series->name : NULL, &plan, &error);
    bool is_measured = run;
    if (is_measured) {
        note_figures(series, &plan, run);
    } else {
        checks_add(checks_of(series), "transfers", FAILED_REMEDY, "%s: %s: %s", label,
                   status_name(error.status), error.message);
        run = json_pack("{sI sI}", "size", (json_int_t)plan.size, "block",
                        (json_int_t)plan.block_size);
    }
    json_object_set_new(run, "rail", json_of_string(series->name));
    json_object_set_new(run, "direction", json_string(direction));
    json_object_set_new(run, "status",
                        json_string(status_name(is_measured ? STATUS_OK : error.status)));
    json_array_append_new(json_object_get(series->answer, "runs"), run);
    return is_measured;
}

static bool try_both_ways(struct series *series, uint64_t size, uint64_t block_size)
{
    struct bench_plan plan = series->report->plan;
    plan.size = size;
    plan.block_size = block_size;
    if (!try_plan(series, plan))
        return false;
    plan.task = TASK_PUSH;
    return try_plan(series, plan);
}

/* It stops at a failure, since each further one might take a whole timeout. */
static bool try_sizes(struct series *series)
{
    const struct hardware_report *report = series->report;
    uint64_t scattered = 0;
    for (const uint64_t *size = report->sizes; size < report->sizes + report->size_count; size++) {
        if ((!series->rail || *size >= RAIL_SIZE_MIN) && !try_both_ways(series, *size, 0))
            return false;
        if (*size > SCATTER_BLOCK && *size % SCATTER_BLOCK == 0)
            scattered = MAX(scattered, *size);
    }
    if (series->rail)
        return true;
    struct bench_plan round_trip = report->plan;
    round_trip.is_round_trip = true;
    round_trip.size = ROUND_TRIP_SIZE;
    return (!scattered || try_both_ways(series, scattered, SCATTER_BLOCK)) &&
           try_plan(series, round_trip);
}

static void judge_rate(const struct series *series)
{
    double in = series->best_gbps[TASK_PULL], out = series->best_gbps[TASK_PUSH];
    if (series->port_gbps <= 0 || in <= 0)
        return;
    /* All rails together may be bound by memory, and a tensor uses only those near it. */
    bool is_slow = series->rail && MIN(in, out) < SOUND_SHARE * series->port_gbps;
    checks_add(checks_of(series), "rate", is_slow ? SLOW_REMEDY : NULL,
               "%s: %.2f Gb/s in and %.2f out, of %g", series->name, in, out, series->port_gbps);
}

static void run_series(struct series *series)
{
    double before = series->rail ? bytes_on_rail(series) : 0;
    if (!try_sizes(series) || !series->runs)
        return;
    if (series->rail && bytes_on_rail(series) - before < (double)series->bytes) {
        checks_add(checks_of(series), "transfers", FAILED_REMEDY,
                   "%s: the bytes were right, but some took another way, or the rail was reset",
                   series->name);
        return;
    }
    checks_add(checks_of(series), "transfers", NULL, "%s: %zu runs, and the bytes were right",
               series->name, series->runs);
    judge_rate(series);
}

static const json_t *rail_of_port(const json_t *rails, const json_t *port)
{
    for (size_t i = 0; i < json_array_size(rails); i++)
        if (is_same_port(json_array_get(rails, i), port))
            return json_array_get(rails, i);
    return NULL;
}

static void try_port(struct series series, const json_t *rails, const json_t *port)
{
    snprintf(series.name, sizeof(series.name), "%s:%lld", member_text(port, "device"),
             member_integer(port, "port"));
    series.port_gbps = member_number(port, "gbps");
    series.rail = rail_of_port(rails, port);
    if (!series.rail)
        checks_add(checks_of(&series), "transfers",
                   "check its cable, and that the peer has a port on the same network",
                   "%s reaches no rail of the peer", series.name);
    else if (!json_object_get(series.rail, "sent_bytes"))
        checks_add(checks_of(&series), "transfers", "upgrade this host's tensord",
                   "%s: UNIMPLEMENTED: this daemon cannot keep a transfer on one rail",
                   series.name);
    else
        run_series(&series);
}

/* All rails together go first, which also leaves slow ones time to come up. */
void trials_run(const struct hardware_report *report, json_t *answer)
{
    const json_t *ports = json_object_get(json_object_get(answer, "here"), "ports");
    const struct series blank = {.report = report, .answer = answer};
    struct series all = blank;
    strcpy(all.name, "all");
    json_t *link = describe_link(report->session, answer);
    bool has_rails = json_array_size(json_object_get(link, "rails"));
    for (size_t i = 0; has_rails && i < json_array_size(ports); i++)
        if (member_is_true(json_array_get(ports, i), "used"))
            all.port_gbps += member_number(json_array_get(ports, i), "gbps");
    json_decref(link);
    run_series(&all);

    link = describe_link(report->session, answer);
    for (size_t i = 0; has_rails && i < json_array_size(ports); i++)
        if (member_is_true(json_array_get(ports, i), "used"))
            try_port(blank, json_object_get(link, "rails"), json_array_get(ports, i));
    json_decref(link);
    json_object_set_new(answer, "link", describe_link(report->session, answer) ?: json_null());
    progress_end();
}
