/* A first-in, first-out queue of bytes, in one piece of memory. All zeros is an empty queue. */
#pragma once

#include "common/util.h"

struct byte_queue {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity; /* the memory that it holds */
};

/* Valid until the queue next changes. */
static inline struct bytes byte_queue_peek(const struct byte_queue *queue)
{
    return (struct bytes){queue->data ? queue->data + queue->start : NULL,
                          queue->end - queue->start};
}

static inline size_t byte_queue_size(const struct byte_queue *queue)
{
    return queue->end - queue->start;
}

/* Adding. Each call gives NULL or false without memory, and then leaves the contents alone. */

/* Adds `size` bytes, which must be more than 0, for the caller to fill. */
uint8_t *byte_queue_extend(struct byte_queue *queue, size_t size);

bool byte_queue_append(struct byte_queue *queue, struct bytes bytes);

/* For a read of unknown length: reserve at least `size` bytes (more than 0), read up to
 * byte_queue_room into them, and commit as many as came. */
uint8_t *byte_queue_reserve(struct byte_queue *queue, size_t size);

static inline size_t byte_queue_room(const struct byte_queue *queue)
{
    return queue->capacity - queue->end;
}

static inline void byte_queue_commit(struct byte_queue *queue, size_t size)
{
    AUDIT(size <= byte_queue_room(queue));
    queue->end += size;
}

/* Removing, always from the front. */

/* The bytes stay valid until the queue is next added to, consumed, trimmed or released. */
struct bytes byte_queue_pop(struct byte_queue *queue, size_t size);

/* Copies `size` bytes out. False, and nothing is removed, if there are fewer. */
bool byte_queue_take(struct byte_queue *queue, void *item, size_t size);

/* Drops bytes. A queue of more than 1 MiB gives its memory back once it is empty. */
void byte_queue_consume(struct byte_queue *queue, size_t size);

/* Gives back what a large queue has passed, and all memory if the queue is empty and holds more
 * than `kept_capacity`. */
void byte_queue_trim(struct byte_queue *queue, size_t kept_capacity);

/* Whether releasing it may take milliseconds. */
bool byte_queue_is_large(const struct byte_queue *queue);
void byte_queue_release(struct byte_queue *queue);
