/* One daemon's protocol code with a single caller, as the benchmarks of CPU time drive it. */
#pragma once

#include "daemon/rendezvous/link.h"
#include "daemon/rendezvous/rendezvous.h"

#define ROUNDS 9

struct protocol_end {
    struct rendezvous *rv;
    struct rv_peer *peer;
    struct rv_route *route;
    struct caller caller;
    uint64_t successes;
    int64_t wake_time;
    int64_t busy;             /* CPU time in the present round */
    double per_round[ROUNDS]; /* nanoseconds for each unit of work */
};

/* For every call that can fail. `require` prints it, and ends the program. */
extern struct error bench_error;
void require(bool condition);

/* `boot` is 1 at one end and 2 at the other. */
void end_start(struct protocol_end *end, uint64_t boot, const struct settings *settings,
               struct counters *counters, const struct link_io *link_io);

/* Each makes its own list of `range`, which is the whole tensor. */
void end_publish(struct protocol_end *end, int64_t step, const struct tensor_meta *meta,
                 const struct range *range);
void end_receive(struct protocol_end *end, int64_t step, const struct tensor_meta *meta,
                 const struct range *range);

/* Handles the whole messages at the front of `stream`, and returns their size. */
size_t end_read(struct protocol_end *end, struct bytes stream);

/* What a daemon does once in each turn of its loop. */
void end_finish_turn(struct protocol_end *end);

void end_finish_round(struct protocol_end *end, int round, uint64_t units);
double end_median(struct protocol_end *end);

int64_t cpu_time(void);
