/* What the transports that move content with the CPU have in common. */
#pragma once

#include "daemon/transport/channel.h"
#include "daemon/transport/memory.h"

/* Content up to this size is copied on the loop; anything larger goes to other threads. */
#define CONTENT_SMALL_MAX (64 * KIB)

/* How much a channel copies or delivers before the loop attends to something else. */
#define CONTENT_TURN_BUDGET (256 * KIB)

static inline uint8_t *piece_data(struct piece piece)
{
    AUDIT(((struct memory *)piece.memory)->base);
    return ((struct memory *)piece.memory)->base + piece.offset;
}

static inline struct range_walk walk_of_outbound(const struct outbound *outbound)
{
    return (struct range_walk){.layout = outbound->layout, .selection = outbound->selection};
}

/* Where admitted content goes. */
struct range_walk walk_of_inbound(const struct inbound *inbound);

/* Copy between a flat buffer and a stream of pieces. Any thread may call them. */
void content_gather(struct range_walk *from, uint64_t position, uint8_t *to, uint64_t size);
void content_scatter(struct range_walk *to, uint64_t position, const uint8_t *from, uint64_t size);

/* The buffer that is open under `index`, with this part of it admitted. NULL if there is none, or
 * if the part does not fit: the channel must then fail. */
struct inbound *content_admit(struct channel *channel, uint32_t index, uint64_t position,
                              uint64_t size, struct error *error);

/* The `expose` of a channel that writes buffers itself. */
enum exposure content_expose(struct channel *channel, struct inbound *inbound, struct error *error);

/* Whether one more message fits behind `queued` bytes that the other end has not taken. */
bool content_backlog_fits(const struct context *context, size_t queued, struct error *error);

/* Small writes, in order, linked through `transport_data`. All zeros is an empty queue. */
struct outbound_queue {
    struct outbound *first;
    struct outbound *last;
};

void outbound_queue_push(struct outbound_queue *queue, struct outbound *outbound);

/* NULL if it is empty. */
struct outbound *outbound_queue_pop(struct outbound_queue *queue);
