/* A flow is an operation made of requests, its children. It has no I/O of its own: whenever a child
 * ends, `advance` runs as a task, looks at the children, and starts the next ones.
 *
 * A flow that fails or is cancelled winds down: it cancels its receives, tells the other end, and
 * ends only when every child has. So its destinations are quiet, as a receive's are. All of these
 * need the client's lock, and starting a child may let go of it. */
#pragma once

#include "client/lib/op/call.h"

struct flow_type {
    struct op_type op; /* with FLOW_EVENTS */
    void (*advance)(tensord_op *op);
    void (*clean_up)(tensord_op *op); /* may be NULL; runs after each event while it winds down */
    void (*release)(tensord_op *op);  /* may be NULL; frees all but the arena and the children */
};

#define FLOW_EVENTS                                                                  \
    .is_awaited_by_close = true, .on_child = flow_on_child, .on_stop = flow_on_stop, \
    .free_details = flow_free

/* How the details of every flow begin. */
struct flow {
    struct arena arena;
    int64_t start;
    struct tensord_timing timing;
    int64_t deadline;         /* 0: none */
    int64_t fence_wait_start; /* 0: it has not had to wait */
    size_t running;           /* children that have not ended */
    tensord_op *failed_child; /* the first that has failed, until it is dropped */
    tensord_error *failure;   /* why it winds down */
};

static inline struct flow *flow_of(const tensord_op *op)
{
    return op_details(op);
}

void flow_on_child(tensord_op *op, tensord_op *child, tensord_event_kind kind);
void flow_on_stop(tensord_op *op, const struct error *why);
void flow_free(tensord_op *op);

/* A flow's start begins with the first, and ends with the second, which also advances it once. */
void flow_init(tensord_op *op, int64_t timeout);
bool flow_begin(tensord_op *op, struct error *error);

/* Has `advance` run soon. */
void flow_wake(tensord_op *op);

/* A `timeout_ns` for a request that must end by the flow's deadline. */
int64_t flow_time_left(const tensord_op *op);

/* Whether it may touch GPU memory now. If not, it is woken later, or has failed. It may let go of
 * the lock. */
bool flow_await_fence(tensord_op *op);

/* Adds memory that may be a GPU's to its layout, which keeps blocks alive, and to its fence. */
bool flow_hold_memory(tensord_op *op, const struct tensord_range *ranges, size_t count,
                      struct error *error);

/* Only the first failure counts. These return false, and the second takes over `error`. */
bool flow_fail(tensord_op *op, const struct error *error);
bool flow_fail_with(tensord_op *op, tensord_error *error);

/* Ends it, unless it has been cancelled meanwhile. */
void flow_succeed(tensord_op *op);

/* Starts a child. If that fails, so does the flow, and this gives NULL. */
tensord_op *flow_start(tensord_op *op, const struct op_type *type, const void *options,
                       const struct op_key *key);

/* Lets go of a child, if there is one: a receive is cancelled, a share given back and a promise
 * broken, but a publication stays. Returns NULL. */
tensord_op *flow_drop(tensord_op *child);

/* Copies that live as long as the flow. NULL stays NULL. */
bool flow_keep_text(tensord_op *op, const char **text, struct error *error);
bool flow_keep_key(tensord_op *op, struct op_key *key, struct error *error);
bool flow_keep_parts(tensord_op *op, const struct tensord_part **parts, size_t count,
                     struct error *error);

/* Also makes them fit for a cursor: with true counts, and none empty. */
bool flow_keep_ranges(tensord_op *op, const struct tensord_range **ranges, size_t *count,
                      uint64_t *bytes, struct error *error);

/* `array` is the address of a pointer. */
bool flow_keep_array(tensord_op *op, void *array, size_t count, size_t item_size,
                     struct error *error);
