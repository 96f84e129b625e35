/* Graph capture, as far as it bars other calls. The graphs are empty. */
#include "tests/gpu/driver/driver.h"

int capture_check_wait(struct stream *stream)
{
    if (!stream->capture)
        return CUDA_OK;
    stream->capture = NV_STREAM_CAPTURE_STATUS_INVALIDATED;
    return NV_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

static bool bars_caller(const struct stream *stream)
{
    if (caller.capture_mode == NV_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    if (stream->capture_thread == caller.id)
        return stream->capture_mode != NV_STREAM_CAPTURE_MODE_RELAXED;
    return caller.capture_mode == NV_STREAM_CAPTURE_MODE_GLOBAL &&
           stream->capture_mode == NV_STREAM_CAPTURE_MODE_GLOBAL;
}

int capture_check_unsafe_call(void)
{
    EACH (stream, stream, STREAM)
        if (bars_caller(stream))
            TRY(capture_check_wait(stream));
    return CUDA_OK;
}

int capture_check_legacy(const struct stream *stream, bool invalidate)
{
    if (!stream->legacy)
        return CUDA_OK;
    EACH (stream, other, STREAM)
        if (other->capture && other->blocking && other->object.context == stream->object.context) {
            if (invalidate)
                other->capture = NV_STREAM_CAPTURE_STATUS_INVALIDATED;
            return NV_ERROR_STREAM_CAPTURE_IMPLICIT;
        }
    return CUDA_OK;
}

static int check_mode(int mode)
{
    return mode >= 0 && mode <= NV_STREAM_CAPTURE_MODE_RELAXED ? CUDA_OK : NV_ERROR_INVALID_VALUE;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    ENTER(CLEANS_UP | SURVIVES_FAULT);
    TRY(check_mode(*mode));
    int before = caller.capture_mode;
    caller.capture_mode = *mode;
    *mode = before;
    return caller.owed;
}

int cuStreamIsCapturing(void *stream, int *status)
{
    ENTER(0);
    struct stream *found;
    TRY(stream_of(stream, &found));
    TRY(capture_check_legacy(found, false));
    *status = found->capture;
    return CUDA_OK;
}

int cuStreamBeginCapture_v2(void *stream, int mode)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *found;
    TRY(check_mode(mode));
    TRY(stream_for_work(stream, &found));
    if (found->legacy)
        return NV_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (found->capture)
        return NV_ERROR_ILLEGAL_STATE;
    found->capture = NV_STREAM_CAPTURE_STATUS_ACTIVE;
    found->capture_mode = mode;
    found->capture_thread = caller.id;
    return CUDA_OK;
}

int cuStreamEndCapture(void *stream, void **graph)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *found;
    TRY(stream_of(stream, &found));
    if (!found->capture)
        return NV_ERROR_ILLEGAL_STATE;
    if (found->capture_mode != NV_STREAM_CAPTURE_MODE_RELAXED && found->capture_thread != caller.id)
        return NV_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    bool whole = found->capture == NV_STREAM_CAPTURE_STATUS_ACTIVE;
    found->capture = 0;
    *graph = whole ? object_new(GRAPH, sizeof(struct object), NULL) : NULL;
    return whole ? CUDA_OK : NV_ERROR_STREAM_CAPTURE_INVALIDATED;
}

int cuGraphDestroy(void *graph)
{
    ENTER(CLEANS_UP);
    object_free(object_of(GRAPH, graph));
    return caller.owed;
}
