/* The life of an operation: docs/architecture.md draws its states.
 *
 * An operation is one request to the daemon, or a flow, whose children are requests. Events move it
 * on under the client's lock. Work that may let go of the lock is left as a task for a thread that
 * waits, and a flow and its children run one task at a time. All of these need the lock. */
#pragma once

#include "client/lib/memory/layout.h"
#include "client/lib/op/key.h"
#include "proto/local.pb-c.h"

enum op_state {
    OP_NEW,
    OP_ASKED,      /* the daemon has the request, or the flow is running */
    OP_CANCELLING, /* and has been told to end */
    OP_WORKING,    /* the daemon has answered, and a task has yet to deliver the result */

    /* From here on it has ended, and has a result or an error. */
    OP_STANDING, /* the daemon still keeps what `hold` says */
    OP_DRAINING, /* it failed early, and the daemon may still use its memory */
    OP_DONE,
};

/* What the daemon keeps for an operation that has succeeded. */
enum op_hold {
    HOLD_NONE,
    HOLD_UNTIL_FINISH,  /* a promise, or a share */
    HOLD_UNTIL_SUCCESS, /* a share, confirmed as soon as the result is in place */
    HOLD_UNTIL_UNMAP,   /* a share, which its mapping confirms */
    HOLD_UNTIL_RELEASE, /* a publication's memory */
};

enum op_owner {
    OWNER_NOBODY, /* it runs to its end unwatched */
    OWNER_CALLER,
    OWNER_FLOW,
    OWNER_GONE, /* it was freed, so the caller's memory is out of bounds */
};

struct op_type {
    const char *name;    /* as call stacks show it */
    uint64_t flags;      /* those that it takes, besides the ones for all */
    size_t options_size; /* for op_call */
    size_t details_size; /* of op->details, which start as zeros */
    bool name_is_prefix;
    bool is_receive;
    bool is_stream;
    bool is_awaited_by_close;

    /* Fills and sends the request. It may let go of the lock. */
    bool (*start)(tensord_op *op, const void *options, struct error *error);
    void (*free_details)(tensord_op *op);

    /* A request's events, which keep the lock. NULL for on_done means request_conclude. */
    void (*on_done)(tensord_op *op, const Pb__Done *done);
    void (*on_need_buffer)(tensord_op *op, const Pb__NeedBuffer *need);
    void (*on_fetch)(tensord_op *loan, const Pb__Fetch *fetch); /* for the loan of a publish */

    /* For a publish that may hold its request back. `submit` stands in for request_send, and
     * `on_cancel` hears of a cancel. All three keep the lock. */
    bool (*submit)(tensord_op *op, Pb__Request *request, struct error *error);
    void (*on_cancel)(tensord_op *op, const struct error *why);
    void (*on_release)(tensord_op *op);

    /* A flow's events, which keep the lock too. A child has ended or been released; the flow must
     * end early; the caller has finished a flow that takes tensord_finish while it runs. */
    void (*on_child)(tensord_op *op, tensord_op *child, tensord_event_kind kind);
    void (*on_stop)(tensord_op *op, const struct error *why);
    void (*on_finish)(tensord_op *op, const struct op_outcome *outcome);
    void (*on_confirm)(tensord_op *op); /* may be NULL: its shares are being used up */
};

typedef void op_task(tensord_op *op);

struct tensord_op {
    tensord_client *client;
    const struct op_type *type;
    size_t references; /* from its owner, the client's lists and a task that runs */
    _Atomic enum op_state state;
    enum op_hold hold;
    bool counts_at_close; /* its share does, so that confirming is not urgent */
    enum op_owner owner;

    uint64_t flags;
    uint64_t tag;
    struct tensord_site site;
    struct op_key key;
    struct ordered_node node; /* its epoch and id, in client->ops from ASKED until DONE */
    struct layout layout;
    bool exposes_memory; /* the request lets the daemon write to the caller's blocks */

