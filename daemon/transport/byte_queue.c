#include "daemon/transport/byte_queue.h"

#include <stdlib.h>

#define CAPACITY_MIN (4 * KIB)
#define CAPACITY_KEPT MIB

static bool make_room(struct byte_queue *queue, size_t size)
{
    /* Moving only when the gap is as large as the rest keeps the cost linear. */
    size_t used = byte_queue_size(queue);
    if (queue->start && queue->start >= used) {
        memcpy(queue->data, queue->data + queue->start, used);
        queue->start = 0;
        queue->end = used;
    }
    if (size <= queue->capacity - queue->end)
        return true;
    size_t capacity = MAX(MAX(queue->capacity * 2, queue->end + size), CAPACITY_MIN);
    uint8_t *data = realloc(queue->data, capacity);
    if (!data)
        return false;
    queue->data = data;
    queue->capacity = capacity;
    return true;
}

uint8_t *byte_queue_extend(struct byte_queue *queue, size_t size)
{
    if (size > queue->capacity - queue->end && !make_room(queue, size))
        return NULL;
    queue->end += size;
    return queue->data + queue->end - size;
}

bool byte_queue_append(struct byte_queue *queue, struct bytes bytes)
{
    if (bytes.size == 0)
        return true;
    uint8_t *room = byte_queue_extend(queue, bytes.size);
    return room && memcpy(room, bytes.data, bytes.size);
}

void byte_queue_consume(struct byte_queue *queue, size_t size)
{
    AUDIT(size <= byte_queue_size(queue));
    queue->start += size;
    if (queue->start < queue->end)
        return;
    queue->start = queue->end = 0;
    if (queue->capacity > CAPACITY_KEPT)
        byte_queue_release(queue);
}

void byte_queue_release(struct byte_queue *queue)
{
    free(queue->data);
    *queue = (struct byte_queue){0};
}
