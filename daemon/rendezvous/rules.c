/* Failures, aborts and promises: what answers a reader in place of a tensor. */
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/serve.h"

#include <inttypes.h>
#include <stdlib.h>

static struct rule *find_on_name(struct name *name, int64_t step, struct rule_search search)
{
    struct rule *rule = rule_of(ordered_at_or_after(&name->rules, step, 0));
    for (; rule && (search.or_later || rule->node.major == step);
         rule = rule_of(ordered_next(&rule->node)))
        if (search.kinds & RULES(rule->kind) &&
            (!search.owner || same_user(search.owner, &rule->site)))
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

void rule_free(struct rendezvous *rv, struct rule *rule)
{
    if (rule->kind == RULE_PROMISE)
        ordered_remove(&rule->site.caller->promises, &rule->in_caller);
    if (rule->kind != RULE_FAILURE) {
        rv->prefix_lengths[rule->name->text.size]--;
        rv->prefix_rules--;
    }
    ordered_remove(&rule->name->rules, &rule->node);
    timer_clear(rv, &rule->timer);
    verdict_unref(rule->verdict);
    name_unref(rv, rule->name);
    caller_unref(rule->site.caller);
    rv->counters->tensors--;
    free(rule);
}

/* It replaces the same user's rules of the kinds in `replaces`, for the same name and step. */
static struct rule *rule_new(struct rendezvous *rv, const struct site *site,
                             const struct tensor_key *key, enum rule_kind kind, unsigned replaces,
                             struct error *error)
{
    if (!limit_check(rv->counters->tensors, rv->settings->limits.tensors, "tensors", error))
        return NULL;
    struct rule *rule = malloc(sizeof(*rule));
    struct name *name = rule ? name_hold(rv, key) : NULL;
    if (!name) {
        free(rule);
        error_no_memory(error);
        return NULL;
    }
    struct rule_search search = {.kinds = replaces, .owner = site};
    for (struct rule *old; (old = find_on_name(name, key->step, search));)
        rule_free(rv, old);

    *rule = (struct rule){.name = name, .kind = kind, .site = site_hold(*site), .since = now(rv)};
    ordered_insert(&name->rules, &rule->node, key->step, ++rv->sequence);
    if (kind != RULE_FAILURE) {
        rv->prefix_lengths[name->text.size]++;
        rv->prefix_rules++;
    }
    rv->counters->tensors++;
    return rule;
}

static void expire(struct rendezvous *rv, struct timer *timer)
{
    rule_free(rv, CONTAINER_OF(timer, struct rule, timer));
}

static void apply_to_name(struct rendezvous *rv, struct name *name, void *argument)
{
    const struct rule *rule = argument;
    int64_t step = rule->node.major;
    struct publication *publication = publication_find(name, step);
    if (publication && rule->kind != RULE_BROKEN_PROMISE &&
        same_user(&publication->site, &rule->site))
        publication_revoke(rv, publication, RELEASE_DROPPED, rule->verdict);
    else
        serves_wake(name, step);
}

/* Takes the verdict. */
static void enforce(struct rendezvous *rv, struct rule *rule, struct verdict *verdict, int64_t ttl)
{
    rule->verdict = verdict;
    timer_set(rv, &rule->timer, now(rv) + (ttl ? ttl : rv->settings->timeouts.ttl), expire);
    struct tensor_key prefix = name_key(rule->name, rule->node.major);
    if (rule->kind == RULE_FAILURE)
        apply_to_name(rv, rule->name, rule);
    else
        names_for_each(rv, &prefix, apply_to_name, rule);
}

static bool check_not_anothers(struct rendezvous *rv, const struct site *site,
                               const struct tensor_key *key, struct error *error)
{
    struct name *name = name_find(rv, key);
    const struct publication *publication = name ? publication_find(name, key->step) : NULL;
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
    struct rule *rule = rule_new(rv, &call->site, &key, kind, RULES(kind), error);
    if (!rule)
        return false;
    enforce(rv, rule, verdict_new(request->status, &call->site, ROLE_FAILED, request->message),
            request->ttl);
    return true;
}

bool rendezvous_promise(struct rendezvous *rv, const struct call *call, struct error *error)
{
    struct ordered_set *promises = &call->site.caller->promises;
    if (ordered_find(promises, 0, call->tag))
        return error_set(error, STATUS_INVALID_ARGUMENT, "the request's id is in use");
    struct tensor_key key;
    if (!call_admit(rv->settings, call, true, &key, error))
        return false;
    /* A restarted producer takes back what its last run broke. */
    struct rule *rule =
        rule_new(rv, &call->site, &key, RULE_PROMISE, RULES(RULE_BROKEN_PROMISE), error);
    return rule && ordered_insert(promises, &rule->in_caller, 0, call->tag);
}

void promise_end(struct rendezvous *rv, struct rule *promise, struct verdict *verdict)
{
    if (!verdict) {
        rule_free(rv, promise);
        return;
    }
    ordered_remove(&promise->site.caller->promises, &promise->in_caller);
    promise->kind = RULE_BROKEN_PROMISE;
    enforce(rv, promise, verdict_ref(verdict), 0);
}
