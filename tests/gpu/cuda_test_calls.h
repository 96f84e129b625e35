/* What tests need of CUDA's driver beyond libtensord's calls, and the test driver's controls. */
#pragma once

#include <stdint.h>

#include "client/lib/gpu/cuda_calls.h"

/* NV_NAME is CU_NAME in NVIDIA's header, and NV_ERROR_NAME is CUDA_ERROR_NAME. */
#define CUDA_ERRORS(X)                     \
    X(INVALID_VALUE, 1)                    \
    X(OUT_OF_MEMORY, 2)                    \
    X(NOT_INITIALIZED, 3)                  \
    X(DEINITIALIZED, 4)                    \
    X(INVALID_DEVICE, 101)                 \
    X(INVALID_CONTEXT, 201)                \
    X(INVALID_PTX, 218)                    \
    X(JIT_COMPILER_NOT_FOUND, 221)         \
    X(INVALID_HANDLE, 400)                 \
    X(ILLEGAL_STATE, 401)                  \
    X(NOT_FOUND, 500)                      \
    X(NOT_READY, 600)                      \
    X(ILLEGAL_ADDRESS, 700)                \
    X(HOST_MEMORY_ALREADY_REGISTERED, 712) \
    X(HOST_MEMORY_NOT_REGISTERED, 713)     \
    X(NOT_PERMITTED, 800)                  \
    X(NOT_SUPPORTED, 801)                  \
    X(STREAM_CAPTURE_UNSUPPORTED, 900)     \
    X(STREAM_CAPTURE_INVALIDATED, 901)     \
    X(STREAM_CAPTURE_IMPLICIT, 906)        \
    X(CAPTURED_EVENT, 907)                 \
    X(STREAM_CAPTURE_WRONG_THREAD, 908)    \
    X(UNKNOWN, 999)

#define CUDA_ERROR_CONSTANT(name, value) NV_ERROR_##name = value,
enum {
    CUDA_ERRORS(CUDA_ERROR_CONSTANT)
};

enum {
    NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
    NV_MEMORYTYPE_HOST = 1,
    NV_MEM_ATTACH_GLOBAL = 1,
    NV_MEM_ALLOCATION_TYPE_PINNED = 1,
    NV_MEM_LOCATION_TYPE_DEVICE = 1,
    NV_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
    NV_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1,
    NV_STREAM_CAPTURE_MODE_GLOBAL = 0,
    NV_STREAM_CAPTURE_STATUS_ACTIVE = 1,
    NV_STREAM_CAPTURE_STATUS_INVALIDATED = 2,
};

struct cuda_location {
    int type, id;
};

struct cuda_memory_properties {
    int type, handle_types;
    struct cuda_location location;
    void *unused;
    unsigned char compression, rdma_capable, reserved[6];
};

struct cuda_access {
    struct cuda_location location;
    int flags;
};

struct cuda_copy_attributes {
    int source_order;
    struct cuda_location from_hint, to_hint;
    unsigned flags;
};

typedef void cuda_host_function(void *argument);

#define CUDA_TEST_CALLS(X)                                                                       \
    X(cuInit, unsigned flags)                                                                    \
    X(cuDriverGetVersion, int *version)                                                          \
    X(cuDeviceGetCount, int *count)                                                              \
    X(cuDeviceGetName, char *text, int size, int device)                                         \
    X(cuDevicePrimaryCtxGetState, int device, unsigned *flags, int *active)                      \
    X(cuCtxCreate_v2, void **context, unsigned flags, int device)                                \
    X(cuCtxDestroy_v2, void *context)                                                            \
    X(cuCtxGetCurrent, void **context)                                                           \
    X(cuCtxSetCurrent, void *context)                                                            \
    X(cuCtxSynchronize, void)                                                                    \
    X(cuStreamCreate, void **stream, unsigned flags)                                             \
    X(cuStreamWaitEvent, void *stream, void *event, unsigned flags)                              \
    X(cuStreamBeginCapture_v2, void *stream, int mode)                                           \
    X(cuStreamEndCapture, void *stream, void **graph)                                            \
    X(cuGraphDestroy, void *graph)                                                               \
    X(cuLaunchHostFunc, void *stream, cuda_host_function *function, void *argument)              \
    X(cuMemsetD8Async, cuda_address to, unsigned char value, size_t size, void *stream)          \
    X(cuMemAllocManaged, cuda_address *address, size_t size, unsigned flags)                     \
    X(cuMemHostAlloc, void **base, size_t size, unsigned flags)                                  \
    X(cuMemFreeHost, void *base)                                                                 \
    X(cuMemGetAllocationGranularity, size_t *size,                                               \
      const struct cuda_memory_properties *properties, int option)                               \
    X(cuMemCreate, unsigned long long *handle, size_t size,                                      \
      const struct cuda_memory_properties *properties, unsigned long long flags)                 \
    X(cuMemRelease, unsigned long long handle)                                                   \
    X(cuMemAddressReserve, cuda_address *base, size_t size, size_t alignment, cuda_address hint, \
      unsigned long long flags)                                                                  \
    X(cuMemAddressFree, cuda_address base, size_t size)                                          \
    X(cuMemMap, cuda_address base, size_t size, size_t offset, unsigned long long handle,        \
      unsigned long long flags)                                                                  \
    X(cuMemSetAccess, cuda_address base, size_t size, const struct cuda_access *access,          \
      size_t count)                                                                              \
    X(cuMemUnmap, cuda_address base, size_t size)

/* Drivers before CUDA 13 lack it. */
#define CUDA_BATCH_CALLS(X)                                                                     \
    X(cuMemcpyBatchAsync_v2, cuda_address *to, cuda_address *from, size_t *sizes, size_t count, \
      struct cuda_copy_attributes *attributes, size_t *firsts, size_t attribute_count,          \
      void *stream)

#define CUDA_EVERY_CALL(X) CUDA_CALLS(X) CUDA_DIRECT_CALLS(X) CUDA_TEST_CALLS(X) CUDA_BATCH_CALLS(X)

/* The test driver exports each as test_driver_NAME. tests/gpu/README.md explains them. */
#define TEST_DRIVER_CONTROLS(X)                               \
    X(void, as_test, int change)                              \
    X(void, reset, void)                                      \
    X(void, seed, uint64_t seed)                              \
    X(void, profile, const char *words)                       \
    X(void, fail_call, const char *call, int nth, int status) \
    X(void, fail_rate, double rate)                           \
    X(void, fault, int device)                                \
    X(void, hold_library, int64_t after)                      \
    X(void, release_library, void)                            \
    X(int64_t, count, const char *name)
