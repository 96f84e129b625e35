/* A path: the lanes between one rail at each end, which come and go together. The ordered lane is a
 * path of its own. Loop thread only.
 *
 * When a path closes, each end stops its lanes and then says how many writes it has counted on
 * each. So the other end knows which of its chunks never counted, and reports them as lost. */
#pragma once

#include "daemon/transport/verbs/lane.h"
#include "daemon/transport/verbs/pairing.h"

struct rdma_channel;
struct setup_message;

enum path_state {
    PATH_TRYING,
    PATH_PROVEN, /* only the leader knows this state */
    PATH_IN_USE,
    PATH_STOPPING,
    PATH_STOPPED, /* it waits for the peer's counts */
};

/* What the leader decides about a new path. */
struct path_plan {
    struct rail_pair rails;
    uint32_t number; /* unique in the channel; 0 from a leader that does not number them */
    bool ordered;
    bool is_doubtful; /* it is likely to be dead, so it must not hold up the others */
    bool is_guess;    /* its pair of rails is not the likeliest for either */
    unsigned earlier_tries;
};

struct path {
    struct rdma_channel *channel;
    TAILQ_ENTRY(path) link;
    enum path_state state;
    struct path_plan plan;
    struct rail local; /* as they were offered when the path was made */
    struct rail remote;

    size_t lane_count;
    size_t open_lanes;                  /* with those that are closing */
    struct lane *lanes[RAIL_LANES_MAX]; /* until it stops */
    struct lane_end remote_ends[RAIL_LANES_MAX];

    /* In the set-up's ticks. */
    int64_t trying_since;
    int64_t probing_since;
    bool is_probing;
    bool is_chosen; /* it is to be used once the channel is ready */

    bool was_used;
    bool is_forgotten; /* the peer drops it by itself, and is told nothing */
    char *why_closed;  /* or NULL */
    bool has_peer_counts;
    uint32_t peer_counts[RAIL_LANES_MAX];
    struct lane_ledger ledgers[];
};

static inline bool path_carries_bulk(const struct path *path)
{
    return path->state == PATH_IN_USE && !path->plan.ordered;
}

/* Opens at most `most_lanes`. Without memory it fails the channel, and returns NULL. */
struct path *path_open(struct rdma_channel *channel, const struct path_plan *plan,
                       size_t most_lanes);

bool path_lanes_are(const struct path *path, enum lane_state state);

/* Connects the lanes to `remote_ends`. The leader then probes, and the follower answers. */
void path_connect(struct path *path);

/* Closes the lanes that the peer has no use for. */
void path_keep_lanes(struct path *path, size_t count);

/* `why` is NULL for a path that is only not needed. The path is freed on a later turn. */
void path_close(struct path *path, const struct error *why);

/* The same, where the peer need not hear of it. It may free the path. */
void path_forget(struct path *path);

/* The peer has closed it. It may free the path. */
void path_on_peer_closed(struct path *path, const struct setup_message *message);
