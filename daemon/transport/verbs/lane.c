/* A lane's life: the steps that workers take for it, and what ends it. */
#include "daemon/transport/verbs/lane.h"

#include <event2/event.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define ORDERED_SENDS_MAX 256U
/* With its headers, this fills four of mlx5's 64-byte blocks. */
#define ORDERED_INLINE_SIZE 220
#define BULK_INLINE_SIZE 16
#define LOCKED_BY_A_LANE (512 * KIB) /* roughly, with mlx5's queues */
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
    lane->events->failed(lane->owner, error);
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

static void on_poll_due(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    lane_poll(argument);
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
    if (lane->state == LANE_CLOSING || port->number != lane->pair.port)
        return;
    const struct rail_address *address = lane->local.address;
    const struct ibv_port_attr *attributes = &port->attributes;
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
    if (lane->poller)
        event_free(lane->poller);
    free(lane->chunks);
    free(lane->job_error);
    free(lane);
}

static void finish_destroy(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    LIST_REMOVE(&lane->client, link);
    lane->pair.device->context->counters.queue_pairs--;
    device_unref(lane->pair.device);
    lane_free(lane);
}

static void run_stop(struct job *job)
{
    queue_pair_stop(&CONTAINER_OF(job, struct lane, job)->pair);
}

static void finish_stop(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    while (lane->first_chunk != lane->chunks_end)
        lane->events->retired(lane->owner,
                              lane->chunks[lane->first_chunk++ & lane->chunk_mask].tag);
    lane->events->closed(lane->owner);
    submit(lane, QUEUE_TEARDOWN, run_destroy, finish_destroy);
}

void lane_close(struct lane *lane)
{
    lane->state = LANE_CLOSING;
    lane->is_unwanted = true;
    if (!lane->working)
        submit(lane, QUEUE_ADAPTER, run_stop, finish_stop);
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
    struct lane *first = CONTAINER_OF(job, struct lane, job);
    bool made = !first->is_unwanted;
    for (struct lane *lane = first; lane && made; lane = lane->next_opening)
        made = queue_pair_create(&lane->pair, first->job_error);
    if (!made) {
        for (struct lane *lane = first; lane; lane = lane->next_opening)
            queue_pair_destroy(&lane->pair);
        return;
    }
    /* A bond deals its ports out in the order of binding, so no other path may come between. */
    pthread_mutex_lock(&first->pair.device->binding);
    for (struct lane *lane = first; lane && made; lane = lane->next_opening)
        made = queue_pair_bind(&lane->pair, first->job_error);
    pthread_mutex_unlock(&first->pair.device->binding);
}

static void finish_create(struct job *job)
{
    struct lane *first = CONTAINER_OF(job, struct lane, job);
    if (first->job_error->status == STATUS_RESOURCE_EXHAUSTED && !first->is_unwanted &&
        pins_make_room(&first->room, LOCKED_BY_A_LANE))
        return;
    for (struct lane *lane = first->next_opening; lane; lane = lane->next_opening)
        *lane->job_error = *first->job_error;
    for (struct lane *lane = first; lane; lane = lane->next_opening) {
        /* The worker did nothing if the first lane was closed. */
        if (!lane->pair.verbs && lane->job_error->status == STATUS_OK)
            error_set(lane->job_error, STATUS_UNAVAILABLE, "the path was given up");
        if (!step_succeeded(lane))
            continue;
        lane->state = LANE_OPEN;
        lane_post_receives(lane);
        if (lane->state == LANE_OPEN)
            lane->events->opened(lane->owner, lane);
    }
}

static void start_create(struct room_wait *room)
{
    struct lane *first = CONTAINER_OF(room, struct lane, room);
    first->job_error->status = STATUS_OK;
    submit(first, QUEUE_ADAPTER, run_create, finish_create);
}

