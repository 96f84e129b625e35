#include "daemon/transport/verbs/survey.h"

#include "daemon/report/log.h"
#include "daemon/transport/verbs/pin.h"
#include "daemon/transport/verbs/rdma.h"

#include <errno.h>
#include <event2/event.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/inotify.h>
#include <unistd.h>

/* Many links that come up together share one look at the ports. */
#define SURVEY_LIFE (100 * MILLISECOND)

static void close_device(struct adapter *adapter)
{
    if (!adapter->device)
        return;
    device_abandon(adapter->device);
    pins_release_device(adapter->device);
    device_unref(adapter->device);
    adapter->device = NULL;
    adapter->works = false;
}

static void lose_device(struct rdma *rdma, struct adapter *adapter)
{
    if (adapter->device)
        log_warning("RDMA device %s was removed or has failed", adapter->name);
    close_device(adapter);
    rdma->fresh_until = 0;
}

static void adapter_free(struct rdma *rdma, struct adapter *adapter)
{
    close_device(adapter);
    TAILQ_REMOVE(&rdma->adapters, adapter, link);
    free(adapter->gids);
    free(adapter);
}

struct adapter *survey_adapter(struct rdma *rdma, const char *name)
{
    struct adapter *adapter;
    TAILQ_FOREACH (adapter, &rdma->adapters, link)
        if (strcmp(adapter->name, name) == 0)
            break;
    return adapter;
}

static struct adapter *find_or_add(struct rdma *rdma, const char *name)
{
    struct adapter *adapter = survey_adapter(rdma, name);
    if (adapter || !(adapter = calloc(1, sizeof(*adapter))))
        return adapter;
    snprintf(adapter->name, sizeof(adapter->name), "%s", name);
    struct adapter *later = TAILQ_FIRST(&rdma->adapters);
    while (later && strverscmp(later->name, name) < 0)
        later = TAILQ_NEXT(later, link);
    if (later)
        TAILQ_INSERT_BEFORE(later, adapter, link);
    else
        TAILQ_INSERT_TAIL(&rdma->adapters, adapter, link);
    return adapter;
}

static void on_device_changed(void *owner, struct device *device)
{
    struct rdma *rdma = owner;
    rdma->fresh_until = 0;
    if (device->gone)
        lose_device(rdma, survey_adapter(rdma, device->name));
}

/* Some drivers raise no event when their device is removed, and instead hold up the removal until
 * everyone has closed it. The first sign is that the device's node goes. */
static void on_node_removed(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct rdma *rdma = argument;
    alignas(struct inotify_event) char notices[4096];
    ssize_t size = read(fd, notices, sizeof(notices));
    for (ssize_t at = 0; at < size;) {
        const struct inotify_event *notice = (const struct inotify_event *)(notices + at);
        struct adapter *adapter;
        TAILQ_FOREACH (adapter, &rdma->adapters, link)
            if (notice->len && adapter->device && strcmp(adapter->device->node, notice->name) == 0)
                lose_device(rdma, adapter);
        at += (ssize_t)(sizeof(*notice) + notice->len);
    }
}

/* Without it, a removal is still seen at the next survey. */
static void watch_nodes(struct rdma *rdma)
{
    if (!rdma->node_watch) {
        int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
        if (fd < 0)
            return;
        rdma->node_watch =
            event_new(rdma->context->base, fd, EV_READ | EV_PERSIST, on_node_removed, rdma);
        if (!rdma->node_watch) {
            close(fd);
            return;
        }
        event_add(rdma->node_watch, NULL);
    }
    /* The folder itself goes with the last device. */
    inotify_add_watch(event_get_fd(rdma->node_watch), DEVICE_NODE_FOLDER, IN_DELETE);
}

static void open_adapter(struct rdma *rdma, struct adapter *adapter, struct ibv_device *listed)
{
    if (!adapter->device) {
        watch_nodes(rdma);
        adapter->device =
            device_open(rdma->context, listed, on_device_changed, rdma, &adapter->fault);
    }
    if (adapter->device && !adapter->works)
        adapter->works = device_try_queues(adapter->device, &adapter->fault);
}

static void list_adapters(struct rdma *rdma)
{
    struct adapter *adapter;
    struct adapter *next;
    struct ibv_device **list = ibv_get_device_list(NULL);
    rdma->list_errno = list ? 0 : errno;
    /* A shortage of descriptors or memory says nothing about devices that are open. */
    if (!list && rdma->list_errno != ENOSYS)
        return;
    TAILQ_FOREACH (adapter, &rdma->adapters, link)
        adapter->listed = false;
    for (size_t i = 0; list && list[i]; i++) {
        if ((adapter = find_or_add(rdma, list[i]->name))) {
            adapter->listed = true;
            open_adapter(rdma, adapter, list[i]);
        }
    }
    if (list)
        ibv_free_device_list(list);
    TAILQ_FOREACH_SAFE (adapter, &rdma->adapters, link, next) {
        if (!adapter->listed) {
            lose_device(rdma, adapter);
            adapter_free(rdma, adapter);
        }
    }
}

