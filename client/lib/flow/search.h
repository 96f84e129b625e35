/* How a gather with `hosts` finds its sources: it watches the hosts until their census has a
 * complete step, and then learns the layout of every rank. All of these need the client's lock. */
#pragma once

#include "client/lib/flow/lookout.h"
#include "client/lib/flow/subscription.h"
#include "client/lib/tensor/atlas.h"

/* One publication that a gather reads. */
struct source {
    struct op_key key;
    tensord_op *opened; /* a search opens only the first, and those whose manifests it lacks */

    /* From a search. */
    size_t host; /* its place among the hosts */
    uint32_t rank;
    uint64_t bytes;
    bool has_annex;
    bool is_kept;
    bool is_lost;
};

struct search {
    struct lookout lookout;
    tensord_subscription *subscription; /* or NULL */
    struct census own_census;
    struct census *census;
    enum census_choice choice;
    bool takes_any_ranks;
    bool is_subscribing; /* it keeps other searches from the subscription */
    const char **keys;   /* what will be read; NULL if that is not known */
    size_t key_count;
    struct identity tried; /* the last incomplete step that did not have the keys */

    /* What it has found, or is opening. Without ranks, the sources are replicas. */
    struct candidate found; /* without its sightings */
    struct ranks_text missing;
    tensord_status verdict; /* not OK: it opens them only to say what is missing */
    struct arena arena;
    struct source *sources;
    struct manifest **manifests; /* of ranks */
    size_t count;
    struct atlas *atlas;
    struct manifest *contents; /* the whole tensors */
};

/* `search` starts as zeros, and is released whether this succeeds or not. */
bool search_init(struct search *search, tensord_op *op,
                 const struct tensord_gather_options *options,
                 bool (*on_news)(tensord_op *, size_t, Pb__News *, struct error *),
                 struct error *error);
void search_release(struct search *search);

/* For that `on_news`. */
bool search_take_news(struct search *search, size_t host, Pb__News *news, struct error *error);

/* True once the sources are found and open. It may let go of the lock, and fail the flow. */
bool search_advance(struct search *search);

/* A request to this source has failed. If that says that it or its host has gone, this notes it and
 * returns true. */
bool search_note_loss(struct search *search, size_t position, const tensord_error *why);

/* Drops what it has found, so that search_advance looks again. */
void search_again(struct search *search);

/* Lets another gather use the subscription. */
void search_end(struct search *search);

/* What it has found has been read. */
void search_confirm(struct search *search);
