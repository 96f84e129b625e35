/* Asks this host, and those that it leads to, what this user's processes wait for. */
#pragma once

#include "client/cli/session.h"

extern const struct flag peers_flag;

/* {"hosts": [the answers to "own_waits", each with the "address" that reached it], "silent":
 * [{"boot", "address", "error"}]}, or NULL. It goes to every peer of this host, and from the others
 * to all of theirs, or with `follows_waits` only to those that they exchange requests with. */
json_t *survey_hosts(struct session *session, bool follows_waits, struct error *error);