    /* With TENSORD_GPU. The next four are the root's, for its children too. */
    tensord_fence *fence;
    bool exposes_gpu;      /* an adapter may write the caller's GPU memory */
    uint64_t window_bytes; /* see flow/gpu_read.c */
    LIST_HEAD(, gpu_read) window_line;
    char *slowdown;     /* for the result's warning */
    tensord_op *loan;   /* of a publish that lends GPU memory: see tensor/gpu_loan.h */
    tensord_op *lender; /* of that loan, until the release */
    bool is_being_read; /* by the loan, so that a release has to wait */
    tensord_release late_release;

    tensord_op *parent;
    TAILQ_HEAD(, tensord_op) children;
    TAILQ_ENTRY(tensord_op) siblings;

    op_task *task;
    bool is_busy; /* with its own task or a child's */
    unsigned waiters;
    int64_t tells_awaiting_at; /* see wait.c */
    TAILQ_ENTRY(tensord_op) task_links;
    op_task *on_timer; /* NULL: it has no timer */
    struct ordered_node timer;
    unsigned events; /* a bit for each tensord_event_kind not yet collected */
    TAILQ_ENTRY(tensord_op) event_links;

    tensord_error *error;
    _Atomic tensord_release release;
    struct tensord_result result;
    void *result_bytes; /* the user data, the JSON or the warning */
    tensord_block *block;
    const struct parts *parts; /* for tensord_op_part */
    tensord_op *described_by;  /* for a flow: the request that has its reference and its group */
    struct manifest *contents; /* for a flow whose group is not that request's; the flow owns it */
    char *reference;

    max_align_t details[]; /* the type's own, and then the key's strings */
};

static inline void *op_details(const tensord_op *op)
{
    return (void *)op->details;
}

static inline bool op_has_ended(const tensord_op *op)
{
    return op->state >= OP_STANDING;
}

static inline bool op_is_pending(const tensord_op *op)
{
    enum op_state state = op->state;
    return state == OP_ASKED || state == OP_CANCELLING;
}

static inline bool op_is_flow(const tensord_op *op)
{
    return op->type->on_stop;
}

static inline tensord_op *op_root(tensord_op *op)
{
    while (op->parent)
        op = op->parent;
    return op;
}

static inline uint64_t op_id(const tensord_op *op)
{
    return op->node.minor;
}

static inline uint64_t op_epoch(const tensord_op *op)
{
    return (uint64_t)op->node.major;
}

/* It has one reference, and no owner yet. */
tensord_op *op_new(tensord_client *client, const struct op_type *type, const struct op_key *key,
                   struct error *error);
tensord_op *op_ref(tensord_op *op);
void op_unref(tensord_op *op); /* accepts NULL */

/* Makes it ASKED, under this id on the present connection. */
void op_begin(tensord_op *op, uint64_t id);

/* Every change of state goes through here. Reaching DONE may free it. */
void op_move(tensord_op *op, enum op_state state);

/* Ends it, in `state`. Takes over `error`; NULL is success. */
void op_end_in(tensord_op *op, enum op_state state, tensord_error *error);

/* The same, in the state that its hold calls for. A failure gives back what it holds. */
void op_end(tensord_op *op, tensord_error *error);
void op_fail(tensord_op *op, const struct error *error);

/* A publication's memory is free again. */
void op_release(tensord_op *op, tensord_release reason);

/* Ends the promise or the share that it holds, or those of a flow's children. */
void op_settle(tensord_op *op, const struct op_outcome *outcome);

/* Keeps a terminated copy in op->result_bytes. */
bool op_keep_bytes(tensord_op *op, struct bytes bytes, struct error *error);

void op_add_task(tensord_op *op, op_task *task);

/* Runs its task now, if it has one and its flow is not busy. */
void op_run_task(tensord_op *op);

/* The timer replaces any that it had, and ends with the operation. `on_timer` keeps the lock. */
void op_set_timer(tensord_op *op, int64_t time, op_task *on_timer);
void op_clear_timer(tensord_op *op);

/* Only an operation with TENSORD_NOTIFY has events. */
void op_add_event(tensord_op *op, tensord_event_kind kind);

/* Gives it TENSORD_NOTIFY, and the events that it has missed. */
void op_start_notifying(tensord_op *op);

void op_drop_events(tensord_op *op);

/* Takes at most one event of each operation. */
size_t ops_take_events(tensord_client *client, struct tensord_event *events, size_t capacity);
