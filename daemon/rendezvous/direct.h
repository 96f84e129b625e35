/* When GPU memory cannot go straight through an adapter, for senders and readers alike. */
#pragma once

#include "daemon/rendezvous/core.h"

struct obstacle {
    enum staged_reason reason;
    struct error why; /* only its message counts */
};

/* False if that is known before a channel is asked. The link must be up. */
bool direct_may_work(const struct rv_peer *peer, bool needs_checksum, struct obstacle *obstacle);

/* From a channel's refusal of GPU memory. */
struct obstacle obstacle_of_refusal(const struct error *refusal);

/* Notes that one transfer is staged. Fails if gpu.direct forbids that. */
bool direct_give_way(struct rendezvous *rv, const struct obstacle *obstacle, struct error *error);
