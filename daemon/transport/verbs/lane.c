/* A lane's life: the steps that workers take for it, and what ends it. */
#include "daemon/transport/verbs/lane.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define ORDERED_SENDS_MAX 256U
/* With its headers, this fills four of mlx5's 64-byte blocks. */
#define ORDERED_INLINE_SIZE 220
#define BULK_INLINE_SIZE 16
#define MTU_MAX 4096U
#define PACKET_NUMBER_MASK 0xffffff

void lane_blame(const struct lane *lane, struct error *error)
{
    error_prefix(error, "RDMA from %s (%s) to %s (%s)", lane->local.rail->device,
                 endpoint_text(lane->local).text, lane->remote.rail->device,
                 endpoint_text(lane->remote).text);
}

static void fail_with(struct lane *lane, struct error *error)
{
    if (lane->state == LANE_FAILED || lane->state == LANE_CLOSING)
        return;
    lane->state = LANE_FAILED;
    lane_blame(lane, error);
    lane->events->failed(lane->owner, lane, error);
}

void lane_fail(struct lane *lane, const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    struct error error;
    error_set(&error, STATUS_UNAVAILABLE, "%s", text);
    fail_with(lane, &error);
}

static void on_completions(struct device_client *client)
{
    lane_poll(CONTAINER_OF(client, struct lane, client));
}

static void on_fault(struct device_client *client, const char *what)
{
    lane_fail(CONTAINER_OF(client, struct lane, client), "%s", what);
}

static bool has_address(const struct port_facts *port, const struct rail_address *address)
{
    for (const struct ibv_gid_entry *each = port->gids; each < port->gids + port->gid_count; each++)
        if (each->port_num == port->number && each->gid_index == address->index)
            return memcmp(each->gid.raw, address->gid.raw, sizeof(each->gid.raw)) == 0;
    return false;
}

static void on_port_changed(struct device_client *client, const struct port_facts *port)
{
    struct lane *lane = CONTAINER_OF(client, struct lane, client);
    const struct rail_address *address = lane->local.address;
    const struct ibv_port_attr *attributes = &port->attributes;
    if (port->number != lane->pair.port)
        return;
    if (attributes->state != IBV_PORT_ACTIVE && attributes->state != IBV_PORT_ACTIVE_DEFER)
        lane_fail(lane, "the port is %s", port_state_name(attributes->state));
    else if (lane->local.rail->lid && lane->local.rail->lid != attributes->lid)
        lane_fail(lane, "the port's LID is now %u", attributes->lid);
    else if (!has_address(port, address))
        lane_fail(lane, "the address is no longer at GID index %u", address->index);
}

static const struct device_client_events client_events = {on_completions, on_fault,
                                                          on_port_changed};

static void submit(struct lane *lane, enum job_queue queue, void (*run)(struct job *job),
                   void (*finish)(struct job *job))
{
    lane->working = true;
    lane->job = (struct job){.run = run, .finish = finish};
    workers_submit(lane->pair.device->context->workers, queue, &lane->job);
}

static void run_destroy(struct job *job)
{
    queue_pair_destroy(&CONTAINER_OF(job, struct lane, job)->pair);
}

static void lane_free(struct lane *lane)
{
    free(lane->chunks);
    free(lane->job_error);
    free(lane);
}

static void finish_destroy(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    const struct lane_events *events = lane->events;
    void *owner = lane->owner;
    LIST_REMOVE(&lane->client, link);
    lane->pair.device->context->counters.queue_pairs--;
    device_unref(lane->pair.device);
    lane_free(lane);
    events->closed(owner);
}

void lane_close(struct lane *lane)
{
    lane->state = LANE_CLOSING;
    /* Not QUEUE_MEMORY: a buffer must not wait for someone's registration to come back. */
    if (!lane->working)
        submit(lane, QUEUE_COMPUTE, run_destroy, finish_destroy);
}

