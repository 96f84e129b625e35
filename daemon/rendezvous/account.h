/* What one user holds in this daemon, whether through its clients or through a peer. */
#pragma once

#include "common/error.h"
#include "common/ordered.h"

#include <bsd/sys/queue.h>

struct caller;
struct recorder;
struct rendezvous;

/* One user's part of one namespace. It lasts while the user has anything there. */
struct space_usage {
    RB_ENTRY(space_usage) links;
    size_t entries; /* tensors, failures, aborts and promises */
    uint64_t tensors;
    uint64_t bytes;
    struct bytes space;
};

/* One user's receives of one priority, as admission sees them. */
struct inflow {
    TAILQ_HEAD(, receive) waiting;
    TAILQ_ENTRY(inflow) link; /* while any waits */
    size_t receives;          /* waiting or admitted */
    uint64_t bytes;           /* admitted */
};

struct account {
    RB_ENTRY(account) links;
    struct rendezvous *rv;
    size_t references;
    struct bytes name; /* terminated too */

    /* Its part of each limit. */
    uint64_t entries;
    uint64_t parked_requests;
    uint64_t receives;
    uint64_t routes;
    uint64_t bookkeeping_bytes;
    uint64_t regions;
    uint64_t memory_bytes;
    uint64_t gpu_memory_bytes;
    uint64_t debug_table_bytes;
    struct ordered_set debug_tables; /* kept by daemon/local */

    struct recorder *recorders; /* kept by daemon/local; NULL unless the user is tracing */
    struct ordered_set callers; /* the connected ones, by number */
    int64_t inquiries_since;
    unsigned inquiries;

    uint64_t clients;
    uint64_t tensors;
    uint64_t tensor_bytes;
    RB_HEAD(usage_tree, space_usage) usages;
    size_t usage_count; /* of those with tensors */

    TAILQ_HEAD(, removal) removals; /* unfinished ones, oldest first */
    size_t removal_count;
    struct inflow inflows[2]; /* by whether the priority is low */
};

static inline const char *account_name(const struct account *account)
{
    return (const char *)account->name.data;
}

/* Finds or makes it, and takes a reference. NULL without memory. */
struct account *account_hold(struct rendezvous *rv, struct bytes name);
void account_unref(struct account *account); /* accepts NULL */

static inline struct account *account_ref(struct account *account)
{
    account->references++;
    return account;
}

/* For the time that it is connected. */
void account_add_caller(struct caller *caller);
void account_remove_caller(struct caller *caller);

/* In the order of their names. Each gives NULL if there is none. */
struct account *account_find(struct rendezvous *rv, struct bytes name);
struct account *account_at_or_after(struct rendezvous *rv, struct bytes name);
struct account *account_next(struct account *account);

/* Over all users. */
struct accounts_total {
    uint64_t tensors;
    uint64_t tensor_bytes;
    uint64_t most_memory_bytes; /* of any one */
};
struct accounts_total accounts_total(struct rendezvous *rv);

/* Counts one more entry in the namespace. NULL without memory. */
struct space_usage *usage_hold(struct account *account, struct bytes space);
void usage_unref(struct account *account, struct space_usage *usage); /* accepts NULL */
void usage_add_tensor(struct account *account, struct space_usage *usage, uint64_t bytes);
void usage_remove_tensor(struct account *account, struct space_usage *usage, uint64_t bytes);

struct space_usage *usage_at_or_after(struct account *account, struct bytes space);
struct space_usage *usage_after(struct account *account, struct bytes space);
struct space_usage *usage_next(struct space_usage *usage);

/* Whether limits.bookkeeping, and the user's share of it, have room for `size` more bytes. */
bool bookkeeping_check(const struct account *account, size_t size, struct error *error);

/* These count bytes against that limit, and add them to `charged`. Only the first can refuse. */
bool bookkeeping_charge(struct account *account, size_t *charged, size_t size, struct error *error);
void bookkeeping_add(struct account *account, size_t *charged, size_t size);
void bookkeeping_refund(struct account *account, size_t *charged);
