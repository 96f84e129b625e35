/* Bounds the content that peers may be sending to this daemon at once, to limits.arriving.
 *
 * A sender writes only into a buffer that the reader has offered, so the reader admits content by
 * offering its buffer a part at a time. Each priority has a window of bytes, which its users share
 * equally. Low priority always has a little, so it never starves. */
#pragma once

#include "daemon/rendezvous/account.h"
#include "daemon/rendezvous/sweep.h"
#include "daemon/rendezvous/timer.h"

struct receive;
struct rv_peer;

/* A receive's place in admission. */
struct permit {
    enum {
        PERMIT_NONE,
        PERMIT_EARLY, /* its buffer went with its first request, perhaps long before the publish */
        PERMIT_WAITING,
        PERMIT_GRANTED,
    } state;
    uint64_t bytes;
    int64_t since;
    TAILQ_ENTRY(receive) link;
};

/* All receives of one priority. */
struct inlet {
    TAILQ_HEAD(, inflow) turns; /* the users that wait; the first has the next turn */
    size_t users;               /* that wait or are admitted */
    uint64_t bytes;
};

struct admission {
    struct inlet inlets[2]; /* by whether the priority is low */
    TAILQ_HEAD(, receive) early;
    TAILQ_HEAD(, receive) granted;
    uint64_t early_bytes;
    int64_t early_active_at; /* when an early permit was last given or used */
    uint64_t low_window;
    int64_t fastest_low_part;
    struct sweep sweep;
    struct timer stall_timer;
};

void admission_init(struct admission *admission);

/* Whether the first request may offer a buffer of this size. Otherwise it asks for the metadata. */
bool admission_allows_early(struct receive *receive, uint64_t bytes);

/* For a receive whose tensor is there: how many of its missing bytes it may ask for. At 0 it waits
 * for receive_ask_for_part or receive_proceed. */
uint64_t admission_ask(struct receive *receive);

void admission_on_content(struct receive *receive, bool ends_part);
/* Any message or content shows that the peer is not frozen. */
void admission_on_heard(struct rv_peer *peer);

/* Gives back the permit or the place in the queue, if it has one. It calls nothing. */
void admission_leave(struct receive *receive);
