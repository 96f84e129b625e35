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
    struct upgrade *upgrade; /* NULL unless the process has set it */
    struct event *alarm;     /* rendezvous's */

    enum {
        DAEMON_RUNNING,
        DAEMON_DRAINING,
        DAEMON_CLOSING_LINKS,
    } state;
    struct event *stop_poll;
    int64_t drain_end;
};

/* What a daemon keeps of the one that it replaces in an upgrade. */
struct inheritance {
    uint64_t boot;
    int64_t start_time;
    struct bytes peers;
};

/* As daemon_new, with no clients yet. On failure it frees nothing. */
struct daemon *daemon_inherit(struct event_base *base, struct settings *settings, int socket_fd,
                              const struct inheritance *inheritance, struct error *error);
