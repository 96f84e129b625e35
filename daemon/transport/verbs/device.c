#include "daemon/transport/verbs/device.h"

#include "common/text.h"
#include "daemon/report/log.h"

#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* CAP_IPC_LOCK lifts the limit. */
static bool may_lock_freely(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {{0}};
    return syscall(SYS_capget, &header, sets) == 0 &&
           (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

uint64_t locked_memory_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY ||
        may_lock_freely())
        return UINT64_MAX;
    return limit.rlim_cur;
}

bool device_error(struct error *error, int errno_value, const char *what, const char *device)
{
    error_set_errno(error, errno_value, "cannot %s on %s", what, device);
    struct rlimit limit;
    if ((errno_value != ENOMEM && errno_value != EPERM && errno_value != EAGAIN) ||
        getrlimit(RLIMIT_MEMLOCK, &limit) < 0)
        return false;
    struct error cause = *error;
    if (limit.rlim_cur == RLIM_INFINITY)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                         "%s (the locked-memory limit is unlimited)", cause.message);
    return error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "%s; the daemon's locked-memory limit is %s: " LOCKED_MEMORY_REMEDY,
                     cause.message, text_of_size(limit.rlim_cur).text);
}

static void lose(struct device *device)
{
    device_abandon(device);
    device->changed(device->owner, device);
}

/* One event a call: the descriptor stays readable if there are more, and a read that finds none
 * would be a system call on every transfer's path. */
static void on_completion_event(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct device *device = argument;
    struct ibv_cq *queue;
    void *context;
    if (ibv_get_cq_event(device->completions, &queue, &context) < 0) {
        if (errno != EAGAIN && errno != EINTR)
            lose(device);
        return;
    }
    ibv_ack_cq_events(queue, 1);
    struct device_client *client = context;
    client->events->completions(client);
}

void device_report_port(struct device *device, const struct port_facts *port)
{
    struct device_client *client;
    LIST_FOREACH (client, &device->clients, link)
        client->events->port_changed(client, port);
}

static struct device_client *client_at_fault(const struct ibv_async_event *event)
{
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        return event->element.cq->cq_context;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        return event->element.qp->qp_context;
    default:
        return NULL;
    }
}

static void on_async_event(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct device *device = argument;
    struct ibv_async_event event;
    if (ibv_get_async_event(device->verbs, &event) < 0) {
        if (errno != EAGAIN && errno != EINTR)
            lose(device);
        return;
    }
    /* Find the client first: once the event is acknowledged, a worker may destroy the queue. The
     * client stays, since only the loop frees it. */
    struct device_client *client = client_at_fault(&event);
    ibv_ack_async_event(&event);

    switch (event.event_type) {
    case IBV_EVENT_DEVICE_FATAL:
        lose(device);
        break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
        log_message(event.event_type == IBV_EVENT_PORT_ERR ? LEVEL_WARNING : LEVEL_DEBUG,
                    "%s port %d: %s", device->name, event.element.port_num,
                    ibv_event_type_str(event.event_type));
        device->changed(device->owner, device);
        break;
    default:
        if (client)
            client->events->fault(client, ibv_event_type_str(event.event_type));
    }
}

static struct event *watch(struct device *device, int fd, event_callback_fn callback)
{
    if (evutil_make_socket_nonblocking(fd) < 0)
        return NULL;
    struct event *event =
        event_new(device->context->base, fd, EV_READ | EV_PERSIST, callback, device);
    if (event && event_add(event, NULL) < 0) {
        event_free(event);
        return NULL;
    }
    return event;
}

/* When libibverbs cannot open the node it waits seconds for another to appear, and loses errno. */
static bool may_open(const struct device *device, struct error *error)
{
    char path[sizeof(DEVICE_NODE_FOLDER) + sizeof(device->node)];
    snprintf(path, sizeof(path), DEVICE_NODE_FOLDER "/%s", device->node);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return error_set_errno(error, errno, "cannot open %s", path);
    close(fd);
    return true;
}

static bool start(struct device *device, struct ibv_device *listed, struct error *error)
{
    if (!may_open(device, error))
        return false;
    device->verbs = ibv_open_device(listed);
    if (!device->verbs)
        return error_set_errno(error, errno, "cannot open the device");
    int failure = ibv_query_device(device->verbs, &device->limits);
    if (failure)
        return error_set_errno(error, abs(failure), "cannot query the device");
    device->domain = ibv_alloc_pd(device->verbs);
    if (!device->domain)
        return device_error(error, errno, "make a protection domain", device->name);
    device->completions = ibv_create_comp_channel(device->verbs);
    return device->completions || error_set_errno(error, errno, "cannot make a completion channel");
}

bool device_watch(struct device *device, void (*changed)(void *owner, struct device *device),
                  void *owner)
{
    device->changed = changed;
    device->owner = owner;
    device->completion_event = watch(device, device->completions->fd, on_completion_event);
    device->async_event = watch(device, device->verbs->async_fd, on_async_event);
    return device->completion_event && device->async_event;
}

static void run_close(struct job *job)
{
    struct device *device = CONTAINER_OF(job, struct device, closing);
    if (device->completions)
        ibv_destroy_comp_channel(device->completions);
    if (device->domain)
        ibv_dealloc_pd(device->domain);
    if (device->verbs)
        ibv_close_device(device->verbs);
}

static void finish_close(struct job *job)
{
    free(CONTAINER_OF(job, struct device, closing));
}

struct device *device_open(struct context *context, struct ibv_device *listed, struct error *error)
{
    struct device *device = malloc(sizeof(*device));
    if (!device) {
        error_no_memory(error);
        return NULL;
    }
    static atomic_uint opened;
    *device = (struct device){.context = context,
                              .number = opened++,
                              .locking_limit = locked_memory_limit(),
                              .binding = PTHREAD_MUTEX_INITIALIZER,
                              .references = 1,
                              .closing = {.run = run_close, .finish = finish_close}};
    memcpy(device->name, listed->name, sizeof(device->name));
    memcpy(device->node, listed->dev_name, sizeof(device->node));
    if (start(device, listed, error))
        return device;
    run_close(&device->closing);
    free(device);
    return NULL;
}

bool device_try_queues(struct device *device, struct error *error)
{
    struct ibv_cq *queue = ibv_create_cq(device->verbs, 2, NULL, NULL, 0);
    if (!queue)
        return device_error(error, errno, "make a completion queue", device->name);
    struct ibv_qp_init_attr wanted = {
        .send_cq = queue,
        .recv_cq = queue,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    struct ibv_qp *pair = ibv_create_qp(device->domain, &wanted);
    bool able = pair != NULL;
    if (able)
        ibv_destroy_qp(pair);
    else
        device_error(error, errno, "make a reliable queue pair", device->name);
    ibv_destroy_cq(queue);
    return able;
}

void device_abandon(struct device *device)
{
    if (device->gone)
        return;
    device->gone = true;
    if (device->completion_event)
        event_free(device->completion_event);
    if (device->async_event)
        event_free(device->async_event);
    struct device_client *client;
    LIST_FOREACH (client, &device->clients, link)
        client->events->fault(client, "the device was removed or has failed");
}

struct device *device_ref(struct device *device)
{
    device->references++;
    return device;
}

void device_unref(struct device *device)
{
    if (--device->references)
        return;
    AUDIT(device->gone && LIST_EMPTY(&device->clients) && LIST_EMPTY(&device->pins));
    workers_submit(device->context->workers, QUEUE_TEARDOWN, &device->closing);
}
