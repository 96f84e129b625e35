/* A local process, as the protocol knows it. It lasts while anything that it made does. */
#pragma once

#include "common/ordered.h"

struct account;

struct caller {
    size_t references;
    struct account *account; /* its owner holds it; NULL only before the first call */
    uint64_t number;         /* its owner's name for it in a saved state; not 0 */
    const char *user;
    const char *groups; /* separated by commas */
    const char *process;
    uint32_t pid;
    void (*destroy)(struct caller *caller);
    /* Where the last event for it ends, in the stream of all its events. Its owner sets this. */
    uint64_t events_end;

    struct ordered_node in_account; /* while it is connected */

    /* Kept by rendezvous. */
    struct ordered_set receives;     /* by tag */
    struct ordered_set promises;     /* by tag */
    struct ordered_set publications; /* by age */
    struct ordered_set unwritten;    /* receives, by where their success ends among its events */
    uint64_t events_written;
    bool is_confirming;   /* a sweep is working through `unwritten` */
    uint64_t gone_at;     /* a sequence number; 0 while it lives */
    const char *how_gone; /* a constant that completes "the process ..." */
    size_t receive_count;
    size_t promise_count;
    uint64_t slice_bytes; /* of its loans on GPUs, that it is asked to hold in shared memory */
    uint64_t awaited_tag; /* the receive for which it has last been blocked, */
    int64_t awaited_at;   /* and when */
    bool has_transferred; /* so it is more than somebody's look at the status */
};

/* A place in a caller's code. Only a failure looks into it. */
struct site {
    struct caller *caller;
    uint32_t table;
    int64_t handle;
};

static inline struct site site_hold(struct site site)
{
    if (site.caller)
        site.caller->references++;
    return site;
}

static inline void caller_unref(struct caller *caller)
{
    if (caller && --caller->references == 0)
        caller->destroy(caller);
}
