/* A broadcast as the child of another flow. */
#pragma once

#include "client/lib/flow/flow.h"

/* Its options. */
struct broadcast_request {
    struct tensord_broadcast_options options;
    bool skips_predecessor; /* reads from the source, and still passes on */
};

extern const struct flow_type broadcast_type;

/* This reader's place among the hosts, from 0. */
bool broadcast_find_rank(const tensord_op *op, const struct tensord_broadcast_options *options,
                         size_t *rank, struct error *error);
