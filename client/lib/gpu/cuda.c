#include "client/lib/gpu/cuda_calls.h"
#include "client/lib/gpu/cuda_kernel.h"
#include "client/lib/gpu/driver.h"

#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>

#define CUDA_OUT_OF_MEMORY 2
#define CUDA_NOT_INITIALISED 3

static struct {
#define DECLARE(name, ...) int (*name)(__VA_ARGS__); /* NOLINT(bugprone-macro-parentheses) */
    CUDA_CALLS(DECLARE)
    CUDA_DIRECT_CALLS(DECLARE)
} cuda;

static struct error load_error;

static bool check(int status, const char *call, struct error *error)
{
    const char *name = NULL;
    if (status == CUDA_OK)
        return true;
    cuda.cuGetErrorName(status, &name);
    return error_set(error,
                     status == CUDA_OUT_OF_MEMORY     ? STATUS_RESOURCE_EXHAUSTED
                     : status == CUDA_NOT_INITIALISED ? STATUS_FAILED_PRECONDITION
                                                      : STATUS_INTERNAL,
                     "%s failed with %s (%d)%s", call, name ? name : "an unknown error", status,
                     status == CUDA_NOT_INITIALISED
                         ? ": CUDA has not been started here, or was before a fork"
                         : "");
}

#define CALL(name, ...) check(cuda.name(__VA_ARGS__), #name, error)

static bool locate(uintptr_t address, struct gpu_allocation *allocation, struct error *error)
{
    unsigned type = 0;
    unsigned is_managed = 0;
    *allocation = (struct gpu_allocation){0};
    int attributes[] = {
        NV_POINTER_ATTRIBUTE_MEMORY_TYPE,      NV_POINTER_ATTRIBUTE_IS_MANAGED,
        NV_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   NV_POINTER_ATTRIBUTE_CONTEXT,
        NV_POINTER_ATTRIBUTE_RANGE_START_ADDR, NV_POINTER_ATTRIBUTE_RANGE_SIZE,
        NV_POINTER_ATTRIBUTE_BUFFER_ID,
    };
    void *values[] = {&type,
                      &is_managed,
                      &allocation->ordinal,
                      &allocation->context,
                      &allocation->start,
                      &allocation->size,
                      &allocation->id};
    if (!CALL(cuPointerGetAttributes, ARRAY_SIZE(attributes), attributes, values, address))
        return false;
    allocation->is_managed = is_managed;
    allocation->is_on_gpu = type == NV_MEMORYTYPE_DEVICE || is_managed;
    return true;
}

/* 0 if the driver is too old to know it. */
static int attribute_of(const struct gpu_device *device, int attribute)
{
    int value = 0;
    return cuda.cuDeviceGetAttribute(&value, attribute, device->handle) == CUDA_OK ? value : 0;
}

