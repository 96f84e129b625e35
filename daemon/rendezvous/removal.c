#include "daemon/rendezvous/removal.h"

#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/serve.h"

#include <inttypes.h>

/* Each lookup goes through its user's unfinished removals, so they must stay few. */
#define REMOVALS_PER_USER 32

enum removal_phase {
    PHASE_SPARING,
    PHASE_RULES,
    PHASE_TENSORS,
    PHASE_MEMBERS,
    PHASE_READERS,
    PHASE_HISTORY,
};

struct removal {
    struct sweep sweep;
    struct removal_order order;
    uint64_t birth;
    TAILQ_ENTRY(removal) in_account;
    LIST_ENTRY(removal) in_failing;
    uint64_t removed;
    uint64_t anothers;

    /* Where the sweep is. */
    struct name *name; /* NULL at the end */
    enum removal_phase phase;
    int64_t next_major;
    uint64_t next_minor;

    size_t space_size;
    size_t text_size;
    uint8_t space[TENSOR_SPACE_MAX];
    uint8_t text[TENSOR_NAME_MAX];
};

static struct tensor_key key_of(const struct removal *removal)
{
    return (struct tensor_key){{removal->space, removal->space_size},
                               {removal->text, removal->text_size},
                               removal->order.first_step};
}

static bool fails_readers(const struct removal *removal)
{
    return removal->order.kind == REMOVAL_FAIL || removal->order.kind == REMOVAL_FAIL_READERS;
}

static bool is_for_prefix(const struct removal_order *order)
{
    return order->reach == REACH_PREFIX || order->reach == REACH_ALL_SPACES;
}

static bool covers(const struct removal *removal, const struct name *name)
{
    struct tensor_key key = key_of(removal);
    enum removal_reach reach = removal->order.reach;
    return (reach == REACH_ALL_SPACES || bytes_equal(name->space, key.space)) &&
           (is_for_prefix(&removal->order) ? bytes_start_with : bytes_equal)(name->text, key.name);
}

static bool covers_entry(const struct removal *removal, const struct name *name, int64_t step,
                         uint64_t birth)
{
    return removal->phase != PHASE_SPARING && birth < removal->birth &&
           step >= removal->order.first_step && step <= removal->order.last_step &&
           covers(removal, name);
}

static bool covers_publication(const struct removal *removal, const struct publication *publication)
{
    const struct removal_order *order = &removal->order;
    const struct name *name = publication->name;
    if (order->kind == REMOVAL_FAIL_READERS)
        return false;
    if (order->reach == REACH_OTHER_RUNS) {
        if (!publication->label.ranks || publication->label.run == order->spared_run)
            return false;
        name = publication->base;
    } else if (is_for_prefix(order) || !covers(removal, name)) {
        if (publication_is_item(publication) && order->first_step == order->last_step)
            return false;
        name = order->reach == REACH_MEMBERS ? publication->base : name;
    }
    return covers_entry(removal, name, publication->step, publication_birth(publication));
}

static struct removal *removal_of_publication(const struct publication *publication)
{
    struct removal *removal;
    TAILQ_FOREACH (removal, &publication->site.caller->account->removals, in_account)
        if (covers_publication(removal, publication))
            return removal;
    return NULL;
}

bool publication_is_doomed(const struct publication *publication)
{
    return (publication->dies_with_caller && publication->site.caller->gone_at) ||
           removal_of_publication(publication);
}

bool publication_is_being_revoked(const struct publication *publication)
{
    const struct removal *removal = removal_of_publication(publication);
    return (publication->gpu && publication->site.caller->gone_at) ||
           (removal && removal->order.kind != REMOVAL_EVICT);
}

bool rule_is_doomed(const struct rule *rule)
{
    struct removal *removal;
    TAILQ_FOREACH (removal, &rule->site.caller->account->removals, in_account)
        if (removal->order.kind == REMOVAL_DROP && rule->kind != RULE_PROMISE &&
            covers_entry(removal, rule->name, rule->node.major, rule->birth))
            return true;
    return false;
}

