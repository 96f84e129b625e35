/* The daemon's parts, put together on one loop. */
#pragma once

#include "common/cluster_key.h"
#include "daemon/context.h"

#include <jansson.h>

struct daemon;
struct upgrade;

/* Starts serving when the loop runs. `settings` must outlive the daemon. `socket_fd` is a listening
 * Unix socket from systemd, or -1 to make one. */
struct daemon *daemon_new(struct event_base *base, struct settings *settings, int socket_fd,
                          struct error *error);

/* Runs the loop until the daemon has stopped. False if the loop itself fails. */
bool daemon_run(struct daemon *daemon);

struct context *daemon_context(struct daemon *daemon);

/* Lets clients ask for an upgrade. */
void daemon_allow_upgrade(struct daemon *daemon, struct upgrade *upgrade);

/* What `tensorctl status --json` prints, without "clients" and "users". docs/cli.md has the fields.
 */
json_t *daemon_status(struct daemon *daemon);

/* Swaps the contents of `next` with the settings in force. The caller frees `next`. */
void daemon_reload(struct daemon *daemon, struct settings *next, const struct cluster_keys *keys);

/* Takes no new work, lets transfers finish for timeouts.drain at most, and breaks the loop. A
 * second call ends the wait. */
void daemon_stop(struct daemon *daemon);

/* After the loop has ended. Accepts NULL. */
void daemon_free(struct daemon *daemon);
