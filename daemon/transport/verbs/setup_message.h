/* The messages that set up a channel, to and from proto/rails.proto. Pure functions. */
#pragma once

#include "daemon/transport/verbs/pairing.h"
#include "daemon/transport/verbs/queue_pair.h"

#define SETUP_MESSAGE_MAX (8 * KIB)

enum setup_kind {
    SETUP_OFFER,
    SETUP_LANE,
    SETUP_FAILURE,
};

struct setup_message {
    enum setup_kind kind;
    struct offer offer;
    char text[ERROR_MESSAGE_SIZE]; /* the failure, or why a lane is refused */

    struct path path;
    bool ordered;
    struct lane_end end;
    size_t chosen_count;
    struct path chosen[PATHS_MAX];
};

/* Returns the size. */
size_t setup_message_write(const struct setup_message *message, uint8_t output[SETUP_MESSAGE_MAX]);

/* Refuses values that no device could take, and paths that are not in the two offers. */
bool setup_message_read(struct bytes input, const struct offer *leader,
                        const struct offer *follower, struct setup_message *message,
                        struct error *error);
