/* Frames and descriptors on one client's socket. It never blocks. */
#pragma once

#include "common/error.h"
#include "common/framing.h"
#include "daemon/local/login.h"
#include "daemon/rendezvous/account.h"
#include "daemon/transport/memory.h"

#define FRAME_MAX (16 * MIB)
#define DESCRIPTORS_PER_MESSAGE 253 /* the kernel's limit */

/* Start from zeros, with `fd`, `context` and `login` set. */
struct client_stream {
    int fd;
    struct context *context;
    struct login *login;
    struct account *account; /* once it is known, the queues count as its bookkeeping */
    size_t charged;
    struct byte_queue input;
    struct byte_queue output;
    struct byte_queue arrived;   /* ints: descriptors that no frame has taken yet */
    struct byte_queue departing; /* struct memory pointers, whose descriptors are to be sent */
    uint64_t queued;             /* bytes of events so far, with those that were thrown away */
    uint64_t written;            /* how many of them the socket has taken */
    size_t descriptors_unread;   /* sent, and perhaps still in the socket */
    bool filled_input;           /* the last read took all the room that it had */
    bool is_deaf;                /* the client no longer reads, so output is thrown away */
};

enum stream_read {
    READ_SOME, /* perhaps nothing yet */
    READ_END,
    READ_FAILED,
};

enum stream_read stream_read(struct client_stream *stream, struct error *error);

/* Takes the next whole frame, which lasts until the next call here. Its data is NULL if there is
 * none yet. False for a frame over the limit. */
bool stream_next_frame(struct client_stream *stream, struct bytes *frame, struct error *error);

/* The caller closes it, with login_close. -1 if the client sent none, or if it could not be
 * received. */
int stream_take_descriptor(struct client_stream *stream, struct error *error);

/* Both fail only without memory. Queue a frame's descriptors before the frame. */
bool stream_queue_descriptor(struct client_stream *stream, struct memory *memory);
bool stream_queue_frame(struct client_stream *stream, const ProtobufCMessage *message);

enum stream_flush {
    FLUSH_DONE,
    FLUSH_WHEN_WRITABLE,
    FLUSH_LATER, /* too many descriptors are unread, and no event tells when that ends */
};

/* Sends `attachment` too unless it is -1, which only the first frame may need. */
enum stream_flush stream_flush(struct client_stream *stream, int attachment);

/* One of the memories in `departing`. */
const struct memory *stream_departing_memory(const struct client_stream *stream, size_t index);

/* Call it after filling the queues by other means. */
void stream_recount(struct client_stream *stream);

void stream_stop_writing(struct client_stream *stream);
void stream_close(struct client_stream *stream);
