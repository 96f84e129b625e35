/* What the calls that stream from a file, and into one, share. */
#pragma once

#include "client/files/api.h"
#include "client/files/meter.h"

#define STOP_INTERVAL (100 * MILLISECOND)

/* A failure of libtensord goes to the caller as it is, with its report. Ours is in `fault`. */
struct file_stream {
    tensord_client *client;
    struct meter *meter;
    tensord_op *op;
    tensord_error *failure;
    struct error fault;
};

/* Waits until a tensor of `bytes` can be written, or a piece read. */
bool file_stream_await_turn(struct file_stream *stream, uint64_t bytes);

/* Frees the operation, and gives the caller the outcome. */
tensord_status file_stream_end(struct file_stream *stream, bool succeeded, tensord_error **error);
