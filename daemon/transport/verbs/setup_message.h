/* The messages that set up a channel, to and from proto/rails.proto. Pure functions. */
#pragma once

#include "daemon/transport/verbs/path.h"

#define SETUP_MESSAGE_MAX (8 * KIB)
#define SETUP_VERSION_WITH_PATHS 2

struct lost_content {
    uint32_t index;
    uint64_t bytes;
};

enum setup_kind {
    SETUP_OFFER,
    SETUP_LANE,
    SETUP_FAILURE,
    SETUP_CLOSED,
    SETUP_KEEP,
    SETUP_LOST,
};

struct setup_message {
    enum setup_kind kind;
    struct offer offer;
    char text[ERROR_MESSAGE_SIZE]; /* the failure, or why a path is refused or closed */

    struct path_plan plan; /* SETUP_CLOSED and SETUP_KEEP have only its number */
    size_t end_count;      /* 1 at least, except in a refusal */
    struct lane_end ends[RAIL_LANES_MAX];
    size_t chosen_count;
    struct rail_pair chosen[PATHS_MAX];

    uint32_t counts[RAIL_LANES_MAX];
    size_t lost_count;
    struct lost_content lost[LANE_RECEIVES_MAX];
};

/* Returns the size. */
size_t setup_message_write(const struct setup_message *message, uint8_t output[SETUP_MESSAGE_MAX]);

/* Refuses values that no device could take, and paths that are not in the two offers. */
bool setup_message_read(struct bytes input, const struct offer *leader,
                        const struct offer *follower, struct setup_message *message,
                        struct error *error);
