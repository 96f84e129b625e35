/* An open RDMA device, and the events that it raises. Loop thread only, but workers may use
 * `verbs`, `domain`, `completions` and `limits` while a reference lasts. */
#pragma once

#include "common/error.h"
#include "daemon/context.h"
#include "daemon/transport/verbs/rail.h"
#include "daemon/workers.h"

#include <bsd/sys/queue.h>
#include <infiniband/verbs.h>
#include <pthread.h>

#define DEVICE_NODE_FOLDER "/dev/infiniband"

/* The context of a queue pair and of its completion queue. No handler may detach a client. */
struct device_client {
    const struct device_client_events *events;
    LIST_ENTRY(device_client) link;
};

struct device_client_events {
    void (*completions)(struct device_client *client);
    void (*fault)(struct device_client *client, const char *what);
    /* The state or an address of the port may have changed. */
    void (*port_changed)(struct device_client *client, const struct port_facts *port);
};

struct pin;

struct device {
    struct context *context;
    char name[IBV_SYSFS_NAME_MAX];
    unsigned number;               /* in the order of opening */
    char node[IBV_SYSFS_NAME_MAX]; /* in DEVICE_NODE_FOLDER */
    struct ibv_context *verbs;
    struct ibv_pd *domain;
    struct ibv_comp_channel *completions;
    struct ibv_device_attr limits;
    uint64_t near_nodes;     /* as in locality.h; 0 until its first survey has ended */
    uint64_t locking_limit;  /* the daemon's, when the device was opened */
    pthread_mutex_t binding; /* held by the worker that is binding queue pairs to a port */
    unsigned next_vector;    /* completion queues take the device's interrupts in turn */

    size_t references;
    bool gone;
    struct event *completion_event;
    struct event *async_event;
    LIST_HEAD(, device_client) clients;
    LIST_HEAD(, pin) pins;

    void (*changed)(void *owner, struct device *device);
    void *owner;
    struct job closing;
};

/* These two block, and are for a worker. The second tells whether the device can make the queue
 * pairs that lanes need. */
struct device *device_open(struct context *context, struct ibv_device *listed, struct error *error);
bool device_try_queues(struct device *device, struct error *error);

/* Starts its events. `changed` is called after a port has changed, and after the device has gone.
 * False without memory. */
bool device_watch(struct device *device, void (*changed)(void *owner, struct device *device),
                  void *owner);

/* Shows the clients what a survey found after a port's change. */
void device_report_port(struct device *device, const struct port_facts *port);

/* Ends the device's events, and fails its clients. Its owner does this before letting go. */
void device_abandon(struct device *device);

struct device *device_ref(struct device *device);
void device_unref(struct device *device);

/* How much memory this process may lock; UINT64_MAX if any amount. Any thread. */
uint64_t locked_memory_limit(void);

/* As error_set_errno, for a call that locks memory: it adds the limit and its remedy where that may
 * be the cause. Any thread. */
bool device_error(struct error *error, int errno_value, const char *what, const char *device);

#define LOCKED_MEMORY_REMEDY                                                                      \
    "raise it with LimitMEMLOCK=infinity in the systemd unit, or `ulimit -l unlimited` (memlock " \
    "in /etc/security/limits.conf)"
