/* Work that may touch a million things, done a slice at a time so that the loop keeps turning.
 *
 * The event that starts a sweep first records what has happened, where every lookup sees it. The
 * sweep then only tidies up, and other events may come between any two of its steps. */
#pragma once

#include "common/util.h"

#include <bsd/sys/queue.h>

struct rendezvous;

struct sweep {
    /* Does one small thing. Returns false, having done nothing, when no work is left. */
    bool (*step)(struct rendezvous *rv, struct sweep *sweep);
    /* After the last step. It may free the object that holds the sweep, and may be NULL. */
    void (*finish)(struct rendezvous *rv, struct sweep *sweep);
    TAILQ_ENTRY(sweep) link;
    bool is_queued;
    bool is_copy;
};

/* For a sweep inside a lasting object. sweep_run takes the first few steps at once, so a small
 * event is over when it returns. sweep_queue takes none, and so may be called from anywhere. */
void sweep_run(struct rendezvous *rv, struct sweep *sweep);
void sweep_queue(struct rendezvous *rv, struct sweep *sweep);
void sweep_cancel(struct rendezvous *rv, struct sweep *sweep);

/* As sweep_run, for a sweep that is the first member of `size` bytes on the stack. If work is left,
 * it queues and returns a copy. Without memory for one, it does all the work now. */
struct sweep *sweep_run_copy(struct rendezvous *rv, struct sweep *sweep, size_t size);

/* Takes one step. False if the sweep has finished instead. */
bool sweep_advance(struct rendezvous *rv, struct sweep *sweep);

/* Gives the queued sweeps one slice. */
void sweeps_continue(struct rendezvous *rv);
