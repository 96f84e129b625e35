/* Failures, aborts and promises: what answers a reader in place of a tensor. */
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/removal.h"

#include <inttypes.h>
#include <stdlib.h>

static struct rule *find_on_name(struct name *name, int64_t step, struct rule_search search)
{
    struct rule *rule = rule_of(ordered_at_or_after(&name->rules, step, 0));
    for (; rule && (search.or_later || rule->node.major == step);
         rule = rule_of(ordered_next(&rule->node)))
        if (search.kinds & RULES(rule->kind) &&
            (!search.owner || same_user(search.owner, &rule->site)) && !rule_is_doomed(rule))
            return rule;
    return NULL;
}

struct rule *rule_find(struct rendezvous *rv, struct name *name, int64_t step,
                       struct rule_search search)
{
    struct rule *rule = find_on_name(name, step, search);
    search.kinds &= ~RULES(RULE_FAILURE);
    struct tensor_key prefix = name_key(name, step);
    while (!rule && rv->prefix_rules && prefix.name.size-- > 0) {
        struct name *shorter = rv->prefix_lengths[prefix.name.size] ? name_find(rv, &prefix) : NULL;
        rule = shorter ? find_on_name(shorter, step, search) : NULL;
    }
    return rule;
}

static void leave_caller(struct rule *promise)
{
    ordered_remove(&promise->site.caller->promises, &promise->in_caller);
    promise->site.caller->promise_count--;
}

void rule_free(struct rendezvous *rv, struct rule *rule)
{
    if (rule->kind == RULE_PROMISE)
        leave_caller(rule);
    if (rule->kind != RULE_FAILURE) {
        rv->prefix_lengths[rule->name->text.size]--;
        rv->prefix_rules--;
    }
    ordered_remove(&rule->name->rules, &rule->node);
    timer_clear(rv, &rule->timer);
    cause_unref(rule->cause);
    name_unref(rv, rule->name);
    usage_unref(rule->site.caller->account, rule->usage);
    caller_unref(rule->site.caller);
    free(rule);
}

struct rule *rule_new(struct rendezvous *rv, const struct site *site, const struct tensor_key *key,
                      enum rule_kind kind, uint64_t tag)
{
    struct rule *rule = malloc(sizeof(*rule));
    struct name *name = rule ? name_hold(rv, key) : NULL;
    struct space_usage *usage = name ? usage_hold(site->caller->account, key->space) : NULL;
    if (!usage) {
        name_unref(rv, name);
        free(rule);
        return NULL;
    }
    *rule = (struct rule){
        .name = name,
        .usage = usage,
        .kind = kind,
        .birth = ++rv->sequence,
        .site = site_hold(*site),
        .since = now(rv),
    };
    ordered_insert(&name->rules, &rule->node, key->step, rule->birth);
    if (kind != RULE_FAILURE) {
        rv->prefix_lengths[name->text.size]++;
        rv->prefix_rules++;
    }
    if (kind == RULE_PROMISE) {
        ordered_insert(&site->caller->promises, &rule->in_caller, 0, tag);
        site->caller->promise_count++;
    }
    return rule;
}

/* It replaces the same user's rules of one kind, for the same name and step. */
static struct rule *add_rule(struct rendezvous *rv, const struct call *call,
                             const struct tensor_key *key, enum rule_kind kind,
                             enum rule_kind replaced, struct error *error)
{
    if (!table_check_room(rv, call->site.caller->account, error))
        return NULL;
    struct rule *rule = rule_new(rv, &call->site, key, kind, call->tag);
    if (!rule) {
        error_no_memory(error);
        return NULL;
    }
    struct rule *next = rule_of(ordered_at_or_after(&rule->name->rules, key->step, 0));
    for (struct rule *old; (old = next) != rule;) {
        next = rule_of(ordered_next(&old->node));
        if (!same_user(&old->site, &call->site))
            continue;
        promise_break_if_abandoned(rv, old);
        if (old->kind == replaced)
            rule_free(rv, old);
    }
    return rule;
}

