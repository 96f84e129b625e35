/* The refusal that every counted limit gives. */
#pragma once

#include "common/error.h"

#include <inttypes.h>

/* Fails, naming `key` of [limits], if there is no room for one more. */
static inline bool limit_check(uint64_t used, int64_t limit, const char *key, struct error *error)
{
    return used < (uint64_t)limit || error_set(error, STATUS_RESOURCE_EXHAUSTED,
                                               "limits.%s (%" PRId64 ") is reached", key, limit);
}
