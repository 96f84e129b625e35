/* What a daemon is made of, for the files beside this one. */
#pragma once

#include "daemon/daemon.h"

struct daemon {
    struct context context;
    struct settings *settings;
    int64_t start_time;
    struct reports *reports;
    struct debug_store *debug_store;
    struct rendezvous *rv;
    struct peers *peers;
    struct local *local;
    struct event *alarm; /* rendezvous's */

    enum {
        DAEMON_RUNNING,
        DAEMON_DRAINING,
        DAEMON_CLOSING_LINKS,
    } state;
    struct event *stop_poll;
    int64_t drain_end;
};
