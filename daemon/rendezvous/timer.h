/* A time at which rendezvous does something. It lives inside its owner, and never allocates. */
#pragma once

#include "common/ordered.h"

struct rendezvous;

struct timer {
    struct ordered_node node;
    void (*fire)(struct rendezvous *rv, struct timer *timer); /* NULL while it is not set */
};

void timer_set(struct rendezvous *rv, struct timer *timer, int64_t time,
               void (*fire)(struct rendezvous *, struct timer *));
void timer_clear(struct rendezvous *rv, struct timer *timer);

static inline int64_t timer_time(const struct timer *timer)
{
    return timer->node.major;
}
