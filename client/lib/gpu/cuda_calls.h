/* The part of CUDA's driver API that we use. NVIDIA's header is not free, so these are our own
 * declarations, and a test compares them with it. Handles of every kind are `void *`. */
#pragma once

#include <stddef.h>

typedef unsigned long long cuda_address;

/* NV_NAME is CU_NAME there. */
enum {
    CUDA_OK = 0,
    CUDA_NOT_READY = 600,

    NV_POINTER_ATTRIBUTE_CONTEXT = 1,
    NV_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    NV_POINTER_ATTRIBUTE_BUFFER_ID = 7,
    NV_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    NV_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    NV_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    NV_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    NV_MEMORYTYPE_DEVICE = 2,

    NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
    NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
    NV_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    NV_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
    NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
    NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
    NV_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
    NV_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,

    NV_MEMHOSTREGISTER_PORTABLE = 1,
    NV_MEMHOSTREGISTER_DEVICEMAP = 2,
    NV_STREAM_NON_BLOCKING = 1,
    NV_STREAM_CAPTURE_MODE_RELAXED = 2,
    NV_EVENT_BLOCKING_SYNC = 1,
    NV_EVENT_DISABLE_TIMING = 2,
};

/* Handles up to this stand for a default stream of the calling thread's context. */
#define CUDA_LAST_DEFAULT_STREAM 2

/* Each returns a status. The names are the exported ones, with their versions. */
#define CUDA_CALLS(X)                                                                            \
    X(cuGetErrorName, int status, const char **name)                                             \
    X(cuPointerGetAttributes, unsigned count, int *attributes, void **values, cuda_address at)   \
    X(cuDeviceGet, int *device, int ordinal)                                                     \
    X(cuDeviceGetAttribute, int *value, int attribute, int device)                               \
    X(cuDeviceGetPCIBusId, char *text, int size, int device)                                     \
    X(cuDevicePrimaryCtxRetain, void **context, int device)                                      \
    X(cuDevicePrimaryCtxRelease_v2, int device)                                                  \
    X(cuCtxPushCurrent_v2, void *context)                                                        \
    X(cuCtxPopCurrent_v2, void **context)                                                        \
    X(cuCtxGetStreamPriorityRange, int *least, int *greatest)                                    \
    X(cuThreadExchangeStreamCaptureMode, int *mode)                                              \
    X(cuStreamCreateWithPriority, void **stream, unsigned flags, int priority)                   \
    X(cuStreamDestroy_v2, void *stream)                                                          \
    X(cuStreamGetCtx, void *stream, void **context)                                              \
    X(cuStreamIsCapturing, void *stream, int *status)                                            \
    X(cuStreamQuery, void *stream)                                                               \
    X(cuStreamSynchronize, void *stream)                                                         \
    X(cuEventCreate, void **event, unsigned flags)                                               \
    X(cuEventRecord, void *event, void *stream)                                                  \
    X(cuEventQuery, void *event)                                                                 \
    X(cuEventSynchronize, void *event)                                                           \
    X(cuEventDestroy_v2, void *event)                                                            \
    X(cuMemHostRegister_v2, void *base, size_t size, unsigned flags)                             \
    X(cuMemHostUnregister, void *base)                                                           \
    X(cuMemHostGetDevicePointer_v2, cuda_address *address, void *host, unsigned flags)           \
    X(cuMemcpyAsync, cuda_address to, cuda_address from, size_t size, void *stream)              \
    X(cuModuleLoadData, void **module, const void *image)                                        \
    X(cuModuleGetFunction, void **function, void *module, const char *name)                      \
    X(cuModuleUnload, void *module)                                                              \
    X(cuLaunchKernel, void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,         \
      unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, \
      void **parameters, void **extra)                                                           \
    X(cuMemAlloc_v2, cuda_address *address, size_t size)                                         \
    X(cuMemFree_v2, cuda_address address)                                                        \
    X(cuMemGetAddressRange_v2, cuda_address *base, size_t *size, cuda_address at)

/* Drivers before CUDA 11.7 lack one or both, and then nothing is exported. */
#define CUDA_DIRECT_CALLS(X)                                                                 \
    X(cuMemGetHandleForAddressRange, void *handle, cuda_address base, size_t size, int type, \
      unsigned long long flags)                                                              \
    X(cuFlushGPUDirectRDMAWrites, int target, int scope)
