#include "common/byte_queue.h"

#include <stdlib.h>
#include <sys/mman.h>

#define CAPACITY_MIN 256
#define CAPACITY_KEPT MIB

/* A queue of this size or more is a mapping of a multiple of it. It grows at its end and is given
 * back at its front, so no step costs in proportion to a backlog. */
#define SEGMENT (2 * MIB)

bool byte_queue_is_large(const struct byte_queue *queue)
{
    return queue->capacity >= SEGMENT;
}

static void unmap_front(struct byte_queue *queue)
{
    size_t size = queue->start / SEGMENT * SEGMENT;
    if (size == 0 || munmap(queue->data, size) < 0)
        return;
    *queue = (struct byte_queue){queue->data + size, queue->start - size, queue->end - size,
                                 queue->capacity - size};
}

static uint8_t *enlarged(struct byte_queue *queue, size_t capacity)
{
    if (capacity < SEGMENT)
        return realloc(queue->data, capacity);
    bool was_large = byte_queue_is_large(queue);
    uint8_t *data = was_large ? mremap(queue->data, queue->capacity, capacity, MREMAP_MAYMOVE)
                              : mmap(NULL, capacity, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    if (!was_large && queue->data) {
        memcpy(data, queue->data, queue->end);
        free(queue->data);
    }
    return data;
}

static bool make_room(struct byte_queue *queue, size_t size)
{
    unmap_front(queue);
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
    if (capacity >= SEGMENT)
        capacity = roundup(capacity, SEGMENT);
    uint8_t *data = enlarged(queue, capacity);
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
    unmap_front(queue);
    if (byte_queue_size(queue) == 0 && queue->capacity > kept_capacity)
        byte_queue_release(queue);
}

void byte_queue_release(struct byte_queue *queue)
{
    if (byte_queue_is_large(queue))
        munmap(queue->data, queue->capacity);
    else
        free(queue->data);
    *queue = (struct byte_queue){0};
}
