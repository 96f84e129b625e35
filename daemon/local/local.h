/* The Unix socket: clients, their regions and their requests. Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/rendezvous/rendezvous.h"

#include <jansson.h>

struct daemon;
struct debug_store;
struct local;
struct peers;
struct reports;

/* The parts of the daemon that requests reach. */
struct local_services {
    struct context *context;
    struct rendezvous *rv;
    struct peers *peers;
    struct reports *reports;
    struct debug_store *debug_store;
    json_t *(*status)(struct daemon *daemon); /* without "clients" and "users" */
    bool (*start_upgrade)(struct daemon *daemon, struct error *error);
    struct daemon *daemon;
};

/* Listens on `socket_fd`, which it takes, or if that is -1 on the settings' socket. */
struct local *local_new(const struct local_services *services, int socket_fd, struct error *error);

/* Takes no more clients, and no more publishes, receives or promises. */
void local_stop_accepting(struct local *local);

/* Sends what it can of what is queued, and closes every connection. */
void local_close_all(struct local *local);

/* Once rendezvous holds nothing and the workers are idle. Accepts NULL. */
void local_free(struct local *local);

/* The most descriptors that one client has here. */
uint64_t local_most_descriptors(const struct local *local);

/* The parts of rendezvous_io that concern clients. */
void local_on_done(struct caller *caller, uint64_t tag, const struct outcome *outcome);
void local_on_need_buffer(struct caller *caller, uint64_t tag, const struct tensor_meta *meta,
                          uint64_t bytes);
void local_on_released(struct caller *caller, uint64_t tag, enum release_reason reason,
                       bool is_snapshot);
void local_on_fetch(struct caller *caller, uint64_t tag, uint64_t ticket,
                    const struct range_list *selection);
struct bytes local_describe_site(const struct site *site, enum stack_role role, struct bytes origin,
                                 enum stack_audience audience);
char *site_line(const struct site *site);
void local_on_hint(struct caller *caller, uint64_t tag, const char *text);
void local_on_traced(struct account *account, const struct traced *event);
struct bytes local_answer_ask(struct local *local, struct account *account, struct bytes question,
                              struct error *error);
char *local_list_for_peer(struct rendezvous *rv, const struct tensor_key *prefix, struct bytes page,
                          struct error *error);
void local_free_ranges(struct range_list *ranges);
