/* Device memory. Its addresses fault on the host, and its bytes are in a memfd elsewhere. */
#include <sys/mman.h>

#include "tests/gpu/driver/driver.h"

/* NVIDIA's driver packs smaller allocations together, so they need not begin on a page. */
#define SMALL ((size_t)1 << 20)
#define SMALL_OFFSET 512

/* Addresses are never given back to the kernel, so that the next allocation gets them again. */
static struct span {
    struct span *next;
    cuda_address base;
    size_t size;
    uint64_t returned; /* when; 0 while it is in use */
} * spans;

bool overlap(cuda_address a, size_t a_size, cuda_address b, size_t b_size)
{
    return a_size && b_size && (a < b ? b - a < a_size : a - b < b_size);
}

cuda_address addresses_take(size_t size)
{
    struct span *latest = NULL;
    for (struct span *span = spans; span; span = span->next)
        if (span->size == size && span->returned > (latest ? latest->returned : 0))
            latest = span;
    if (latest) {
        latest->returned = 0;
        return latest->base;
    }
    void *base = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return 0;
    struct span *span = zeroed(sizeof *span);
    *span = (struct span){.next = spans, .base = (uintptr_t)base, .size = size};
    spans = span;
    return span->base;
}

static struct span *span_at(cuda_address at)
{
    struct span *span = spans;
    while (span && at - span->base >= span->size)
        span = span->next;
    return span;
}

void addresses_return(cuda_address at)
{
    static uint64_t returns;
    span_at(at)->returned = ++returns;
}

bool addresses_are_ours(cuda_address at)
{
    return span_at(at) != NULL;
}

struct backing *backing_new(size_t size, int device)
{
    int fd = memfd_create("test-driver-device", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return NULL;
    char *bytes = size > DEVICE_BYTES || ftruncate(fd, size)
                      ? MAP_FAILED
                      : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED || size < SMALL) {
        close(fd);
        fd = -1;
    }
    if (bytes == MAP_FAILED)
        return NULL;
    struct backing *backing = object_new(BACKING, sizeof *backing, NULL);
    backing->object.made_by = NULL;
    backing->bytes = bytes;
    backing->size = size;
    backing->fd = fd;
    backing->device = device;
    backing->references = 1;
    backing->rdma_capable = true;
    return backing;
}

void backing_unref(struct backing *backing)
{
    if (--backing->references)
        return;
    munmap(backing->bytes, backing->size);
    if (backing->fd >= 0)
        close(backing->fd);
    object_free(backing);
}

struct block *block_new(enum block_type type, cuda_address base, size_t size, char *bytes)
{
    static uint64_t buffers;
    struct context *context = type == MAPPED ? NULL : current_context();
    struct block *block = object_new(BLOCK, sizeof *block, context);
    block->type = type;
    block->base = block->alias = base;
    block->size = size;
    block->bytes = bytes;
    block->id = ++buffers;
    if (context) {
        block->device = context->device;
        context->needed |= !block_is_host(block);
    }
    return block;
}

struct block *block_at(cuda_address at)
{
    EACH (block, block, BLOCK)
        if (block_offset(block, at) < block->size) {
            /* To the front, as a kernel's pieces ask for the same few again and again. */
            LIST_REMOVE(&block->object, link);
            LIST_INSERT_HEAD(&objects[BLOCK], &block->object, link);
            return block;
        }
    return NULL;
}

size_t block_offset(const struct block *block, cuda_address at)
{
    return at - block->base < block->size ? at - block->base : at - block->alias;
}

bool block_is_host(const struct block *block)
{
    return block->type == REGISTERED || block->type == HOST_ALLOCATED;
}

static int allocate(enum block_type type, cuda_address *address, size_t size)
{
    if (!size || size > DEVICE_BYTES)
        return size ? NV_ERROR_OUT_OF_MEMORY : NV_ERROR_INVALID_VALUE;
    size_t offset = size < SMALL ? SMALL_OFFSET : 0;
    struct backing *backing = backing_new(ROUND_UP(offset + size, PAGE), current_context()->device);
    if (!backing)
        return NV_ERROR_OUT_OF_MEMORY;
    cuda_address base = type == MANAGED ? (uintptr_t)backing->bytes : addresses_take(backing->size);
    if (!base) {
        backing_unref(backing);
        return NV_ERROR_OUT_OF_MEMORY;
    }
    *address = base + offset;
    block_new(type, *address, size, backing->bytes + offset)->backing = backing;
    return CUDA_OK;
}

int cuMemAlloc_v2(cuda_address *address, size_t size)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    return allocate(ALLOCATED, address, size);
}

int cuMemAllocManaged(cuda_address *address, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    return flags == NV_MEM_ATTACH_GLOBAL ? allocate(MANAGED, address, size)
                                         : NV_ERROR_INVALID_VALUE;
}

int cuMemFree_v2(cuda_address address)
{
    ENTER(NEEDS_CONTEXT | CLEANS_UP | UNSAFE_IN_CAPTURE);
    struct block *block = block_at(address);
    if (!block || block->base != address || (block->type != ALLOCATED && block->type != MANAGED))
        return NV_ERROR_INVALID_VALUE;
    struct context *context = block->object.context;
    work_must_not_use(address, block->size);
    exports_forget(address, block->size);
    if (block->type == ALLOCATED)
        addresses_return(address);
    backing_unref(block->backing);
    object_free(block);
    COUNT(synchronising_calls, 1);
    work_drain(context);
    return caller.owed;
}

int cuMemGetAddressRange_v2(cuda_address *base, size_t *size, cuda_address at)
{
    ENTER(NEEDS_CONTEXT);
    struct block *block = block_at(at);
    if (!block || block_is_host(block))
        return NV_ERROR_NOT_FOUND;
    if (base)
        *base = block->base;
    if (size)
        *size = block->size;
    return CUDA_OK;
}

static int get_attribute(const struct block *block, int attribute, void *value)
{
    switch (attribute) {
    case NV_POINTER_ATTRIBUTE_CONTEXT:
        *(void **)value = block->object.context;
        return CUDA_OK;
    case NV_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = !block->size           ? 0
                             : block_is_host(block) ? NV_MEMORYTYPE_HOST
                                                    : NV_MEMORYTYPE_DEVICE;
        return CUDA_OK;
    case NV_POINTER_ATTRIBUTE_BUFFER_ID:
        *(unsigned long long *)value = block->id;
        return CUDA_OK;
    case NV_POINTER_ATTRIBUTE_IS_MANAGED:
        *(unsigned *)value = block->type == MANAGED;
        return CUDA_OK;
    case NV_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = block->device;
        return CUDA_OK;
    case NV_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(cuda_address *)value = block->reservation ? block->reservation->base : block->base;
        return CUDA_OK;
    case NV_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)value = block->reservation ? block->reservation->size : block->size;
        return CUDA_OK;
    default:
        return NV_ERROR_INVALID_VALUE;
    }
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, cuda_address at)
{
    static const struct block unknown;
    ENTER(SURVIVES_FAULT);
    const struct block *block = block_at(at);
    for (unsigned i = 0; i < count; i++)
        TRY(get_attribute(block ? block : &unknown, attributes[i], values[i]));
    return CUDA_OK;
}
