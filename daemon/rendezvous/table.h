/* What this daemon offers: publications, the rules that answer in their place, and records of keys
 * that are gone. All hang from their name, by step. */
#pragma once

#include "daemon/rendezvous/core.h"

/* Names are ordered by namespace and then bytes, so those under one prefix are neighbours. */
struct name {
    RB_ENTRY(name) links;
    size_t references; /* one for each thing that hangs from it or points to it */
    struct ordered_set publications;
    size_t publication_count;
    struct ordered_set news; /* its publications and its members', by shelf and then by number */
    size_t shard_count;      /* among those */
    struct ordered_set rules;
    struct ordered_set records;
    struct ordered_set parked;        /* requests for exactly their step */
    struct ordered_set parked_newest; /* requests for their step or a later one */
    bool is_waking;
    uint64_t last_publisher; /* a caller's number, or 0 */
    struct bytes space;
    struct bytes text;
};

struct name *name_find(struct rendezvous *rv, const struct tensor_key *key);
/* Finds or makes it, and takes a reference. NULL without memory. */
struct name *name_hold(struct rendezvous *rv, const struct tensor_key *key);
void name_unref(struct rendezvous *rv, struct name *name);

struct name *name_at_or_after(struct rendezvous *rv, const struct tensor_key *key);
struct name *name_next(struct name *name);
struct name *name_previous(struct name *name);
bool name_is_under(const struct name *name, const struct tensor_key *prefix);

static inline struct name *name_ref(struct name *name)
{
    name->references++;
    return name;
}

static inline struct tensor_key name_key(const struct name *name, int64_t step)
{
    return (struct tensor_key){name->space, name->text, step};
}

/* Whether limits.tensors has room for one more of this user's tensors or rules. */
static inline bool table_check_room(const struct rendezvous *rv, const struct account *account,
                                    struct error *error)
{
    const struct limit_settings *limits = &rv->settings->limits;
    return share_check(
        limits,
        (struct limit_use){"tensors", limits->tensors, rv->counters->tensors, account->entries},
        error);
}

/* Claimed items sort first, so that a removal's sweep still meets one that is given back. */
enum shelf {
    SHELF_CLAIMED_ITEMS,
    SHELF_ITEMS,
    SHELF_STEPS, /* shards and plain tensors */
};

struct publication {
    struct ordered_node node;
    struct ordered_node in_caller; /* by birth */
    struct ordered_node in_news;   /* of `base` while it is listed, and then in `lingering` */
    struct name *name;
    struct name *base; /* the name of which it is a member, or else its own */
    struct label label;
    struct space_usage *usage;
    int64_t step;
    enum {
        PUBLICATION_WAITING, /* for the fully claimed one under its key to settle */
        PUBLICATION_LISTED,
        PUBLICATION_ENDED, /* out of the table; released once it has no holders */
    } state;
    enum release_reason reason;
    uint64_t number;
    struct publication *successor;
    LIST_HEAD(, serve) holders;
    LIST_HEAD(, serve) revoked_holders; /* those that have been told of `revocation` */
    uint32_t holder_count;
    uint32_t pins;            /* sweeps that need it to stay */
    struct cause *revocation; /* why reads in flight must fail, or NULL */
    bool is_lingering;        /* it has ended, but its reads in flight finish */

    bool keep;
    bool was_read;
    uint32_t readers_left;
    uint32_t claims;
    uint32_t keep_last;
    int64_t ttl;
    int64_t since;
    int64_t snapshot_time;
    struct timer timer;

    struct site site;
    uint64_t tag;
    bool is_snapshot;
    bool dies_with_caller;
    bool has_checksum;
    uint64_t checksum;
    struct gpu_loan *gpu; /* or NULL; see staging.h */
    struct range_list *ranges;
    struct range_list *old_ranges; /* from before its bytes were moved, while holders read them */
    uint32_t old_range_holders;
    struct bytes user_data;
    size_t charged;
    struct tensor_meta meta;
};

static inline struct publication *publication_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct publication, node);
}

static inline struct publication *publication_in_caller(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct publication, in_caller);
}

static inline struct publication *publication_in_news(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct publication, in_news);
}

/* An item of a queue. Its step only counts its producer's items. */
static inline bool publication_is_item(const struct publication *publication)
{
    return publication->label.member_of && !publication->label.ranks;
}

/* Its place in the sequence of events. */
static inline uint64_t publication_birth(const struct publication *publication)
{
    return publication->in_caller.minor;
}

static inline struct publication *publication_find(struct name *name, int64_t step)
{
    return publication_of(ordered_find(&name->publications, step, 0));
}

static inline bool publication_has_free_share(const struct publication *publication)
{
    return publication->keep || publication->claims < publication->readers_left;
}

/* Makes one that is in no state yet, and checks no limit. It takes the ranges only on success. */
struct publication *publication_new(struct rendezvous *rv, const struct call *call,
                                    const struct publish_request *request);
