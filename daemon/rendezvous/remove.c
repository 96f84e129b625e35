/* Drop, clear, and emptying the table at a stop. */
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/table.h"

#include <inttypes.h>

struct removal {
    const struct site *owner; /* NULL: everyone's, promises included */
    int64_t first_step;
    int64_t last_step;
    bool forgets;
    enum release_reason reason;
    struct verdict *verdict;
    uint64_t removed;
    uint64_t anothers;
};

static bool take(struct removal *removal, const struct site *site)
{
    bool is_own = !removal->owner || same_user(removal->owner, site);
    removal->removed += is_own;
    removal->anothers += !is_own;
    return is_own;
}

static void remove_from_name(struct rendezvous *rv, struct name *name, void *argument)
{
    struct removal *removal = argument;
    struct ordered_node *next = ordered_at_or_after(&name->rules, removal->first_step, 0);
    while (next && next->major <= removal->last_step) {
        struct rule *rule = rule_of(next);
        next = ordered_next(next);
        if (!removal->owner || (rule->kind != RULE_PROMISE && take(removal, &rule->site)))
            rule_free(rv, rule);
    }
    next = ordered_at_or_after(&name->publications, removal->first_step, 0);
    while (next && next->major <= removal->last_step) {
        struct publication *publication = publication_of(next);
        next = ordered_next(next);
        if (take(removal, &publication->site))
            publication_revoke(rv, publication, removal->reason, removal->verdict);
    }
    if (removal->forgets)
        history_forget(rv, name);
}

static bool explain_nothing_removed(const struct removal *removal, const struct tensor_key *key,
                                    enum remove_scope scope, struct error *error)
{
    error_set(error, removal->anothers ? STATUS_PERMISSION_DENIED : STATUS_NOT_FOUND, "%s",
              removal->anothers ? "it belongs to another user" : "nothing is published there");
    if (scope == REMOVE_NAME)
        return error_prefix(error, "\"%.*s\"", BYTES_FORMAT(key->name));
    return error_prefix(error, "\"%.*s\" step %" PRId64, BYTES_FORMAT(key->name), key->step);
}

bool rendezvous_remove(struct rendezvous *rv, const struct call *call, enum remove_scope scope,
                       uint64_t *count, struct error *error)
{
    struct tensor_key key;
    if (!call_admit(rv->settings, call, scope == REMOVE_PREFIX, &key, error))
        return false;
    struct removal removal = {
        .owner = &call->site,
        .first_step = scope == REMOVE_KEY ? key.step : INT64_MIN,
        .last_step = scope == REMOVE_KEY ? key.step : INT64_MAX,
        .forgets = scope == REMOVE_PREFIX,
        .reason = RELEASE_DROPPED,
        .verdict = verdict_new(STATUS_ABORTED, &call->site, ROLE_FAILED,
                               bytes_of_string("the tensor was dropped")),
    };
    struct name *name = name_find(rv, &key);
    if (scope == REMOVE_PREFIX) {
        names_for_each(rv, &key, remove_from_name, &removal);
    } else if (name) {
        remove_from_name(rv, name_ref(name), &removal);
        name_unref(rv, name);
    }
    verdict_unref(removal.verdict);
    *count = removal.removed;
    return removal.removed || scope == REMOVE_PREFIX ||
           explain_nothing_removed(&removal, &key, scope, error);
}

void rendezvous_empty(struct rendezvous *rv)
{
    struct removal removal = {
        .first_step = INT64_MIN,
        .last_step = INT64_MAX,
        .forgets = true,
        .reason = RELEASE_STOPPED,
        .verdict = verdict_new(STATUS_UNAVAILABLE, NULL, ROLE_FAILED,
                               bytes_of_string("the daemon is stopping")),
    };
    names_for_each(rv, NULL, remove_from_name, &removal);
    verdict_unref(removal.verdict);
}
