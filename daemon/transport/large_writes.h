/* The writes of a channel that go in chunks. They take turns, so that a short one does not wait
 * for a long one to end. Loop thread only. */
#pragma once

#include "daemon/transport/channel.h"

#include <bsd/sys/queue.h>

struct large_write;
TAILQ_HEAD(large_write_list, large_write);

/* Each write is in one of these lists. */
struct large_writes {
    struct large_write_list posting; /* the first has the next turn */
    struct large_write_list draining;
    struct large_write_list ended;
};

void large_writes_init(struct large_writes *writes);

/* Forgets every write, and touches no outbound. */
void large_writes_release(struct large_writes *writes);

/* Takes the outbound's `transport_data`. */
bool large_writes_add(struct large_writes *writes, struct outbound *outbound, struct error *error);

/* The write whose turn it is, or NULL. */
struct outbound *large_writes_next(const struct large_writes *writes);

/* A chunk of this write is under way: `posted` grows, and the turn passes on. */
void large_writes_post(struct large_writes *writes, struct outbound *outbound, uint64_t size);

/* One of the write's chunks no longer needs the source. */
void large_writes_retire(struct large_writes *writes, struct outbound *outbound);

/* It gets no more turns. */
void large_writes_stop(struct large_writes *writes, struct outbound *outbound);

/* A write for which `written` is due, or NULL. */
struct outbound *large_writes_pop_ended(struct large_writes *writes);