static bool open_device(const struct gpu_allocation *allocation, struct gpu_device *device,
                        struct error *error)
{
    *device = (struct gpu_device){.context = allocation->context,
                                  .has_retained_context = !allocation->context};
    if (!CALL(cuDeviceGet, &device->handle, allocation->ordinal) ||
        !CALL(cuDeviceGetPCIBusId, device->pci_address, sizeof(device->pci_address) - 1,
              device->handle))
        return false;
    for (char *letter = device->pci_address; *letter; letter++)
        *letter = (char)tolower(*letter);
    device->needs_flush =
        attribute_of(device, NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
        NV_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    bool can_flush =
        cuda.cuFlushGPUDirectRDMAWrites &&
        attribute_of(device, NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
            NV_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    device->can_export = cuda.cuMemGetHandleForAddressRange &&
                         attribute_of(device, NV_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) &&
                         (can_flush || !device->needs_flush);
    return device->context || CALL(cuDevicePrimaryCtxRetain, &device->context, device->handle);
}

static void close_device(const struct gpu_device *device)
{
    if (device->has_retained_context)
        cuda.cuDevicePrimaryCtxRelease_v2(device->handle);
}

static bool context_of_stream(void *stream, void **context, struct error *error)
{
    *context = NULL;
    return (uintptr_t)stream <= CUDA_LAST_DEFAULT_STREAM || CALL(cuStreamGetCtx, stream, context);
}

static void leave(int saved)
{
    void *context;
    cuda.cuThreadExchangeStreamCaptureMode(&saved);
    cuda.cuCtxPopCurrent_v2(&context);
}

/* In any other mode, one thread that captures a graph bars some calls in all the rest. */
static bool enter(void *context, int *saved, struct error *error)
{
    *saved = NV_STREAM_CAPTURE_MODE_RELAXED;
    if (!CALL(cuCtxPushCurrent_v2, context))
        return false;
    if (CALL(cuThreadExchangeStreamCaptureMode, saved))
        return true;
    cuda.cuCtxPopCurrent_v2(&context);
    return false;
}

static void free_mark(void *event)
{
    cuda.cuEventDestroy_v2(event);
}

static bool mark(void *stream, void **event, struct error *error)
{
    int capture = 0;
    if (!CALL(cuStreamIsCapturing, stream, &capture))
        return false;
    if (capture)
        return error_set(error, STATUS_FAILED_PRECONDITION,
                         "the stream is capturing a graph, which cannot hold a transfer");
    if (!CALL(cuEventCreate, event, NV_EVENT_DISABLE_TIMING))
        return false;
    if (CALL(cuEventRecord, *event, stream))
        return true;
    free_mark(*event);
    return false;
}

static bool check_mark(void *event, bool waits, bool *has_passed, struct error *error)
{
    int status = (waits ? cuda.cuEventSynchronize : cuda.cuEventQuery)(event);
    *has_passed = status == CUDA_OK;
    return status == CUDA_NOT_READY || check(status, "the work on the caller's stream", error);
}

static bool pin(void *base, size_t size, struct error *error)
{
    return CALL(cuMemHostRegister_v2, base, size,
                NV_MEMHOSTREGISTER_PORTABLE | NV_MEMHOSTREGISTER_DEVICEMAP);
}

static bool pinned_address(void *base, uint64_t *on_gpu, struct error *error)
{
    cuda_address address = 0;
    bool ok = CALL(cuMemHostGetDevicePointer_v2, &address, base, 0);
    *on_gpu = address;
    return ok;
}

static void unpin(void *base)
{
    cuda.cuMemHostUnregister(base);
}

/* With the highest priority, our kernel goes ahead of those that the program has queued. */
static bool new_stream(void **stream, struct error *error)
{
    int least;
    int greatest;
    return CALL(cuCtxGetStreamPriorityRange, &least, &greatest) &&
           CALL(cuStreamCreateWithPriority, stream, NV_STREAM_NON_BLOCKING, greatest);
}

static bool copy(void *stream, struct gpu_piece piece, struct error *error)
{
    return CALL(cuMemcpyAsync, piece.to, piece.from, piece.bytes, stream);
}

static void unload_kernel(const struct gpu_kernel *kernel)
{
    cuda.cuModuleUnload(kernel->module);
}

static bool load_kernel(struct gpu_kernel *kernel, struct error *error)
{
    if (!CALL(cuModuleLoadData, &kernel->module, CUDA_KERNEL_TEXT))
        return false;
    if (CALL(cuModuleGetFunction, &kernel->function, kernel->module, CUDA_KERNEL_NAME))
        return true;
    unload_kernel(kernel);
    return false;
}

static bool launch(void *stream, const struct gpu_kernel *kernel, uint64_t table, uint64_t count,
                   struct error *error)
{
    void *parameters[] = {&table, &count};
    return CALL(cuLaunchKernel, kernel->function, CUDA_KERNEL_BLOCKS, 1, 1, CUDA_KERNEL_THREADS, 1,
                1, 0, stream, parameters, NULL);
}

/* A queued copy cannot be cancelled, and a wait that has failed may not have waited. Only a fault,
 * which ends all work, fails every question. */
static bool drain(void *stream, struct error *error)
{
    if (CALL(cuStreamSynchronize, stream))
        return true;
    for (int failures = 0, status; failures < 8 && (status = cuda.cuStreamQuery(stream));) {
        failures = status == CUDA_NOT_READY ? 0 : failures + 1;
        sched_yield();
    }
    return false;
}

static void free_stream(void *stream)
{
    cuda.cuStreamDestroy_v2(stream);
}

static bool allocate(size_t size, uintptr_t *address, struct error *error)
{
    cuda_address start = 0;
    bool ok = CALL(cuMemAlloc_v2, &start, size);
    *address = start;
    return ok;
}

static void free_memory(uintptr_t address)
{
    cuda.cuMemFree_v2(address);
}

static bool find_extent(uintptr_t address, uintptr_t *start, size_t *size, struct error *error)
{
    cuda_address base = 0;
    bool ok = CALL(cuMemGetAddressRange_v2, &base, size, address);
    *start = base;
    return ok;
}

static bool export_pages(uintptr_t start, size_t size, int *fd, struct error *error)
{
    if (!CALL(cuMemGetHandleForAddressRange, fd, start, size, NV_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
              0))
        return false;
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
    return true;
}

static bool flush(struct error *error)
{
    return CALL(cuFlushGPUDirectRDMAWrites, NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
}

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) {
        error_set(&load_error, STATUS_FAILED_PRECONDITION, "cannot load CUDA's driver: %s",
                  dlerror());
        return;
    }
#define FIND(name, ...) *(void **)&cuda.name = dlsym(library, #name);
#define REQUIRE(name, ...) \
    if (!cuda.name)        \
        error_set(&load_error, STATUS_FAILED_PRECONDITION, "CUDA's driver is too old for " #name);
    CUDA_CALLS(FIND)
    CUDA_DIRECT_CALLS(FIND)
    CUDA_CALLS(REQUIRE)
}

const struct gpu_driver *cuda_driver(struct error *error)
{
    static const struct gpu_driver driver = {
        .locate = locate,
        .open = open_device,
        .close = close_device,
        .context_of_stream = context_of_stream,
        .enter = enter,
        .mark = mark,
        .check_mark = check_mark,
        .free_mark = free_mark,
        .pin = pin,
        .pinned_address = pinned_address,
        .unpin = unpin,
        .new_stream = new_stream,
        .copy = copy,
        .load_kernel = load_kernel,
        .launch = launch,
        .drain = drain,
        .unload_kernel = unload_kernel,
        .free_stream = free_stream,
        .allocate = allocate,
        .free = free_memory,
        .find_extent = find_extent,
        .export_pages = export_pages,
        .flush = flush,
        .leave = leave,
    };
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!load_error.status)
        return &driver;
    *error = load_error;
    return NULL;
}
