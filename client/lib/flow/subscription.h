/* A subscription is a census that lasts from one gather to the next. Any thread. */
#pragma once

#include "client/lib/flow/census.h"
#include "common/arena.h"

struct tensord_subscription {
    _Atomic size_t references;
    const tensord_client *client; /* whose lock guards the rest; only compared */
    bool is_searching;
    bool outruns_deltas; /* its last large read was faster than applying one */
    const char *space;
    const char *name;
    const char **hosts;
    struct census census;
    struct arena arena;
};
