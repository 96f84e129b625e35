/* Serves Prometheus metrics over HTTP. Loop thread only, and one at a time in a process. */
#pragma once

#include "daemon/daemon.h"

#include <stdio.h>

struct metrics;

/* Listens on the address in the daemon's settings. The daemon must outlive it. */
struct metrics *metrics_new(struct daemon *daemon, struct error *error);

/* With the port really bound. */
const char *metrics_address(const struct metrics *metrics);

/* Accepts NULL. */
void metrics_free(struct metrics *metrics);

/* The text format. `status` is what daemon_status gives. */
void metrics_print(FILE *stream, const struct context *context, const json_t *status);
