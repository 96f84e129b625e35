#include "tests/gpu/cuda_support.h"

#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct test_cuda cu;
struct test_driver test_driver;

/* Never freed: after a fault, nothing says when its host function has returned. */
static struct test_hold {
    struct test_hold *next;
    sem_t released;
} * holds;

struct test_gpu_possession {
    struct test_gpu_possession *next;
    enum {
        MEMORY,
        STREAM,
        HOLD,
    } type;
    enum test_memory kind;
    void *handle;
    size_t size, granule;
};

static int device_count;

void test_cuda_must(int status, const char *call, const char *file, int line)
{
    if (status == CUDA_OK)
        return;
    const char *name = NULL;
    cu.cuGetErrorName(status, &name);
    fprintf(stderr, "%s:%d: %s gave %s (%d)\n", file, line, call, name ? name : "?", status);
    abort();
}

/* A faulted context answers every clean-up with its fault. */
#define CLEAN_UP(call)                                                                         \
    do {                                                                                       \
        int status = (call);                                                                   \
        test_cuda_must(status == NV_ERROR_ILLEGAL_ADDRESS ? CUDA_OK : status, #call, __FILE__, \
                       __LINE__);                                                              \
    } while (0)

static void as_test(int change)
{
    if (test_driver.as_test)
        test_driver.as_test(change);
}

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return;
#define FIND_CALL(name, ...) cu.name = dlsym(library, #name);
    CUDA_EVERY_CALL(FIND_CALL)
#define FIND_CONTROL(type, name, ...) test_driver.name = dlsym(library, "test_driver_" #name);
    TEST_DRIVER_CONTROLS(FIND_CONTROL)
    as_test(1);
    if (cu.cuInit(0) == CUDA_OK)
        CUDA_MUST(cu.cuDeviceGetCount(&device_count));
    as_test(-1);
}

int test_gpu_count(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return device_count;
}

void test_gpu_enter(struct test_gpu *gpu)
{
    as_test(1);
    CUDA_MUST(cu.cuCtxPushCurrent_v2(gpu->context));
}

void test_gpu_leave(void)
{
    void *context;
    CUDA_MUST(cu.cuCtxPopCurrent_v2(&context));
    as_test(-1);
}

static struct test_gpu *open_gpu(int ordinal, bool own_context)
{
    if (ordinal >= test_gpu_count()) {
        fprintf(stderr, "there is no GPU %d: libcuda.so.1 has %d\n", ordinal, device_count);
        abort();
    }
    struct test_gpu *gpu = calloc(1, sizeof *gpu);
    gpu->own_context = own_context;
    as_test(1);
    CUDA_MUST(cu.cuDeviceGet(&gpu->device, ordinal));
    if (own_context) {
        CUDA_MUST(cu.cuCtxCreate_v2(&gpu->context, 0, gpu->device));
        CUDA_MUST(cu.cuCtxPopCurrent_v2(&gpu->context));
    } else {
        CUDA_MUST(cu.cuDevicePrimaryCtxRetain(&gpu->context, gpu->device));
    }
    as_test(-1);
    gpu->stream = test_gpu_stream(gpu, false);
    /* The test driver takes a context that never had memory for a mistake. */
    test_gpu_allocate(gpu, TEST_MEMORY_DEVICE, 1);
    return gpu;
}

struct test_gpu *test_gpu_open(int ordinal)
{
    return open_gpu(ordinal, false);
}

struct test_gpu *test_gpu_open_own_context(int ordinal)
{
    return open_gpu(ordinal, true);
}

static void *keep(struct test_gpu *gpu, struct test_gpu_possession possession)
{
    possession.next = gpu->possessions;
    gpu->possessions = malloc(sizeof possession);
    *gpu->possessions = possession;
    return possession.handle;
}

static void free_memory(const struct test_gpu_possession *memory)
{
    cuda_address base = (uintptr_t)memory->handle;
    if (memory->kind == TEST_MEMORY_PINNED) {
        CLEAN_UP(cu.cuMemFreeHost(memory->handle));
    } else if (memory->kind == TEST_MEMORY_MAPPED) {
        for (size_t at = 0; at < memory->size; at += memory->granule)
            CLEAN_UP(cu.cuMemUnmap(base + at, memory->granule));
        CLEAN_UP(cu.cuMemAddressFree(base, memory->size));
    } else {
        CLEAN_UP(cu.cuMemFree_v2(base));
    }
}

static void give_back(struct test_gpu_possession **link)
{
    struct test_gpu_possession *possession = *link;
    if (possession->type == MEMORY)
        free_memory(possession);
    else if (possession->type == STREAM)
        CLEAN_UP(cu.cuStreamDestroy_v2(possession->handle));
    *link = possession->next;
    free(possession);
}

void test_gpu_close(struct test_gpu *gpu)
{
    for (struct test_gpu_possession *each = gpu->possessions; each; each = each->next)
        if (each->type == HOLD)
            test_hold_release(each->handle);
    test_gpu_enter(gpu);
    CLEAN_UP(cu.cuCtxSynchronize());
    while (gpu->possessions)
        give_back(&gpu->possessions);
    test_gpu_leave();
    as_test(1);
    CLEAN_UP(gpu->own_context ? cu.cuCtxDestroy_v2(gpu->context)
                              : cu.cuDevicePrimaryCtxRelease_v2(gpu->device));
    as_test(-1);
    free(gpu);
}