static void expire(struct rendezvous *rv, struct timer *timer)
{
    rule_free(rv, CONTAINER_OF(timer, struct rule, timer));
}

void rule_set_expiry(struct rendezvous *rv, struct rule *rule, int64_t time)
{
    timer_set(rv, &rule->timer, time, expire);
}

/* Takes the cause. */
static void enforce(struct rendezvous *rv, struct rule *rule, struct cause *cause, int64_t ttl)
{
    rule->cause = cause;
    rule_set_expiry(rv, rule, now(rv) + ttl_of(rv, ttl));
    struct tensor_key key = name_key(rule->name, rule->node.major);
    removal_start(
        rv, &key,
        &(struct removal_order){
            .kind = rule->kind == RULE_BROKEN_PROMISE ? REMOVAL_FAIL_READERS : REMOVAL_FAIL,
            .reach = rule->kind == RULE_FAILURE ? REACH_MEMBERS : REACH_PREFIX,
            .owner = rule->site.caller->account,
            .first_step = key.step,
            .last_step = key.step,
            .cause = cause,
        });
}

static bool check_not_anothers(struct rendezvous *rv, const struct site *site,
                               const struct tensor_key *key, struct error *error)
{
    struct name *name = name_find(rv, key);
    const struct publication *publication = name ? publication_find_live(name, key->step) : NULL;
    if (!publication || same_user(&publication->site, site))
        return true;
    return error_set(error, STATUS_PERMISSION_DENIED, "\"%.*s\" step %" PRId64 " belongs to %s",
                     BYTES_FORMAT(key->name), key->step, publication->site.caller->user);
}

bool rendezvous_fail(struct rendezvous *rv, const struct call *call,
                     const struct fail_request *request, struct error *error)
{
    if (request->status == STATUS_OK || (unsigned)request->status >= STATUS_COUNT)
        return error_set(error, STATUS_INVALID_ARGUMENT, "a failure needs a code from 1 to %d",
                         STATUS_COUNT - 1);
    struct tensor_key key;
    if (!call_admit(rv->settings, call, request->is_abort, &key, error) ||
        (!request->is_abort && !check_not_anothers(rv, &call->site, &key, error)))
        return false;
    enum rule_kind kind = request->is_abort ? RULE_ABORT : RULE_FAILURE;
    struct rule *rule = add_rule(rv, call, &key, kind, kind, error);
    if (!rule)
        return false;
    enforce(rv, rule,
            cause_of_caller(&call->site, request->status, request->message, request->origin),
            request->ttl);
    return true;
}

bool rendezvous_promise(struct rendezvous *rv, const struct call *call, struct error *error)
{
    if (ordered_find(&call->site.caller->promises, 0, call->tag))
        return error_set(error, STATUS_INVALID_ARGUMENT, "the request's id is in use");
    struct tensor_key key;
    if (!call_admit(rv->settings, call, true, &key, error))
        return false;
    /* A restarted producer takes back what its last run broke. */
    return add_rule(rv, call, &key, RULE_PROMISE, RULE_BROKEN_PROMISE, error) != NULL;
}

void promise_end(struct rendezvous *rv, struct rule *promise, struct cause *cause)
{
    if (!cause) {
        rule_free(rv, promise);
        return;
    }
    uint64_t gone_at = promise->site.caller->gone_at;
    leave_caller(promise);
    promise->kind = RULE_BROKEN_PROMISE;
    promise->birth = gone_at ? gone_at : ++rv->sequence;
    enforce(rv, promise, cause_ref(cause), 0);
}

void promise_break_if_abandoned(struct rendezvous *rv, struct rule *rule)
{
    const struct caller *caller = rule->site.caller;
    if (rule->kind != RULE_PROMISE || !caller->gone_at)
        return;
    struct error why;
    error_set(&why, STATUS_ABORTED,
              "the producer, %s (pid %" PRIu32 "), %s before it kept its promise", caller->process,
              caller->pid, caller->how_gone);
    struct cause *cause =
        cause_new(why.status, &rule->site, ROLE_PROMISED, bytes_of_string(why.message));
    promise_end(rv, rule, cause);
    cause_unref(cause);
}