static struct queue_pair plan_pair(struct lane *lane, struct device *device)
{
    const struct rdma_settings *settings = &device->context->settings->rdma;
    int64_t device_limit = MIN(device->limits.max_qp_wr, device->limits.max_cqe / 2);
    uint32_t depth = (uint32_t)MAX(MIN(settings->queue_depth, device_limit), LANE_DEPTH_MIN);
    size_t rings_end = lane_ring_out_offset(lane) + RING_SLOTS * lane_slot_size(lane);
    return (struct queue_pair){
        .device = device,
        .client = &lane->client,
        .port = lane->local.rail->port,
        .pkey_index = lane->local.rail->pkey_index,
        .vector = (int)(device->next_vector++ % (unsigned)MAX(device->verbs->num_comp_vectors, 1)),
        .sends = lane->ordered ? MIN(depth, ORDERED_SENDS_MAX) : depth,
        .inline_size = lane->ordered ? ORDERED_INLINE_SIZE : BULK_INLINE_SIZE,
        .area_size = lane->ordered ? sizeof(struct lane_area) : rings_end,
        /* Queue pair numbers are reused, so a stray packet of an earlier one must not fit. */
        .local = {.first_packet = (uint32_t)monotonic_now() & PACKET_NUMBER_MASK,
                  .receives = MIN(depth, LANE_RECEIVES_MAX)},
        .route = rail_route(lane->local, lane->remote, settings),
        .mtu = MIN(lane->local.rail->mtu, lane->remote.rail->mtu),
        .timeout = (uint8_t)settings->timeout,
        .retry_count = (uint8_t)settings->retry_count,
    };
}

static struct lane *lane_new(const struct lane_plan *plan)
{
    struct lane *lane = calloc(1, sizeof(*lane));
    if (!lane)
        return NULL;
    const struct context *context = plan->device->context;
    lane->ordered = plan->ordered;
    lane->local = plan->local;
    lane->remote = plan->remote;
    lane->pacing = rail_pacing(plan->local.rail, plan->remote.rail, &context->settings->rdma);
    lane->pair = plan_pair(lane, plan->device);
    lane->client.events = &client_events;
    lane->events = plan->events;
    lane->owner = plan->owner;
    lane->chunk_mask = UINT32_MAX >> __builtin_clz(lane->pair.sends - 1);
    lane->chunks = calloc(lane->chunk_mask + 1, sizeof(*lane->chunks));
    lane->job_error = calloc(1, sizeof(*lane->job_error));
    lane->poller = evtimer_new(context->base, on_poll_due, lane);
    if (lane->chunks && lane->job_error && lane->poller)
        return lane;
    lane_free(lane);
    return NULL;
}

bool lanes_open(const struct lane_plan *plan, struct lane **lanes, size_t count)
{
    for (size_t made = 0; made < count; made++) {
        lanes[made] = lane_new(plan);
        if (!lanes[made]) {
            while (made)
                lane_free(lanes[--made]);
            return false;
        }
    }
    for (size_t i = 0; i < count; i++) {
        lanes[i]->number = i;
        lanes[i]->ledger = &plan->ledgers[i];
        lanes[i]->next_opening = i + 1 < count ? lanes[i + 1] : NULL;
        lanes[i]->working = true;
        device_ref(plan->device);
        plan->device->context->counters.queue_pairs++;
        LIST_INSERT_HEAD(&plan->device->clients, &lanes[i]->client, link);
    }
    room_wait_start(&lanes[0]->room, start_create);
    return true;
}

static void run_connect(struct job *job)
{
    struct lane *lane = CONTAINER_OF(job, struct lane, job);
    if (!lane->is_unwanted)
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

void lane_connect(struct lane *lane, const struct lane_end *remote, enum job_queue queue)
{
    AUDIT(lane->state == LANE_OPEN);
    lane->state = LANE_CONNECTING;
    lane->pair.remote = *remote;
    lane->credits.peer_receives = remote->receives;
    submit(lane, queue, run_connect, finish_connect);
}
