/* Frames in a byte queue: a 32-bit little-endian size, then a body of that many bytes.
 * Clients and the daemon use them on the local socket, and daemons for their control messages. */
#pragma once

#include "common/byte_queue.h"

#include <protobuf-c/protobuf-c.h>

#define FRAMING_HEADER_SIZE sizeof(uint32_t)

/* Adds a frame, and returns the room for its body. NULL without memory. */
uint8_t *framing_add(struct byte_queue *queue, size_t body_size);

/* False without memory. */
bool framing_add_message(struct byte_queue *queue, const ProtobufCMessage *message);

/* The size of the first frame's body, or 0 until its header is in. The other end chose it, so
 * compare it with a limit before reading on. */
size_t framing_body_size(const struct byte_queue *queue);

/* The bytes that must still come for the first header, or after that for the first frame. */
size_t framing_missing(const struct byte_queue *queue);

/* Removes the first frame, or returns false if it is not whole yet. The body's data is never NULL,
 * and lasts as that of byte_queue_pop does. */
bool framing_take(struct byte_queue *queue, struct bytes *body);
