/* A lane: one connected queue pair, with its own count of send entries, receives and completion
 * entries, because adapters differ in what they forgive. Loop thread only.
 *
 * Writes are staged, and `lane_post` hands them to the device with one doorbell. No event is raised
 * from within a call, except `failed`. */
#pragma once

#include "daemon/transport/verbs/credits.h"
#include "daemon/transport/verbs/pin.h"
#include "daemon/transport/verbs/queue_pair.h"
#include "daemon/transport/verbs/rail.h"
#include "daemon/workers.h"

#include <stdatomic.h>

#define LANE_DEPTH_MIN 16U
#define LANE_RECEIVES_MAX 255U
#define LANE_CHAIN_MAX 64
#define LANE_PROBE_PACKETS 4
#define LANE_PROBE_SIZE_MAX (LANE_PROBE_PACKETS * 4096)

/* The lane's own memory, which both ends lay out alike. */
struct lane_area {
    /* A completion gives the length of its own write only. A chunk of several writes puts the
     * length of the others here first, under the chunk's number on the lane. */
    uint32_t tallies[LANE_RECEIVES_MAX + 1];
    uint32_t tallies_out[LANE_RECEIVES_MAX + 1];
    uint8_t ring[RING_SLOTS * RING_SLOT_SIZE];     /* a bulk lane has two small rings in this */
    uint8_t ring_out[RING_SLOTS * RING_SLOT_SIZE]; /* and none of the rest */
    uint8_t probe_out[LANE_PROBE_SIZE_MAX];
};

struct counted_write {
    uint32_t index; /* or WIRE_IMMEDIATE_MESSAGE */
    uint32_t bytes;
};

/* The writes that took credit. It outlasts the lane, to tell which of them were lost with it. */
struct lane_ledger {
    uint32_t sent;
    uint32_t received;
    uint64_t sent_bytes; /* of content */
    uint64_t received_bytes;
    struct counted_write latest[LANE_RECEIVES_MAX + 1]; /* those sent, by their number */
};

struct lane;

struct lane_events {
    void (*opened)(void *owner, struct lane *lane);
    void (*connected)(void *owner, struct lane *lane);
    void (*probed)(void *owner, struct lane *lane); /* the peer's probe has come */
    void (*messages)(void *owner, struct bytes stream);
    void (*content)(void *owner, uint32_t index, uint64_t bytes);
    void (*retired)(void *owner, void *tag);        /* nothing reads that chunk's source any more */
    void (*polled)(void *owner, struct lane *lane); /* there may be room again, or ACKs to post */
    /* The owner closes the lane, now or later. */
    void (*failed)(void *owner, const struct error *error);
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
    uint64_t number; /* of its last send entry */
    void *tag;
    uint32_t bytes;
};

struct lane {
    enum lane_state state;
    bool ordered;
    size_t number; /* among the lanes of its path */
    struct endpoint local;
    struct endpoint remote;
    struct pacing pacing;
    struct queue_pair pair;
    struct device_client client;
    const struct lane_events *events;
    void *owner;
    struct lane_ledger *ledger;
    size_t own_rail; /* the owner's: positions in the two offers */
    size_t peer_rail;

    struct job job;
    bool working;
    atomic_bool is_unwanted; /* it was closed, so a worker skips its waiting job */
    struct error *job_error;
    struct lane *next_opening; /* the first lane's job opens all those of a path */
    struct room_wait room;

    struct event *poller; /* pending while the completion queue is polled instead of armed */
    int64_t busy_until;

    /* Send entries, numbered from 1. An entry is free once it or a later one has completed. */
    uint64_t last_staged;
    uint64_t last_signalled;
    uint64_t last_tagged;
    uint64_t last_retired;
    struct sent_chunk *chunks; /* a ring of those that hold their source */
    uint32_t chunk_mask;
    uint32_t first_chunk;
    uint32_t chunks_end;
    uint64_t bytes_in_flight;
    uint64_t unsignalled_bytes;
    struct credits credits;
    uint32_t next_slot_out;

    uint32_t receives_posted;
    uint32_t next_slot_in;
    struct batch unacknowledged;
    uint32_t acks_owed;

    unsigned checks_without_completion;
    unsigned checks_without_ack;

    size_t chain_length;
    struct ibv_send_wr chain[LANE_CHAIN_MAX];
    struct ibv_sge sources[LANE_CHAIN_MAX];
};

struct lane_plan {
    struct device *device;
    bool ordered;
    /* These three must last until `closed`. */
    struct endpoint local;
    struct endpoint remote;
    struct lane_ledger *ledgers; /* zeros, one for each lane */
    const struct lane_events *events;
    void *owner;
};

/* Opens the lanes of one path. For each, `opened` or `failed` follows. False without memory. */
bool lanes_open(const struct lane_plan *plan, struct lane **lanes, size_t count);

/* Once it is open. `connected` or `failed` follows. */
void lane_connect(struct lane *lane, const struct lane_end *remote, enum job_queue queue);

/* Once the device has let go of all memory, the chunks that are left are `retired`, and `closed`
 * follows. The lane then frees itself, which a dead path can hold up for long. */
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

/* Stages `header` and the start of `stream`, and returns how many bytes of `stream` it took. */
size_t lane_stage_messages(struct lane *lane, struct bytes header, struct bytes stream);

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

/* Whether the segment should not be a chunk's last, but have an empty one follow it. InfiniBand
 * routes a write adaptively only if it has no immediate. */
static inline bool lane_wants_plain_write(const struct lane *lane,
                                          const struct write_segment *segment)
{
    return lane->local.rail->lid && !lane->ordered && segment->length > 8 * KIB;
}

void lane_stage_segment(struct lane *lane, struct chunk *chunk,
                        const struct write_segment *segment);
void lane_stage_last(struct lane *lane, struct chunk *chunk, const struct write_segment *segment);

/* Posts what is staged, and the ACKs that are owed. */
void lane_post(struct lane *lane);

static inline bool lane_has_work(const struct lane *lane)
{
    return lane->chain_length || lane->acks_owed;
}

static inline bool lane_joins(const struct lane *lane, rail_set own, rail_set peers)
{
    return (own & RAIL_BIT(lane->own_rail)) && (peers & RAIL_BIT(lane->peer_rail));
}

/* Whether a completion has been overdue from one lane_check_progress to the next. */
static inline bool lane_is_stalled(const struct lane *lane)
{
    return lane->checks_without_completion >= 2;
}

/* For a timer. Fails the lane once `patience` calls in a row have found a completion or an ACK
 * overdue. False when none is awaited. */
bool lane_check_progress(struct lane *lane, unsigned patience);

/* Between lane.c and the files that send and receive. */
#define LANE_RECEIVE_ID 0 /* a send's wr_id is its number */
void lane_post_receives(struct lane *lane);
void lane_retire(struct lane *lane, uint64_t number);

static inline bool lane_is_live(const struct lane *lane)
{
    return lane->state == LANE_PROBING || lane->state == LANE_READY;
}

/* A bulk lane carries messages only in an emergency, so it spends little locked memory on them. */
static inline size_t lane_slot_size(const struct lane *lane)
{
    return lane->ordered ? RING_SLOT_SIZE : LANE_PROBE_SIZE_MAX / RING_SLOTS;
}

static inline size_t lane_ring_out_offset(const struct lane *lane)
{
    return offsetof(struct lane_area, ring) + RING_SLOTS * lane_slot_size(lane);
}

static inline struct lane_area *lane_area(const struct lane *lane)
{
    return (struct lane_area *)lane->pair.area;
}
