#include "daemon/transport/verbs/stream.h"

#define CAPACITY_KEPT (256 * KIB)

struct bytes stream_unsent(const struct stream *stream)
{
    struct bytes kept = byte_queue_peek(&stream->kept);
    size_t skipped = stream->sent - stream->start;
    return skipped ? (struct bytes){kept.data + skipped, kept.size - skipped} : kept;
}

/* The queue is never empty again, so it would keep the memory of its largest burst. */
static void shrink(struct byte_queue *queue)
{
    struct byte_queue smaller = {0};
    size_t size = byte_queue_size(queue);
    byte_queue_trim(queue, SIZE_MAX);
    if (size < CAPACITY_KEPT && queue->capacity > MAX(CAPACITY_KEPT, 8 * size) &&
        byte_queue_append(&smaller, byte_queue_peek(queue))) {
        byte_queue_release(queue);
        *queue = smaller;
    }
}

void stream_advance(struct stream *stream, size_t size, size_t resendable)
{
    stream->sent += size;
    if (stream->sent - stream->start <= resendable)
        return;
    byte_queue_pop(&stream->kept, stream->sent - stream->start - resendable);
    stream->start = stream->sent - resendable;
    shrink(&stream->kept);
}

bool stream_receive(struct stream *stream, uint64_t position, struct bytes *bytes)
{
    if (position > stream->received)
        return false;
    size_t seen = MIN(stream->received - position, bytes->size);
    *bytes = (struct bytes){bytes->data + seen, bytes->size - seen};
    stream->received += bytes->size;
    return true;
}
