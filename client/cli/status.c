#include "client/cli/columns.h"
#include "client/cli/commands.h"
#include "client/cli/ls.h"
#include "client/cli/output.h"
#include "client/cli/session.h"

#include <unistd.h>

static const struct flag watch_flag = {"watch", NULL, "repeat, with rates, until interrupted", 0};
static const struct flag interval_flag = {"interval", "SECONDS", "between repeats; default 1", 0};
static const struct flag count_flag = {"count", "N", "stop watching after N reports", 0};

struct watch {
    int64_t interval;
    int64_t count;
};

static void cell_rate(FILE *cell, const json_t *row, const char *key)
{
    if (json_object_get(row, key))
        fprintf(cell, "%s/s", member_size(row, key).text);
}

static void cell_transport(FILE *cell, const json_t *peer, const char *key)
{
    cell_plain(cell, peer, key);
    if (member_is_true(peer, "encrypted"))
        fputs(", encrypted", cell);
    size_t i;
    json_t *rail;
    json_array_foreach (json_object_get(peer, "rails"), i, rail)
        fprintf(cell, "%s%s:%lld", i ? "," : " on ", member_text(rail, "device"),
                member_integer(rail, "port"));
}

static void cell_trouble(FILE *cell, const json_t *peer, const char *key)
{
    const char *fallback = member_text(peer, "fallback_reason");
    fputs(member_text(peer, key), cell);
    if (*fallback)
        fprintf(cell, "%snot RDMA: %s", *member_text(peer, key) ? "; " : "", fallback);
}

static void cell_use(FILE *cell, const json_t *port, const char *key)
{
    if (member_is_true(port, key))
        fputs("yes", cell);
    else
        fprintf(cell, "no: %s", member_text(port, "reason"));
}

static void cell_amount(FILE *cell, const json_t *row, const char *key)
{
    const char *name = member_text(row, "key");
    bool is_size = strstr(name, "memory") || strcmp(name, "debug_tables") == 0 ||
                   strcmp(name, "bookkeeping") == 0;
    (is_size ? cell_size : cell_plain)(cell, row, key);
}

static void print_peers(const json_t *peers, bool has_rates)
{
    cell_printer *amount = has_rates ? cell_rate : cell_size;
    print_columns(
        "Peers",
        COLUMNS({"NAME", "name", cell_plain}, {"ADDRESS", "address", cell_plain},
                {"STATE", "state", cell_plain}, {"TRANSPORT", "transport", cell_transport},
                {"SENT", has_rates ? "sent_bytes_per_s" : "sent_bytes", amount},
                {"RECEIVED", has_rates ? "received_bytes_per_s" : "received_bytes", amount},
                {"RELEASE", "release", cell_plain}, {"NOTE", "error", cell_trouble}),
        peers);
}

static void print_users(const json_t *users)
{
    print_columns("Users",
                  COLUMNS({"USER", "user", cell_plain}, {"MEMORY", "memory_bytes", cell_size},
                          {"TENSORS", "tensors", cell_plain}, {"SIZE", "tensor_bytes", cell_size},
                          {"CLIENTS", "clients", cell_plain}, {"RECEIVES", "receives", cell_plain}),
                  users);
    json_t *rows = json_array();
    long long omitted = 0;
    size_t i;
    json_t *user;
    json_array_foreach (users, i, user) {
        size_t j;
        json_t *row;
        json_array_foreach (json_object_get(user, "namespaces"), j, row) {
            json_object_set(row, "user", json_object_get(user, "user"));
            json_array_append(rows, row);
        }
        omitted += member_integer(user, "namespaces_omitted");
    }
    print_namespaces("Namespaces", rows);
    json_decref(rows);
    if (omitted)
        printf("  and %lld more, which `tensorctl namespaces` lists\n", omitted);
}

static void print_limits(json_t *limits)
{
    json_t *rows = json_array();
    const char *key;
    json_t *limit;
    json_object_foreach (limits, key, limit)
        json_array_append_new(rows, json_pack("{ss sO? sO?}", "key", key, "used",
                                              json_object_get(limit, "used"), "limit",
                                              json_object_get(limit, "limit")));
    print_columns("Limits",
                  COLUMNS({"KEY", "key", cell_plain}, {"USED", "used", cell_amount},
                          {"LIMIT", "limit", cell_amount}),
                  rows);
    json_decref(rows);
}

