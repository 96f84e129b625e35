/* Threads for whatever can take milliseconds, so that the loop never does. */
#pragma once

#include "common/byte_queue.h"
#include "common/error.h"

#include <sys/queue.h>

struct event_base;
struct workers;

/* Each queue has threads of its own, so a job that is stuck delays no other kind. */
enum job_queue {
    /* These need a CPU, and get `threads_per_queue` at most. */
    QUEUE_COMPUTE, /* copies, checksums, parsing */
    QUEUE_MEMORY,  /* registration, unmapping */
    /* These wait for somebody else, and get more threads, so that slow jobs leave room. */
    QUEUE_CLIENT,       /* user and group names, and closing what clients sent */
    QUEUE_ADAPTER,      /* an RDMA adapter's short commands: making queues, small registrations */
    QUEUE_CONNECT,      /* RoCE connects, which look a neighbour up */
    QUEUE_GUESS,        /* the same, on paths that are likely to be dead; proofs of GPUs */
    QUEUE_TEARDOWN,     /* destroying queues and registrations, which a dead path can hold up */
    QUEUE_CLIENT_FILES, /* reading a file that a client passed */
    QUEUE_HOST,         /* the survey of devices, and the daemon's own files */
    QUEUE_COUNT,
    QUEUE_LOOKUP = QUEUE_CLIENT,
};

/* Lives inside the object that it works for, which must stay until `finish` is called. */
struct job {
    void (*run)(struct job *job);    /* on a worker */
    void (*finish)(struct job *job); /* afterwards, on the loop */
    STAILQ_ENTRY(job) link;
};

struct workers *workers_new(struct event_base *base, unsigned threads_per_queue,
                            struct error *error);

/* Loop thread only. It cannot fail, and it never calls `finish` before it returns. */
void workers_submit(struct workers *workers, enum job_queue which, struct job *job);

/* Closes a descriptor that a client passed. That can block: it may be a lingering socket, a file on
 * a dead server, or the last hold on gigabytes. Loop thread only. */
void workers_close(struct workers *workers, int fd);

/* byte_queue_release, for a queue that may hold a backlog. Loop thread only. */
void workers_release(struct workers *workers, struct byte_queue *queue);

/* True when every job has finished. */
bool workers_are_idle(const struct workers *workers);

/* Runs and finishes what is left, then ends the threads. Accepts NULL. */
void workers_free(struct workers *workers);
