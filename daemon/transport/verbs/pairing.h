/* Which of the leader's rails goes with which of the follower's. Addresses suggest the pairs, and
 * probes decide. Pure functions. */
#pragma once

#include "daemon/transport/verbs/rail.h"

/* Every rail is in one chosen path at least, and every path brings in a new rail. */
#define PATHS_MAX (2 * RAILS_MAX - 1)

struct offer {
    uint32_t version; /* of the set-up messages */
    size_t count;
    struct rail rails[RAILS_MAX];
};

/* Positions in the two offers. */
struct rail_pair {
    uint8_t leader_rail;
    uint8_t follower_rail;
    uint8_t leader_address;
    uint8_t follower_address;
};

static inline size_t pair_rail(struct rail_pair pair, bool leaders)
{
    return leaders ? pair.leader_rail : pair.follower_rail;
}

static inline size_t pair_address(struct rail_pair pair, bool leaders)
{
    return leaders ? pair.leader_address : pair.follower_address;
}

/* Whatever their addresses. */
static inline bool is_same_pair(struct rail_pair a, struct rail_pair b)
{
    return a.leader_rail == b.leader_rail && a.follower_rail == b.follower_rail;
}

enum pair_state {
    PAIR_DEAD,
    PAIR_UNTRIED,
    PAIR_DOUBTFUL, /* being tried, but it is a guess, has failed before, or its probe is late */
    PAIR_TRYING,
    PAIR_PROVEN,
};

struct candidate {
    struct rail_pair path;
    enum pair_state state;
    unsigned likelihood;
};

struct pairing {
    size_t leader_count;
    size_t follower_count;
    struct candidate candidates[RAILS_MAX][RAILS_MAX]; /* by leader's rail, then follower's */
};

void pairing_init(struct pairing *pairing, const struct offer *leader,
                  const struct offer *follower);

/* Of the paths that have reached `state`, the fewest and likeliest that use the most rails. */
size_t pairing_choose(const struct pairing *pairing, enum pair_state state,
                      struct rail_pair chosen[PATHS_MAX]);

/* The likeliest untried path that would bring in a rail whose paths are all dead or doubtful,
 * or NULL. */
const struct rail_pair *pairing_next_useful(const struct pairing *pairing);

/* Whether no path that is untried or being tried could bring in another rail. */
bool pairing_is_settled(const struct pairing *pairing);

static inline void pairing_set(struct pairing *pairing, struct rail_pair path,
                               enum pair_state state)
{
    struct candidate *candidate = &pairing->candidates[path.leader_rail][path.follower_rail];
    candidate->path = path; /* its addresses may have changed */
    candidate->state = state;
}
