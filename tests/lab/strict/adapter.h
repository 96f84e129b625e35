/* The adapters that a program sees. Each of the lab's two devices is shown four times, so rail N is
 * on cable N % 2, and is copy N / 2 of that cable's device. */
#pragma once

#include "tests/lab/strict/layer.h"

#define CABLES 2
#define COPIES 4

/* The record of an open device. */
struct adapter {
    struct ibv_context *context;
    const struct profile *profile;
    unsigned cable, copy;
    unsigned children; /* protection domains, completion channels and completion queues */
    struct ibv_pd *ballast_domain;
    /* Soft-RoCE's calls, which the context's tables no longer hold. */
    struct ibv_context_ops real;
    int (*real_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);
};

/* Takes the lock. */
struct adapter *adapter_of(struct ibv_context *context);

static inline unsigned adapter_rail(const struct adapter *adapter)
{
    return adapter->copy * CABLES + adapter->cable;
}
