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

#define LOCAL_PROTOCOL_VERSION 1
#define LOCAL_FEATURES \
    (LOCAL_FEATURE_TRIM | LOCAL_FEATURE_MORE_TOPICS | LOCAL_FEATURE_DIES_WITH_CLIENT)
#define PROCESS_NAME_MAX 127

struct local {
    struct local_services services;
    struct listener *listener;
    int pidfd; /* the daemon's own, or -1 */
    bool is_stopping;
    LIST_HEAD(, client) clients;
    struct ordered_set accounts; /* by uid */
};

/* It outlives its connection for as long as a tensor, a verdict or a job refers to it. */
struct client {
    struct caller caller;
    struct local *local;
    struct identity identity;
    char process[PROCESS_NAME_MAX + 1];
    uint64_t features;
    struct job lookup;

    bool is_connected;
    bool has_greeted;
    bool is_reading;
    bool has_lost_output; /* an event could not be queued, so the connection must end */
    bool is_leaving;
    bool is_write_blocked;
    uint64_t unhurried_id; /* the request being handled, if its Done may wait */
    LIST_ENTRY(client) link;
    struct stream stream;
    struct event *readable;
    struct event *writable;
    struct event *flush;  /* at the end of this pass of the loop, or after a delay */
    struct event *resume; /* takes up requests that are read but not yet handled */
    struct event *exited;

    struct ordered_set regions;
    uint64_t region_count;
    uint64_t region_bytes;
    int64_t refusal_logged_at; /* when a region of its was last logged as refused */
    int64_t trimmed_at;        /* when it was last sent Trim */
    uint32_t refused_region;   /* the last that could not be attached */
    struct error *refusal;     /* why that was, or why the client is leaving; may be NULL */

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
void client_disconnect(struct client *client, const char *how);
bool client_greet(struct client *client, const Pb__Request *request, struct error *error);
/* An event that is not urgent may wait a few milliseconds for another. */
void client_send(struct client *client, const Pb__Event *event, bool is_urgent);
void client_hurry(struct client *client);

/* Root and the daemon's own user see everyone's clients, waits and reports: for them, NULL. */
const char *client_visible_user(const struct client *client);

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
};
struct pending_reply *pending_reply_new(struct client *client, uint64_t id, struct error *error);
void pending_reply_free(struct pending_reply *pending);

/* regions.c. On a refusal, `trimmed` is how many others were asked to give memory back. */
bool client_attach(struct client *client, const Pb__Attach *attach, uint64_t *trimmed,
                   struct error *error);
bool client_detach(struct client *client, uint32_t id, struct error *error);
void client_detach_all(struct client *client);
/* The list holds its memory until local_free_ranges. */
struct range_list *client_ranges(struct client *client, Pb__Range *const *ranges, size_t count,
                                 struct error *error);

/* tables.c. Unless it fails, the reply follows when the table has loaded. */
bool client_add_table(struct client *client, uint64_t id, const Pb__AddTable *add,
                      struct error *error);
void client_free_tables(struct client *client);
/* The innermost frame as text, or NULL. The caller frees it. */
char *site_line(const struct site *site);

/* queries.c. Unless it fails, it replies, now or later. */
bool client_query(struct client *client, const struct call *call, const Pb__Query *query,
                  struct error *error);
