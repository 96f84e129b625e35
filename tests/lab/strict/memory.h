/* Protection domains, registrations, and the locked memory that queues take. */
#pragma once

#include "tests/lab/strict/adapter.h"

/* Set in the keys of a registration with relaxed ordering, so that the writer can tell. */
#define KEY_RELAXED (1U << 31)

struct domain {
    struct ibv_pd *verbs;
    struct adapter *adapter;
    unsigned children; /* registrations and queue pairs */
    void *by_key;      /* a search tree of its registrations */
};

/* Where the bytes of `piece` are, or NULL after a finding. Needs the lock. */
const void *domain_resolve(const struct domain *domain, const struct ibv_sge *piece);

/* An adapter's queues are pinned and Soft-RoCE's are not, so this pins as many bytes of ballast.
 * Returns false with errno. With no limit on locked memory, `*charge` stays NULL. */
bool ballast_charge(const struct adapter *adapter, size_t size, struct ibv_mr **charge);
void ballast_refund(struct ibv_mr *charge);