/* Whether the lane goes on after a worker's step. */
static bool step_succeeded(struct lane *lane)
{
    lane->working = false;
    if (lane->state == LANE_CLOSING)
        lane_close(lane);
    else if (lane->job_error->status != STATUS_OK)
        fail_with(lane, lane->job_error);
    else if (lane->pair.device->gone)
        lane_fail(lane, "the device was removed or has failed");
    return lane->state != LANE_CLOSING && lane->state != LANE_FAILED;
}

static void run_create(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    queue_pair_create(&lane->pair, lane->job_error);
}

static void finish_create(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    if (!step_succeeded(lane))
        return;
    lane->state = LANE_OPEN;
    lane_post_receives(lane);
    if (lane->state == LANE_OPEN)
        lane->events->opened(lane->owner, lane);
}

static struct queue_pair plan_pair(struct lane *lane, struct device *device)
{
    const struct rdma_settings *settings = &device->context->settings->rdma;
    int64_t device_limit = MIN(device->limits.max_qp_wr, device->limits.max_cqe / 2);
    uint32_t depth = (uint32_t)MAX(MIN(settings->queue_depth, device_limit), LANE_DEPTH_MIN);
    size_t probe_end = offsetof(struct lane_area, ring) + (size_t)LANE_PROBE_PACKETS * MTU_MAX;
    return (struct queue_pair){
        .device = device,
        .client = &lane->client,
        .port = lane->local.rail->port,
        .pkey_index = (uint16_t)settings->pkey_index,
        .sends = lane->ordered ? MIN(depth, ORDERED_SENDS_MAX) : depth,
        .inline_size = lane->ordered ? ORDERED_INLINE_SIZE : BULK_INLINE_SIZE,
        .area_size = lane->ordered ? sizeof(struct lane_area) : probe_end,
        /* Queue pair numbers are reused, so a stray packet of an earlier one must not fit. */
        .local = {.first_packet = (uint32_t)monotonic_now() & PACKET_NUMBER_MASK,
                  .receives = MIN(depth, LANE_RECEIVES_MAX)},
        .route = rail_route(lane->local, lane->remote, settings),
        .mtu = MIN(lane->local.rail->mtu, lane->remote.rail->mtu),
        .timeout = (uint8_t)settings->timeout,
        .retry_count = (uint8_t)settings->retry_count,
    };
}

struct lane *lane_open(struct device *device, bool ordered, struct endpoint local,
                       struct endpoint remote, const struct lane_events *events, void *owner)
{
    struct lane *lane = calloc(1, sizeof(*lane));
    if (!lane)
        return NULL;
    lane->ordered = ordered;
    lane->local = local;
    lane->remote = remote;
    lane->pacing = rail_pacing(local.rail, remote.rail, &device->context->settings->rdma);
    lane->pair = plan_pair(lane, device);
    lane->client.events = &client_events;
    lane->events = events;
    lane->owner = owner;
    lane->chunks = calloc(lane->pair.sends, sizeof(*lane->chunks));
    lane->job_error = calloc(1, sizeof(*lane->job_error));
    if (!lane->chunks || !lane->job_error) {
        lane_free(lane);
        return NULL;
    }
    device_ref(device);
    device->context->counters.queue_pairs++;
    LIST_INSERT_HEAD(&device->clients, &lane->client, link);
    submit(lane, QUEUE_COMPUTE, run_create, finish_create);
    return lane;
}

static void run_connect(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    queue_pair_connect(&lane->pair, lane->job_error);
}

static void finish_connect(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    if (!step_succeeded(lane))
        return;
    lane->state = LANE_PROBING;
    lane->events->connected(lane->owner, lane);
    lane_poll(lane);
}

void lane_connect(struct lane *lane, const struct lane_end *remote)
{
    AUDIT(lane->state == LANE_OPEN);
    lane->state = LANE_CONNECTING;
    lane->pair.remote = *remote;
    lane->credits.peer_receives = remote->receives;
    /* On RoCE the kernel looks up the neighbour, which may never answer. */
    submit(lane, lane->local.rail->lid ? QUEUE_COMPUTE : QUEUE_CONNECT, run_connect,
           finish_connect);
}
