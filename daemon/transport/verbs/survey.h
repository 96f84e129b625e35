/* One look at this host's devices and ports, and the rails chosen from them. Asking an adapter can
 * take milliseconds, or for ever, so a worker takes the survey; rdma.c keeps the latest. */
#pragma once

#include "daemon/transport/verbs/device.h"
#include "daemon/transport/verbs/rail.h"

struct adapter {
    char name[IBV_SYSFS_NAME_MAX];
    struct device *device; /* a reference, or NULL if it cannot be opened */
    bool works;
    struct error fault;              /* otherwise */
    const struct refusal *refusal;   /* if that is the fault */
    char folder[IBV_SYSFS_PATH_MAX]; /* in sysfs */
    struct ibv_gid_entry *gids;
    bool is_listed; /* false if the device has gone since the last survey */
};

/* What only `doctor` shows. */
struct port_resends {
    size_t count;
    struct {
        const char *name;
        uint64_t value;
    } counters[8];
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

    struct error no_locality; /* why it is not known which adapters are near which memory */

    bool is_for_doctor;           /* set before taking it, to get the rest */
    struct port_resends *resends; /* one for each port, or NULL */
    uint64_t touched_bytes;       /* of clients' memory, by this daemon */
    uint64_t huge_bytes;          /* of those */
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

/* The same, and it starts none. */
const struct survey *rdma_latest_survey(const struct rdma *rdma);

/* Hears of each new survey, and of each device that goes. No handler may stop a watch. */
struct survey_watch {
    void (*changed)(struct survey_watch *watch, const struct survey *survey);
    LIST_ENTRY(survey_watch) link;
};

void survey_watch_start(struct rdma *rdma, struct survey_watch *watch,
                        void (*changed)(struct survey_watch *watch, const struct survey *survey));
void survey_watch_stop(struct survey_watch *watch);
