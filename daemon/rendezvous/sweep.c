#include "daemon/rendezvous/core.h"

#include <stdlib.h>

/* Between two readings of the clock, and before the next sweep has its turn. */
#define STEPS_IN_A_ROW 8

void sweep_queue(struct rendezvous *rv, struct sweep *sweep)
{
    if (!sweep->is_queued)
        TAILQ_INSERT_TAIL(&rv->sweeps, sweep, link);
    sweep->is_queued = true;
    wake_by(rv, 0);
}

void sweep_cancel(struct rendezvous *rv, struct sweep *sweep)
{
    if (sweep->is_queued)
        TAILQ_REMOVE(&rv->sweeps, sweep, link);
    sweep->is_queued = false;
}

bool sweep_advance(struct rendezvous *rv, struct sweep *sweep)
{
    if (sweep->step(rv, sweep))
        return true;
    sweep_cancel(rv, sweep);
    struct sweep *copy = sweep->is_copy ? sweep : NULL;
    if (sweep->finish)
        sweep->finish(rv, sweep);
    free(copy);
    return false;
}

static bool outlasts(struct rendezvous *rv, struct sweep *sweep, size_t steps)
{
    while (steps--)
        if (!sweep_advance(rv, sweep))
            return false;
    return true;
}

void sweep_run(struct rendezvous *rv, struct sweep *sweep)
{
    if (outlasts(rv, sweep, rv->pace.first_steps))
        sweep_queue(rv, sweep);
}

struct sweep *sweep_run_copy(struct rendezvous *rv, struct sweep *sweep, size_t size)
{
    if (!outlasts(rv, sweep, rv->pace.first_steps))
        return NULL;
    struct sweep *copy = malloc(size);
    if (!copy) {
        outlasts(rv, sweep, SIZE_MAX);
        return NULL;
    }
    memcpy(copy, sweep, size);
    copy->is_copy = true;
    sweep_queue(rv, copy);
    return copy;
}

void sweeps_continue(struct rendezvous *rv)
{
    if (TAILQ_EMPTY(&rv->sweeps))
        return;
    int64_t end = now(rv) + SLICE_TIME;
    size_t left = rv->pace.slice_steps;
    for (struct sweep *sweep; (sweep = TAILQ_FIRST(&rv->sweeps)) && left && now(rv) < end;) {
        TAILQ_REMOVE(&rv->sweeps, sweep, link);
        TAILQ_INSERT_TAIL(&rv->sweeps, sweep, link);
        size_t steps = MIN(left, STEPS_IN_A_ROW);
        left -= steps;
        outlasts(rv, sweep, steps);
    }
    if (!TAILQ_EMPTY(&rv->sweeps))
        wake_by(rv, 0);
}

void rendezvous_finish_sweeps(struct rendezvous *rv)
{
    while (!TAILQ_EMPTY(&rv->sweeps))
        sweeps_continue(rv);
}

void rendezvous_set_pace(struct rendezvous *rv, struct pace pace)
{
    rv->pace = pace;
}
