/* The channel from this daemon to itself: what its owner sends comes back to that owner. */
#pragma once

#include "daemon/context.h"
#include "daemon/transport/channel.h"

struct channel *loopback_channel_new(struct context *context, const struct channel_events *events,
                                     void *owner, struct error *error);
