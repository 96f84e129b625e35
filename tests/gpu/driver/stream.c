/* Streams and events. */
#include "tests/gpu/driver/driver.h"

struct event {
    struct object object;
    struct mark mark;
    uint64_t captured_in; /* a stream's number */
    unsigned polls_left;
};

struct stream *stream_numbered(uint64_t id)
{
    EACH (stream, stream, STREAM)
        if (stream->id == id)
            return stream;
    return NULL;
}

/* A destroyed stream stays until its work is done. */
static void sweep_streams(void)
{
    for (struct object *next, *object = LIST_FIRST(&objects[STREAM]); object; object = next) {
        struct stream *stream = (struct stream *)object;
        next = LIST_NEXT(object, link);
        if (stream->destroyed && STAILQ_EMPTY(&stream->queue))
            object_free(stream);
    }
}

static struct stream *stream_new(bool blocking)
{
    static uint64_t streams;
    struct stream *stream = object_new(STREAM, sizeof *stream, current_context());
    stream->id = ++streams;
    stream->blocking = blocking;
    STAILQ_INIT(&stream->queue);
    return stream;
}

static struct stream *default_stream(bool per_thread)
{
    struct context *context = current_context();
    EACH (stream, stream, STREAM)
        if (stream->object.context == context &&
            (per_thread ? stream->thread == caller.id : stream->legacy))
            return stream;
    struct stream *stream = stream_new(per_thread);
    stream->object.made_by = NULL;
    stream->object.by_library = false;
    stream->legacy = !per_thread;
    stream->thread = per_thread ? caller.id : 0;
    return stream;
}

int stream_of(void *handle, struct stream **stream)
{
    if ((uintptr_t)handle > CUDA_LAST_DEFAULT_STREAM)
        *stream = object_of(STREAM, handle);
    else if (current_context())
        *stream = default_stream((uintptr_t)handle == CUDA_LAST_DEFAULT_STREAM);
    else
        return NV_ERROR_INVALID_CONTEXT;
    return (*stream)->object.context->fault;
}

static int check_usable(const struct stream *stream)
{
    if (stream->capture == NV_STREAM_CAPTURE_STATUS_INVALIDATED)
        return NV_ERROR_STREAM_CAPTURE_INVALIDATED;
    return capture_check_legacy(stream, true);
}

int stream_for_work(void *handle, struct stream **stream)
{
    TRY(stream_of(handle, stream));
    if ((*stream)->object.context != current_context())
        return NV_ERROR_INVALID_HANDLE;
    return check_usable(*stream);
}

static int create_stream(void **stream, unsigned flags)
{
    if (flags & ~NV_STREAM_NON_BLOCKING)
        return NV_ERROR_INVALID_VALUE;
    *stream = stream_new(!flags);
    return CUDA_OK;
}

int cuStreamCreate(void **stream, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    return create_stream(stream, flags);
}

int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority)
{
    ENTER(NEEDS_CONTEXT);
    (void)priority;
    return create_stream(stream, flags);
}

int cuStreamDestroy_v2(void *stream)
{
    ENTER(NEEDS_CONTEXT | CLEANS_UP);
    struct stream *ending = object_of(STREAM, stream);
    ending->destroyed = true;
    ending->object.made_by = NULL;
    sweep_streams();
    return caller.owed;
}

int cuStreamGetCtx(void *stream, void **context)
{
    ENTER(SURVIVES_FAULT);
    struct stream *found;
    TRY(stream_of(stream, &found));
    *context = found->object.context;
    return CUDA_OK;
}

static int stream_to_wait_for(void *handle, struct stream **stream)
{
    TRY(stream_of(handle, stream));
    TRY(check_usable(*stream));
    return capture_check_wait(*stream);
}

int cuStreamQuery(void *stream)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    struct stream *found;
    TRY(stream_to_wait_for(stream, &found));
    return work_poll(work_so_far(found), &found->polls_left) ? CUDA_OK : CUDA_NOT_READY;
}

int cuStreamSynchronize(void *stream)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    struct stream *found;
    TRY(stream_to_wait_for(stream, &found));
    struct context *context = found->object.context;
    work_wait(work_so_far(found));
    return context->fault;
}

int cuEventCreate(void **event, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    if (flags & ~(NV_EVENT_BLOCKING_SYNC | NV_EVENT_DISABLE_TIMING))
        return NV_ERROR_INVALID_VALUE;
    *event = object_new(EVENT, sizeof(struct event), current_context());
    return CUDA_OK;
}

int cuEventDestroy_v2(void *event)
{
    ENTER(NEEDS_CONTEXT | CLEANS_UP);
    object_free(object_of(EVENT, event));
    return caller.owed;
}

int cuEventRecord(void *event, void *stream)
{
    ENTER(NEEDS_CONTEXT);
    struct event *recorded = object_of(EVENT, event);
    struct stream *found;
    TRY(stream_of(stream, &found));
    if (found->object.context != recorded->object.context)
        return NV_ERROR_INVALID_HANDLE;
    TRY(check_usable(found));
    recorded->captured_in = found->capture ? found->id : 0;
    recorded->mark = work_queue(found, work_new(NULL, 0));
    exports_merge(0, SIZE_MAX);
    return CUDA_OK;
}

static int event_to_wait_for(void *handle, struct event **event)
{
    *event = object_of(EVENT, handle);
    if (!(*event)->captured_in)
        return (*event)->object.context->fault;
    struct stream *stream = stream_numbered((*event)->captured_in);
    if (stream)
        capture_check_wait(stream);
    return NV_ERROR_CAPTURED_EVENT;
}

int cuEventQuery(void *event)
{
    ENTER(UNSAFE_IN_CAPTURE);
    struct event *found;
    TRY(event_to_wait_for(event, &found));
    return work_poll(found->mark, &found->polls_left) ? CUDA_OK : CUDA_NOT_READY;
}

int cuEventSynchronize(void *event)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    struct event *found;
    TRY(event_to_wait_for(event, &found));
    struct context *context = found->object.context;
    work_wait(found->mark);
    return context->fault;
}

int cuStreamWaitEvent(void *stream, void *event, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *waiter;
    struct event *found;
    if (flags)
        return NV_ERROR_INVALID_VALUE;
    TRY(stream_for_work(stream, &waiter));
    TRY(event_to_wait_for(event, &found));
    struct work *work = work_new(NULL, 0);
    work_after(work, found->mark);
    work_queue(waiter, work);
    return CUDA_OK;
}
