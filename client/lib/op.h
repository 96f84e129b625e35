/* The life of an operation. It is freed once the caller, the daemon, the queue of events and any
 * chore have all let go. All of these need the client's lock, but for the public call's. */
#pragma once

#include "client/lib/layout.h"
#include "client/lib/sites.h"
#include "common/tensor.h"
#include "proto/local.pb-c.h"

struct op_type {
    const char *name;    /* as call stacks show it */
    uint64_t flags;      /* those that it takes, besides the ones for all */
    size_t options_size; /* for op_call */
    bool name_is_prefix;
    bool is_publish;
    bool is_receive;
    bool is_awaited_by_close;

    /* Fills and sends the request. It may let go of the lock. */
    bool (*start)(tensord_op *op, const void *options, struct error *error);

    /* Events. These keep the lock, and leave slow work to a chore. NULL for on_done: op_conclude.
     */
    void (*on_done)(tensord_op *op, const Pb__Done *done);
    void (*on_need_buffer)(tensord_op *op, const Pb__NeedBuffer *need);
};

/* NULL reads as empty. */
struct op_key {
    const char *peer;
    const char *space;
    const char *name;
    int64_t step;
    uint64_t boot;
    uint64_t publication;
};

struct tensord_op {
    tensord_client *client;
    const struct op_type *type;
    uint64_t flags;
    uint64_t tag;
    struct tensord_site site;
    struct op_key key; /* its strings follow the struct */

    struct ordered_node node; /* its epoch and id */
    bool is_listed;           /* in client->ops */
    bool is_answered;         /* its Done has come */
    bool is_exposed;          /* counted in client->exposed */
    bool is_owned;            /* the caller has a handle */
    bool is_abandoned;        /* the caller had one */
    bool is_cancelled;
    bool is_standing; /* a promise or a share that waits for Finish */
    bool is_busy;
    _Atomic bool has_ended;
    _Atomic tensord_release release;
    unsigned waiters;
    unsigned events; /* a bit for each tensord_event_kind not yet collected */
    void (*chore)(tensord_op *op);
    TAILQ_ENTRY(tensord_op) chore_links;
    TAILQ_ENTRY(tensord_op) event_links;

    struct layout layout;
    tensord_block *block; /* the result's */
    tensord_error *error;
    char *reference;
    struct tensord_result result;
    void *result_bytes;      /* the user data, or the JSON */
    struct reading *reading; /* a receive's own state; see receive.h */
};

/* A public call is these two. The first also clears *result. `options` begin with
 * TENSORD_COMMON_OPTIONS, whose key counts unless `key` is given. */
bool op_read_options(void *ours, size_t size, const void *theirs, tensord_op **result,
                     struct error *error);
tensord_status op_run(tensord_client *client, const struct op_type *type, struct caller caller,
                      const void *options, const struct op_key *key, tensord_op **result,
                      tensord_error **error_out);

/* Both, for the options of a publish, a fail, a query or a key. */
tensord_status op_call(tensord_client *client, const struct op_type *type, struct caller caller,
                       const void *given, tensord_op **result, tensord_error **error_out);

/* Copies a key's strings to `text`, which has room for op_key_size bytes. */
size_t op_key_size(const struct op_key *key);
struct op_key op_key_copy(const struct op_key *key, char *text);

tensord_op *op_new(tensord_client *client, const struct op_type *type, const struct op_key *key,
                   struct error *error);

/* Frees it, if all have let go. */
void op_collect(tensord_op *op);

/* Gives the request an id, and queues it on the present connection. */
bool op_queue(tensord_op *op, Pb__Request *request, int fd, struct error *error);

/* The same with the key and site, after connecting and announcing the site and the layout. */
bool op_send(tensord_op *op, Pb__Request *request, struct error *error);

/* Takes over `error`; NULL is success. */
void op_end(tensord_op *op, tensord_error *error);
void op_fail(tensord_op *op, const struct error *error);

/* Ends it as `done` says. */
void op_conclude(tensord_op *op, const Pb__Done *done);

/* NULL for a success. */
tensord_error *op_error_of(const Pb__Done *done);

/* Keeps a terminated copy in op->result_bytes. */
bool op_keep_bytes(tensord_op *op, struct bytes bytes, struct error *error);

/* Leaves work that may let go of the lock to a waiting thread. */
void op_add_chore(tensord_op *op, void (*chore)(tensord_op *op));
void op_do_chore(tensord_op *op);

/* Its Finish is on the way. */
void op_stand_down(tensord_op *op);

void op_cancel(tensord_op *op, const char *why);

/* The caller's handle is gone. It may let go of the lock. */
void op_abandon(tensord_op *op);

bool op_has_ended(const tensord_client *client, const tensord_op *op);

static inline uint64_t op_id(const tensord_op *op)
{
    return op->node.minor;
}

static inline uint64_t op_epoch(const tensord_op *op)
{
    return (uint64_t)op->node.major;
}

/* How a connection ended. */
enum loss {
    LOSS_SOCKET,       /* the daemon may be dying, and may still touch memory */
    LOSS_GONE,         /* its process has ended */
    LOSS_DISCONNECTED, /* it may live on, and still serve what was published */
    LOSS_CLOSED,       /* by the caller */
};

void ops_dispatch(tensord_client *client, const Pb__Event *event);
void ops_lose(tensord_client *client, uint64_t epoch, enum loss loss);

/* For a close: cancels receives, and lets go of promises and shares. */
void ops_give_up(tensord_client *client);

bool ops_take_event(tensord_client *client, struct tensord_event *event);
void ops_drop_events(tensord_client *client);
