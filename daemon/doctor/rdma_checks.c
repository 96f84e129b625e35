#include "daemon/doctor/rdma_checks.h"

#include "common/checks.h"
#include "common/json.h"
#include "common/text.h"
#include "daemon/transport/verbs/rdma_channel.h"

#include <inttypes.h>

static void check_device(json_t *checks, const struct port_facts *port,
                         const struct refusal *refusal)
{
    if (refusal) {
        checks_add(checks, "device", refusal->remedy, "%s: %s", port->device, refusal->why);
        return;
    }
    bool denied = port->fault && port->fault->status == STATUS_PERMISSION_DENIED;
    if (port->fault && !denied) {
        checks_add(checks, "device", "mend that, or name another device in rdma.device", "%s: %s",
                   port->device, port->fault->message);
        return;
    }
    checks_add(checks, "device", NULL, "%s", port->device);
    if (denied)
        checks_add(
            checks, "permissions",
            "let the daemon's user read and write /dev/infiniband/uverbs*; in a container or "
            "a sandbox, pass those devices in",
            "%s: %s", port->device, port->fault->message);
    else
        checks_add(checks, "permissions", NULL, "%s is open", port->device);
}

static const char *remedy_for_state(const struct port_facts *port)
{
    if (port->attributes.state == IBV_PORT_ACTIVE)
        return NULL;
    if (port_is_ethernet(port))
        return "check the cable, and bring the port's network interface up (`rdma link` names it)";
    if (port->attributes.state == IBV_PORT_DOWN)
        return "check the cable and the switch port (`ibstat` shows the physical state)";
    return "start a subnet manager, such as opensm, on the fabric";
}

static void check_resends(json_t *checks, const struct port_facts *port,
                          const struct port_resends *resends)
{
    char text[400] = "";
    json_t *counters = json_object();
    for (size_t i = 0; i < resends->count; i++) {
        size_t length = strlen(text);
        snprintf(text + length, sizeof(text) - length, "%s%s %" PRIu64, i ? ", " : "",
                 resends->counters[i].name, resends->counters[i].value);
        json_object_set_new(counters, resends->counters[i].name,
                            json_integer((json_int_t)resends->counters[i].value));
    }
    checks_add(checks, "resends", NULL, "%s port %u has counted %s", port->device, port->number,
               text);
    json_t *check = json_array_get(checks, json_array_size(checks) - 1);
    json_object_set_new(check, "device", json_of_string(port->device));
    json_object_set_new(check, "port", json_integer(port->number));
    json_object_set_new(check, "counters", counters);
}

static void check_port(json_t *checks, const struct survey *survey, size_t position)
{
    const struct port_facts *port = &survey->ports[position];
    const struct port_choice *choice = &survey->choices[position];
    const struct rail *rail = &choice->rail;
    check_device(checks, port, survey_adapter(survey, port->device)->refusal);
    if (port->fault)
        return;
    checks_add(checks, "port", remedy_for_state(port), "%s port %u is %s, %g Gb/s, MTU %u",
               port->device, port->number, port_state_name(port->attributes.state), rail->gbps,
               rail->mtu);
    if (choice->problem == PORT_NO_ADDRESS)
        checks_add(checks, "address",
                   port_is_ethernet(port)
                       ? "give the port's network interface an IP address, and leave "
                         "rdma.gid_index and rdma.pkey_index unset"
                       : "check the subnet manager, rdma.gid_index and rdma.pkey_index",
                   "%s: %s", port->device, choice->reason);
    else if (choice->problem == PORT_FINE)
        checks_add(checks, "address", NULL, "%s port %u has %s, GID index %u", port->device,
                   port->number, rail_best_address(rail).text, rail->addresses[0].index);
    if (survey->resends && survey->resends[position].count)
        check_resends(checks, port, &survey->resends[position]);
}

/* Only the site knows which class is lossless, so this informs and never fails. */
static void check_traffic_class(const struct survey *survey, int64_t traffic_class, json_t *checks)
{
    bool has_roce = false;
    for (size_t i = 0; i < survey->used_count; i++)
        has_roce |= port_is_ethernet(&survey->ports[survey->used[i]]);
    if (has_roce && !traffic_class)
        checks_add(checks, "traffic class", NULL,
                   "0, which most RoCE fabrics drop under load; if resends grow, set "
                   "rdma.traffic_class to the lossless class (often 106)");
}

