/* Frames and descriptors on a socket that never blocks. One thread at a time. */
#pragma once

#include "common/byte_queue.h"
#include "common/error.h"
#include "proto/local.pb-c.h"

#define FRAME_BYTES_MAX (16 * MIB)

/* All zeros is empty. */
struct frames {
    struct byte_queue output;
    struct byte_queue input;
    uint64_t sent;              /* bytes, ever */
    struct byte_queue outgoing; /* descriptors, each with the position of its frame */
    struct byte_queue incoming; /* descriptors */
    bool lost_descriptors;      /* this process had no room for some */
};

enum frames_result {
    FRAMES_DONE,  /* all is written, or all is read */
    FRAMES_AGAIN, /* the socket is full, or may have more to read */
    FRAMES_ENDED,
};

/* Sends a copy of `fd` along, unless it is -1. */
bool frames_queue(struct frames *frames, const Pb__Request *request, int fd, struct error *error);

static inline size_t frames_unsent(const struct frames *frames)
{
    return byte_queue_size(&frames->output);
}

enum frames_result frames_write(struct frames *frames, int socket);

/* One read into `input`, where framing_take finds the frames. */
enum frames_result frames_read(struct frames *frames, int socket);

static inline size_t frames_descriptor_count(const struct frames *frames)
{
    return byte_queue_size(&frames->incoming) / sizeof(int);
}

/* The oldest descriptor received, which the caller closes; or -1. */
int frames_take_descriptor(struct frames *frames);

void frames_drop_output(struct frames *frames);

/* Frees and closes all that it holds, and leaves it empty. */
void frames_reset(struct frames *frames);
