/* This host's devices and ports, as last seen, and the rails chosen from them. Loop thread only. */
#pragma once

#include "daemon/transport/verbs/device.h"
#include "daemon/transport/verbs/rail.h"

struct adapter {
    char name[IBV_SYSFS_NAME_MAX];
    struct device *device; /* NULL if it cannot be opened */
    bool works;
    struct error fault; /* otherwise */
    struct ibv_gid_entry *gids;
    bool listed;
    TAILQ_ENTRY(adapter) link;
};

struct rdma {
    struct context *context;
    TAILQ_HEAD(, adapter) adapters; /* by name */
    int list_errno;                 /* why devices could not be listed, or 0 */
    int64_t fresh_until;
    struct event *node_watch;

    struct port_facts *ports;
    struct port_verdict *verdicts; /* one for each port */
    size_t port_count;
    size_t used[RAILS_MAX]; /* positions among the ports */
    size_t used_count;
};

/* Looks at the devices again, unless that was done a moment ago and nothing has changed since. */
void survey_refresh(struct rdma *rdma);

/* NULL if there is none of that name. */
struct adapter *survey_adapter(struct rdma *rdma, const char *name);

/* Why there are no ports at all. */
const char *survey_why_empty(const struct rdma *rdma);