static void check_huge_pages(const struct survey *survey, json_t *checks)
{
    if (survey->touched_bytes)
        checks_add(checks, "huge pages", NULL,
                   "%" PRIu64 "%% of the %s of shared memory that the daemon has touched",
                   100 * survey->huge_bytes / survey->touched_bytes,
                   text_of_size(survey->touched_bytes).text);
}

static bool has_port(const struct survey *survey, const char *item, bool used_only)
{
    for (size_t i = 0; i < survey->port_count; i++)
        if (survey->choices[i].wanted &&
            (!item || rail_item_names(item, survey->ports[i].device)) &&
            (!used_only || survey->choices[i].problem == PORT_FINE))
            return true;
    return false;
}

/* The port that is used for an item of the device list, or else all that might have been. */
static void check_item(const struct survey *survey, const char *item, json_t *checks)
{
    if (!has_port(survey, item, false)) {
        checks_add(checks, "device",
                   "set rdma.device and rdma.port to a port that `rdma link` lists",
                   "%s: no such device or port", item ? item : "rdma.port");
        return;
    }
    bool served = has_port(survey, item, true);
    for (size_t i = 0; i < survey->port_count; i++) {
        const struct port_choice *choice = &survey->choices[i];
        if (choice->wanted && (!item || rail_item_names(item, survey->ports[i].device)) &&
            (!served || choice->problem == PORT_FINE))
            check_port(checks, survey, i);
    }
}

static void check_locked_memory(const struct survey *survey, uint64_t memory, json_t *checks)
{
    uint64_t limit = locked_memory_limit();
    if (limit == UINT64_MAX) {
        checks_add(checks, "locked memory", NULL, "unlimited");
        return;
    }
    /* Each device counts a region again. */
    bool enough = limit / MAX(survey->used_count, 1) >= memory;
    checks_add(checks, "locked memory", enough ? NULL : LOCKED_MEMORY_REMEDY,
               "the locked-memory limit is %s, and each rail may register %s (limits.memory)",
               text_of_size(limit).text, text_of_size(memory).text);
}

bool rdma_is_expected(struct rdma *rdma)
{
    const struct survey *survey = rdma_survey(rdma);
    const struct settings *settings = rdma_context(rdma)->settings;
    bool lacks_support = survey->list_errno == ENOSYS || survey->list_errno == ELIBACC;
    return survey->kernel_has_adapters || (survey->list_errno && !lacks_support) ||
           settings->transport == TRANSPORT_RDMA || settings->rdma.device.count;
}

void check_rdma_devices(struct rdma *rdma, json_t *checks)
{
    const struct survey *survey = rdma_survey(rdma);
    const struct settings *settings = rdma_context(rdma)->settings;
    if (settings->transport == TRANSPORT_TCP) {
        checks_add(checks, "transport", NULL, "transport = tcp, so no RDMA device is needed");
        return;
    }
    if (!rdma_is_expected(rdma)) {
        checks_add(checks, "device", NULL, "the kernel knows of no RDMA adapter, so links use TCP");
        return;
    }
    if (!survey->port_count) {
        checks_add(checks, "device",
                   "load the adapter's driver and ib_uverbs, and install ibverbs-providers; on a "
                   "host without RDMA, set daemon.transport = tcp",
                   "%s", survey_why_empty(survey));
        return;
    }
    const struct string_list *items = &settings->rdma.device;
    for (size_t i = 0; i < MAX(items->count, 1); i++)
        check_item(survey, items->count ? items->items[i] : NULL, checks);
    check_traffic_class(survey, settings->rdma.traffic_class, checks);
    check_locked_memory(survey, settings->limits.memory, checks);
    check_huge_pages(survey, checks);
    if (survey->no_locality.status != STATUS_OK && survey->used_count > 1)
        checks_add(checks, "topology", NULL, "rails are used without regard to NUMA nodes: %s",
                   survey->no_locality.message);
}

void check_rdma_paths(struct channel *channel, json_t *checks)
{
    const struct path *path;
    TAILQ_FOREACH (path, &CONTAINER_OF(channel, struct rdma_channel, base)->paths, link) {
        if (!path_carries_bulk(path))
            continue;
        const struct lane *lane = path->lanes[0];
        checks_add(checks, "path", NULL, "%s port %u (%s, MTU %u) to %s (%s, MTU %u), at MTU %u",
                   path->local.device, path->local.port, endpoint_text(lane->local).text,
                   path->local.mtu, path->remote.device, endpoint_text(lane->remote).text,
                   path->remote.mtu, lane->pair.mtu);
    }
}