static cuda_address map_granules(int device, struct test_gpu_possession *memory)
{
    struct cuda_access access = {{NV_MEM_LOCATION_TYPE_DEVICE, device},
                                 NV_MEM_ACCESS_FLAGS_PROT_READWRITE};
    struct cuda_memory_properties properties = {.type = NV_MEM_ALLOCATION_TYPE_PINNED,
                                                .location = access.location};
    int capable = 0;
    CUDA_MUST(cu.cuDeviceGetAttribute(
        &capable, NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device));
    properties.rdma_capable = capable;
    CUDA_MUST(cu.cuMemGetAllocationGranularity(&memory->granule, &properties, 0));
    memory->size = (memory->size + memory->granule - 1) / memory->granule * memory->granule;

    cuda_address base;
    CUDA_MUST(cu.cuMemAddressReserve(&base, memory->size, 0, 0, 0));
    for (size_t at = 0; at < memory->size; at += memory->granule) {
        unsigned long long handle;
        CUDA_MUST(cu.cuMemCreate(&handle, memory->granule, &properties, 0));
        CUDA_MUST(cu.cuMemMap(base + at, memory->granule, 0, handle, 0));
        CUDA_MUST(cu.cuMemRelease(handle));
    }
    CUDA_MUST(cu.cuMemSetAccess(base, memory->size, &access, 1));
    return base;
}

void *test_gpu_allocate(struct test_gpu *gpu, enum test_memory kind, size_t size)
{
    struct test_gpu_possession memory = {.type = MEMORY, .kind = kind, .size = size};
    cuda_address base = 0;
    test_gpu_enter(gpu);
    if (kind == TEST_MEMORY_PINNED)
        CUDA_MUST(cu.cuMemHostAlloc(&memory.handle, size, NV_MEMHOSTREGISTER_PORTABLE));
    else if (kind == TEST_MEMORY_MAPPED)
        base = map_granules(gpu->device, &memory);
    else if (kind == TEST_MEMORY_MANAGED)
        CUDA_MUST(cu.cuMemAllocManaged(&base, size, NV_MEM_ATTACH_GLOBAL));
    else
        CUDA_MUST(cu.cuMemAlloc_v2(&base, size));
    test_gpu_leave();
    if (base)
        memory.handle = (void *)(uintptr_t)base;
    return keep(gpu, memory);
}

void test_gpu_free(struct test_gpu *gpu, void *memory)
{
    struct test_gpu_possession **link = &gpu->possessions;
    while ((*link)->handle != memory)
        link = &(*link)->next;
    test_gpu_enter(gpu);
    give_back(link);
    test_gpu_leave();
}

void *test_gpu_stream(struct test_gpu *gpu, bool blocking)
{
    void *stream;
    test_gpu_enter(gpu);
    CUDA_MUST(cu.cuStreamCreate(&stream, blocking ? 0 : NV_STREAM_NON_BLOCKING));
    test_gpu_leave();
    return keep(gpu, (struct test_gpu_possession){.type = STREAM, .handle = stream});
}

void test_gpu_synchronize(struct test_gpu *gpu, void *stream)
{
    test_gpu_enter(gpu);
    CUDA_MUST(cu.cuStreamSynchronize(stream));
    test_gpu_leave();
}

static void wait_for_release(void *hold)
{
    while (sem_wait(&((struct test_hold *)hold)->released))
        continue;
}

struct test_hold *test_gpu_hold(struct test_gpu *gpu, void *stream)
{
    struct test_hold *hold = malloc(sizeof *hold);
    hold->next = __atomic_exchange_n(&holds, hold, __ATOMIC_RELAXED);
    sem_init(&hold->released, 0, 0);
    test_gpu_enter(gpu);
    CUDA_MUST(cu.cuLaunchHostFunc(stream, wait_for_release, hold));
    test_gpu_leave();
    return keep(gpu, (struct test_gpu_possession){.type = HOLD, .handle = hold});
}

void test_hold_release(struct test_hold *hold)
{
    sem_post(&hold->released);
}

static void queue_copy(struct test_gpu *gpu, void *to, const void *from, size_t size, void *stream)
{
    test_gpu_enter(gpu);
    CUDA_MUST(cu.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, size, stream));
    test_gpu_leave();
}

void test_gpu_queue_write(struct test_gpu *gpu, void *to, const void *from, size_t size,
                          void *stream)
{
    void *pinned = test_gpu_allocate(gpu, TEST_MEMORY_PINNED, size);
    queue_copy(gpu, to, memcpy(pinned, from, size), size, stream);
}

void test_gpu_queue_fill(struct test_gpu *gpu, void *to, int value, size_t size, void *stream)
{
    test_gpu_enter(gpu);
    CUDA_MUST(cu.cuMemsetD8Async((uintptr_t)to, value, size, stream));
    test_gpu_leave();
}

void test_gpu_copy(struct test_gpu *gpu, void *to, const void *from, size_t size)
{
    queue_copy(gpu, to, from, size, gpu->stream);
    test_gpu_synchronize(gpu, gpu->stream);
}
