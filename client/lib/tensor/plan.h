/* Works out which bytes of which sources hold the parts that a reader wants, and where each of
 * those bytes goes. plan.c describes the parts, and assign.c gives their pieces to the sources.
 * It does no I/O. Any thread. */
#pragma once

#include "client/lib/tensor/atlas.h"
#include "client/lib/tensor/slice.h"

/* An opened publication. With neither a manifest nor a tensor, it is dead. */
struct plan_source {
    const struct manifest *manifest;
    const struct tensord_tensor *tensor; /* one that is in no group, and so has the name "" */
    size_t host;                         /* below plan.host_count */
    bool is_lost;

    bool is_ignored; /* from plan_describe: earlier sources have all its names, and none joins */

    /* What plan_assign gives: one request's worth. */
    struct range_array selection;
    struct range_array destination;
    bool is_irreplaceable; /* no other host has some of that */
};

/* What one source has of one part. */
struct plan_piece {
    const struct part *part;
    const struct shard *holder;
    const struct box *in_holder;
    const struct box *in_part;
    uint64_t bytes;
};

struct plan {
    struct plan_source *sources;
    size_t source_count;
    const struct tensord_join *joins; /* see plan_sort_joins */
    size_t join_count;
    const struct atlas *atlas;         /* in place of the joins, for sources that are ranks */
    const struct tensord_part *wanted; /* NULL: every tensor, whole */
    size_t wanted_count;
    const struct tensord_pick *picks;
    size_t pick_count;
    bool only_describes; /* so tensors that cannot be read are no error */

    /* May be NULL. It is offered each piece that would move straight to its destination, and one
     * that it takes is left out of the sources' lists. */
    bool (*divert)(void *diverter, const struct plan_piece *piece);
    void *diverter;

    /* With an atlas. Its owner sets `rotation` at random, and frees `choices`. */
    size_t host_count;
    uint64_t rotation;
    uint32_t *choices; /* the source of each piece */
    size_t choice_count;
    size_t choice_capacity;
};

/* Elements that are neighbours along one dimension, both in the whole tensor and in a part. */
struct stretch {
    uint64_t in_whole;
    uint64_t in_part;
    uint64_t length;
};

/* Where one part comes from. */
struct origin {
    const struct tiling *tiling;
    struct axis {
        const struct stretch *stretches;
        size_t count;
    } * axes; /* one for each dimension; NULL if the part is the whole tensor */
};

void plan_sort_joins(struct tensord_join *joins, size_t count);

/* The parts, with their shapes and destinations. Their names live as long as the sources. */
struct parts *plan_describe(const struct plan *plan, struct error *error);

/* Whether the part's pieces are whole bytes, and come in their order. */
bool part_is_sequential(const struct part *part);

/* Once the parts have routes: fills each source's two lists. With an atlas, it spreads replicated
 * pieces over the hosts, and a later call assigns only the pieces of sources that have been lost
 * since. It fails as UNAVAILABLE if one has no replica. */
bool plan_assign(struct plan *plan, const struct parts *parts, struct error *error);

/* Empties those lists. */
void plan_source_release(struct plan_source *source);

/* Puts the tensor's name, if it has one, before the message. Returns false. */
static inline bool plan_name_error(const char *name, struct error *error)
{
    return name && *name ? error_prefix(error, "\"%s\"", name) : false;
}
