/* Channels on one loop, with an owner that notes what they report. */
#pragma once

#include "common/byte_queue.h"
#include "daemon/transport/memory.h"
#include "daemon/transport/tcp/tcp.h"

#define RIG_TRANSFERS 24

enum rig_kind {
    RIG_LOOPBACK,
    RIG_TCP,
    RIG_TLS,
    RIG_KINDS,
};

struct rig_transfer {
    struct outbound outbound;
    struct inbound inbound;
    uint64_t arrived;
    unsigned content_events;
    bool is_written;
};

struct rig_end {
    struct channel *channel; /* NULL once closed */
    struct byte_queue messages;
    bool has_failed;
    struct error failure;
};

extern struct rig {
    struct settings settings;
    struct context context;
    struct rig_end ends[2];
    struct rig_transfer transfers[RIG_TRANSFERS]; /* by request index */
    struct memory *source;                        /* full of a pattern */
    struct memory *destination;                   /* zeros */
} rig;

void rig_set_up(void);
void rig_tear_down(void);

/* Joins the two ends, and returns the one that hears the first: itself, for a loopback. */
struct rig_end *rig_connect(enum rig_kind kind, unsigned streams);

/* Gives the first end a TCP channel with one bulk lane, whose far side the test plays. */
void rig_connect_to_test(int *ordered_fd, int *bulk_fd);

/* Opens a buffer and describes a write, for lists that the rig then frees. */
struct rig_transfer *rig_prepare(uint32_t index, struct range_list *layout,
                                 struct range_list *selection, struct range_list *buffer);

/* The same for one piece, at the same offset in both memories. */
struct rig_transfer *rig_prepare_flat(uint32_t index, uint64_t offset, uint64_t size);

void rig_write(struct rig_end *end, struct rig_transfer *transfer);
void rig_close(struct rig_end *end);
void rig_turn(void);

#define RIG_RUN_UNTIL(condition) \
    while (!(condition))         \
    rig_turn()
