/* The connections of one uid, known before its name is. Work for them that can block takes only a
 * few workers at a time, so a user whose look-ups or closes hang delays nobody else. */
#pragma once

#include "common/ordered.h"
#include "daemon/workers.h"

#include <sys/types.h>

struct login_job {
    struct job job; /* set only `run` */
    void (*finish)(struct login_job *job);
    struct login_queue *queue;
};

struct login_queue {
    struct login *login;
    STAILQ_HEAD(, job) waiting;
    size_t count; /* waiting or running */
};

struct login {
    struct ordered_node node;
    struct ordered_set *all;
    struct workers *workers;
    uint64_t connections;
    struct login_queue lookups;
    struct login_queue closes;
};

/* Counts one more connection. NULL without memory. */
struct login *login_join(struct ordered_set *all, struct workers *workers, uid_t uid);
void login_leave(struct login *login);

void login_submit(struct login_queue *queue, struct login_job *job);

/* Closes a descriptor that the user passed. That can block: it may be a lingering socket, a file on
 * a dead server, or the last hold on gigabytes. */
void login_close(struct login *login, int fd);

/* Visits the descriptors that wait for a worker. It stops, with false, when `visit` gives that. */
bool logins_visit_closes(struct ordered_set *all, bool (*visit)(void *argument, uid_t uid, int fd),
                         void *argument);
