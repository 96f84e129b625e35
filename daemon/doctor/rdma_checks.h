/* What `doctor` says of RDMA. Each check is appended to `checks`. */
#pragma once

#include "daemon/transport/verbs/rdma.h"

/* Whether the host has an adapter, or the settings ask for one. Otherwise TCP is no fault. */
bool rdma_is_expected(struct rdma *rdma);

/* The devices, permissions, port states, addresses and the locked-memory limit. */
void check_rdma_devices(struct rdma *rdma, json_t *checks);

void check_rdma_paths(struct channel *channel, json_t *checks);
