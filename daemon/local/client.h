/* One local client, and the state that the files of this folder share. */
#pragma once

#include "common/arena.h"
#include "common/features.h"
#include "daemon/limits.h"
#include "daemon/local/identity.h"
#include "daemon/local/local.h"
#include "daemon/local/stream.h"
#include "proto/local.pb-c.h"

#include <bsd/sys/queue.h>
#include <event2/util.h>

#define LOCAL_PROTOCOL_VERSION 1
#define LOCAL_FEATURES                                                                  \
    (LOCAL_FEATURE_TRIM | LOCAL_FEATURE_PRIORITY | LOCAL_FEATURE_WAIT_FOR_PEER |        \
     LOCAL_FEATURE_MORE_TOPICS | LOCAL_FEATURE_DIES_WITH_CLIENT | LOCAL_FEATURE_WATCH | \
     LOCAL_FEATURE_INSIGHT | LOCAL_FEATURE_ANNEX | LOCAL_FEATURE_GPU)
#define PROCESS_NAME_MAX 127

struct local {
    struct local_services services;
    struct listener *listener;
    int pidfd; /* the daemon's own, or -1 */
    bool is_stopping;
    bool is_paused;                  /* for an upgrade */
    LIST_HEAD(, client) clients;     /* the connected ones */
    LIST_HEAD(, client) all_clients; /* with those that have gone */
    LIST_HEAD(, client_region) regions;
    LIST_HEAD(, pending_reply) pending_replies;
    struct pending_reply *upgrade_request; /* or NULL */
    uint64_t last_client_number;
    struct ordered_set logins; /* by uid */

    LIST_HEAD(, recorder) recorders;

    /* turns.c */
    TAILQ_HEAD(client_queue, client) queue;
    struct event *queue_timer;
    uint64_t counted_turn;
    int64_t time_spent; /* on clients, in that turn of the loop */

    /* compaction.c */
    TAILQ_HEAD(, client) wasteful;
    struct event *compaction_timer;
    bool is_compacting;
};

/* It outlives its connection for as long as a tensor, a region or a job refers to it. */
struct client {
    struct caller caller;
    struct local *local;
    struct client_identity identity;
    char process[PROCESS_NAME_MAX + 1];
    uint64_t features;
    bool is_operator; /* root, or the daemon's own user */
    struct login_job lookup;

    bool is_connected;
    bool has_greeted;
    bool is_reading;
    bool is_readable;
    bool is_queued;
    bool has_lost_output; /* an event could not be queued, so the connection must end */
    bool is_leaving;
    bool is_write_blocked;
    uint64_t unhurried_id; /* the request being handled, if its Done may wait */
    LIST_ENTRY(client) link;
    LIST_ENTRY(client) in_all;
    TAILQ_ENTRY(client) in_queue;
    struct client_stream stream;
    struct event *readable;
    struct event *writable;
    struct event *flush; /* at the end of this pass of the loop, or after a delay */
    struct event *exited;

    struct ordered_set regions;
    uint64_t region_count;
    uint64_t region_bytes; /* of its memfds */
    LIST_HEAD(, gpu) gpus;
    int64_t refusal_logged_at; /* when a region of its was last logged as refused */
    int64_t trimmed_at;        /* when it was last sent Trim */
    uint32_t refused_region;   /* the last that could not be attached */
    struct error *refusal;     /* why that was, or why the client is leaving; may be NULL */

    /* Once it has gone. */
    bool wants_compaction;
    bool is_being_compacted;
    uint64_t compacted_until; /* the birth of a tensor */
    TAILQ_ENTRY(client) in_wasteful;

    struct ordered_set tables;
    uint64_t peer_queries; /* pings and doctors under way */
};

static inline struct client *client_of(struct caller *caller)
{
    return CONTAINER_OF(caller, struct client, caller);
}

static inline struct context *client_context(const struct client *client)
{
    return client->local->services.context;
}

