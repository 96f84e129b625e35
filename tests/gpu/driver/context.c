/* Devices, their contexts, and each thread's stack of contexts. */
#include <stdio.h>

#include "tests/gpu/driver/driver.h"

static int check_device(int device)
{
    return device >= 0 && device < DEVICES ? CUDA_OK : NV_ERROR_INVALID_DEVICE;
}

int cuDeviceGetCount(int *count)
{
    ENTER(SURVIVES_FAULT);
    *count = DEVICES;
    return CUDA_OK;
}

int cuDeviceGet(int *device, int ordinal)
{
    ENTER(SURVIVES_FAULT);
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_OK;
}

int cuDeviceGetName(char *text, int size, int device)
{
    ENTER(SURVIVES_FAULT);
    TRY(check_device(device));
    snprintf(text, size, "tensord test device %d", device);
    return CUDA_OK;
}

int cuDeviceGetPCIBusId(char *text, int size, int device)
{
    ENTER(SURVIVES_FAULT);
    TRY(check_device(device));
    /* In capitals, as NVIDIA's are, though sysfs has small letters. */
    int length = snprintf(text, size, "7E57:%02X:00.0", 0xA0 + device);
    return length < size ? CUDA_OK : NV_ERROR_INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device)
{
    ENTER(SURVIVES_FAULT);
    TRY(check_device(device));
    switch (attribute) {
    case NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *value = 1;
        return CUDA_OK;
    case NV_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = !(profile & NO_DMA_BUF);
        return CUDA_OK;
    case NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = profile & NO_FLUSH_CALL ? 0 : NV_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
        return CUDA_OK;
    case NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = profile & NEEDS_FLUSH ? 0 : NV_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        return CUDA_OK;
    default:
        return NV_ERROR_INVALID_VALUE;
    }
}

/* NULL too if it has ended since it was made current. */
struct context *current_context(void)
{
    EACH (context, context, CONTEXT)
        if (context == caller.stack[caller.pushes])
            return context;
    return NULL;
}

void context_fault(struct context *context)
{
    context->fault = NV_ERROR_ILLEGAL_ADDRESS;
    EACH (stream, stream, STREAM)
        if (stream->object.context == context)
            work_drop(stream);
}

static struct context *context_new(int device)
{
    struct context *context = object_new(CONTEXT, sizeof *context, NULL);
    context->device = device;
    EACH (block, block, BLOCK)
        context->needed |= block->type == MAPPED && block->device == device;
    ++*(device ? &totals.contexts_made_1 : &totals.contexts_made_0);
    return context;
}

static void context_end(struct context *context)
{
    if (!context->needed)
        broken("a context was made on device %d, and had no memory to work on", context->device);
    if (!(profile & MAY_LEAK))
        objects_must_be_gone(context);
    work_drain(context);
    /* Another thread may have retained it during the wait. */
    if (context->retains[false] || context->retains[true])
        return;
    for (enum kind kind = CONTEXT + 1; kind < KINDS; kind++)
        for (struct object *next, *object = LIST_FIRST(&objects[kind]); object; object = next) {
            next = LIST_NEXT(object, link);
            if (object->context == context)
                object_free(object);
        }
    object_free(context);
}

static struct context *primary_of(int device)
{
    EACH (context, context, CONTEXT)
        if (context->primary && context->device == device)
            return context;
    return NULL;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    ENTER(SURVIVES_FAULT);
    TRY(check_device(device));
    struct context *primary = primary_of(device);
    if (!primary)
        primary = context_new(device);
    primary->primary = true;
    primary->retains[!caller.as_test]++;
    *context = primary;
    return CUDA_OK;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    ENTER(CLEANS_UP | SURVIVES_FAULT);
    TRY(check_device(device));
    struct context *primary = primary_of(device);
    if (!primary || !primary->retains[!caller.as_test]--)
        broken("device %d's context is released more often than it was retained", device);
    if (!primary->retains[false] && !primary->retains[true])
        context_end(primary);
    return caller.owed;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    ENTER(SURVIVES_FAULT);
    TRY(check_device(device));
    *flags = 0;
    *active = primary_of(device) != NULL;
    return CUDA_OK;
}

static void push(struct context *context)
{
    if (++caller.pushes == sizeof caller.stack / sizeof *caller.stack)
        broken("%u contexts were pushed and never popped", caller.pushes);
    caller.stack[caller.pushes] = context;
    levels.pushed++;
}

static void pop(void)
{
    if (!caller.pushes--)
        broken("this thread has pushed no context");
    levels.pushed--;
}

int cuCtxCreate_v2(void **context, unsigned flags, int device)
{
    ENTER(SURVIVES_FAULT);
    (void)flags;
    TRY(check_device(device));
    struct context *made = context_new(device);
    made->retains[!caller.as_test] = 1;
    push(made);
    *context = made;
    return CUDA_OK;
}

int cuCtxDestroy_v2(void *context)
{
    ENTER(CLEANS_UP | SURVIVES_FAULT);
    struct context *ending = object_of(CONTEXT, context);
    if (ending->primary)
        return NV_ERROR_INVALID_CONTEXT;
    if (caller.pushes && current_context() == ending)
        pop();
    ending->retains[false] = ending->retains[true] = 0;
    context_end(ending);
    return caller.owed;
}

int cuCtxPushCurrent_v2(void *context)
{
    ENTER(SURVIVES_FAULT);
    if (!context)
        return NV_ERROR_INVALID_CONTEXT;
    push(object_of(CONTEXT, context));
    return CUDA_OK;
}

int cuCtxPopCurrent_v2(void **context)
{
    ENTER(CLEANS_UP | SURVIVES_FAULT);
    if (context)
        *context = caller.stack[caller.pushes];
    pop();
    return caller.owed;
}

int cuCtxGetCurrent(void **context)
{
    ENTER(SURVIVES_FAULT);
    *context = caller.stack[caller.pushes];
    return CUDA_OK;
}

int cuCtxSetCurrent(void *context)
{
    ENTER(SURVIVES_FAULT);
    if (!context && caller.pushes)
        pop();
    else
        caller.stack[caller.pushes] = context ? object_of(CONTEXT, context) : NULL;
    return CUDA_OK;
}

int cuCtxSynchronize(void)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    struct context *context = current_context();
    EACH (stream, stream, STREAM)
        if (stream->object.context == context)
            TRY(capture_check_wait(stream));
    COUNT(synchronising_calls, 1);
    work_drain(context);
    return context->fault;
}

int cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    ENTER(NEEDS_CONTEXT);
    if (least)
        *least = 0;
    if (greatest)
        *greatest = -5;
    return CUDA_OK;
}
