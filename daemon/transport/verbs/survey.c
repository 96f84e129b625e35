#include "daemon/transport/verbs/survey.h"

#include "daemon/transport/verbs/library.h"
#include "daemon/transport/verbs/locality.h"

#include <endian.h>
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SOFT_ROCE_VENDOR 0xffffff
#define FULL_MEMBER 0x8000

struct adapter *survey_adapter(const struct survey *survey, const char *name)
{
    for (size_t i = 0; i < survey->adapter_count; i++)
        if (strcmp(survey->adapters[i].name, name) == 0)
            return &survey->adapters[i];
    return NULL;
}

static struct adapter *add_adapter(struct survey *survey, const char *name)
{
    struct adapter *adapters =
        reallocarray(survey->adapters, survey->adapter_count + 1, sizeof(*adapters));
    if (!adapters)
        return NULL;
    survey->adapters = adapters;
    struct adapter *adapter = &adapters[survey->adapter_count++];
    *adapter = (struct adapter){0};
    snprintf(adapter->name, sizeof(adapter->name), "%s", name);
    return adapter;
}

bool survey_prepare(struct survey *survey, const struct survey *last)
{
    for (size_t i = 0; i < last->adapter_count; i++) {
        const struct adapter *known = &last->adapters[i];
        if (!known->device)
            continue;
        struct adapter *adapter = add_adapter(survey, known->name);
        if (!adapter) {
            survey_release(survey);
            return false;
        }
        adapter->device = device_ref(known->device);
        adapter->works = known->works;
        adapter->fault = known->fault;
    }
    survey->no_locality = last->no_locality;
    return true;
}

static void open_adapter(struct adapter *adapter, struct ibv_device *listed,
                         struct context *context)
{
    /* udev may have renamed the device, so its name alone does not tell the driver. */
    char path[PATH_MAX];
    char driver[PATH_MAX] = "";
    snprintf(path, sizeof(path), "%s/device/driver", listed->ibdev_path);
    const char *slash =
        readlink(path, driver, sizeof(driver) - 1) > 0 ? strrchr(driver, '/') : NULL;
    adapter->refusal =
        adapter_refusal(listed->name, slash ? slash + 1 : "", listed->transport_type);
    if (adapter->refusal)
        error_set(&adapter->fault, STATUS_UNAVAILABLE, "%s: %s", adapter->refusal->why,
                  adapter->refusal->remedy);
    else
        adapter->device = device_open(context, listed, &adapter->fault);
}

static void list_adapters(struct survey *survey, struct context *context)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    survey->list_errno = list ? 0 : errno;
    /* A shortage of descriptors or memory says nothing about devices that are open. */
    for (size_t i = 0; i < survey->adapter_count; i++)
        survey->adapters[i].is_listed = !list && survey->list_errno != ENOSYS;
    for (size_t i = 0; list && list[i]; i++) {
        struct adapter *adapter = survey_adapter(survey, list[i]->name);
        if (!adapter && !(adapter = add_adapter(survey, list[i]->name)))
            continue;
        adapter->is_listed = true;
        memcpy(adapter->folder, list[i]->ibdev_path, sizeof(adapter->folder));
        if (!adapter->device)
            open_adapter(adapter, list[i], context);
        if (adapter->device && !adapter->works)
            adapter->works = device_try_queues(adapter->device, &adapter->fault);
    }
    if (list)
        ibv_free_device_list(list);
}

/* For devices that were opened just now, so that the loop does not use them yet. */
static void locate_new_devices(struct survey *survey)
{
    struct locality *locality = NULL;
    bool has_loaded = false;
    for (size_t i = 0; i < survey->adapter_count; i++) {
        struct device *device = survey->adapters[i].device;
        if (!device || device->near_nodes)
            continue;
        if (!has_loaded && (locality = locality_load(&survey->no_locality)))
            survey->no_locality.status = STATUS_OK;
        has_loaded = true;
        uint64_t nodes = locality_nodes_near(locality, device->name);
        device->near_nodes = nodes ? nodes : ALL_NODES;
    }
    locality_free(locality);
}

