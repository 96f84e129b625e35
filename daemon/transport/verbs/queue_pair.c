#include "daemon/transport/verbs/queue_pair.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Credits ensure that every write finds a posted receive. Test builds prove it by never retrying.
 */
#ifdef TENSORD_AUDIT
#define RNR_RETRIES 0
#else
#define RNR_RETRIES 7
#endif
#define RNR_TIMER_640_US 12
#define HALVED_SENDS_MIN 1024

static bool make_area(struct queue_pair *pair, struct error *error)
{
    void *area =
        mmap(NULL, pair->area_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return error_no_memory(error);
    pair->area = area;
    pair->registration = ibv_reg_mr_iova2(pair->device->domain, area, pair->area_size, 0,
                                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!pair->registration)
        return device_error(error, errno, "register a link's buffers", pair->device->name);
    pair->local.key = pair->registration->rkey;
    return true;
}

/* No attribute tells how much a device can send inline. */
static bool make_pair(struct queue_pair *pair)
{
    for (uint32_t inline_size = pair->inline_size;; inline_size /= 4) {
        struct ibv_qp_init_attr wanted = {
            .qp_context = pair->client,
            .send_cq = pair->completions,
            .recv_cq = pair->completions,
            .cap = {.max_send_wr = pair->sends,
                    .max_recv_wr = pair->local.receives,
                    .max_send_sge = 1,
                    .max_recv_sge = 1,
                    .max_inline_data = inline_size},
            .qp_type = IBV_QPT_RC,
        };
        pair->verbs = ibv_create_qp(pair->device->domain, &wanted);
        if (pair->verbs) /* hns grants less than was asked, without an error */
            pair->inline_size = MIN(inline_size, wanted.cap.max_inline_data);
        if (pair->verbs || !inline_size)
            return pair->verbs != NULL;
    }
}

static bool make_queues(struct queue_pair *pair, struct error *error)
{
    const struct device *device = pair->device;
    pair->completions = ibv_create_cq(device->verbs, (int)(pair->sends + pair->local.receives),
                                      pair->client, device->completions, pair->vector);
    if (!pair->completions)
        return device_error(error, errno, "make a completion queue", device->name);
    /* mlx5's max_qp_wr counts blocks of 64 bytes, and an entry can take several. */
    for (; !make_pair(pair); pair->sends /= 2)
        if (pair->sends < 2 * HALVED_SENDS_MIN)
            return device_error(error, errno, "make a queue pair", device->name);
    pair->local.queue_pair = pair->verbs->qp_num;
    return true;
}

static bool modify(struct queue_pair *pair, struct ibv_qp_attr *attributes, int mask,
                   const char *what, struct error *error)
{
    int failure = ibv_modify_qp(pair->verbs, attributes, IBV_QP_STATE | mask);
    if (failure) {
        error_set_errno(error, abs(failure), "cannot %s", what);
        error->status = STATUS_UNAVAILABLE;
    }
    return !failure;
}

bool queue_pair_create(struct queue_pair *pair, struct error *error)
{
    return make_area(pair, error) && make_queues(pair, error);
}

bool queue_pair_bind(struct queue_pair *pair, struct error *error)
{
    struct ibv_qp_attr initial = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = pair->pkey_index,
        .port_num = pair->port,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
    };
    return modify(pair, &initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
                  "bind a queue pair to the port", error);
}

bool queue_pair_connect(struct queue_pair *pair, struct error *error)
{
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = pair->route,
        .path_mtu = IBV_MTU_256 + __builtin_ctz(pair->mtu / 256),
        .dest_qp_num = pair->remote.queue_pair,
        .rq_psn = pair->remote.first_packet,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = RNR_TIMER_640_US,
    };
    struct ibv_qp_attr sending = {
        .qp_state = IBV_QPS_RTS,
        .timeout = pair->timeout,
        .retry_cnt = pair->retry_count,
        .rnr_retry = RNR_RETRIES,
        .sq_psn = pair->local.first_packet,
        .max_rd_atomic = 1,
    };
    return modify(pair, &receiving,
                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
                  "find a route to the peer's address", error) &&
           modify(pair, &sending,
                  IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                      IBV_QP_MAX_QP_RD_ATOMIC,
                  "make a queue pair ready to send", error);
}

static bool move_to(const struct queue_pair *pair, enum ibv_qp_state state)
{
    return ibv_modify_qp(pair->verbs, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE) == 0;
}

void queue_pair_stop(struct queue_pair *pair)
{
    /* The error state takes no new packet, and the reset waits for one that is being handled. */
    if (!pair->verbs || (move_to(pair, IBV_QPS_ERR) && move_to(pair, IBV_QPS_RESET)))
        return;
    ibv_destroy_qp(pair->verbs);
    pair->verbs = NULL;
}

void queue_pair_destroy(struct queue_pair *pair)
{
    if (pair->verbs)
        ibv_destroy_qp(pair->verbs);
    if (pair->completions)
        ibv_destroy_cq(pair->completions);
    if (pair->registration)
        ibv_dereg_mr(pair->registration);
    if (pair->area)
        munmap(pair->area, pair->area_size);
    pair->verbs = NULL;
    pair->completions = NULL;
    pair->registration = NULL;
    pair->area = NULL;
}