/* client.c. It takes `fd`, and tells the client if it cannot be served. */
void client_accept(struct local *local, int fd);
/* Its parts, which an upgrade also uses. A new client has no connection, and one reference. */
struct client *client_new(struct local *local);
/* Takes `fd` unless it fails. The identity's credentials must be there. */
bool client_connect(struct client *client, int fd, struct error *error);
/* With the identity's names. False without memory. */
bool client_open_account(struct client *client);
void client_start_lookup(struct client *client);
void client_watch_process(struct client *client, int pidfd);
void client_set_reading(struct client *client, bool is_reading);
/* Reads and handles requests, until `end` at the latest. */
void client_take_turn(struct client *client, int64_t end);
void client_disconnect(struct client *client, const char *how);
bool client_greet(struct client *client, const Pb__Request *request, struct error *error);
/* An event that is not urgent may wait a few milliseconds for another. */
void client_send(struct client *client, const Pb__Event *event, bool is_urgent);
void client_hurry(struct client *client);

/* turns.c. client_ask_for_turn may serve the client before it returns. */
void client_ask_for_turn(struct client *client);
void client_join_queue(struct client *client);
void client_leave_queue(struct client *client);
bool local_has_time(struct local *local);
void local_serve_queue(evutil_socket_t fd, short what, void *argument);

/* requests.c. False if the client broke the protocol. */
bool client_handle(struct client *client, const Pb__Request *request, struct error *error);

/* replies.c. `error` is NULL for a success. Id 0 gets no reply. */
void client_reply(struct client *client, uint64_t id, const struct error *error);
void client_reply_with(struct client *client, uint64_t id, Pb__Done *done);
void client_remember_refusal(struct client *client, uint32_t region, const struct error *error);
/* Reports a request that a limit refused, and replies. */
void client_reply_over_limit(struct client *client, const struct call *call, const char *phase,
                             bool is_reader, const struct error *error);

/* An answer that comes later, perhaps after the client has gone. */
struct pending_reply {
    struct client *client;
    uint64_t id;
    LIST_ENTRY(pending_reply) link;
    size_t query_size;
    uint8_t query[]; /* packed, so that the next binary can ask it again after an upgrade */
};
/* `query` is NULL for another kind of request. */
struct pending_reply *pending_reply_new(struct client *client, uint64_t id, const Pb__Query *query,
                                        struct error *error);
void pending_reply_free(struct pending_reply *pending);

/* regions.c. On a refusal, `trimmed` is how many others were asked to give memory back. */
bool client_attach(struct client *client, const Pb__Attach *attach, uint64_t *trimmed,
                   struct error *error);
bool client_detach(struct client *client, uint32_t id, struct error *error);
void client_detach_all(struct client *client);
/* The list holds its memory until local_free_ranges. */
struct range_list *client_ranges(struct client *client, Pb__Range *const *ranges, size_t count,
                                 struct error *error);

/* gpu.c. The first finds or makes the client's record of a GPU. */
struct gpu *client_gpu(struct client *client, struct bytes address, struct error *error);
void client_free_gpus(struct client *client);
/* Unless it fails, the reply follows when the proof is over. */
bool client_prove(struct client *client, uint64_t id, const Pb__Prove *prove, struct error *error);
void client_supply(struct client *client, const struct call *call, const Pb__Supply *supply);
void client_note_gpu(struct client *client, const Pb__GpuNote *note);

/* tables.c. Unless it fails, the reply follows when the table has loaded. */
bool client_add_table(struct client *client, uint64_t id, const Pb__AddTable *add,
                      struct error *error);
void client_free_tables(struct client *client);

/* query_keys.c: the "users" of `status`, as far as this client may see them. */
json_t *client_describe_users(const struct client *client);

/* queries.c. Unless it fails, it replies, now or later. */
bool client_query(struct client *client, const struct call *call, const Pb__Query *query,
                  struct error *error);
