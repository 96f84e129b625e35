/* Events, and the one descriptor that an event loop sleeps on. */
#pragma once

#include "client/lib/op/client.h"

/* For connection_init. */
void events_on_descriptors(struct connection *connection, int closing);
