/* A lane: one connected queue pair, with its own count of send entries, receives and completion
 * entries, because adapters differ in what they forgive. Loop thread only.
 *
 * Writes are staged, and `lane_post` hands them to the device with one doorbell. No event is raised
 * from within a call, except `failed`. */
#pragma once

#include "daemon/transport/verbs/credits.h"
#include "daemon/transport/verbs/queue_pair.h"
#include "daemon/transport/verbs/rail.h"
#include "daemon/workers.h"

#define LANE_DEPTH_MIN 16U
#define LANE_RECEIVES_MAX 255U
#define LANE_CHAIN_MAX 64

/* The lane's own memory, which both ends lay out alike. */
struct lane_area {
    /* A completion gives the length of its own write only. A chunk of several writes puts the
     * length of the others here first, under the chunk's number on the lane. */
    uint32_t tallies[LANE_RECEIVES_MAX + 1];
    uint32_t tallies_out[LANE_RECEIVES_MAX + 1];
    uint8_t ring[RING_SLOTS * RING_SLOT_SIZE];     /* a bulk lane has only enough for a probe */
    uint8_t ring_out[RING_SLOTS * RING_SLOT_SIZE]; /* and none of this */
};

struct lane;

struct lane_events {
    void (*opened)(void *owner, struct lane *lane);
    void (*connected)(void *owner, struct lane *lane);
    void (*probed)(void *owner, struct lane *lane); /* the peer's probe has come */
    void (*messages)(void *owner, struct bytes stream);
    void (*content)(void *owner, uint32_t index, uint64_t bytes);
    void (*retired)(void *owner, void *tag); /* nothing reads that chunk's source any more */
    void (*polled)(void *owner);             /* there may be room again, or ACKs to post */
    /* Only `closed` follows. */
    void (*failed)(void *owner, struct lane *lane, const struct error *error);
    void (*closed)(void *owner);
};

enum lane_state {
    LANE_OPENING,
    LANE_OPEN,
    LANE_CONNECTING,
    LANE_PROBING,
    LANE_READY,
    LANE_FAILED,
    LANE_CLOSING,
};

struct sent_chunk {
    void *tag;
    uint32_t bytes;
};

struct lane {
    enum lane_state state;
    bool ordered;
    struct endpoint local;
    struct endpoint remote;
    struct pacing pacing;
    struct queue_pair pair;
    struct device_client client;
    const struct lane_events *events;
    void *owner;
    size_t peer_key; /* the owner's: which of a scattered target's keys fits this lane */

    struct job job;
    bool working;
    struct error *job_error;

    /* Send entries, numbered from 1. An entry is free once it or a later one has completed. */
    uint64_t last_staged;
    uint64_t last_signalled;
    uint64_t last_tagged;
    uint64_t last_retired;
    struct sent_chunk *chunks; /* by number, modulo the queue's depth */
    uint64_t bytes_in_flight;
    uint64_t unsignalled_bytes;
    struct credits credits;
    uint32_t writes_sent; /* those that take credit */
    uint32_t next_slot_out;

    uint32_t receives_posted;
    uint32_t writes_received;
    uint32_t next_slot_in;
    struct batch unacknowledged;
    uint32_t acks_owed;

    unsigned checks_without_completion;
    unsigned checks_without_ack;

    size_t chain_length;
    struct ibv_send_wr chain[LANE_CHAIN_MAX];
    struct ibv_sge sources[LANE_CHAIN_MAX];
};

/* `opened` or `failed` follows. The endpoints must outlast the lane. NULL without memory. */
struct lane *lane_open(struct device *device, bool ordered, struct endpoint local,
                       struct endpoint remote, const struct lane_events *events, void *owner);

/* Once it is open. `connected` or `failed` follows. */
void lane_connect(struct lane *lane, const struct lane_end *remote);

/* Only `closed` follows, once the device has let go. It frees the lane. */
void lane_close(struct lane *lane);

/* Puts the two ends' devices and addresses before the message. */
void lane_blame(const struct lane *lane, struct error *error);

PRINTF_LIKE(2) void lane_fail(struct lane *lane, const char *format, ...);

/* Takes what has completed. A completion event does the same. */
void lane_poll(struct lane *lane);

/* Posts several full packets: once, before anything else. */
void lane_probe(struct lane *lane);

/* How many writes may be staged now; 0 if there is no credit for an immediate. */
uint32_t lane_room(const struct lane *lane);

/* Stages the start of `stream`, and returns how many bytes it took. */
size_t lane_stage_messages(struct lane *lane, struct bytes stream);

/* Contiguous at both ends, and under one key at each. */
struct write_segment {
    const uint8_t *pointer; /* the source, if the daemon can read it; otherwise NULL */
    uint64_t source;
    uint64_t target;
    uint32_t source_key;
    uint32_t target_key;
    uint32_t length;
};

/* A chunk is any number of segments and a last one. One of several takes one more send entry. */
struct chunk {
    uint32_t index;
    void *tag;
    uint32_t bytes;
    bool holds_source; /* then `retired` follows */
};

void lane_stage_segment(struct lane *lane, struct chunk *chunk,
                        const struct write_segment *segment);
void lane_stage_last(struct lane *lane, struct chunk *chunk, const struct write_segment *segment);

/* Posts what is staged, and the ACKs that are owed. */
void lane_post(struct lane *lane);

/* For a timer. Fails the lane once `patience` calls in a row have found a completion or an ACK
 * overdue. False when none is awaited. */
bool lane_check_progress(struct lane *lane, unsigned patience);

/* Between lane.c and the files that send and receive. */
#define LANE_PROBE_PACKETS 4
#define LANE_RECEIVE_ID 0 /* a send's wr_id is its number */
void lane_post_receives(struct lane *lane);
void lane_retire(struct lane *lane, uint64_t number);

static inline bool lane_is_live(const struct lane *lane)
{
    return lane->state == LANE_PROBING || lane->state == LANE_READY;
}

static inline struct lane_area *lane_area(const struct lane *lane)
{
    return (struct lane_area *)lane->pair.area;
}
