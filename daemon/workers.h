/* Threads for whatever can take milliseconds, so that the loop never does. */
#pragma once

#include "common/error.h"

#include <sys/queue.h>

struct event_base;
struct workers;

/* Each queue has threads of its own, so a stuck name lookup delays no copy. */
enum job_queue {
    QUEUE_COMPUTE, /* copies, checksums, parsing */
    QUEUE_MEMORY,  /* registration, unmapping */
    QUEUE_LOOKUP,  /* host and user names */
    QUEUE_COUNT,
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

/* True when every job has finished. */
bool workers_are_idle(const struct workers *workers);

/* Runs and finishes what is left, then ends the threads. Accepts NULL. */
void workers_free(struct workers *workers);
