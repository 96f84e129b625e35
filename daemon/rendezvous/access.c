#include "daemon/rendezvous/access.h"

bool space_is_own(struct bytes space, struct bytes user)
{
    return user.size && bytes_start_with(space, user) &&
           (space.size == user.size || space.data[user.size] == '/');
}

static bool is_listed(const struct string_list *list, struct bytes wanted)
{
    for (size_t i = 0; i < list->count; i++)
        if (bytes_equal(bytes_of_string(list->items[i]), wanted))
            return true;
    return false;
}

static bool grant_covers(const struct grant *grant, struct bytes user, struct bytes groups)
{
    if (is_listed(&grant->users, user) || is_listed(&grant->users, bytes_of_string("*")))
        return true;
    for (size_t start = 0, at = 0; groups.size && at <= groups.size; at++) {
        if (at < groups.size && groups.data[at] != ',')
            continue;
        if (is_listed(&grant->groups, (struct bytes){groups.data + start, at - start}))
            return true;
        start = at + 1;
    }
    return false;
}

bool key_admit(const struct settings *settings, struct tensor_key *key, bool is_prefix,
               struct bytes user, struct bytes groups, struct error *error)
{
    if (key->space.size == 0)
        key->space = user;
    if (!tensor_key_check(key, is_prefix, error))
        return false;
    if (space_is_own(key->space, user))
        return true;
    for (size_t i = 0; i < settings->grant_count; i++) {
        const struct grant *grant = &settings->grants[i];
        if (bytes_equal(bytes_of_string(grant->space), key->space) &&
            grant_covers(grant, user, groups))
            return true;
    }
    return error_set(error, STATUS_PERMISSION_DENIED,
                     "%s does not grant namespace \"%.*s\" to %.*s: add a [namespace %.*s] section "
                     "there, or use \"%.*s/%.*s\", which is private",
                     settings->name, BYTES_FORMAT(key->space), BYTES_FORMAT(user),
                     BYTES_FORMAT(key->space), BYTES_FORMAT(user), BYTES_FORMAT(key->space));
}

bool call_admit(const struct settings *settings, const struct call *call, bool is_prefix,
                struct tensor_key *key, struct error *error)
{
    const struct caller *caller = call->site.caller;
    *key = call->key;
    return key_admit(settings, key, is_prefix, bytes_of_string(caller->user),
                     bytes_of_string(caller->groups), error);
}