/* Puts one that has its number in the table. False if its key is taken. */
bool publication_insert(struct publication *publication);
/* Sets its timer, whose meaning depends on its state. */
void publication_set_timer(struct rendezvous *rv, struct publication *publication, int64_t time);

void publication_renew(struct rendezvous *rv, struct publication *publication, int64_t ttl);

void publication_claim_share(struct publication *publication);

/* The two ends of a claim. The claimant still holds the publication. */
void publication_use_share(struct rendezvous *rv, struct publication *publication, bool was_read,
                           const char *user, const char *host);
void publication_return_share(struct rendezvous *rv, struct publication *publication);

/* Takes it out of the table for its owner, and fails the reads in flight with `cause`. */
void publication_revoke(struct rendezvous *rv, struct publication *publication,
                        enum release_reason reason, struct cause *cause);

/* Only takes it out of the table: a reader that has begun still gets it whole. */
void publication_evict(struct rendezvous *rv, struct publication *publication);

/* Lets publication_find_lingering find one that has ended. */
void publication_linger(struct rendezvous *rv, struct publication *publication);

/* The publication of that number, if it is leaving the table or has left it, and a reader that
 * still gets it whole holds a claim. Such a reader may go on in further requests. */
struct publication *publication_find_lingering(struct rendezvous *rv, struct name *name,
                                               int64_t step, uint64_t number);

/* Its caller has gone. */
void publication_orphan(struct rendezvous *rv, struct publication *publication);

/* A holder keeps it from being released, and reads the ranges that it had at that moment. */
struct serve;
void publication_add_holder(struct publication *publication, struct serve *serve);
void publication_remove_holder(struct rendezvous *rv, struct serve *serve);
void publication_unpin(struct rendezvous *rv, struct publication *publication);

/* As SavedRule.Kind in proto/saved.proto. */
enum rule_kind {
    RULE_FAILURE, /* of one key; the others are for a prefix */
    RULE_ABORT,
    RULE_PROMISE,
    RULE_BROKEN_PROMISE,
};

#define RULES(kind) (1U << (kind))
#define RULES_THAT_FAIL (RULES(RULE_FAILURE) | RULES(RULE_ABORT) | RULES(RULE_BROKEN_PROMISE))

struct rule {
    struct ordered_node node;
    struct ordered_node in_caller; /* a promise, by its tag */
    struct name *name;
    struct space_usage *usage;
    enum rule_kind kind;
    uint64_t birth; /* of a broken promise: when it broke */
    struct site site;
    struct cause *cause; /* NULL for a promise */
    int64_t since;
    struct timer timer;
};

static inline struct rule *rule_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct rule, node);
}

static inline struct rule *promise_in_caller(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct rule, in_caller);
}

struct rule_search {
    unsigned kinds;
    bool or_later;            /* a rule for a later step counts too */
    const struct site *owner; /* only this user's rules; NULL for anyone's */
};

/* The most specific rule that covers the key. */
struct rule *rule_find(struct rendezvous *rv, struct name *name, int64_t step,
                       struct rule_search search);
/* Makes one with no cause and no timer, and checks no limit. NULL without memory. */
struct rule *rule_new(struct rendezvous *rv, const struct site *site, const struct tensor_key *key,
                      enum rule_kind kind, uint64_t tag);
void rule_set_expiry(struct rendezvous *rv, struct rule *rule, int64_t time);
void rule_free(struct rendezvous *rv, struct rule *rule);

/* Keeps it for a NULL cause. Otherwise its readers get the cause. */
void promise_end(struct rendezvous *rv, struct rule *promise, struct cause *cause);
/* Breaks it if it is a promise whose caller has gone. */
void promise_break_if_abandoned(struct rendezvous *rv, struct rule *rule);

/* The record of a key that is gone. */
struct gone_key {
    struct ordered_node node;
    TAILQ_ENTRY(gone_key) link;
    struct name *name;
    enum release_reason reason;
    int64_t time;
    const char *host; /* of the last reader; these two are empty if there was none */
    char user[];
};

static inline struct gone_key *gone_key_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct gone_key, node);
}

/* Without memory, nothing is remembered. */
void history_add(struct rendezvous *rv, struct name *name, int64_t step, enum release_reason reason,
                 int64_t time, const char *user, const char *host);
/* False if the name has no record left. */
bool history_forget_one(struct rendezvous *rv, struct name *name);
/* Forgets towards that size, but no more than `most` records. */
void history_trim(struct rendezvous *rv, size_t records, size_t most);

/* What this daemon knows about a key that it cannot serve. */
struct diagnosis {
    struct error account; /* only its message counts */
    const struct site *site;
    enum stack_role role;
    struct bytes origin;
};
/* `groups` are those of the reader's user. */
void diagnose(const struct serve *serve, struct bytes groups, struct diagnosis *diagnosis);