static void print_traffic(const char *title, const json_t *counters, const char *unit)
{
    printf("%s: rdma %s%s out, %s%s in; tcp %s%s out, %s%s in; local %s%s\n", title,
           member_size(counters, "rdma_sent_bytes").text, unit,
           member_size(counters, "rdma_received_bytes").text, unit,
           member_size(counters, "tcp_sent_bytes").text, unit,
           member_size(counters, "tcp_received_bytes").text, unit,
           member_size(counters, "local_bytes").text, unit);
}

static void print_transfers(json_t *transfers)
{
    printf("Receives: %lld OK", member_integer(transfers, "OK"));
    for (enum status status = STATUS_CANCELLED; status < STATUS_COUNT; status++)
        if (member_integer(transfers, status_name(status)))
            printf(", %lld %s", member_integer(transfers, status_name(status)),
                   status_name(status));
    putchar('\n');
}

static void print_gpu(const json_t *gpu, const json_t *counters)
{
    if (member_integer(counters, "gpu_direct_sent_bytes") ||
        member_integer(counters, "gpu_direct_received_bytes") ||
        member_integer(counters, "gpu_fetched_bytes"))
        print_line(stdout, "GPU memory (gpu.direct = %s): direct %s out, %s in; staged loans %s",
                   member_text(gpu, "direct"), member_size(counters, "gpu_direct_sent_bytes").text,
                   member_size(counters, "gpu_direct_received_bytes").text,
                   member_size(counters, "gpu_fetched_bytes").text);
    json_t *rows = json_array();
    size_t i;
    json_t *row;
    json_array_foreach (json_object_get(gpu, "staged"), i, row)
        if (member_integer(row, "transfers"))
            json_array_append(rows, row);
    print_columns("GPU memory staged through host memory",
                  COLUMNS({"REASON", "reason", cell_plain}, {"TRANSFERS", "transfers", cell_plain},
                          {"LATEST", "latest", cell_plain}),
                  rows);
    json_decref(rows);
}

static void print_status(const json_t *status)
{
    const json_t *rates = json_object_get(status, "rates");
    print_line(stdout, "%s: tensord %s at %s, transport %s, up %s", member_text(status, "name"),
               member_text(status, "version"), member_text(status, "address"),
               member_text(status, "transport"), member_duration(status, "uptime_s").text);
    print_line(stdout, "Socket: %s", member_text(status, "socket"));
    if (member_is_true(status, "draining"))
        puts("Draining: publishes are refused until `tensorctl drain --cancel`");
    print_transfers(json_object_get(status, "transfers"));
    print_traffic("Moved", json_object_get(status, "counters"), "");
    if (rates) {
        print_traffic("Now", rates, "/s");
        printf("Now: %lld publishes/s, %lld receives/s\n", member_integer(rates, "publishes"),
               member_integer(rates, "receives"));
    }

    const json_t *ports = json_object_get(status, "ports");
    if (json_array_size(ports) == 0)
        puts("RDMA ports: none");
    print_columns("RDMA ports",
                  COLUMNS({"DEVICE", "device", cell_plain}, {"PORT", "port", cell_plain},
                          {"STATE", "state", cell_plain}, {"LINK", "link_layer", cell_plain},
                          {"ADDRESS", "address", cell_plain}, {"GID", "gid_index", cell_plain},
                          {"MTU", "mtu", cell_plain}, {"Gb/s", "gbps", cell_plain},
                          {"USED", "used", cell_use}),
                  ports);
    print_peers(json_object_get(status, "peers"), rates != NULL);
    print_gpu(json_object_get(status, "gpu"), json_object_get(status, "counters"));
    print_columns("Clients",
                  COLUMNS({"PROCESS", "process", cell_process}, {"USER", "user", cell_plain},
                          {"REGIONS", "regions", cell_plain}, {"MEMORY", "memory_bytes", cell_size},
                          {"RECEIVES", "receives", cell_plain}),
                  json_object_get(status, "clients"));
    print_users(json_object_get(status, "users"));
    print_limits(json_object_get(status, "limits"));
}

