/* The inside of an RDMA channel: a message stream, and the paths that carry it and the content.
 *
 * offer.c keeps the rails of both ends, setup.c finds paths between them, and path.c sees one path
 * through its life. messages.c puts the stream on a lane, and exposure.c and payload.c move
 * tensors. The channel fails with its last path, or with any path if the peer is release 0.1.0. */
#pragma once

#include "daemon/transport/verbs/path.h"
#include "daemon/transport/verbs/rdma.h"
#include "daemon/transport/verbs/setup_message.h"
#include "daemon/transport/verbs/stream.h"
#include "daemon/transport/verbs/survey.h"

/* One more than can be chosen, since a path joins before the one that it replaces goes. */
#define PATHS_IN_USE_MAX (PATHS_MAX + 1)
/* Content up to this size goes on the ordered lane, so it needs only that lane's rail. */
#define SMALL_CONTENT (16 * KIB)

enum channel_state {
    CHANNEL_SETTING_UP,
    CHANNEL_READY,
    CHANNEL_FAILING, /* the owner has yet to hear */
    CHANNEL_FAILED,
    CHANNEL_CLOSING,
};

struct write;
TAILQ_HEAD(write_list, write);

struct writes {
    struct write_list all;
    struct write_list finished;
    TAILQ_HEAD(, write_queue) queues;
    size_t bulk_count; /* of those that are queued */
    unsigned gentle_chunks;
    size_t next_lane;
    struct write *spare;
    struct write_queue *spare_queue;
};

struct exposures {
    LIST_HEAD(, exposing) pending;
    /* The indexes of exposed buffers. Nobody says when one closes, so some are closed by now. */
    uint32_t *indexes;
    size_t count;
    size_t room;
};

struct messages {
    struct lane *lane; /* that carries both streams from this end, or NULL */
    struct stream owners;
    uint64_t
        flushed_end;     /* of the owner's stream; later bytes go only together with earlier ones */
    struct stream setup; /* framed set-up messages, once the channel is ready */
    struct byte_queue setup_input;
};

struct rdma_channel {
    struct channel base;
    const struct rdma_setup_events *setup_events;
    struct context *context;
    struct rdma *rdma;
    bool leads;
    enum channel_state state;
    struct error failure;
    struct event *announcer; /* raises the events that must not come from within a call */
    struct event *watchdog;
    bool watching;
    bool is_pump_due;

    /* A rail keeps its position once the channel is ready: a rail_set has a bit for each. */
    struct offer own;
    struct offer peer;                 /* empty until it comes */
    struct device *devices[RAILS_MAX]; /* of `own`; NULL for one that is gone */
    struct survey_watch survey_watch;

    struct setup *setup;
    TAILQ_HEAD(, path) paths;
    size_t path_count;

    /* From the paths in use. */
    struct lane *ordered; /* or NULL */
    struct lane *bulk[PATHS_IN_USE_MAX * RAIL_LANES_MAX];
    size_t bulk_count;
    size_t bulk_path_count;
    rail_set rails;

    struct messages messages;
    struct writes writes;
    struct exposures exposures;
    struct pin_user pin_user;
};

static inline bool channel_works(const struct rdma_channel *channel)
{
    return channel->state <= CHANNEL_READY;
}

/* Whether paths close and return alone. */
static inline bool channel_has_paths(const struct rdma_channel *channel)
{
    return channel->peer.version >= SETUP_VERSION_WITH_PATHS;
}

/* rdma_channel.c */

/* The owner hears later, and only of the first failure. */
void channel_fail(struct rdma_channel *channel, const struct error *error);
void channel_give_up(struct rdma_channel *channel, const char *why);

/* Call it when a path has come into use or left it. */
void channel_list_lanes(struct rdma_channel *channel);

/* Posts all that there is room for. */
void channel_pump(struct rdma_channel *channel);

/* Has the events that are due raised soon. */
void channel_announce_later(struct rdma_channel *channel);

void channel_on_content(struct rdma_channel *channel, uint32_t index, uint64_t bytes, bool is_lost);

/* messages.c */

void channel_send_message(struct rdma_channel *channel, struct bytes message);
void channel_send_setup(struct rdma_channel *channel, const struct setup_message *message);
void channel_on_messages(struct rdma_channel *channel, struct bytes write);
/* Moves the streams off a lane that has stalled or gone, or back to the ordered one. */
void messages_choose_lane(struct rdma_channel *channel);
/* Stages one write, if there is one and there is room for it. */
bool messages_stage(struct rdma_channel *channel);
void messages_release(struct messages *messages, struct workers *workers);

/* offer.c */

/* Brings `own` up to date with a survey. True if that has changed it. */
bool offer_refresh(struct rdma_channel *channel, const struct survey *survey);
/* Puts the chosen paths' rails first in both offers, in the order in which `chosen` names them. */
void offers_renumber(struct rdma_channel *channel, const struct rail_pair *chosen, size_t count);

/* setup.c */

/* Sends this end's offer. False without memory. */
bool setup_start(struct rdma_channel *channel);
void setup_on_message(struct rdma_channel *channel, struct bytes input);
void setup_on_survey(struct rdma_channel *channel, const struct survey *survey);
/* Tells the peer this end of the path's lanes. */
void setup_describe_path(struct rdma_channel *channel, const struct path *path);
void setup_on_path_proven(struct rdma_channel *channel, struct path *path);
void setup_on_path_failed(struct rdma_channel *channel, struct path *path,
                          const struct error *error, bool is_peers_word);
/* In whole ticks, so that time for which this daemon was frozen does not count. */
int64_t setup_elapsed(const struct rdma_channel *channel);
/* Accepts NULL. */
void setup_free(struct setup *setup);

/* placement.c */

/* The rails in use that every GPU of these ranges has been proved with. */
rail_set rails_proven_for(const struct rdma_channel *channel, const struct range_list *ranges);
enum pin_result refuse_for_no_rail(struct error *error);

/* Those of the `usable` rails on which `bytes` of these ranges should be registered. */
rail_set rails_for_memory(const struct rdma_channel *channel, const struct range_list *ranges,
                          uint64_t bytes, rail_set usable);

/* exposure.c */

enum exposure exposures_add(struct rdma_channel *channel, struct inbound *inbound,
                            struct error *error);
void exposures_mark_pins(const struct rdma_channel *channel);
/* Forgets them all, without a word to the owner. */
void exposures_release(struct exposures *exposures);

/* payload.c */

void payload_init(struct writes *writes);
bool payload_write(struct rdma_channel *channel, struct outbound *outbound, struct error *error);
void payload_stop_write(struct outbound *outbound);
/* Stages one chunk of that kind, if there is one and there is room for it. */
bool payload_stage(struct rdma_channel *channel, bool is_small);
void payload_on_retired(struct write *write);
/* Whether a write that was stopped still waits for this lane. */
bool payload_holds_up_stop(const struct lane *lane);
/* Raises `written` for the writes that are over. */
void payload_announce(struct rdma_channel *channel);
void payload_mark_pins(const struct writes *writes);
/* Forgets every write, without a word to the owner. */
void payload_release(struct writes *writes);
