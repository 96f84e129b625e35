/* A client, and the one lock that guards all that belongs to it.
 *
 * Of the threads that wait, one leads: it sleeps on the socket, and hands events to their
 * operations. The others follow: they sleep until what they wait for has happened, or the lead is
 * free. The progress thread is one more such waiter. Nothing slow happens under the lock: filling a
 * region and copying let go of it. */
#pragma once

#include "client/lib/base/api.h"
#include "client/lib/memory/memory.h"
#include "client/lib/op/op.h"
#include "client/lib/op/sites.h"

#include <pthread.h>
#include <stdatomic.h>

/* A copy up to this size keeps the lock. */
#define CLIENT_BRIEF_COPY (64 * KIB)

struct wait {
    bool (*is_over)(const tensord_client *client, const struct wait *wait);
    tensord_op *op;  /* or NULL */
    uint64_t amount; /* for `is_over` */
    bool is_interruptible;
    bool skips_tasks; /* it is inside other work, or must return promptly */
    bool never_leads;

    uint32_t is_woken;
    TAILQ_ENTRY(wait) links;
};

enum client_state {
    CLIENT_OPEN,
    CLIENT_CLOSING,   /* callers start nothing more, and what runs is being ended */
    CLIENT_LINGERING, /* all has ended, but mappings need the connection to hold their shares */
    CLIENT_CLOSED,
};

/* What tensord_fd stands for. Each is -1 until then. */
struct loop_descriptors {
    int epoll;
    int ready; /* an eventfd, for work that has left the socket */
    int timer;
    bool is_ready;
    int64_t timer_expiry;
};

struct tensord_client {
    const bool *is_parent; /* in a page that a fork wipes; NULL where the kernel cannot do that */
    pid_t pid;
    pthread_mutex_t lock;
    size_t users;   /* the caller's handle, calls in progress, operations and the progress thread */
    uint64_t calls; /* ever */
    enum client_state state;
    int64_t settle_by; /* how long a close waits for answers that keep no buffer busy */
    void (*destroy)(tensord_client *client); /* once it has no users and no blocks */
    char *space;
    char producer[32];            /* its name in the keys of queues */
    int64_t pushes;               /* ever sent */
    struct ordered_set producers; /* see tensor/push.c */
    struct ordered_set snapshots; /* see tensor/delta_publish.h */

    TAILQ_HEAD(export_list, gpu_export) exports; /* see op/exports.h */
    size_t export_count;
    bool is_proving; /* see op/proof.h */
    size_t gpu_loans;

    struct connection connection;
    struct memory memory;
    struct sites sites;
    struct cache *cache;            /* see tensor/cache.h */
    struct progress_thread *thread; /* or NULL */

    struct ordered_set ops;    /* by epoch and id */
    struct ordered_set timers; /* by time */
    TAILQ_HEAD(, tensord_op) tasks;
    TAILQ_HEAD(, tensord_op) events;
    long awaited;   /* pending operations that a close waits for */
    long exposed;   /* pending operations that let the daemon write to the caller's blocks */
    long notifying; /* operations that will have an event */
    long busy;      /* tasks under way */
    uint64_t snapshot_bytes; /* published, and not yet released */
    bool expects_releases;   /* waiting for those has not been in vain since one was read */

    struct wait *leader;
    int64_t leader_until;
    bool leader_is_stale; /* the descriptors to sleep on have changed */
    TAILQ_HEAD(, wait) followers;
    bool wake_is_pending; /* tensord_wake */
    int wake_fd;          /* an eventfd for the leader */
    struct loop_descriptors loop;
};

/* `error` may be NULL. */
bool client_is_inherited(const tensord_client *client, struct error *error);
bool client_is_open(const tensord_client *client, struct error *error);

/* A public call begins with one of these. client_lock fails only for NULL and after a fork, and
 * client_enter also after a close. */
bool client_lock(tensord_client *client);
bool client_enter(tensord_client *client, struct error *error);

/* Ends a public call: sends what is due, unlocks, and frees a client that nothing uses. */
void client_leave(tensord_client *client);

/* Around slow work within a call. Unlocking wakes the threads that have something to do now. */
void client_unlock(tensord_client *client);
void client_relock(tensord_client *client);

/* An operation whose task this waiter should run, or NULL. */
tensord_op *client_task_for(const tensord_client *client, const struct wait *wait);

/* When a timer is next due, or TENSORD_FOREVER. */
int64_t client_next_timer(const tensord_client *client);
