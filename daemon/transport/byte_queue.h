/* Bytes that wait their turn, in one piece of memory. All zeros is an empty queue. */
#pragma once

#include "common/util.h"

struct byte_queue {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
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

/* Adds `size` bytes, which must be more than 0, for the caller to fill. NULL without memory. */
uint8_t *byte_queue_extend(struct byte_queue *queue, size_t size);

/* False without memory. */
bool byte_queue_append(struct byte_queue *queue, struct bytes bytes);

/* Drops bytes from the front. A large queue gives its memory back once it is empty. */
void byte_queue_consume(struct byte_queue *queue, size_t size);

void byte_queue_release(struct byte_queue *queue);
