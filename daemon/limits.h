/* The refusals of the counted limits, and each user's share of them. */
#pragma once

#include "common/error.h"
#include "common/text.h"
#include "daemon/settings.h"

#include <inttypes.h>

/* Above limits.peers, unneeded routes are freed. This many more are refused. */
#define ROUTES_SURPLUS 1024

/* Fails, naming `key` of [limits], if there is no room for one more. */
static inline bool limit_check(uint64_t used, int64_t limit, const char *key, struct error *error)
{
    return used < (uint64_t)limit || error_set(error, STATUS_RESOURCE_EXHAUSTED,
                                               "limits.%s (%" PRId64 ") is reached", key, limit);
}

struct limit_use {
    const char *key;
    uint64_t limit;
    uint64_t by_all;
    uint64_t by_user;
};

/* The most that the user may hold: limits.user_share percent of what the others leave. */
static inline uint64_t share_of(const struct limit_settings *limits, struct limit_use use)
{
    uint64_t left = use.limit - MIN(use.by_all - use.by_user, use.limit);
    uint64_t kept = 100 - (uint64_t)limits->user_share;
    return left - (left / 100 * kept + left % 100 * kept / 100);
}

/* As limit_check, and also within the user's share. */
static inline bool share_check(const struct limit_settings *limits, struct limit_use use,
                               struct error *error)
{
    return limit_check(use.by_all, (int64_t)use.limit, use.key, error) &&
           (use.by_user < share_of(limits, use) ||
            error_set(error, STATUS_RESOURCE_EXHAUSTED,
                      "this user has its share of limits.%s: %" PRIu64 " of %" PRIu64
                      "; limits.user_share keeps the rest for other users",
                      use.key, use.by_user, use.limit));
}

/* The same for `size` more bytes. */
static inline bool share_check_bytes(const struct limit_settings *limits, struct limit_use use,
                                     uint64_t size, struct error *error)
{
    if (use.by_all + size > use.limit)
        return error_set(error, STATUS_RESOURCE_EXHAUSTED, "limits.%s (%s) is reached", use.key,
                         text_of_size(use.limit).text);
    return use.by_user + size <= share_of(limits, use) ||
           error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "this user has its share of limits.%s: %s of %s; limits.user_share keeps the "
                     "rest for other users",
                     use.key, text_of_size(use.by_user).text, text_of_size(use.limit).text);
}
