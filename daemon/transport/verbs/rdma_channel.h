/* The inside of an RDMA channel: setup.c makes its lanes, payload.c moves tensors over them, and
 * rdma_channel.c does the rest.
 *
 * The ordered lane carries messages and small content. Each path between two rails has a bulk lane
 * for the rest. If any lane fails, the channel does. */
#pragma once

#include "common/byte_queue.h"
#include "daemon/transport/verbs/lane.h"
#include "daemon/transport/verbs/pairing.h"
#include "daemon/transport/verbs/rdma.h"

enum channel_state {
    CHANNEL_SETTING_UP,
    CHANNEL_READY,
    CHANNEL_FAILING, /* the owner has yet to hear */
    CHANNEL_FAILED,
    CHANNEL_CLOSING,
};

struct write;
TAILQ_HEAD(write_list, write);

struct content {
    struct write_list all;
    struct write_list small;
    struct write_list bulk_by_age;
    struct write_list bulk_by_turn;
    struct write_list finished;
    bool oldest_is_next;
    unsigned gentle_chunks;
    size_t next_lane;
    struct write *spare;
    LIST_HEAD(, exposing) exposing;
};

struct rdma_channel {
    struct channel base;
    struct context *context;
    enum channel_state state;
    struct error failure;
    struct event *announcer; /* raises the events that must not come from within a call */
    struct event *watchdog;
    bool watching;

    struct setup *setup;    /* NULL once ready */
    struct rail *own_rails; /* as offered; lanes point into both */
    struct rail *peer_rails;
    size_t open_lanes; /* with those that are closing */
    struct lane *ordered;
    struct lane *bulk[PATHS_MAX];
    size_t bulk_count;
    /* Both in the order of the keys in a target. The ordered lane's comes first. */
    struct device *devices[RAILS_MAX];
    size_t device_count;
    size_t peer_rail_count;

    struct byte_queue backlog; /* message bytes that wait for slots */
    size_t flushed_bytes;      /* of the backlog; later ones go only together with these */
    struct content content;
};

extern const struct lane_events channel_lane_events;

/* The owner hears later, and only of the first failure. */
void channel_fail(struct rdma_channel *channel, const struct error *error);

/* Posts all that there is room for. */
void channel_pump(struct rdma_channel *channel);

/* Has payload_announce called soon. */
void channel_announce_later(struct rdma_channel *channel);

/* Sends this end's offer. False without memory. */
bool setup_start(struct rdma_channel *channel, struct rdma *rdma, bool leads,
                 const struct rdma_setup_events *events);
void setup_on_message(struct setup *setup, struct bytes input);
void setup_on_opened(struct setup *setup, struct lane *lane);
void setup_on_connected(struct setup *setup, struct lane *lane);
void setup_on_probed(struct setup *setup, struct lane *lane);
void setup_on_lane_failed(struct setup *setup, struct lane *lane, const struct error *error);
/* Tells the other end why this one gives up. */
void setup_send_failure(struct setup *setup, const struct error *error);
/* Closes the lanes that the channel has not taken. Accepts NULL. */
void setup_free(struct setup *setup);

void payload_init(struct content *content);
enum exposure payload_expose(struct rdma_channel *channel, struct inbound *inbound,
                             struct error *error);
bool payload_write(struct rdma_channel *channel, struct outbound *outbound, struct error *error);
void payload_stop_write(struct outbound *outbound);
/* Each stages one chunk, if there is one and there is room for it. */
bool payload_stage_small(struct rdma_channel *channel);
bool payload_stage_bulk(struct rdma_channel *channel);
void payload_on_retired(struct rdma_channel *channel, struct write *write);
/* Raises `written` for the writes that are over. */
void payload_announce(struct rdma_channel *channel);
/* Forgets every write and exposure, without a word to the owner. */
void payload_release(struct content *content);
