/* Serves Prometheus metrics over HTTP. Loop thread only, and one at a time in a process. */
#pragma once

#include "common/error.h"
#include "daemon/context.h"

#include <jansson.h>
#include <stdio.h>

struct metrics;

/* A new reference to what `tensorctl status --json` shows root, or NULL. */
typedef json_t *metrics_status(void *argument);

/* Listens on daemon.metrics, or takes `inherited_fd` unless that is -1. */
struct metrics *metrics_new(struct context *context, int inherited_fd, metrics_status *status,
                            void *argument, struct error *error);

/* For an upgrade to keep open. */
int metrics_listener_fd(const struct metrics *metrics);

/* With the port really bound. */
const char *metrics_address(const struct metrics *metrics);

/* Accepts NULL. */
void metrics_free(struct metrics *metrics);

/* The text format. `status` is what metrics_status gives. */
void metrics_print(FILE *stream, const struct context *context, const json_t *status);
