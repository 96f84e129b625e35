/* Works out which bytes of which sources hold the parts that a reader wants, and where each of
 * those bytes goes. It does no I/O. Any thread. */
#pragma once

#include "client/lib/tensor/parts.h"
#include "client/lib/tensor/slice.h"

/* An opened publication. With neither a manifest nor a tensor, it is dead. */
struct plan_source {
    const struct manifest *manifest;
    const struct tensord_tensor *tensor; /* one that is in no group, and so has the name "" */

    /* What plan_assign gives: one request's worth. */
    struct range_array selection;
    struct range_array destination;
};

struct plan {
    struct plan_source *sources;
    size_t source_count;
    const struct tensord_join *joins; /* see plan_sort_joins */
    size_t join_count;
    const struct tensord_part *wanted; /* NULL: every tensor, whole */
    size_t wanted_count;
};

void plan_sort_joins(struct tensord_join *joins, size_t count);

/* The parts, with their shapes and destinations. Their names live as long as the sources. */
struct parts *plan_describe(const struct plan *plan, struct error *error);

/* Once the parts have routes: fills each source's two lists. */
bool plan_assign(const struct plan *plan, const struct parts *parts, struct error *error);

/* Empties those lists. */
void plan_source_release(struct plan_source *source);
