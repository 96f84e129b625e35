/* Labels come from statuses, peers and ports, all of them bounded; never from tensors or users. */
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
    {"link_fallback", "Whether it is up over TCP because RDMA could not be used.", fell_back},
};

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
    for (size_t i = 0; i < ARRAY_SIZE(link_gauges); i++) {
        describe(stream, link_gauges[i].name, "gauge", link_gauges[i].help);
        const char *id;
        json_t *peer;
        json_object_foreach (distinct, id, peer) {
            fprintf(stream, PREFIX "%s{", link_gauges[i].name);
            print_label(stream, "peer", text_at(peer, "name"));
            print_label(stream, ",address", text_at(peer, "address"));
            fprintf(stream, "} %d\n", link_gauges[i].holds(peer));
        }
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
        fprintf(stream, ",port=\"%lld\"} %d\n", json_integer_value(json_object_get(port, "port")),
                strcasecmp(text_at(port, "state"), "active") == 0);
    }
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
    print_plain(stream, "memory_limit_bytes", "gauge", "The value of limits.memory.",
                context->settings->limits.memory);
    print_receives(stream, &context->counters);
    print_links(stream, json_object_get(status, "peers"));
    print_ports(stream, json_object_get(status, "ports"));
}
