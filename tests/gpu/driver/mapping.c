/* Memory that is made and mapped in granules, and belongs to no context. */
#include "tests/gpu/driver/driver.h"

#define GRANULE ((size_t)2 << 20)

static bool is_device(struct cuda_location location)
{
    return location.type == NV_MEM_LOCATION_TYPE_DEVICE && (unsigned)location.id < DEVICES;
}

static bool in_granules(cuda_address base, size_t size)
{
    return size && (base | size) % GRANULE == 0;
}

int cuMemGetAllocationGranularity(size_t *size, const struct cuda_memory_properties *properties,
                                  int option)
{
    ENTER(0);
    (void)option;
    *size = GRANULE;
    return is_device(properties->location) ? CUDA_OK : NV_ERROR_INVALID_VALUE;
}

int cuMemCreate(unsigned long long *handle, size_t size,
                const struct cuda_memory_properties *properties, unsigned long long flags)
{
    ENTER(0);
    if (flags || !in_granules(0, size) || properties->type != NV_MEM_ALLOCATION_TYPE_PINNED ||
        !is_device(properties->location))
        return NV_ERROR_INVALID_VALUE;
    struct backing *backing = backing_new(size, properties->location.id);
    if (!backing)
        return NV_ERROR_OUT_OF_MEMORY;
    backing->object.made_by = caller.call;
    backing->rdma_capable = properties->rdma_capable;
    *handle = (uintptr_t)backing;
    return CUDA_OK;
}

int cuMemRelease(unsigned long long handle)
{
    ENTER(CLEANS_UP);
    struct backing *backing = object_of(BACKING, (void *)(uintptr_t)handle);
    backing->object.made_by = NULL;
    backing_unref(backing);
    return caller.owed;
}

int cuMemAddressReserve(cuda_address *base, size_t size, size_t alignment, cuda_address hint,
                        unsigned long long flags)
{
    ENTER(0);
    if (flags || !in_granules(hint, size) || alignment & (alignment - 1))
        return NV_ERROR_INVALID_VALUE;
    alignment = alignment > GRANULE ? alignment : GRANULE;
    cuda_address start = addresses_take(size + alignment);
    if (!start)
        return NV_ERROR_OUT_OF_MEMORY;
    struct reservation *reservation = object_new(RESERVATION, sizeof *reservation, NULL);
    *base = reservation->base = ROUND_UP(start, alignment);
    reservation->size = size;
    return CUDA_OK;
}

static struct reservation *reservation_around(cuda_address base, size_t size)
{
    EACH (reservation, reservation, RESERVATION)
        if (size <= reservation->size && base - reservation->base <= reservation->size - size)
            return reservation;
    return NULL;
}

static bool any_mapped(cuda_address base, size_t size)
{
    EACH (block, block, BLOCK)
        if (overlap(block->base, block->size, base, size))
            return true;
    return false;
}

int cuMemAddressFree(cuda_address base, size_t size)
{
    ENTER(CLEANS_UP);
    struct reservation *reservation = reservation_around(base, size);
    if (!reservation || reservation->size != size || any_mapped(base, size))
        return NV_ERROR_INVALID_VALUE;
    addresses_return(base);
    object_free(reservation);
    return caller.owed;
}

int cuMemMap(cuda_address base, size_t size, size_t offset, unsigned long long handle,
             unsigned long long flags)
{
    ENTER(0);
    struct backing *backing = object_of(BACKING, (void *)(uintptr_t)handle);
    struct reservation *reservation = reservation_around(base, size);
    if (flags || offset || !in_granules(base, size) || size != backing->size || !reservation ||
        any_mapped(base, size))
        return NV_ERROR_INVALID_VALUE;
    struct block *block = block_new(MAPPED, base, size, backing->bytes);
    block->backing = backing;
    block->reservation = reservation;
    block->device = backing->device;
    backing->references++;
    EACH (context, context, CONTEXT)
        context->needed |= context->device == block->device;
    return CUDA_OK;
}

bool mappings_cover(cuda_address base, size_t size, unsigned access)
{
    if (!reservation_around(base, size))
        return false;
    for (cuda_address at = base; at < base + size;) {
        struct block *block = block_at(at);
        if (!block || (block->access & access) != access)
            return false;
        at = block->base + block->size;
    }
    return true;
}

static bool are_whole_mappings(cuda_address base, size_t size)
{
    if (!size || !mappings_cover(base, size, 0))
        return false;
    struct block *last = block_at(base + size - 1);
    return block_at(base)->base == base && last->base + last->size == base + size;
}

int cuMemSetAccess(cuda_address base, size_t size, const struct cuda_access *access, size_t count)
{
    ENTER(0);
    if (!are_whole_mappings(base, size))
        return NV_ERROR_INVALID_VALUE;
    for (const struct cuda_access *one = access; one < access + count; one++) {
        if (!is_device(one->location) || one->flags != NV_MEM_ACCESS_FLAGS_PROT_READWRITE)
            return NV_ERROR_INVALID_VALUE;
        EACH (block, block, BLOCK)
            if (overlap(block->base, block->size, base, size))
                block->access |= 1u << one->location.id;
    }
    return CUDA_OK;
}

int cuMemUnmap(cuda_address base, size_t size)
{
    ENTER(CLEANS_UP);
    if (!are_whole_mappings(base, size))
        return NV_ERROR_INVALID_VALUE;
    work_must_not_use(base, size);
    exports_forget(base, size);
    for (cuda_address at = base; at < base + size;) {
        struct block *block = block_at(at);
        at += block->size;
        backing_unref(block->backing);
        object_free(block);
    }
    return caller.owed;
}
