/* Reloading the settings and the keys. A worker reads the files, since they may be on a server that
 * does not answer, and the loop then applies them. Loop thread only. */
#pragma once

#include "common/cluster_key.h"
#include "daemon/config/config.h"
#include "daemon/daemon.h"
#include "daemon/workers.h"

/* Start from zeros, with `source` and `daemon` set. It must outlive the daemon. */
struct reload {
    const struct config_source *source;
    struct daemon *daemon;
    bool is_stopping; /* set it to have what is being read thrown away */
    bool is_reading;
    bool is_asked_again;

    /* The worker's, while it reads. */
    struct job job;
    bool is_good;
    struct settings next;
    struct cluster_keys keys;
    struct error error;
};

/* The outcome goes to the log, to systemd and to the metrics. */
void reload_start(struct reload *reload);
