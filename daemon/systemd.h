/* What the daemon has to do with systemd. Without systemd, none of it does anything. */
#pragma once

#include "common/socket_path.h"
#include "daemon/context.h"

struct event;

/* Sets `fd` to the listening socket that a socket unit passed, and fills `path`; or sets -1. */
bool systemd_take_socket(int *fd, struct socket_path *path, struct error *error);

/* A timer that feeds the watchdog and keeps the status line current. It runs on the loop, so a
 * stalled loop starves the watchdog. Sets `timer` to NULL where nobody listens. */
bool systemd_start_heartbeat(struct context *context, struct event **timer, struct error *error);

void systemd_notify_ready(const struct context *context);
void systemd_notify_reloading(void);
void systemd_notify_stopping(const struct context *context);
