/* The one kernel, in C. What would be an illegal address on a GPU is a broken rule here. */
#include "client/lib/gpu/cuda_kernel.h"
#include "tests/gpu/driver/driver.h"

/* Its function's handle is the same as its own. */
struct module {
    struct object object;
};

static void must_reach(const struct context *context, cuda_address at, size_t size)
{
    if (!size)
        return;
    const struct block *block = block_at(at);
    const char *fault = NULL;
    if (!block)
        fault = "are neither on a device nor pinned";
    else if (!range_is_whole(block, at, size, context->device))
        fault = "run past what this device may use there";
    else if (block->type == ALLOCATED && block->object.context != context)
        fault = "belong to another context";
    else if (block_is_host(block) &&
             (!pin_serves(block, context) || !(block->flags & NV_MEMHOSTREGISTER_DEVICEMAP)))
        fault = "are pinned, but not mapped for this context";
    else if (at - block->alias >= block->size)
        fault = "are given by their host address";
    if (fault)
        broken("a kernel uses %zu bytes at %#llx, which %s", size, at, fault);
}

struct piece *kernel_read_table(const struct work *work)
{
    size_t size = work->count * sizeof(struct piece);
    must_reach(work->context, work->table, size);
    struct piece *pieces = zeroed(size);
    range_read(pieces, work->table, size);
    return pieces;
}

static void run_kernel(struct work *work)
{
    struct piece *pieces = kernel_read_table(work);
    for (struct piece *piece = pieces; piece < pieces + work->count; piece++) {
        must_reach(work->context, piece->to, piece->bytes);
        must_reach(work->context, piece->from, piece->bytes);
    }
    pieces_copy(pieces, work->count);
    free(pieces);
}

int cuModuleLoadData(void **module, const void *image)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    if (profile & NO_KERNEL)
        return NV_ERROR_JIT_COMPILER_NOT_FOUND;
    if (!strstr(image, ".entry " CUDA_KERNEL_NAME "("))
        return NV_ERROR_INVALID_PTX;
    if (profile & LOAD_SYNCHRONISES) {
        COUNT(synchronising_calls, 1);
        work_drain(current_context());
    }
    *module = object_new(MODULE, sizeof(struct module), current_context());
    return CUDA_OK;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
    ENTER(NEEDS_CONTEXT);
    struct module *found = object_of(MODULE, module);
    if (found->object.context != current_context())
        return NV_ERROR_INVALID_HANDLE;
    if (strcmp(name, CUDA_KERNEL_NAME) != 0)
        return NV_ERROR_NOT_FOUND;
    *function = found;
    return CUDA_OK;
}

int cuModuleUnload(void *module)
{
    ENTER(NEEDS_CONTEXT | CLEANS_UP | UNSAFE_IN_CAPTURE);
    struct module *found = object_of(MODULE, module);
    struct work *work;
    if (found->object.context != current_context())
        return NV_ERROR_INVALID_CONTEXT;
    EACH (stream, stream, STREAM)
        STAILQ_FOREACH (work, &stream->queue, link)
            if (work->module == found)
                broken("its kernel is still queued");
    object_free(found);
    return caller.owed;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra)
{
    ENTER(NEEDS_CONTEXT);
    struct module *module = object_of(MODULE, function);
    struct stream *target;
    TRY(stream_for_work(stream, &target));
    if (module->object.context != current_context())
        return NV_ERROR_INVALID_HANDLE;
    if (!grid_x || !block_x || block_x > 1024 || shared_bytes > 48 << 10 || !parameters || extra)
        return NV_ERROR_INVALID_VALUE;
    if (block_x % 32 || grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1)
        broken("the kernel needs whole warps, in one dimension");

    struct work *work = work_new(run_kernel, 0);
    work->module = module;
    work->table = *(cuda_address *)parameters[0];
    work->count = *(uint64_t *)parameters[1];
    if (work->table % sizeof(uint64_t) || work->count > DEVICE_BYTES / sizeof(struct piece))
        broken("a table of %zu pieces cannot be at %#llx", work->count, work->table);
    COUNT(kernels, 1);
    COUNT(kernel_pieces, work->count);
    work_queue(target, work);
    return CUDA_OK;
}
