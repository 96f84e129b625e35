/* Making, connecting and destroying queue pairs. */
#include "tests/lab/strict/queue_pair.h"

#include "tests/lab/strict/fabric.h"
#include "tests/lab/strict/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/param.h>

/* Soft-RoCE takes a retry count of 7 to mean for ever. */
#define RXE_FINITE_RETRIES_MAX 6

/* Returns the queues' bytes, or 0 to refuse. A refusal is no finding: nothing but trying tells a
 * program what fits. */
static size_t grant(const struct profile *profile, struct ibv_qp_cap *capacity)
{
    if (MAX(capacity->max_send_wr, capacity->max_recv_wr) > (uint32_t)profile->max_qp_wr ||
        MAX(capacity->max_send_sge, capacity->max_recv_sge) > (uint32_t)profile->max_sge)
        return 0;
    return profile->size_queues(profile, capacity);
}

static void open_queue(struct strict_pair *pair, struct work_queue *queue, struct ibv_cq *cq,
                       uint32_t size)
{
    *queue = (struct work_queue){.pair = pair,
                                 .completions = record_of(cq),
                                 .size = size,
                                 .ids = allocate((size + 1) * sizeof(*queue->ids))};
    LIST_INSERT_HEAD(&queue->completions->work_queues, queue, link);
}

static void empty_queue(struct work_queue *queue)
{
    queue->completions->outstanding -= queue->posted - queue->retired;
    queue->retired = queue->posted;
}

static void close_queue(struct work_queue *queue)
{
    empty_queue(queue);
    LIST_REMOVE(queue, link);
    free(queue->ids);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    if (qp_init_attr->qp_type != IBV_QPT_RC || qp_init_attr->srq) {
        finding(EOPNOTSUPP, "the layer covers only reliable queue pairs with their own receives");
        return NULL;
    }
    const struct adapter *adapter = adapter_of(pd->context);
    struct ibv_qp_init_attr wanted = *qp_init_attr;
    size_t bytes = grant(adapter->profile, &wanted.cap);
    if (!bytes) {
        errno = EINVAL;
        return NULL;
    }
    await_firmware();
    struct ibv_qp_cap granted = wanted.cap;
    struct ibv_mr *charge = NULL;
    if (!ballast_charge(adapter, bytes, &charge))
        return NULL;
    struct ibv_qp *verbs = REAL(ibv_create_qp)(pd, &wanted);
    if (!verbs) {
        ballast_refund(charge);
        return NULL;
    }
    verbs->qp_num |= adapter->copy << COPY_SHIFT;
    qp_init_attr->cap = granted;

    LOCKED;
    struct strict_pair *pair = allocate(sizeof(*pair));
    *pair = (struct strict_pair){.verbs = verbs,
                                 .domain = record_of(pd),
                                 .charge = charge,
                                 .granted = granted,
                                 .signals_all = wanted.sq_sig_all};
    open_queue(pair, &pair->sends, wanted.send_cq, granted.max_send_wr);
    open_queue(pair, &pair->receives, wanted.recv_cq, granted.max_recv_wr);
    pair->domain->children++;
    record_add(pair);
    return verbs;
}

static struct strict_pair *pair_of(struct ibv_qp *qp)
{
    LOCKED;
    return record_of(qp);
}

/* The attributes that each step requires (ibv_modify_qp(3)). */
static int required_mask(enum ibv_qp_state from, enum ibv_qp_state to)
{
    if (from == IBV_QPS_RESET && to == IBV_QPS_INIT)
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if (from == IBV_QPS_INIT && to == IBV_QPS_RTR)
        return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (from == IBV_QPS_RTR && to == IBV_QPS_RTS)
        return IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_TIMEOUT;
    return 0;
}

static int check_attributes(const struct strict_pair *pair, const struct ibv_qp_attr *attributes,
                            int mask)
{
    const struct profile *profile = pair->domain->adapter->profile;
    int missing =
        mask & IBV_QP_STATE ? required_mask(pair->verbs->state, attributes->qp_state) & ~mask : 0;
    if (missing)
        return finding(EINVAL, "a change to state %d lacks the attributes 0x%x",
                       attributes->qp_state, missing);
    if (mask & IBV_QP_PKEY_INDEX && attributes->pkey_index >= profile->pkey_table_length)
        return finding(EINVAL, "partition index %u is beyond the table", attributes->pkey_index);
    if ((mask & IBV_QP_MAX_QP_RD_ATOMIC && attributes->max_rd_atomic > profile->max_rd_atomic) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC &&
         attributes->max_dest_rd_atomic > profile->max_rd_atomic))
        return finding(EINVAL, "more than %d reads at once", profile->max_rd_atomic);
    return 0;
}

/* Turns the attributes into Soft-RoCE's. */
static int translate(struct strict_pair *pair, struct ibv_qp_attr *attributes, int mask)
{
    if (mask & IBV_QP_PKEY_INDEX) {
        pair->outside_partition = attributes->pkey_index != 0;
        attributes->pkey_index = 0;
    }
    if (mask & IBV_QP_AV) {
        int failure = fabric_route(pair->domain->adapter, attributes, &pair->loses_packets);
        if (failure)
            return failure;
        if (pair->outside_partition) {
            pair->loses_packets = true;
            attributes->dest_qp_num = NO_QUEUE_PAIR;
        }
    }
    /* A working path keeps its endless retries: an emulated guest can be silent for seconds. */
    if (pair->loses_packets)
        attributes->retry_cnt = MIN(attributes->retry_cnt, RXE_FINITE_RETRIES_MAX);
    return 0;
}

static void enter_state(struct strict_pair *pair, enum ibv_qp_state state)
{
    LOCKED;
    pair->state = state;
    if (state == IBV_QPS_ERR)
        wire_release(pair);
    if (state == IBV_QPS_RESET) {
        wire_discard(pair);
        empty_queue(&pair->sends);
        empty_queue(&pair->receives);
    }
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    struct strict_pair *pair = pair_of(qp);
    struct ibv_qp_attr attributes = *attr;
    /* Until the firmware has answered, the adapter goes on with what is posted. */
    await_firmware();
    int failure = check_attributes(pair, attr, attr_mask)
                      ?: translate(pair, &attributes, attr_mask)
                      ?: REAL(ibv_modify_qp)(qp, &attributes, attr_mask);
    if (failure)
        return errno = failure;
    if (attr_mask & IBV_QP_STATE)
        enter_state(pair, attr->qp_state);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    await_firmware();
    {
        LOCKED;
        struct strict_pair *pair = record_of(qp);
        wire_discard(pair);
        close_queue(&pair->sends);
        close_queue(&pair->receives);
        ballast_refund(pair->charge);
        pair->domain->children--;
        record_remove(pair);
        free(pair);
    }
    return REAL(ibv_destroy_qp)(qp);
}
