/* Taking many entries out of the table: a drop, a clear, an abort, keep_last.
 *
 * An entry that an unfinished removal covers, and that is older than it, is doomed. Lookups treat
 * it as gone, although the removal's sweep has yet to reach it. */
#pragma once

#include "daemon/rendezvous/table.h"

enum removal_kind {
    REMOVAL_DROP,         /* tensors, failures and aborts */
    REMOVAL_EVICT,        /* tensors, whose reads in flight still finish */
    REMOVAL_FAIL,         /* tensors, and the readers that wait fail too */
    REMOVAL_FAIL_READERS, /* only those readers */
};

enum removal_reach {
    REACH_NAME,
    REACH_MEMBERS,    /* the name, its shards, and at all steps the items of its queue */
    REACH_OTHER_RUNS, /* only the name's shards */
    REACH_PREFIX,
    REACH_ALL_SPACES, /* the prefix, in every namespace that the owner uses */
};

struct removal_order {
    enum removal_kind kind;
    enum removal_reach reach;
    struct account *owner;
    int64_t first_step;
    int64_t last_step;
    uint32_t spared_steps; /* this many of the name's highest tensors stay */
    uint64_t spared_run;
    struct cause *cause; /* for readers; NULL in an eviction */

    removal_done *done; /* or NULL */
    struct caller *caller;
    uint64_t tag;
};

/* It takes its own references. The key's step is not used. */
void removal_start(struct rendezvous *rv, const struct tensor_key *key,
                   const struct removal_order *order);

/* If the user has very many unfinished removals, advances the oldest and returns true. */
bool removals_relieve(struct rendezvous *rv, struct account *account);

bool publication_is_doomed(const struct publication *publication);
/* It is doomed, and its reads in flight will fail. */
bool publication_is_being_revoked(const struct publication *publication);
bool rule_is_doomed(const struct rule *rule);

/* For an event that needs the key now. It does not wait for the sweep. */
void publication_remove_if_doomed(struct rendezvous *rv, struct name *name, int64_t step);

static inline struct publication *publication_find_live(struct name *name, int64_t step)
{
    struct publication *publication = publication_find(name, step);
    return publication && !publication_is_doomed(publication) ? publication : NULL;
}

/* The cause that an unfinished removal has yet to give to a waiting reader, or NULL. Only a removal
 * that began between the two sequence numbers counts. */
struct cause *removal_cause_for(struct rendezvous *rv, const struct name *name, int64_t step,
                                bool or_later, uint64_t after, uint64_t before);