/* A counter that fell belongs to a daemon or a link that began again. */
static json_t *rate_of(const json_t *now, const json_t *before, const char *key, double seconds)
{
    long long growth = member_integer(now, key) - member_integer(before, key);
    return json_integer((json_int_t)((double)MAX(growth, 0) / seconds + 0.5));
}

static void add_peer_rates(const json_t *peers, const json_t *earlier_peers, double seconds)
{
    json_t *by_address = json_object();
    size_t i;
    json_t *peer;
    json_array_foreach (earlier_peers, i, peer)
        json_object_set(by_address, member_text(peer, "address"), peer);
    json_array_foreach (peers, i, peer) {
        const json_t *earlier = json_object_get(by_address, member_text(peer, "address"));
        json_object_set_new(peer, "sent_bytes_per_s",
                            rate_of(peer, earlier, "sent_bytes", seconds));
        json_object_set_new(peer, "received_bytes_per_s",
                            rate_of(peer, earlier, "received_bytes", seconds));
    }
    json_decref(by_address);
}

static void add_rates(json_t *status, const json_t *earlier, double seconds)
{
    static const char *const keys[] = {"publishes",           "rdma_sent_bytes",
                                       "rdma_received_bytes", "tcp_sent_bytes",
                                       "tcp_received_bytes",  "local_bytes"};
    json_t *rates = json_object();
    for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
        json_object_set_new(rates, keys[i],
                            rate_of(json_object_get(status, "counters"),
                                    json_object_get(earlier, "counters"), keys[i], seconds));
    json_object_set_new(rates, "receives",
                        rate_of(json_object_get(status, "transfers"),
                                json_object_get(earlier, "transfers"), "OK", seconds));
    json_object_set_new(status, "rates", rates);
    add_peer_rates(json_object_get(status, "peers"), json_object_get(earlier, "peers"), seconds);
}

static bool show(const struct session *session, json_t *status, bool is_repeat, struct error *error)
{
    if (flag_is_set(session->call, &json_flag))
        return print_json(json_incref(status), error);
    if (flag_is_set(session->call, &watch_flag) && isatty(STDOUT_FILENO))
        fputs("\033[H\033[2J", stdout);
    else if (is_repeat)
        putchar('\n');
    print_status(status);
    return true;
}

static bool prepare(struct session *session, void *state, struct error *error)
{
    const struct invocation *call = session->call;
    struct watch *watch = state;
    bool is_watching = flag_is_set(call, &watch_flag);
    if (!is_watching && (flag_is_set(call, &interval_flag) || flag_is_set(call, &count_flag)))
        return error_set(error, STATUS_INVALID_ARGUMENT, "--interval and --count need --watch");
    *watch = (struct watch){.interval = SECOND, .count = is_watching ? INT64_MAX : 1};
    return flag_duration(call, &interval_flag, &watch->interval, error) &&
           flag_integer(call, &count_flag, 1, INT64_MAX, &watch->count, error);
}

static bool report(struct session *session, void *state, struct error *error)
{
    const struct watch *watch = state;
    json_t *earlier = NULL;
    int64_t earlier_time = 0;
    bool is_fine = true;
    for (int64_t i = 0; is_fine && i < watch->count && fflush(stdout) == 0; i++) {
        if (earlier)
            nanosleep(&(struct timespec){watch->interval / SECOND, watch->interval % SECOND}, NULL);
        json_t *status = session_query(session, "status", NULL, NULL, error);
        int64_t now = monotonic_now();
        if (status && earlier)
            add_rates(status, earlier, (double)(now - earlier_time) / SECOND);
        is_fine = status && show(session, status, earlier != NULL, error);
        json_decref(earlier);
        earlier = status;
        earlier_time = now;
    }
    json_decref(earlier);
    return is_fine;
}

static enum exit_code run(const struct invocation *call, struct error *error)
{
    return session_run(call, prepare, report, &(struct watch){0}, error);
}

const struct command status_command = {
    .name = "status",
    .arguments = "",
    .summary = "Show the daemon's ports, peers, clients, users and limits",
    .flags = FLAGS(&watch_flag, &interval_flag, &count_flag, &json_flag),
    .run = run,
};
