#include "tests/unit/client/hosts.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

struct host hosts[HOSTS];
const char *peers[HOSTS];

void host_start(struct host *host)
{
    char setting[400] = "timeouts.lease=200ms";
    if (*host->address)
        snprintf(setting, sizeof(setting), "daemon.listen=%s", host->address);
    host_start_with(host, setting);
}

void host_start_with(struct host *host, const char *setting)
{
    daemon_start(&host->daemon, setting);
    tensord_close(host->client);
    host->client = daemon_connect(&host->daemon);
    struct tensord_daemon_info info;
    tensord_daemon_info(host->client, &info);
    peers[host - hosts] = memcpy(host->address, info.address, sizeof(host->address));
}

void host_kill(struct host *host)
{
    daemon_end(&host->daemon, SIGKILL);
}

void host_upgrade(struct host *host)
{
    int64_t before = host_counter(host, "upgrades");
    assert_ok(
        tensord_query(host->client, TENSORD_OPTIONS(query, .topic = "upgrade"), NULL, &failure));
    ck_assert_int_eq(host_counter(host, "upgrades"), before + 1);
}

static void start_hosts(void)
{
    for (size_t i = 0; i < HOSTS; i++)
        host_start(&hosts[i]);
}

void end_hosts(void)
{
    for (struct host *host = hosts; host < hosts + HOSTS; host++) {
        tensord_close(host->client);
        daemon_remove(&host->daemon);
        *host = (struct host){0};
    }
}

void use_hosts(TCase *tests)
{
    tcase_add_checked_fixture(tests, start_hosts, end_hosts);
}

json_t *host_status(struct host *host)
{
    tensord_op *op;
    assert_ok(
        tensord_query(host->client, TENSORD_OPTIONS(query, .topic = "status"), &op, &failure));
    json_t *status = json_loads(tensord_op_result(op)->json, 0, NULL);
    tensord_op_free(op);
    return status;
}

int64_t host_counter(struct host *host, const char *name)
{
    json_t *status = host_status(host);
    const json_t *counter = json_object_get(json_object_get(status, "counters"), name);
    ck_assert_msg(counter, "there is no counter %s", name);
    int64_t value = json_integer_value(counter);
    json_decref(status);
    return value;
}

void assert_no_reports(struct host *host)
{
    tensord_op *op;
    assert_ok(
        tensord_query(host->client, TENSORD_OPTIONS(query, .topic = "failures"), &op, &failure));
    const char *json = tensord_op_result(op)->json;
    ck_assert_msg(!strstr(json, "message"), "%.1500s", json);
    tensord_op_free(op);
}

void publish_rank_with(struct host *host, const struct rank_options *options)
{
    const uint64_t shape[] = {options->ranks, ROW_LENGTH};
    const uint64_t dims[] = {options->is_replica ? options->ranks : 1, ROW_LENGTH};
    const uint64_t offset[] = {options->is_replica ? 0 : options->rank, 0};
    uint32_t *data = malloc(dims[0] * ROW_LENGTH * sizeof(*data));
    for (size_t i = 0; i < dims[0] * ROW_LENGTH; i++)
        data[i] = options->value;
    assert_ok(tensord_publish(
        host->client,
        TENSORD_OPTIONS(publish, .flags = TENSORD_GROUP | (options->readers ? 0 : TENSORD_KEEP),
                        .name = "x", .step = options->step, .readers = options->readers,
                        .keep_last = options->keep_last,
                        .items = &(struct tensord_item){"w", TENSORD_UINT32, 2, dims, .data = data},
                        .item_count = 1, .shards = &(struct tensord_shard){shape, offset},
                        .shard_rank = options->rank, .shard_ranks = options->ranks,
                        .run = options->run ? options->run : "a"),
        NULL, &failure));
    free(data);
}

bool has_only(const tensord_op *op, uint32_t value)
{
    const struct tensord_tensor *part = tensord_op_part(op, 0);
    const uint32_t *data = part->data;
    size_t count = part->bytes / sizeof(*data);
    while (count && data[count - 1] == value)
        count--;
    return part->bytes && !count;
}