static size_t port_count_of(const struct adapter *adapter)
{
    return adapter->device ? MAX(adapter->device->limits.phys_port_cnt, 1) : 1;
}

static void query_ports(struct adapter *adapter, struct port_facts *ports)
{
    size_t count = port_count_of(adapter);
    size_t gid_room = 1;
    for (size_t i = 0; i < count; i++) {
        ports[i].device = adapter->name;
        ports[i].fault = adapter->works ? NULL : &adapter->fault;
        if (!adapter->device)
            return;
        ports[i].number = (uint8_t)(i + 1);
        if (ibv_query_port(adapter->device->verbs, ports[i].number, &ports[i].attributes) == 0)
            gid_room += (size_t)ports[i].attributes.gid_tbl_len;
    }
    free(adapter->gids);
    adapter->gids = calloc(gid_room, sizeof(*adapter->gids));
    ssize_t found =
        adapter->gids ? ibv_query_gid_table(adapter->device->verbs, adapter->gids, gid_room, 0) : 0;
    for (size_t i = 0; i < count; i++) {
        ports[i].gids = adapter->gids;
        ports[i].gid_count = (size_t)MAX(found, 0);
    }
}

static void forget_ports(struct rdma *rdma)
{
    free(rdma->ports);
    free(rdma->verdicts);
    rdma->ports = NULL;
    rdma->verdicts = NULL;
    rdma->port_count = rdma->used_count = 0;
}

void survey_refresh(struct rdma *rdma)
{
    if (monotonic_now() < rdma->fresh_until)
        return;
    forget_ports(rdma);
    list_adapters(rdma);

    size_t count = 0;
    struct adapter *adapter;
    TAILQ_FOREACH (adapter, &rdma->adapters, link)
        count += port_count_of(adapter);
    rdma->ports = calloc(count + 1, sizeof(*rdma->ports));
    rdma->verdicts = calloc(count + 1, sizeof(*rdma->verdicts));
    if (!rdma->ports || !rdma->verdicts) {
        rdma->list_errno = ENOMEM;
        return;
    }
    TAILQ_FOREACH (adapter, &rdma->adapters, link) {
        query_ports(adapter, rdma->ports + rdma->port_count);
        rdma->port_count += port_count_of(adapter);
    }
    rdma->used_count = rails_choose(rdma->ports, count, &rdma->context->settings->rdma,
                                    rdma->verdicts, rdma->used);
    rdma->fresh_until = monotonic_now() + SURVEY_LIFE;
}

const char *survey_why_empty(const struct rdma *rdma)
{
    if (rdma->list_errno == ENOSYS)
        return "no RDMA device: the kernel has no RDMA support loaded";
    return rdma->list_errno ? "the RDMA devices cannot be listed" : "no RDMA device";
}

bool rdma_is_usable(struct rdma *rdma, struct error *why_not)
{
    survey_refresh(rdma);
    if (rdma->used_count)
        return true;
    if (!rdma->port_count)
        return error_set(why_not, STATUS_UNAVAILABLE, "%s", survey_why_empty(rdma));
    for (size_t i = 0; i < rdma->port_count; i++)
        if (rdma->verdicts[i].wanted)
            return error_set(why_not, STATUS_UNAVAILABLE, "no usable RDMA port: %s: %s",
                             rdma->ports[i].device, rdma->verdicts[i].reason);
    return error_set(why_not, STATUS_UNAVAILABLE,
                     "no RDMA port matches rdma.device and rdma.port; the first device is %s",
                     rdma->ports[0].device);
}

struct rdma *rdma_new(struct context *context, struct error *error)
{
    struct rdma *rdma = calloc(1, sizeof(*rdma));
    if (!rdma) {
        error_no_memory(error);
        return NULL;
    }
    rdma->context = context;
    TAILQ_INIT(&rdma->adapters);
    /* Otherwise libibverbs refuses to free what belonged to a device that was removed. */
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
    return rdma;
}

void rdma_free(struct rdma *rdma)
{
    if (!rdma)
        return;
    struct adapter *adapter;
    struct adapter *next;
    TAILQ_FOREACH_SAFE (adapter, &rdma->adapters, link, next)
        adapter_free(rdma, adapter);
    if (rdma->node_watch) {
        int fd = event_get_fd(rdma->node_watch);
        event_free(rdma->node_watch);
        close(fd);
    }
    forget_ports(rdma);
    free(rdma);
}
