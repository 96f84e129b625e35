/* The survey, as `status` and `doctor` show it. */
#include "common/checks.h"
#include "common/json.h"
#include "common/text.h"
#include "daemon/transport/verbs/rdma.h"
#include "daemon/transport/verbs/survey.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct endpoint_text best_address(const struct rail *rail)
{
    return endpoint_text((struct endpoint){rail, &rail->addresses[0]});
}

static bool is_roce(const struct port_facts *port)
{
    return port->attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static json_t *port_json(const struct port_facts *port, const struct port_choice *choice)
{
    const struct rail *rail = &choice->rail;
    bool used = choice->problem == PORT_FINE;
    const char *link_layer = is_roce(port) ? "ethernet" : "infiniband";
    return json_pack("{so si ss ss so so si sf sb so}", "device", json_of_string(port->device),
                     "port", port->number, "state", port_state_name(port->attributes.state),
                     "link_layer", port->number ? link_layer : "unknown", "address",
                     rail->address_count ? json_string(best_address(rail).text) : json_null(),
                     "gid_index",
                     rail->address_count ? json_integer(rail->addresses[0].index) : json_null(),
                     "mtu", (int)rail->mtu, "gbps", rail->gbps, "used", used, "reason",
                     json_of_string(used ? NULL : choice->reason));
}

json_t *rdma_ports(struct rdma *rdma)
{
    const struct survey *survey = rdma_survey(rdma);
    json_t *ports = json_array();
    for (size_t i = 0; i < survey->port_count; i++)
        json_array_append_new(ports, port_json(&survey->ports[i], &survey->choices[i]));
    return ports;
}

static void check_device(json_t *checks, const struct port_facts *port)
{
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
    if (is_roce(port))
        return "check the cable, and bring the port's network interface up (`rdma link` names it)";
    if (port->attributes.state == IBV_PORT_DOWN)
        return "check the cable and the switch port (`ibstat` shows the physical state)";
    return "start a subnet manager, such as opensm, on the fabric";
}

static void check_port(json_t *checks, const struct port_facts *port,
                       const struct port_choice *choice)
{
    const struct rail *rail = &choice->rail;
    check_device(checks, port);
    if (port->fault)
        return;
    checks_add(checks, "port", remedy_for_state(port), "%s port %u is %s, %g Gb/s, MTU %u",
               port->device, port->number, port_state_name(port->attributes.state), rail->gbps,
               rail->mtu);
    if (choice->problem == PORT_NO_ADDRESS)
        checks_add(checks, "address",
                   is_roce(port) ? "give the port's network interface an IP address, and leave "
                                   "rdma.gid_index and rdma.pkey_index unset"
                                 : "check the subnet manager, rdma.gid_index and rdma.pkey_index",
                   "%s: %s", port->device, choice->reason);
    else if (choice->problem == PORT_FINE)
        checks_add(checks, "address", NULL, "%s port %u has %s, GID index %u", port->device,
                   port->number, best_address(rail).text, rail->addresses[0].index);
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
            check_port(checks, &survey->ports[i], choice);
    }
}

/* CAP_IPC_LOCK lifts the limit. */
static bool may_lock_freely(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {{0}};
    return syscall(SYS_capget, &header, sets) == 0 &&
           (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

static void check_locked_memory(const struct survey *survey, uint64_t memory, json_t *checks)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY ||
        may_lock_freely()) {
        checks_add(checks, "locked memory", NULL, "unlimited");
        return;
    }
    /* Each device counts a region again. */
    bool enough = limit.rlim_cur / MAX(survey->used_count, 1) >= memory;
    checks_add(checks, "locked memory", enough ? NULL : LOCKED_MEMORY_REMEDY,
               "the locked-memory limit is %s, and each rail may register %s (limits.memory)",
               text_of_size(limit.rlim_cur).text, text_of_size(memory).text);
}

bool rdma_is_expected(struct rdma *rdma)
{
    const struct survey *survey = rdma_survey(rdma);
    const struct settings *settings = rdma_context(rdma)->settings;
    bool lacks_support = survey->list_errno == ENOSYS || survey->list_errno == ELIBACC;
    return survey->kernel_has_adapters || (survey->list_errno && !lacks_support) ||
           settings->transport == TRANSPORT_RDMA || settings->rdma.device.count;
}

void rdma_diagnose(struct rdma *rdma, json_t *checks)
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
    check_locked_memory(survey, settings->limits.memory, checks);
}
