/* Labels come from statuses, limits, peers and ports, all of them bounded; never from tensors or
 * users. */
#include "daemon/report/metrics.h"

#include <inttypes.h>

#define PREFIX "tensord_"

static void describe(FILE *stream, const char *name, const char *type, const char *help)
{
    fprintf(stream, "# HELP " PREFIX "%s %s\n# TYPE " PREFIX "%s %s\n", name, help, name, type);
}

static void print_plain(FILE *stream, const char *name, const char *type, const char *help,
                        uint64_t value)
{
    describe(stream, name, type, help);
    fprintf(stream, PREFIX "%s %" PRIu64 "\n", name, value);
}

static const char *text_at(const json_t *object, const char *field)
{
    const char *text = json_string_value(json_object_get(object, field));
    return text ? text : "";
}

static json_int_t integer_at(const json_t *object, const char *field)
{
    return json_integer_value(json_object_get(object, field));
}

static void print_label(FILE *stream, const char *name, const char *value)
{
    fprintf(stream, "%s=\"", name);
    for (; *value; value++) {
        if (*value == '\\' || *value == '"' || *value == '\n')
            fputc('\\', stream);
        fputc(*value == '\n' ? 'n' : (uint8_t)*value < ' ' ? '?' : *value, stream);
    }
    fputc('"', stream);
}

static void print_receives(FILE *stream, const struct counters *counters)
{
    describe(stream, "transfers_total", "counter", "Receives that ended, by status.");
    for (enum status status = STATUS_OK; status < STATUS_COUNT; status++)
        fprintf(stream, PREFIX "transfers_total{status=\"%s\"} %" PRIu64 "\n", status_name(status),
                counters->transfers[status]);

    describe(stream, "receive_duration_seconds", "histogram",
             "Time from request to data of successful receives, with any wait for the publish.");
    uint64_t count = 0;
    for (int i = 0; i < LATENCY_BUCKETS; i++) {
        char bound[32] = "+Inf";
        if (i < LATENCY_BUCKETS - 1)
            snprintf(bound, sizeof(bound), "%.9g", (double)(LATENCY_FIRST_BOUND << 2 * i) / SECOND);
        count += counters->latency[i];
        fprintf(stream, PREFIX "receive_duration_seconds_bucket{le=\"%s\"} %" PRIu64 "\n", bound,
                count);
    }
    fprintf(stream, PREFIX "receive_duration_seconds_sum %.9f\n",
            (double)counters->latency_sum / SECOND);
    fprintf(stream, PREFIX "receive_duration_seconds_count %" PRIu64 "\n", count);
}

