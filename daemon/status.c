/* The answer to `tensorctl status`. */
#include "common/json.h"
#include "daemon/local/local.h"
#include "daemon/parts.h"
#include "daemon/peer/peers.h"
#include "daemon/report/staged_notes.h"

#include <inttypes.h>

static json_t *describe_counters(const struct counters *counters)
{
    json_t *object = json_object();
#define X(name, help) json_object_set_new(object, #name, json_integer((json_int_t)counters->name));
    GROWING_LIST(X)
    GAUGE_LIST(X)
#undef X
    return object;
}

static json_t *describe_transfers(const struct counters *counters)
{
    json_t *object = json_object();
    for (int status = 0; status < STATUS_COUNT; status++)
        json_object_set_new(object, status_name(status),
                            json_integer((json_int_t)counters->transfers[status]));
    return object;
}

static json_t *describe_limits(const struct daemon *daemon)
{
    const struct counters *used = &daemon->context.counters;
    const struct limit_settings *limits = &daemon->settings->limits;
    const struct {
        const char *key;
        uint64_t used;
        uint64_t limit;
    } rows[] = {
        {"memory", used->memory_bytes, limits->memory},
        {"memory_per_user", accounts_total(daemon->rv).most_memory_bytes, limits->memory_per_user},
        {"gpu_memory", used->gpu_memory_bytes, limits->gpu_memory},
        {"regions", used->regions, limits->regions},
        {"descriptors", local_most_descriptors(daemon->local), limits->descriptors},
        {"tensors", used->tensors, limits->tensors},
        {"parked_requests", used->parked_requests, limits->parked_requests},
        {"receives", used->receives, limits->receives},
        {"clients", used->clients, limits->clients},
        {"arriving", used->arriving_bytes, limits->arriving},
        {"debug_tables", used->debug_table_bytes, limits->debug_tables},
        {"bookkeeping", used->bookkeeping_bytes, limits->bookkeeping},
    };
    json_t *object = json_object();
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++)
        json_object_set_new(object, rows[i].key,
                            json_pack("{sI sI}", "used", (json_int_t)rows[i].used, "limit",
                                      (json_int_t)rows[i].limit));
    return object;
}

json_t *daemon_status(struct daemon *daemon)
{
    static const char *const transports[] = {
        [TRANSPORT_AUTO] = "auto", [TRANSPORT_RDMA] = "rdma", [TRANSPORT_TCP] = "tcp"};
    const struct settings *settings = daemon->settings;
    const struct counters *counters = &daemon->context.counters;
    json_t *status = json_pack(
        "{so ss so so so sf ss sb sf so so so}", "name", json_of_string(settings->name), "version",
        TENSORD_VERSION, "boot", json_sprintf("%016" PRIx64, daemon->context.boot), "address",
        json_of_string(peers_address(daemon->peers)), "socket", json_of_string(settings->socket),
        "uptime_s", (double)(monotonic_now() - daemon->start_time) / SECOND, "transport",
        transports[settings->transport], "draining", counters->draining != 0, "longest_turn_s",
        (double)counters->longest_turn / SECOND, "limits", describe_limits(daemon), "counters",
        describe_counters(counters), "transfers", describe_transfers(counters));
    json_object_set_new(status, "gpu", staged_describe(&daemon->context));
    if (status)
        peers_describe(daemon->peers, status);
    return status;
}
