#include "common/byte_queue.h"

#include <stdlib.h>

#define CAPACITY_MIN 256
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
    if (size <= byte_queue_room(queue))
        return true;
    if (size > SIZE_MAX / 2 - queue->end)
        return false;
    size_t capacity = MAX(MAX(queue->capacity * 2, queue->end + size), CAPACITY_MIN);
    uint8_t *data = realloc(queue->data, capacity);
    if (!data)
        return false;
    queue->data = data;
    queue->capacity = capacity;
    return true;
}

uint8_t *byte_queue_reserve(struct byte_queue *queue, size_t size)
{
    if (size > byte_queue_room(queue) && !make_room(queue, size))
        return NULL;
    return queue->data + queue->end;
}

uint8_t *byte_queue_extend(struct byte_queue *queue, size_t size)
{
    uint8_t *room = byte_queue_reserve(queue, size);
    if (room)
        byte_queue_commit(queue, size);
    return room;
}

bool byte_queue_append(struct byte_queue *queue, struct bytes bytes)
{
    if (bytes.size == 0)
        return true;
    uint8_t *room = byte_queue_extend(queue, bytes.size);
    return room && memcpy(room, bytes.data, bytes.size);
}

struct bytes byte_queue_pop(struct byte_queue *queue, size_t size)
{
    AUDIT(size <= byte_queue_size(queue));
    struct bytes front = {byte_queue_peek(queue).data, size};
    queue->start += size;
    if (queue->start == queue->end)
        queue->start = queue->end = 0;
    return front;
}

bool byte_queue_take(struct byte_queue *queue, void *item, size_t size)
{
    if (byte_queue_size(queue) < size)
        return false;
    struct bytes front = byte_queue_pop(queue, size);
    if (front.data)
        memcpy(item, front.data, size);
    return true;
}

void byte_queue_consume(struct byte_queue *queue, size_t size)
{
    byte_queue_pop(queue, size);
    byte_queue_trim(queue, CAPACITY_KEPT);
}

void byte_queue_trim(struct byte_queue *queue, size_t kept_capacity)
{
    if (byte_queue_size(queue) == 0 && queue->capacity > kept_capacity)
        byte_queue_release(queue);
}

void byte_queue_release(struct byte_queue *queue)
{
    free(queue->data);
    *queue = (struct byte_queue){0};
}