struct cause *removal_cause_for(struct rendezvous *rv, const struct name *name, int64_t step,
                                bool or_later, uint64_t after, uint64_t before)
{
    struct removal *removal;
    LIST_FOREACH (removal, &rv->failing_removals, in_failing) {
        int64_t failed = removal->order.first_step;
        if (after < removal->birth && removal->birth < before &&
            (or_later ? step <= failed : step == failed) && covers(removal, name))
            return removal->order.cause;
    }
    return NULL;
}

static void remove_publication(struct rendezvous *rv, struct removal *removal,
                               struct publication *publication)
{
    removal->removed++;
    if (removal->order.kind == REMOVAL_EVICT)
        publication_evict(rv, publication);
    else
        publication_revoke(rv, publication, RELEASE_DROPPED, removal->order.cause);
}

void publication_remove_if_doomed(struct rendezvous *rv, struct name *name, int64_t step)
{
    for (struct publication *publication;
         (publication = publication_find(name, step)) && publication_is_doomed(publication);) {
        struct removal *removal = removal_of_publication(publication);
        if (removal)
            remove_publication(rv, removal, publication);
        else
            publication_orphan(rv, publication);
    }
}

static void enter_phase(struct removal *removal, enum removal_phase phase)
{
    removal->phase = phase;
    removal->next_major = phase == PHASE_MEMBERS ? 0 : removal->order.first_step;
    removal->next_minor = 0;
}

static struct ordered_node *take_next(struct removal *removal, struct ordered_set *set)
{
    struct ordered_node *node = ordered_at_or_after(set, removal->next_major, removal->next_minor);
    if (!node || (removal->phase != PHASE_MEMBERS && node->major > removal->order.last_step))
        return NULL;
    removal->next_major = node->major;
    removal->next_minor = node->minor + 1;
    return node;
}

static bool is_owners(struct removal *removal, const struct site *site)
{
    removal->anothers += site->caller->account != removal->order.owner;
    return site->caller->account == removal->order.owner;
}

/* Walks down from the highest step, and lowers the removal's last step as it goes. */
static void spare_one(struct rendezvous *rv, struct removal *removal)
{
    struct removal_order *order = &removal->order;
    struct ordered_set *publications = &removal->name->publications;
    struct ordered_node *above = ordered_at_or_after(publications, order->last_step, 1);
    struct ordered_node *node = above ? ordered_previous(above) : ordered_last(publications);
    if (!node || node->major == INT64_MIN) {
        name_unref(rv, removal->name);
        removal->name = NULL;
        return;
    }
    order->last_step = node->major - 1;
    const struct publication *publication = publication_of(node);
    if (publication_birth(publication) < removal->birth && !publication_is_doomed(publication) &&
        --order->spared_steps == 0)
        enter_phase(removal, PHASE_TENSORS);
}

static bool remove_one_rule(struct rendezvous *rv, struct removal *removal)
{
    struct rule *rule = removal->order.kind == REMOVAL_DROP
                            ? rule_of(take_next(removal, &removal->name->rules))
                            : NULL;
    if (!rule)
        return false;
    promise_break_if_abandoned(rv, rule);
    if (rule->kind != RULE_PROMISE && rule->birth < removal->birth &&
        is_owners(removal, &rule->site)) {
        removal->removed++;
        rule_free(rv, rule);
    }
    return true;
}

static bool remove_if_covered(struct rendezvous *rv, struct removal *removal,
                              struct publication *publication)
{
    if (publication && covers_publication(removal, publication) &&
        is_owners(removal, &publication->site))
        remove_publication(rv, removal, publication);
    return publication != NULL;
}

static bool remove_one_tensor(struct rendezvous *rv, struct removal *removal)
{
    return removal->order.kind != REMOVAL_FAIL_READERS &&
           remove_if_covered(rv, removal,
                             publication_of(take_next(removal, &removal->name->publications)));
}

static bool remove_one_member(struct rendezvous *rv, struct removal *removal)
{
    enum removal_reach reach = removal->order.reach;
    /* Dropping one step of a plain name must not cost a walk over its others. */
    bool may_find_any =
        removal->name->shard_count || removal->order.first_step != removal->order.last_step;
    return (reach == REACH_MEMBERS || reach == REACH_OTHER_RUNS) && may_find_any &&
           remove_if_covered(rv, removal,
                             publication_in_news(take_next(removal, &removal->name->news)));
}

