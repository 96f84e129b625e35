/* The addresses that adapters show, and the way from them back to Soft-RoCE's.
 *
 * On InfiniBand each cable is a subnet, in which every rail reaches every other. On RoCE each rail
 * is a subnet, and no router joins them. */
#pragma once

#include "tests/lab/strict/adapter.h"

/* The top bits of a queue pair's number tell which copy of a device has it. */
#define COPY_SHIFT 22
#define REAL_NUMBER_MASK ((1U << COPY_SHIFT) - 1)
/* Soft-RoCE gives no queue pair so high a number. */
#define NO_QUEUE_PAIR REAL_NUMBER_MASK

/* 0 while the port has no address. */
uint16_t fabric_lid(const struct adapter *adapter);

/* Turns the route and the peer's queue pair number into Soft-RoCE's. Returns an errno where an
 * adapter would. Where it would lose the packets, sets `lost`, and Soft-RoCE will lose them too. */
int fabric_route(const struct adapter *adapter, struct ibv_qp_attr *attributes, bool *lost);
