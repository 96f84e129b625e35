/* Flow control on one direction of a lane.
 *
 * Every write with an immediate, but an ACK, takes one of the peer's posted receives, and a message
 * also takes slots of its ring. An ACK is empty, so it cannot say how much it returns. Instead both
 * ends cut the same sequence of writes into batches by the same rule, and an ACK returns the oldest
 * batch. A batch is full at half the receives or half the slots, so a sender that has run out of
 * either always has an ACK coming. */
#pragma once

#include "common/util.h"

#define RING_SLOTS 64U
#define RING_SLOT_SIZE 1024U
/* Two batches can be full of receives and two of slots. Their ACKs have receives set aside. */
#define ACKS_IN_FLIGHT_MAX 4U

struct batch {
    uint32_t receives;
    uint32_t slots;
};

/* Counts one write to an end that posts `receives` in all. True if the batch is now full. */
bool batch_add(struct batch *batch, uint32_t receives, uint32_t slots);

/* The sender's side. Set `peer_receives` and leave the rest zero. */
struct credits {
    uint32_t peer_receives;
    struct batch taken;
    struct batch open;
    struct batch full[ACKS_IN_FLIGHT_MAX]; /* oldest first */
    uint32_t full_count;
};

static inline bool credits_has_receive(const struct credits *credits)
{
    return credits->taken.receives + ACKS_IN_FLIGHT_MAX < credits->peer_receives;
}

static inline uint32_t credits_free_slots(const struct credits *credits)
{
    return RING_SLOTS - credits->taken.slots;
}

void credits_take(struct credits *credits, uint32_t slots);

/* An ACK has come. False if none was due. */
bool credits_return(struct credits *credits);
