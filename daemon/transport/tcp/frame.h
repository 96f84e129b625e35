/* The frames of a TCP channel's ordered lane. docs/links.md has the layout. */
#pragma once

#include "common/util.h"

#include <endian.h>

enum frame_type {
    FRAME_MESSAGES = 1, /* `size` bytes of the message stream follow */
    FRAME_CONTENT,      /* the `size` bytes of a small tensor follow */
    FRAME_CHUNK,        /* the next `size` bytes on bulk lane `lane` belong at `position` */
    FRAME_READ,         /* the oldest unanswered chunk on `lane` is in its buffer */
    FRAME_INTACT,       /* the oldest lent chunk on `lane` was unchanged until it was read */
};

/* As it is sent, so its numbers are little-endian. */
struct __attribute__((packed)) frame {
    uint8_t type;
    uint8_t lane;
    uint8_t is_lent;
    uint8_t unused;
    uint32_t index;
    uint32_t size;
    uint64_t position;
};

/* From the host's byte order to the wire's, or back. */
static inline struct frame frame_swapped(struct frame frame)
{
    frame.index = htole32(frame.index);
    frame.size = htole32(frame.size);
    frame.position = htole64(frame.position);
    return frame;
}