static void move_to(struct rendezvous *rv, struct removal *removal, struct name *name)
{
    struct name *previous = removal->name;
    removal->name = name ? name_ref(name) : NULL;
    name_unref(rv, previous);
    enter_phase(removal, PHASE_RULES);
}

/* The first name at or after the prefix, in the owner's next namespace. */
static struct name *first_in_next_space(struct rendezvous *rv, struct removal *removal)
{
    struct tensor_key key = key_of(removal);
    const struct space_usage *usage = usage_after(removal->order.owner, key.space);
    if (!usage)
        return NULL;
    memcpy(removal->space, usage->space.data, usage->space.size);
    removal->space_size = usage->space.size;
    key.space = usage->space;
    return name_at_or_after(rv, &key);
}

static bool is_at_covered_name(const struct removal *removal)
{
    return bytes_equal(removal->name->space, key_of(removal).space) &&
           covers(removal, removal->name);
}

static bool work_on_name(struct rendezvous *rv, struct removal *removal)
{
    const struct removal_order *order = &removal->order;
    if (removal->phase == PHASE_RULES && !remove_one_rule(rv, removal))
        enter_phase(removal, PHASE_TENSORS);
    if (removal->phase == PHASE_TENSORS && !remove_one_tensor(rv, removal))
        enter_phase(removal, PHASE_MEMBERS);
    if (removal->phase == PHASE_MEMBERS && !remove_one_member(rv, removal))
        enter_phase(removal, PHASE_READERS);
    if (removal->phase == PHASE_READERS) {
        enter_phase(removal, PHASE_HISTORY);
        if (fails_readers(removal))
            serves_fail_waiting(rv, removal->name, order->first_step, order->cause, removal->birth);
    }
    bool forgets = order->kind == REMOVAL_DROP && is_for_prefix(order);
    return removal->phase != PHASE_HISTORY || (forgets && history_forget_one(rv, removal->name));
}

static bool step(struct rendezvous *rv, struct sweep *sweep)
{
    struct removal *removal = (struct removal *)sweep;
    if (!removal->name)
        return false;
    if (removal->phase == PHASE_SPARING)
        spare_one(rv, removal);
    else if (!is_at_covered_name(removal))
        move_to(rv, removal,
                removal->order.reach == REACH_ALL_SPACES ? first_in_next_space(rv, removal) : NULL);
    else if (!work_on_name(rv, removal))
        move_to(rv, removal, is_for_prefix(&removal->order) ? name_next(removal->name) : NULL);
    return true;
}

static void report_end(const struct removal *removal)
{
    const struct removal_order *order = &removal->order;
    if (removal->removed || is_for_prefix(order)) {
        order->done(order->caller, order->tag, removal->removed, NULL);
        return;
    }
    struct error error;
    struct tensor_key key = key_of(removal);
    error_set(&error, removal->anothers ? STATUS_PERMISSION_DENIED : STATUS_NOT_FOUND, "%s",
              removal->anothers ? "it belongs to another user" : "nothing is published there");
    if (order->first_step == order->last_step)
        error_prefix(&error, "\"%.*s\" step %" PRId64, BYTES_FORMAT(key.name), key.step);
    else
        error_prefix(&error, "\"%.*s\"", BYTES_FORMAT(key.name));
    order->done(order->caller, order->tag, 0, &error);
}

static void finish(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct removal *removal = (struct removal *)sweep;
    struct removal_order *order = &removal->order;
    if (sweep->is_copy) {
        TAILQ_REMOVE(&order->owner->removals, removal, in_account);
        order->owner->removal_count--;
        if (fails_readers(removal))
            LIST_REMOVE(removal, in_failing);
    }
    if (order->done)
        report_end(removal);
    caller_unref(order->caller);
    cause_unref(order->cause);
    account_unref(order->owner);
}

