/* Frames and descriptors on one client's socket. It never blocks. */
#pragma once

#include "common/error.h"
#include "daemon/transport/memory.h"

#include <protobuf-c/protobuf-c.h>

#define FRAME_MAX (16 * MIB)
#define DESCRIPTORS_PER_MESSAGE 253 /* the kernel's limit */

struct buffer {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
};

/* Start from zeros, with `fd` and `context` set. */
struct stream {
    int fd;
    struct context *context; /* its buffers count as bookkeeping */
    struct buffer input;
    struct buffer output;
    struct buffer arrived;     /* ints: descriptors that no frame has taken yet */
    struct buffer departing;   /* struct memory pointers, whose descriptors are to be sent */
    uint64_t queued;           /* bytes of events so far, with those that were thrown away */
    uint64_t written;          /* how many of them the socket has taken */
    size_t descriptors_unread; /* sent, and perhaps still in the socket */
    bool is_deaf;              /* the client no longer reads, so output is thrown away */
};

static inline size_t buffer_size(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

enum stream_read {
    READ_SOME, /* perhaps nothing yet */
    READ_END,
    READ_FAILED,
};

enum stream_read stream_read(struct stream *stream, struct error *error);

/* Takes the next whole frame, which lasts until the next call here. Its data is NULL if there is
 * none yet. False for a frame over the limit. */
bool stream_next_frame(struct stream *stream, struct bytes *frame, struct error *error);

/* The caller closes it. -1 if the client sent none, or if it could not be received. */
int stream_take_descriptor(struct stream *stream, struct error *error);

/* Both fail only without memory. Queue a frame's descriptors before the frame. */
bool stream_queue_descriptor(struct stream *stream, struct memory *memory);
bool stream_queue_frame(struct stream *stream, const ProtobufCMessage *message);

enum stream_flush {
    FLUSH_DONE,
    FLUSH_WHEN_WRITABLE,
    FLUSH_LATER, /* too many descriptors are unread, and no event tells when that ends */
};

/* Sends `attachment` too unless it is -1, which only the first frame may need. */
enum stream_flush stream_flush(struct stream *stream, int attachment);

void stream_stop_writing(struct stream *stream);
void stream_close(struct stream *stream);
