#include "daemon/transport/verbs/pairing.h"

/* How many paths each rail is in. */
struct rail_load {
    unsigned leader[RAILS_MAX];
    unsigned follower[RAILS_MAX];
};

void pairing_init(struct pairing *pairing, const struct offer *leader, const struct offer *follower)
{
    pairing->leader_count = leader->count;
    pairing->follower_count = follower->count;
    for (size_t i = 0; i < leader->count; i++) {
        for (size_t j = 0; j < follower->count; j++) {
            const struct rail *a = &leader->rails[i];
            const struct rail *b = &follower->rails[j];
            struct rail_pair path = {.leader_rail = (uint8_t)i, .follower_rail = (uint8_t)j};
            unsigned match = rails_match(a, b, &path.leader_address, &path.follower_address);
            bool may_work = match && !a->is_down && !b->is_down;
            /* LIDs say nothing about cabling, but like hosts are usually cabled alike. */
            unsigned likeness = 2 * (strcmp(a->device, b->device) == 0) + (i == j);
            pairing->candidates[i][j] =
                (struct candidate){path, may_work ? PAIR_UNTRIED : PAIR_DEAD, 4 * match + likeness};
        }
    }
}

static void add_load(struct rail_load *load, struct rail_pair path)
{
    load->leader[path.leader_rail]++;
    load->follower[path.follower_rail]++;
}

/* Among the paths in those states that bring in a rail: the least loaded, and then the likeliest.
 */
static const struct rail_pair *best_addition(const struct pairing *pairing,
                                             const struct rail_load *load, enum pair_state from,
                                             enum pair_state to)
{
    const struct candidate *best = NULL;
    unsigned best_load = 0;
    for (size_t i = 0; i < pairing->leader_count; i++) {
        for (size_t j = 0; j < pairing->follower_count; j++) {
            const struct candidate *candidate = &pairing->candidates[i][j];
            unsigned shared = load->leader[i] + load->follower[j];
            if (candidate->state < from || candidate->state > to ||
                (load->leader[i] && load->follower[j]))
                continue;
            if (!best || shared < best_load ||
                (shared == best_load && candidate->likelihood > best->likelihood)) {
                best = candidate;
                best_load = shared;
            }
        }
    }
    return best ? &best->path : NULL;
}

size_t pairing_choose(const struct pairing *pairing, enum pair_state state,
                      struct rail_pair chosen[PATHS_MAX])
{
    struct rail_load load = {0};
    size_t count = 0;
    for (const struct rail_pair *path;
         (path = best_addition(pairing, &load, state, PAIR_PROVEN));) {
        chosen[count++] = *path;
        add_load(&load, *path);
    }
    return count;
}

static const struct rail_pair *useful_up_to(const struct pairing *pairing, enum pair_state state,
                                            enum pair_state trusted)
{
    struct rail_load load = {0};
    for (size_t i = 0; i < pairing->leader_count; i++)
        for (size_t j = 0; j < pairing->follower_count; j++)
            if (pairing->candidates[i][j].state >= trusted)
                add_load(&load, pairing->candidates[i][j].path);
    return best_addition(pairing, &load, PAIR_UNTRIED, state);
}

const struct rail_pair *pairing_next_useful(const struct pairing *pairing)
{
    return useful_up_to(pairing, PAIR_UNTRIED, PAIR_TRYING);
}

bool pairing_is_settled(const struct pairing *pairing)
{
    return !useful_up_to(pairing, PAIR_TRYING, PAIR_PROVEN);
}