/* The interface of the best default route, or 0. */
static unsigned default_interface(void)
{
    FILE *file = fopen("/proc/net/route", "re");
    if (!file)
        return 0;
    unsigned index = 0;
    for (char line[256], name[IF_NAMESIZE], mask[9];
         !index && fgets(line, sizeof(line), file);) /* lower metrics come first */
        if (sscanf(line, "%15s %*s %*s %*s %*s %*s %*s %8s", name, mask) == 2 &&
            strcmp(mask, "00000000") == 0)
            index = if_nametoindex(name);
    fclose(file);
    return index;
}

static void find_default_route(struct survey *survey)
{
    unsigned interface = survey->port_count > 1 ? default_interface() : 0;
    for (struct port_facts *port = survey->ports; port < survey->ports + survey->port_count; port++)
        for (size_t i = 0; interface && i < port->gid_count; i++)
            port->has_default_route |=
                port->gids[i].port_num == port->number && port->gids[i].ndev_ifindex == interface;
}

static bool kernel_has_adapters(void)
{
    glob_t found;
    if (glob("/sys/class/infiniband/*", GLOB_NOSORT, NULL, &found) != 0)
        return false;
    globfree(&found);
    return true;
}

static size_t port_count_of(const struct adapter *adapter)
{
    if (!adapter->is_listed)
        return 0;
    return adapter->device ? MAX(adapter->device->limits.phys_port_cnt, 1) : 1;
}

/* Two limited members of a partition cannot talk to each other. */
static uint16_t first_full_partition(struct ibv_context *verbs, const struct port_facts *port)
{
    if (port->attributes.link_layer == IBV_LINK_LAYER_ETHERNET ||
        port->attributes.state != IBV_PORT_ACTIVE)
        return 0;
    __be16 key;
    for (uint16_t i = 0;
         i < port->attributes.pkey_tbl_len && ibv_query_pkey(verbs, port->number, i, &key) == 0;
         i++)
        if (be16toh(key) > FULL_MEMBER)
            return i;
    return 0;
}

static void query_ports(struct adapter *adapter, struct port_facts *ports)
{
    size_t count = port_count_of(adapter);
    size_t gid_room = 1;
    for (size_t i = 0; i < count; i++) {
        ports[i].device = adapter->name;
        if (!adapter->device)
            return;
        ports[i].number = (uint8_t)(i + 1);
        if (ibv_query_port(adapter->device->verbs, ports[i].number, &ports[i].attributes) == 0)
            gid_room += (size_t)ports[i].attributes.gid_tbl_len;
        ports[i].is_software = adapter->device->limits.vendor_id == SOFT_ROCE_VENDOR;
        ports[i].full_partition = first_full_partition(adapter->device->verbs, &ports[i]);
    }
    adapter->gids = count ? calloc(gid_room, sizeof(*adapter->gids)) : NULL;
    ssize_t found =
        adapter->gids ? ibv_query_gid_table(adapter->device->verbs, adapter->gids, gid_room, 0) : 0;
    for (size_t i = 0; i < count; i++) {
        ports[i].gids = adapter->gids;
        ports[i].gid_count = (size_t)MAX(found, 0);
    }
}

/* The number after `label`, on the first line of the file that begins with it. */
static bool read_number(const char *path, const char *label, uint64_t *number)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char line[256];
    bool found = false;
    while (!found && fgets(line, sizeof(line), file))
        found = strncmp(line, label, strlen(label)) == 0;
    fclose(file);
    if (found)
        *number = strtoull(line + strlen(label), NULL, 10);
    return found;
}

