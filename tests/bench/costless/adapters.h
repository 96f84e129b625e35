/* Eight InfiniBand adapters of 400 Gb/s that cost nothing, linked in place of libibverbs. They are
 * for measuring the daemon's own time, and prove nothing about its use of verbs: the lab does that.
 *
 * A write completes within the call that posts it. Its bytes move only if the target was registered
 * without relaxed ordering, so messages arrive and tensors' content does not.
 *
 * Every `struct rdma` in the process sees the same adapters, and reaches every other. Only one
 * thread may post and poll. mk/bench.mk shows how to link them. */
#pragma once

#include <stdint.h>

#define COSTLESS_ADAPTERS 8

/* How long each command to the firmware takes, in nanoseconds. Each opening of an adapter stands
 * for one host's, and runs one command at a time. Set it before the first call. */
extern int64_t costless_command_time;
