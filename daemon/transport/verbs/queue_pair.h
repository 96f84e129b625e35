/* The verbs objects of one lane. These calls can take milliseconds, and connecting can wait a
 * second for a neighbour's address, so they are for workers. */
#pragma once

#include "daemon/transport/verbs/device.h"

/* What one end of a lane tells the other. */
struct lane_end {
    uint32_t queue_pair;
    uint32_t first_packet;
    uint32_t key;
    uint32_t receives;
};

struct queue_pair {
    /* Set before creating. */
    struct device *device;
    struct device_client *client;
    uint8_t port;
    uint16_t pkey_index;
    int vector;
    uint32_t sends;       /* lowered to what the device gives */
    uint32_t inline_size; /* likewise */
    size_t area_size;
    struct lane_end local; /* `receives` and `first_packet`; creating sets the rest */

    /* Set before connecting. */
    struct lane_end remote;
    struct ibv_ah_attr route;
    uint32_t mtu;
    uint8_t timeout;
    uint8_t retry_count;

    struct ibv_qp *verbs;
    struct ibv_cq *completions; /* with room for a flush of both queues, so it cannot overrun */
    uint8_t *area;              /* zeroed; the peer may write it, from address 0 */
    struct ibv_mr *registration;
};

/* After a failure it must still be destroyed, and may then be created again. */
bool queue_pair_create(struct queue_pair *pair, struct error *error);

/* Binds it to its port, after which it takes receives. */
bool queue_pair_bind(struct queue_pair *pair, struct error *error);

bool queue_pair_connect(struct queue_pair *pair, struct error *error);

/* Afterwards the device neither reads nor writes any memory for it. */
void queue_pair_stop(struct queue_pair *pair);

/* Soft-RoCE holds this up until every packet on a dead path has left its queue. */
void queue_pair_destroy(struct queue_pair *pair);
