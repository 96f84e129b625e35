/* Finds the settings that were given and can have no effect. */
#pragma once

#include "common/error.h"
#include "daemon/settings.h"

/* Adds a sentence for each to settings->ignored or settings->unused. `wanted_socket` is what
 * daemon.socket said before a socket unit outranked it, or NULL. It runs before the defaults that
 * depend on the host are filled in, and fails only without memory. */
bool ignored_find(struct settings *settings, const char *wanted_socket, struct error *error);
