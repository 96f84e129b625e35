/* The survey, as `status` and `doctor` show it. */
#include "common/json.h"
#include "common/text.h"
#include "daemon/transport/verbs/rdma.h"
#include "daemon/transport/verbs/survey.h"

#include <linux/capability.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct address_text best_address(const struct rail *rail)
{
    return endpoint_text((struct endpoint){rail, &rail->addresses[0]});
}

static bool is_roce(const struct port_facts *port)
{
    return port->attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
}

static json_t *port_json(const struct port_facts *port, const struct port_verdict *verdict)
{
    const struct rail *rail = &verdict->rail;
    bool used = verdict->problem == PORT_FINE;
    const char *link_layer = is_roce(port) ? "ethernet" : "infiniband";
    return json_pack("{so si ss ss so so si sf sb so}", "device", json_of_string(port->device),
                     "port", port->number, "state", port_state_name(port->attributes.state),
                     "link_layer", port->number ? link_layer : "unknown", "address",
                     rail->address_count ? json_string(best_address(rail).text) : json_null(),
                     "gid_index",
                     rail->address_count ? json_integer(rail->addresses[0].index) : json_null(),
                     "mtu", (int)rail->mtu, "gbps", rail->gbps, "used", used, "reason",
                     json_of_string(used ? NULL : verdict->reason));
}

json_t *rdma_ports(struct rdma *rdma)
{
    survey_refresh(rdma);
    json_t *ports = json_array();
    for (size_t i = 0; i < rdma->port_count; i++)
        json_array_append_new(ports, port_json(&rdma->ports[i], &rdma->verdicts[i]));
    return ports;
}

/* A check passes if it has no remedy. */
PRINTF_LIKE(4)
static void add_check(json_t *checks, const char *name, const char *remedy, const char *format, ...)
{
    char detail[ERROR_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof(detail), format, arguments);
    va_end(arguments);
    json_array_append_new(checks,
                          json_pack("{ss sb so so}", "check", name, "ok", !remedy, "detail",
                                    json_of_string(detail), "remedy", json_of_string(remedy)));
}

static void check_device(json_t *checks, const struct port_facts *port)
{
    bool denied = port->fault && port->fault->status == STATUS_PERMISSION_DENIED;
    if (port->fault && !denied) {
        add_check(checks, "device", "mend that, or name another device in rdma.device", "%s: %s",
                  port->device, port->fault->message);
        return;
    }
    add_check(checks, "device", NULL, "%s", port->device);
    if (denied)
        add_check(checks, "permissions",
                  "let the daemon's user read and write /dev/infiniband/uverbs*; in a container or "
                  "a sandbox, pass those devices in",
                  "%s: %s", port->device, port->fault->message);
    else
        add_check(checks, "permissions", NULL, "%s is open", port->device);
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
                       const struct port_verdict *verdict)
{
    const struct rail *rail = &verdict->rail;
    check_device(checks, port);
    if (port->fault)
        return;
    add_check(checks, "port", remedy_for_state(port), "%s port %u is %s, %g Gb/s, MTU %u",
              port->device, port->number, port_state_name(port->attributes.state), rail->gbps,
              rail->mtu);
    if (verdict->problem == PORT_NO_ADDRESS)
        add_check(checks, "address",
                  is_roce(port) ? "give the port's network interface an IP address, and leave "
                                  "rdma.gid_index and rdma.pkey_index unset"
                                : "check the subnet manager, rdma.gid_index and rdma.pkey_index",
                  "%s: %s", port->device, verdict->reason);
    else if (verdict->problem == PORT_FINE)
        add_check(checks, "address", NULL, "%s port %u has %s, GID index %u", port->device,
                  port->number, best_address(rail).text, rail->addresses[0].index);
}

static bool has_port(const struct rdma *rdma, const char *item, bool used_only)
{
    for (size_t i = 0; i < rdma->port_count; i++)
        if (rdma->verdicts[i].wanted && (!item || rail_item_names(item, rdma->ports[i].device)) &&
            (!used_only || rdma->verdicts[i].problem == PORT_FINE))
            return true;
    return false;
}

/* The port that is used for an item of the device list, or else all that might have been. */
static void check_item(const struct rdma *rdma, const char *item, json_t *checks)
{
    if (!has_port(rdma, item, false)) {
        add_check(checks, "device",
                  "set rdma.device and rdma.port to a port that `rdma link` lists",
                  "%s: no such device or port", item ? item : "rdma.port");
        return;
    }
    bool served = has_port(rdma, item, true);
    for (size_t i = 0; i < rdma->port_count; i++) {
        const struct port_verdict *verdict = &rdma->verdicts[i];
        if (verdict->wanted && (!item || rail_item_names(item, rdma->ports[i].device)) &&
            (!served || verdict->problem == PORT_FINE))
            check_port(checks, &rdma->ports[i], verdict);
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

static void check_locked_memory(const struct rdma *rdma, json_t *checks)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY ||
        may_lock_freely()) {
        add_check(checks, "locked memory", NULL, "unlimited");
        return;
    }
    /* Each device counts a region again. */
    uint64_t memory = rdma->context->settings->limits.memory;
    bool enough = limit.rlim_cur / MAX(rdma->used_count, 1) >= memory;
    add_check(checks, "locked memory", enough ? NULL : LOCKED_MEMORY_REMEDY,
              "the locked-memory limit is %s, and each rail may register %s (limits.memory)",
              text_of_size(limit.rlim_cur).text, text_of_size(memory).text);
}

void rdma_diagnose(struct rdma *rdma, json_t *checks)
{
    rdma->fresh_until = 0;
    survey_refresh(rdma);
    if (!rdma->port_count) {
        add_check(checks, "device",
                  "load the adapter's driver and ib_uverbs, and install ibverbs-providers; on a "
                  "host without RDMA, set daemon.transport = tcp",
                  "%s", survey_why_empty(rdma));
        return;
    }
    const struct string_list *items = &rdma->context->settings->rdma.device;
    for (size_t i = 0; i < MAX(items->count, 1); i++)
        check_item(rdma, items->count ? items->items[i] : NULL, checks);
    check_locked_memory(rdma, checks);
}