static void read_resends(const struct adapter *adapter, uint8_t port, struct port_resends *resends)
{
    static const char *const names[] = {
        "local_ack_timeout_err", "packet_seq_err",    "roce_adp_retrans", /* mlx5 */
        "to_retransmits",        "seq_err_naks_rcvd",                     /* bnxt_re */
        "completer_retry_err",   "rcvd_seq_err",                          /* Soft-RoCE */
    };
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        char path[PATH_MAX];
        uint64_t count;
        snprintf(path, sizeof(path), "%s/ports/%u/hw_counters/%s", adapter->folder, port, names[i]);
        if (!read_number(path, "", &count))
            continue;
        resends->counters[resends->count].name = names[i];
        resends->counters[resends->count++].value = count;
    }
}

static void read_for_doctor(struct survey *survey)
{
    survey->resends = calloc(survey->port_count + 1, sizeof(*survey->resends));
    for (size_t i = 0; survey->resends && i < survey->port_count; i++)
        read_resends(survey_adapter(survey, survey->ports[i].device), survey->ports[i].number,
                     &survey->resends[i]);
    uint64_t touched;
    uint64_t huge;
    if (survey->port_count && read_number("/proc/self/status", "RssShmem:", &touched) &&
        read_number("/proc/self/smaps_rollup", "ShmemPmdMapped:", &huge)) {
        survey->touched_bytes = touched * KIB;
        survey->huge_bytes = MIN(huge, touched) * KIB;
    }
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(((const struct adapter *)a)->name, ((const struct adapter *)b)->name);
}

void survey_take(struct survey *survey, struct context *context)
{
    list_adapters(survey, context);
    locate_new_devices(survey);
    survey->kernel_has_adapters = survey->adapter_count || kernel_has_adapters();
    if (survey->adapter_count)
        qsort(survey->adapters, survey->adapter_count, sizeof(*survey->adapters), by_name);

    size_t count = 0;
    for (size_t i = 0; i < survey->adapter_count; i++)
        count += port_count_of(&survey->adapters[i]);
    survey->ports = calloc(count + 1, sizeof(*survey->ports));
    survey->choices = calloc(count + 1, sizeof(*survey->choices));
    if (!survey->ports || !survey->choices) {
        survey->list_errno = ENOMEM;
        return;
    }
    for (size_t i = 0; i < survey->adapter_count; i++) {
        query_ports(&survey->adapters[i], survey->ports + survey->port_count);
        survey->port_count += port_count_of(&survey->adapters[i]);
    }
    find_default_route(survey);
    if (survey->is_for_doctor)
        read_for_doctor(survey);
}

void survey_choose(struct survey *survey, const struct rdma_settings *settings)
{
    for (size_t i = 0; i < survey->adapter_count; i++) {
        struct adapter *adapter = &survey->adapters[i];
        if (adapter->device && adapter->device->gone) {
            device_unref(adapter->device);
            adapter->device = NULL;
            adapter->works = error_set(&adapter->fault, STATUS_UNAVAILABLE,
                                       "the device was removed or has failed");
        }
    }
    for (size_t i = 0; i < survey->port_count; i++) {
        const struct adapter *adapter = survey_adapter(survey, survey->ports[i].device);
        survey->ports[i].fault = adapter->works ? NULL : &adapter->fault;
    }
    survey->used_count = rails_choose(survey->ports, survey->port_count, settings,
                                      locked_memory_limit(), survey->choices, survey->used);
}

void survey_release(struct survey *survey)
{
    for (size_t i = 0; i < survey->adapter_count; i++) {
        if (survey->adapters[i].device)
            device_unref(survey->adapters[i].device);
        free(survey->adapters[i].gids);
    }
    free(survey->adapters);
    free(survey->ports);
    free(survey->choices);
    free(survey->resends);
    *survey = (struct survey){0};
}

const char *survey_why_empty(const struct survey *survey)
{
    if (survey->list_errno == ELIBACC)
        return verbs_library_problem();
    if (survey->list_errno == ENOSYS)
        return "no RDMA device: the kernel has no RDMA support loaded";
    return survey->list_errno ? "the RDMA devices cannot be listed" : "no RDMA device";
}
