/* Pinned host memory. */
#include <stdio.h>
#include <sys/mman.h>

#include "tests/gpu/driver/driver.h"

#define PIN_FLAGS (NV_MEMHOSTREGISTER_PORTABLE | NV_MEMHOSTREGISTER_DEVICEMAP)

/* Whether all of the range is mapped for writing, and from which file its start is. */
static bool is_writable(cuda_address base, size_t size, unsigned long *inode)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        broken("cannot read /proc/self/maps: %m");
    cuda_address at = base, start, end;
    char modes[5];
    unsigned long file;
    while (at < base + size &&
           fscanf(maps, "%llx-%llx %4s %*s %*s %lu%*[^\n]", &start, &end, modes, &file) == 4) {
        if (at < start || at >= end || modes[1] != 'w')
            continue;
        if (at == base)
            *inode = file;
        at = end;
    }
    fclose(maps);
    return at >= base + size;
}

bool pin_serves(const struct block *pin, const struct context *context)
{
    return pin->flags & NV_MEMHOSTREGISTER_PORTABLE || pin->object.context == context;
}

static struct block *pin_new(enum block_type type, void *base, size_t size, unsigned flags)
{
    struct block *pin = block_new(type, (uintptr_t)base, size, base);
    pin->flags = flags;
    COUNT(pins, 1);
    levels.pinned_bytes += pin->object.by_library ? size : 0;
    if (totals.most_pinned_bytes < levels.pinned_bytes)
        totals.most_pinned_bytes = levels.pinned_bytes;
    return pin;
}

static int unpin(enum block_type type, void *base)
{
    struct block *pin = block_at((uintptr_t)base);
    if (!pin || pin->type != type || pin->bytes != base)
        return type == REGISTERED ? NV_ERROR_HOST_MEMORY_NOT_REGISTERED : NV_ERROR_INVALID_VALUE;
    if (!pin_serves(pin, current_context()))
        return NV_ERROR_INVALID_CONTEXT;
    work_must_not_use(pin->base, pin->size);
    work_must_not_use(pin->alias, pin->size);

    unsigned long inode = 0;
    if (type == HOST_ALLOCATED)
        munmap(base, pin->size);
    else if (is_writable(pin->base, pin->size, &inode) && inode == pin->inode)
        addresses_return(pin->alias);
    else
        broken("the %zu bytes at %p were unmapped while pinned", pin->size, base);

    struct context *users = pin->flags & NV_MEMHOSTREGISTER_PORTABLE ? NULL : pin->object.context;
    levels.pinned_bytes -= pin->object.by_library ? pin->size : 0;
    object_free(pin);
    COUNT(synchronising_calls, 1);
    work_drain(users);
    return caller.owed;
}

int cuMemHostRegister_v2(void *base, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    cuda_address at = (uintptr_t)base;
    unsigned long inode = 0;
    if (!size || at + size < at || flags & ~PIN_FLAGS || !is_writable(at, size, &inode))
        return NV_ERROR_INVALID_VALUE;
    EACH (block, block, BLOCK)
        if (overlap(block->base, block->size, at, size))
            return block->type == REGISTERED ? NV_ERROR_HOST_MEMORY_ALREADY_REGISTERED
                                             : NV_ERROR_INVALID_VALUE;
    cuda_address alias = profile & NO_PIN ? 0 : addresses_take(ROUND_UP(at % PAGE + size, PAGE));
    if (!alias)
        return NV_ERROR_OUT_OF_MEMORY;
    struct block *pin = pin_new(REGISTERED, base, size, flags);
    pin->alias = alias + at % PAGE;
    pin->inode = inode;
    return CUDA_OK;
}

int cuMemHostUnregister(void *base)
{
    ENTER(NEEDS_CONTEXT | CLEANS_UP | UNSAFE_IN_CAPTURE);
    return unpin(REGISTERED, base);
}

int cuMemHostAlloc(void **base, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | UNSAFE_IN_CAPTURE);
    if (!size || flags & ~PIN_FLAGS)
        return NV_ERROR_INVALID_VALUE;
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return NV_ERROR_OUT_OF_MEMORY;
    /* With unified addressing these are always portable and mapped, at the host's address. */
    *base = pin_new(HOST_ALLOCATED, bytes, size, PIN_FLAGS)->bytes;
    return CUDA_OK;
}

int cuMemFreeHost(void *base)
{
    ENTER(NEEDS_CONTEXT | CLEANS_UP | UNSAFE_IN_CAPTURE);
    return unpin(HOST_ALLOCATED, base);
}

int cuMemHostGetDevicePointer_v2(cuda_address *address, void *host, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    struct block *pin = block_at((uintptr_t)host);
    if (flags || !pin || !(pin->flags & NV_MEMHOSTREGISTER_DEVICEMAP) ||
        !pin_serves(pin, current_context()))
        return NV_ERROR_INVALID_VALUE;
    *address = pin->alias + block_offset(pin, (uintptr_t)host);
    return CUDA_OK;
}
