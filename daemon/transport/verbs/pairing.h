/* Which of the leader's rails goes with which of the follower's. Addresses suggest the pairs, and
 * probes decide. Pure functions. */
#pragma once

#include "daemon/transport/verbs/rail.h"

/* Every rail is in one chosen path at least, and every path brings in a new rail. */
#define PATHS_MAX (2 * RAILS_MAX - 1)

struct offer {
    size_t count;
    struct rail rails[RAILS_MAX];
};

/* Positions in the two offers. */
struct path {
    uint8_t leader_rail;
    uint8_t follower_rail;
    uint8_t leader_address;
    uint8_t follower_address;
};

enum path_state {
    PATH_DEAD,
    PATH_UNTRIED,
    PATH_TRYING,
    PATH_PROVEN,
};

struct candidate {
    struct path path;
    enum path_state state;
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
size_t pairing_choose(const struct pairing *pairing, enum path_state state,
                      struct path chosen[PATHS_MAX]);

/* The likeliest untried path that would bring in a rail with no proven path, or NULL. */
const struct path *pairing_next_useful(const struct pairing *pairing);

/* Whether no path that is untried or being tried could bring in another rail. */
bool pairing_is_settled(const struct pairing *pairing);

static inline void pairing_set(struct pairing *pairing, struct path path, enum path_state state)
{
    pairing->candidates[path.leader_rail][path.follower_rail].state = state;
}
