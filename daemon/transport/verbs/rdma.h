/* The RDMA transport, as the rest of the daemon sees it. Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/transport/channel.h"

#include <jansson.h>
#include <sys/queue.h>

struct rdma;

/* Takes the first survey of the devices itself, so it may block; later ones go to a worker. With
 * transport = tcp it never touches a device. Fails only without memory. */
struct rdma *rdma_new(struct context *context, struct error *error);

/* After every channel has closed and every memory is gone. Accepts NULL. */
void rdma_free(struct rdma *rdma);

/* Whether a channel could be tried now, by the latest survey. */
bool rdma_is_usable(struct rdma *rdma, struct error *why_not);

/* Lives inside whatever waits. Start from zeros, with `done` set. */
struct survey_wait {
    void (*done)(struct survey_wait *wait);
    struct rdma *rdma; /* NULL unless it is waiting */
    TAILQ_ENTRY(survey_wait) link;
};

/* Returns false if the latest survey is recent enough. Otherwise `done` follows on a later turn,
 * which with a stuck driver is never, so the caller needs a deadline. `doctor` always gets a new
 * survey, which also reads counters. */
bool rdma_await_survey(struct rdma *rdma, struct survey_wait *wait, bool is_for_doctor);
void survey_wait_cancel(struct survey_wait *wait);

/* The two ends of a new channel talk through their link's TLS connection until they are ready. */
struct rdma_setup_events {
    /* Carries the bytes to the other end's rdma_channel_on_setup, whole and in order. Unlike other
     * events, this one may be raised from within a call, and its handler only queues. */
    void (*send_setup)(void *owner, struct bytes message);
    /* Probes have proved at least one path, both ways. Otherwise `failed` comes, within
     * timeouts.peer, or twice that once a path works. Messages from the peer are delivered only
     * after this. */
    void (*ready)(void *owner);
};

/* Exactly one of the two ends leads. */
struct channel *rdma_channel_new(struct rdma *rdma, bool leads, const struct channel_events *events,
                                 const struct rdma_setup_events *setup, void *owner,
                                 struct error *error);

void rdma_channel_on_setup(struct channel *channel, struct bytes message);

/* [{"device", "port", "gid_index", "address", "mtu", "peer_device", "peer_address", "peer_mtu",
 *   "path_mtu", "gbps", "lanes", "sent_bytes", "received_bytes"}], one for each path in use. The
 * bytes leave out small tensors, which go on the ordered lane. */
json_t *rdma_channel_rails(struct channel *channel);

/* [{"device", "port", "state", "link_layer", "address", "gid_index", "mtu", "gbps", "used",
 *   "reason"}], one for each port of this host; "reason" says why one is left unused. */
json_t *rdma_ports(struct rdma *rdma);
