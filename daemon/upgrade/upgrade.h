/* The running daemon's side of an upgrade. take_over.h has the new program's.
 *
 *   1. The installed program checks the settings, while the daemon still serves.
 *   2. The daemon pauses its clients, closes its links, and saves its state.
 *   3. The installed program, as a child, restores all of that state and exits.
 *   4. The daemon execs it. The process, its sockets and its regions stay.
 *
 * After a failure at any step, the daemon carries on. Loop thread only. */
#pragma once

#include "daemon/upgrade/program.h"
#include "daemon/workers.h"

#include <signal.h>

struct daemon;
struct event;

/* Start from zeros, with the first four set. It must outlive the daemon. */
struct upgrade {
    struct daemon *daemon;
    struct program *program;
    int metrics_fd;   /* or -1 */
    sigset_t signals; /* the handled ones, which wait for the new program to handle them */

    bool is_running;
    struct job job;
    bool are_settings_good;
    struct error error;
    struct event *poll;
    int64_t paused_at;
};

/* Unless it fails, this program or the next calls local_answer_upgrade later. */
bool upgrade_start(struct upgrade *upgrade, struct error *error);
