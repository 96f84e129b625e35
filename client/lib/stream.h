/* Frames and descriptors on a socket that never blocks. One thread at a time. */
#pragma once

#include "common/error.h"
#include "proto/local.pb-c.h"

#define STREAM_FRAME_MAX (16 * MIB)

struct stream_buffer {
    uint8_t *data;
    size_t start;
    size_t end;
    size_t capacity;
};

struct stream_descriptor {
    int fd;
    uint64_t position; /* of its frame, in all that is ever sent */
};

/* All zeros is an empty stream. */
struct stream {
    struct stream_buffer output;
    struct stream_buffer input;
    uint64_t sent;
    struct stream_descriptor *outgoing;
    size_t outgoing_count;
    size_t outgoing_capacity;
    int *incoming;
    size_t incoming_count;
    size_t incoming_capacity;
    bool lost_descriptors; /* this process had no room for some */
};

enum stream_result {
    STREAM_DONE,  /* all is written, or all is read */
    STREAM_AGAIN, /* the socket is full, or may have more to read */
    STREAM_ENDED,
};

/* Sends a copy of `fd` along, unless it is -1. */
bool stream_queue(struct stream *stream, const Pb__Request *request, int fd, struct error *error);

static inline size_t stream_unsent(const struct stream *stream)
{
    return stream->output.end - stream->output.start;
}

enum stream_result stream_write(struct stream *stream, int socket);

/* One read. It ends the life of frames taken before. */
enum stream_result stream_read(struct stream *stream, int socket);

/* False if no whole frame has arrived. */
bool stream_take_frame(struct stream *stream, struct bytes *frame);

/* The oldest descriptor received, which the caller closes; or -1. */
int stream_take_descriptor(struct stream *stream);

void stream_drop_output(struct stream *stream);

/* Frees and closes all that it holds, and leaves it empty. */
void stream_reset(struct stream *stream);
