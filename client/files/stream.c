#include "client/files/stream.h"

#define LEAVING_TIMEOUT (10 * SECOND)

tensord_status file_stream_end(struct file_stream *stream, bool succeeded, tensord_error **error)
{
    /* The caller may disconnect at once, so the other end must have been told by then. */
    if (stream->op) {
        tensord_cancel(stream->op);
        tensord_wait(stream->op, LEAVING_TIMEOUT);
    }
    tensord_op_free(stream->op);
    if (succeeded)
        return TENSORD_OK;
    if (!stream->failure)
        return files_fail(&stream->fault, error);
    tensord_status status = tensord_error_status(stream->failure);
    if (error)
        *error = stream->failure;
    else
        tensord_error_free(stream->failure);
    return status;
}

bool file_stream_await_turn(struct file_stream *stream, uint64_t bytes)
{
    while (meter_check(stream->meter, &stream->fault))
        if (tensord_stream_wait(stream->op, bytes, STOP_INTERVAL) == TENSORD_READY)
            return true;
    return false;
}
