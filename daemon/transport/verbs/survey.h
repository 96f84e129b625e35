/* One look at this host's devices and ports, and the rails chosen from them. Asking an adapter can
 * take milliseconds, or for ever, so a worker takes the survey; rdma.c keeps the latest. */
#pragma once

#include "daemon/transport/verbs/device.h"
#include "daemon/transport/verbs/rail.h"

struct adapter {
    char name[IBV_SYSFS_NAME_MAX];
    struct device *device; /* a reference, or NULL if it cannot be opened */
    bool works;
    struct error fault; /* otherwise */
    struct ibv_gid_entry *gids;
    bool is_listed; /* false if the device has gone since the last survey */
};

struct survey {
    struct adapter *adapters; /* by name */
    size_t adapter_count;
    int list_errno;           /* why devices could not be listed, or 0 */
    bool kernel_has_adapters; /* even if libibverbs cannot use them */

    struct port_facts *ports;
    struct port_choice *choices; /* one for each port */
    size_t port_count;
    size_t used[RAILS_MAX]; /* positions among the ports */
    size_t used_count;
};

/* Starts an empty survey with the devices that `last` has open. False without memory. */
bool survey_prepare(struct survey *survey, const struct survey *last);

/* The part that blocks: lists the devices, opens the new ones, and asks every port. */
void survey_take(struct survey *survey, struct context *context);

/* Chooses the rails, leaving out devices that have gone. Loop thread only, as are the rest. */
void survey_choose(struct survey *survey, const struct rdma_settings *settings);

/* Leaves zeros. */
void survey_release(struct survey *survey);

/* NULL if there is none of that name. */
struct adapter *survey_adapter(const struct survey *survey, const char *name);

/* Why there are no ports at all. */
const char *survey_why_empty(const struct survey *survey);

struct rdma;

/* The latest one, which lasts until the loop runs again. If that is old, a new one is started. */
const struct survey *rdma_survey(struct rdma *rdma);
struct context *rdma_context(const struct rdma *rdma);
