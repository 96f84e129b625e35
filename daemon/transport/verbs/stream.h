/* An ordered stream of bytes that can move from one lane to another without a handshake.
 *
 * Each write says where in the stream it belongs. A lane holds at most one ring of bytes that the
 * peer has not read, so the sender keeps that much, and begins with it on the next lane. The
 * receiver skips what it has seen. Pure functions; all zeros is a new stream. */
#pragma once

#include "common/byte_queue.h"

struct stream {
    struct byte_queue kept;
    uint64_t start;    /* the position of the first kept byte */
    uint64_t sent;     /* on the present lane */
    uint64_t received; /* the other direction */
};

static inline uint64_t stream_end(const struct stream *stream)
{
    return stream->start + byte_queue_size(&stream->kept);
}

/* The bytes from position `sent` on. */
struct bytes stream_unsent(const struct stream *stream);

/* That many more are on their way. The last `resendable` bytes before them stay kept. */
void stream_advance(struct stream *stream, size_t size, size_t resendable);

/* For a change of lane. */
static inline void stream_rewind(struct stream *stream)
{
    stream->sent = stream->start;
}

/* Cuts what was seen before off `bytes`, which belong at `position`. False if they leave a gap. */
bool stream_receive(struct stream *stream, uint64_t position, struct bytes *bytes);