static void print_staged(FILE *stream, const struct counters *counters)
{
    describe(stream, "gpu_staged_total", "counter",
             "Transfers of GPU memory that were staged through host memory, by reason.");
#define X(name, text)                                                             \
    fprintf(stream, PREFIX "gpu_staged_total{reason=\"" text "\"} %" PRIu64 "\n", \
            counters->staged[STAGED_##name]);
    STAGED_REASON_LIST(X)
#undef X
}

static bool is_up(const json_t *peer)
{
    return strcmp(text_at(peer, "state"), "up") == 0;
}

static bool is_down(const json_t *peer)
{
    return strcmp(text_at(peer, "state"), "down") == 0;
}

static bool uses_rdma(const json_t *peer)
{
    return is_up(peer) && strcmp(text_at(peer, "transport"), "rdma") == 0;
}

static bool fell_back(const json_t *peer)
{
    return is_up(peer) && *text_at(peer, "fallback_reason");
}

static const struct {
    const char *name, *help;
    bool (*holds)(const json_t *peer);
} link_gauges[] = {
    {"link_up", "Whether the link to a peer is up.", is_up},
    {"link_down", "Whether it has failed, which an idle link has not.", is_down},
    {"link_rdma", "Whether it is up over RDMA.", uses_rdma},
    {"link_fallback",
     "Whether its tensors, or some of them, go by TCP because RDMA could not be used.", fell_back},
};

static const struct {
    const char *name, *help, *field;
} peer_counters[] = {
    {"peer_sent_bytes_total", "Content bytes sent to a peer.", "sent_bytes"},
    {"peer_received_bytes_total", "Content bytes received from a peer.", "received_bytes"},
};

static void print_for_peer(FILE *stream, const char *name, const json_t *peer, json_int_t value)
{
    fprintf(stream, PREFIX "%s{", name);
    print_label(stream, "peer", text_at(peer, "name"));
    print_label(stream, ",address", text_at(peer, "address"));
    fprintf(stream, "} %lld\n", value);
}

/* Prometheus drops a series that repeats, as two that describe one peer would. */
static json_t *distinct_peers(const json_t *peers)
{
    json_t *distinct = json_object();
    size_t i;
    json_t *peer;
    json_array_foreach (peers, i, peer) {
        char id[1024];
        snprintf(id, sizeof(id), "%s %s", text_at(peer, "address"), text_at(peer, "name"));
        if (is_up(peer) || !json_object_get(distinct, id))
            json_object_set_nocheck(distinct, id, peer);
    }
    return distinct;
}

static void print_links(FILE *stream, const json_t *peers)
{
    json_t *distinct = distinct_peers(peers);
    const char *id;
    json_t *peer;
    for (size_t i = 0; i < ARRAY_SIZE(link_gauges); i++) {
        describe(stream, link_gauges[i].name, "gauge", link_gauges[i].help);
        json_object_foreach (distinct, id, peer)
            print_for_peer(stream, link_gauges[i].name, peer, link_gauges[i].holds(peer));
    }
    for (size_t i = 0; i < ARRAY_SIZE(peer_counters); i++) {
        describe(stream, peer_counters[i].name, "counter", peer_counters[i].help);
        json_object_foreach (distinct, id, peer)
            print_for_peer(stream, peer_counters[i].name, peer,
                           integer_at(peer, peer_counters[i].field));
    }
    json_decref(distinct);
}

static void print_ports(FILE *stream, const json_t *ports)
{
    describe(stream, "port_active", "gauge", "Whether an RDMA port is active.");
    size_t i;
    json_t *port;
    json_array_foreach (ports, i, port) {
        fputs(PREFIX "port_active{", stream);
        print_label(stream, "device", text_at(port, "device"));
        fprintf(stream, ",port=\"%lld\"} %d\n", integer_at(port, "port"),
                strcasecmp(text_at(port, "state"), "active") == 0);
    }
}

static void print_limits(FILE *stream, json_t *limits)
{
    static const struct {
        const char *name, *help, *field;
    } gauges[] = {
        {"limit", "The value of a key of [limits].", "limit"},
        {"limit_used", "How much of it is used; for a user's limit, by the fullest user.", "used"},
    };
    for (size_t i = 0; i < ARRAY_SIZE(gauges); i++) {
        describe(stream, gauges[i].name, "gauge", gauges[i].help);
        const char *key;
        json_t *row;
        json_object_foreach (limits, key, row)
            fprintf(stream, PREFIX "%s{key=\"%s\"} %lld\n", gauges[i].name, key,
                    integer_at(row, gauges[i].field));
    }
}

static void print_settings(FILE *stream, const struct context *context, const json_t *status)
{
    describe(stream, "key_info", "gauge", "The identity of the key that dials, as a label.");
    fprintf(stream, PREFIX "key_info{key=\"%s\"} 1\n", text_at(status, "key"));
    print_plain(stream, "keys", "gauge", "Cluster keys that are accepted.",
                (uint64_t)integer_at(status, "key_count"));
    print_plain(stream, "last_reload_failed", "gauge", "Whether the latest reload failed.",
                context->counters.last_reload_failed);
    print_plain(stream, "settings_awaiting_restart", "gauge",
                "Changed settings that only a restart applies.",
                context->settings->awaiting_restart.count);
    print_plain(stream, "settings_ignored", "gauge", "Settings and drop-ins that have no effect.",
                context->settings->ignored.count);
    print_plain(stream, "memory_limit_bytes", "gauge", "The value of limits.memory.",
                context->settings->limits.memory);
}

static void print_times(FILE *stream, const struct counters *counters, const json_t *status)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double start = (double)now.tv_sec + (double)now.tv_nsec / SECOND -
                   json_number_value(json_object_get(status, "uptime_s"));
    /* Whole seconds, so that it is the same in every scrape. */
    print_plain(stream, "start_time_seconds", "gauge", "When the daemon started, as Unix time.",
                (uint64_t)start);
    describe(stream, "longest_turn_seconds", "gauge",
             "The most CPU time that one turn of the event loop has taken.");
    fprintf(stream, PREFIX "longest_turn_seconds %.6f\n", (double)counters->longest_turn / SECOND);
}

void metrics_print(FILE *stream, const struct context *context, const json_t *status)
{
    describe(stream, "build_info", "gauge", "The daemon's version, as a label.");
    fputs(PREFIX "build_info{version=\"" TENSORD_VERSION "\"} 1\n", stream);
#define X(name, help) print_plain(stream, #name "_total", "counter", help, context->counters.name);
    COUNTER_LIST(X)
#undef X
#define X(name, help) print_plain(stream, #name, "gauge", help, context->counters.name);
    GAUGE_LIST(X)
#undef X
#define X(name, help)                                          \
    describe(stream, #name "_seconds_total", "counter", help); \
    fprintf(stream, PREFIX #name "_seconds_total %.6f\n",      \
            (double)context->counters.name##_microseconds / 1e6);
    DURATION_LIST(X)
#undef X
    print_times(stream, &context->counters, status);
    print_settings(stream, context, status);
    print_limits(stream, json_object_get(status, "limits"));
    print_receives(stream, &context->counters);
    print_staged(stream, &context->counters);
    print_links(stream, json_object_get(status, "peers"));
    print_ports(stream, json_object_get(status, "ports"));
}
