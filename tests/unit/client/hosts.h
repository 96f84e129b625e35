/* Three more daemons for each test, each with a client, for testing flows that take hosts. */
#pragma once

#include "tests/unit/client/running_daemon.h"

#include <jansson.h>

#define HOSTS 3

struct host {
    struct running_daemon daemon;
    tensord_client *client;
    char address[320];
};

extern struct host hosts[HOSTS];
extern const char *peers[HOSTS]; /* their addresses */

#define ALL_HOSTS .hosts = peers, .host_count = HOSTS

/* After use_daemon. */
void use_hosts(TCase *tests);

/* A host that is started again has the same address, and a new client. */
void host_kill(struct host *host);
void host_start(struct host *host);
void host_upgrade(struct host *host);

/* For a test that starts only the hosts that it needs, on new addresses. */
void host_start_with(struct host *host, const char *setting);
void end_hosts(void);

/* The host's `status`, which the caller frees, and one of its counters. */
json_t *host_status(struct host *host);
int64_t host_counter(struct host *host, const char *name);

void assert_no_reports(struct host *host);

/* Publishes rows of "w", a uint32[ranks, ROW_LENGTH] whose every element is `value`. Unless
 * `is_replica`, the rank has only its own row. */
#define ROW_LENGTH 4096
struct rank_options {
    const char *run; /* default "a" */
    int64_t step;
    uint32_t rank;
    uint32_t ranks;
    uint32_t value;
    uint32_t readers; /* default: it is kept */
    uint32_t keep_last;
    bool is_replica;
};
#define publish_rank(host, ...) publish_rank_with(host, &(struct rank_options){__VA_ARGS__})
void publish_rank_with(struct host *host, const struct rank_options *options);

/* Whether the gather's first part is all `value`. */
bool has_only(const tensord_op *op, uint32_t value);