void removal_start(struct rendezvous *rv, const struct tensor_key *key,
                   const struct removal_order *order)
{
    struct removal start;
    memset(&start, 0, offsetof(struct removal, space));
    start.sweep = (struct sweep){.step = step, .finish = finish};
    start.order = *order;
    start.birth = ++rv->sequence;
    if ((start.space_size = key->space.size))
        memcpy(start.space, key->space.data, key->space.size);
    if ((start.text_size = key->name.size))
        memcpy(start.text, key->name.data, key->name.size);
    account_ref(order->owner);
    site_hold((struct site){.caller = order->caller});
    if (order->cause)
        cause_ref(order->cause);
    move_to(rv, &start, is_for_prefix(order) ? name_at_or_after(rv, key) : name_find(rv, key));
    if (order->spared_steps)
        start.phase = PHASE_SPARING;

    struct removal *removal = (struct removal *)sweep_run_copy(rv, &start.sweep, sizeof(start));
    if (!removal)
        return;
    TAILQ_INSERT_TAIL(&order->owner->removals, removal, in_account);
    order->owner->removal_count++;
    if (fails_readers(removal))
        LIST_INSERT_HEAD(&rv->failing_removals, removal, in_failing);
}

bool rendezvous_is_backlogged(const struct caller *caller)
{
    return caller->account && caller->account->removal_count >= REMOVALS_PER_USER;
}

bool removals_relieve(struct rendezvous *rv, struct account *account)
{
    if (account->removal_count < REMOVALS_PER_USER)
        return false;
    sweep_advance(rv, &TAILQ_FIRST(&account->removals)->sweep);
    return true;
}

static void start_drop(struct rendezvous *rv, const struct call *call, const struct tensor_key *key,
                       struct removal_order order, const char *message)
{
    order.kind = REMOVAL_DROP;
    order.caller = call->site.caller;
    order.tag = call->tag;
    order.cause = cause_new(STATUS_ABORTED, &call->site, ROLE_FAILED, bytes_of_string(message));
    removal_start(rv, key, &order);
    cause_unref(order.cause);
}

bool rendezvous_remove(struct rendezvous *rv, const struct call *call, enum remove_scope scope,
                       removal_done *done, struct error *error)
{
    struct tensor_key key;
    if (!call_admit(rv->settings, call, scope == REMOVE_PREFIX, &key, error))
        return false;
    struct removal_order order = {
        .reach = scope == REMOVE_PREFIX ? REACH_PREFIX : REACH_MEMBERS,
        .owner = call->site.caller->account,
        .first_step = scope == REMOVE_KEY ? key.step : INT64_MIN,
        .last_step = scope == REMOVE_KEY ? key.step : INT64_MAX,
        .done = done,
    };
    start_drop(rv, call, &key, order, "the tensor was dropped");
    return true;
}

bool rendezvous_clear_user(struct rendezvous *rv, const struct call *call, struct bytes user,
                           removal_done *done, struct error *error)
{
    struct tensor_key key = {.name = call->key.name};
    if (!tensor_key_check(&key, true, error))
        return false;
    struct removal_order order = {
        .reach = REACH_ALL_SPACES,
        .owner = account_find(rv, user),
        .first_step = INT64_MIN,
        .last_step = INT64_MAX,
        .done = done,
    };
    if (order.owner)
        start_drop(rv, call, &key, order, "the tensor was dropped, with all of its user's");
    else
        done(call->site.caller, call->tag, 0, NULL);
    return true;
}

void rendezvous_empty(struct rendezvous *rv)
{
    rendezvous_finish_sweeps(rv);
    struct cause *cause =
        cause_new(STATUS_UNAVAILABLE, NULL, ROLE_FAILED, bytes_of_string("the daemon is stopping"));
    for (struct name *name = name_at_or_after(rv, &(struct tensor_key){0}), *next; name;
         name = next) {
        name_ref(name);
        while (!ordered_is_empty(&name->rules))
            rule_free(rv, rule_of(ordered_first(&name->rules)));
        while (!ordered_is_empty(&name->publications))
            publication_revoke(rv, publication_of(ordered_first(&name->publications)),
                               RELEASE_STOPPED, cause);
        next = name_next(name);
        name_unref(rv, name);
    }
    cause_unref(cause);
    rendezvous_finish_sweeps(rv);
    history_trim(rv, 0, SIZE_MAX);
}
