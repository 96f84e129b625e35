/* A client, and the one lock that guards all that belongs to it.
 *
 * There is no thread of the library's own. Of the threads that wait, one leads: it sleeps on the
 * socket, and hands events to their operations. The others sleep until what they wait for has
 * happened, or the lead is free. Nothing slow happens under the lock: making a region and copying
 * let go of it, and an event that calls for either leaves a chore for a waiting thread. */
#pragma once

#include "client/lib/api.h"
#include "client/lib/connection.h"
#include "client/lib/memory.h"
#include "client/lib/op.h"
#include "client/lib/sites.h"

#include <pthread.h>

/* How long a call waits for the daemon where it can go on without it. */
#define CLIENT_PATIENCE SECOND

/* A copy up to this size keeps the lock. */
#define CLIENT_BRIEF_COPY (64 * KIB)

#define CLIENT_MANIFESTS 16

struct wait {
    bool (*is_over)(const tensord_client *client, const tensord_op *op);
    tensord_op *op; /* or NULL */
    bool is_interruptible;
    bool is_nested; /* inside other work, so it does no chores */

    uint32_t is_woken;
    TAILQ_ENTRY(wait) links;
};

struct tensord_client {
    const bool *is_parent; /* in a page that a fork wipes */
    pthread_mutex_t lock;
    size_t users; /* the caller's handle, calls in progress, operations and blocks */
    bool closed;
    bool lingers; /* closed, but the connection has yet to end */

    char *socket;
    char *process;
    char *space;
    int64_t timeout;

    struct connection connection;
    struct memory memory;
    struct sites sites;

    uint64_t last_id;
    struct ordered_set ops; /* those of which the daemon has more to say, by epoch and id */
    size_t unanswered;      /* of those, the ones that a close waits for */
    size_t exposed;         /* and the ones that let the daemon write to the caller's blocks */
    size_t busy;            /* chores under way */
    size_t mappings;
    TAILQ_HEAD(, tensord_op) chores;
    TAILQ_HEAD(, tensord_op) events;

    struct wait *leader;
    TAILQ_HEAD(, wait) followers;
    bool leader_is_stale; /* the descriptors to sleep on have changed */
    bool wake_is_pending;
    int wake_fd;  /* an eventfd for the leader */
    int epoll_fd; /* tensord_fd, or -1 */
    int ready_fd; /* an eventfd in it, for work that has left the socket */
    bool is_ready;

    struct ordered_set sizes; /* see sizes.h */
    size_t size_count;
    struct manifest *manifests[CLIENT_MANIFESTS]; /* most recently used first */
};

bool client_is_inherited(const tensord_client *client, struct error *error);
bool client_is_open(const tensord_client *client, struct error *error);

/* A public call begins with one of these. client_lock fails only for NULL and after a fork, and
 * client_enter also after a close. */
bool client_lock(tensord_client *client);
bool client_enter(tensord_client *client, struct error *error);

/* Ends a public call: sends what is due, unlocks, and frees a client that nothing uses. */
void client_leave(tensord_client *client);

/* Around slow work within a call. */
void client_unlock(tensord_client *client);
void client_relock(tensord_client *client);

/* Makes progress until `wait->is_over`. It lets go of the lock meanwhile. */
tensord_wait_result client_wait(tensord_client *client, struct wait *wait, int64_t timeout);

/* Sends all that is queued, waiting a little if the socket is full. */
void client_send(tensord_client *client);

/* Wakes the threads that have something to do now. */
void client_wake_others(tensord_client *client);

/* The connection's descriptors have changed, or this one is about to close. */
void client_watch(tensord_client *client);
void client_unwatch(tensord_client *client, int fd);
