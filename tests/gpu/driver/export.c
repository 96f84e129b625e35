/* A memfd stands in for a dma-buf. For all of one backing it is the backing's own. Two files cannot
 * share pages, so any other range gets a mirror, which is merged with the device's bytes around
 * each copy, and whenever an event is recorded or writes are flushed. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#include "tests/gpu/driver/driver.h"

struct mirror {
    LIST_ENTRY(mirror) link;
    cuda_address base;
    size_t size;
    int fd;
    char *bytes;
    char *agreed; /* at the last merge, which shows the side that has changed since */
};

static LIST_HEAD(, mirror) mirrors;

/* Only the bytes that changed, as an adapter may be writing their neighbours. */
static void carry_changes(const char *from, char *agreed, char *to, size_t size)
{
    for (size_t start = 0; start < size; start += 4096) {
        size_t end = size - start < 4096 ? size : start + 4096;
        if (!memcmp(from + start, agreed + start, end - start))
            continue;
        for (size_t i = start; i < end; i++) {
            char value = from[i];
            if (value != agreed[i])
                to[i] = agreed[i] = value;
        }
    }
}

static cuda_address later(cuda_address a, cuda_address b)
{
    return a > b ? a : b;
}

static cuda_address earlier(cuda_address a, cuda_address b)
{
    return a < b ? a : b;
}

static void merge_one_way(cuda_address base, size_t size, bool to_device)
{
    struct mirror *mirror;
    LIST_FOREACH (mirror, &mirrors, link) {
        if (!overlap(mirror->base, mirror->size, base, size))
            continue;
        EACH (block, block, BLOCK) {
            cuda_address start = later(later(base, mirror->base), block->base);
            cuda_address end = earlier(earlier(base + size, mirror->base + mirror->size),
                                       block->base + block->size);
            if (start >= end)
                continue;
            char *device = block->bytes + (start - block->base);
            char *file = mirror->bytes + (start - mirror->base);
            carry_changes(to_device ? file : device, mirror->agreed + (start - mirror->base),
                          to_device ? device : file, end - start);
        }
    }
}

void exports_merge(cuda_address base, size_t size)
{
    merge_one_way(base, size, true);
    merge_one_way(base, size, false);
}

void exports_forget(cuda_address base, size_t size)
{
    for (struct mirror *next, *mirror = LIST_FIRST(&mirrors); mirror; mirror = next) {
        next = LIST_NEXT(mirror, link);
        if (!overlap(mirror->base, mirror->size, base, size))
            continue;
        exports_merge(mirror->base, mirror->size);
        LIST_REMOVE(mirror, link);
        munmap(mirror->bytes, mirror->size);
        close(mirror->fd);
        free(mirror->agreed);
        free(mirror);
    }
}

static int mirror_of(cuda_address base, size_t size)
{
    struct mirror *mirror;
    LIST_FOREACH (mirror, &mirrors, link)
        if (mirror->base == base && mirror->size == size)
            return mirror->fd;
    int fd = memfd_create("test-driver-export", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return -1;
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED || ftruncate(fd, size))
        broken("cannot make a memfd of %zu bytes: %m", size);
    mirror = zeroed(sizeof *mirror);
    *mirror = (struct mirror){
        .base = base, .size = size, .fd = fd, .bytes = bytes, .agreed = zeroed(size)};
    LIST_INSERT_HEAD(&mirrors, mirror, link);
    return fd;
}

/* Where a block's first page begins. */
static cuda_address backing_base(const struct block *block)
{
    return block->base - (block->bytes - block->backing->bytes);
}

/* The first block of the range, if all of the range can be exported from the current device. */
static struct block *exportable(cuda_address base, size_t size)
{
    struct block *first = NULL;
    size_t covered = 0;
    EACH (block, block, BLOCK) {
        if (!overlap(block->base, block->size, base, size))
            continue;
        if ((block->type != ALLOCATED && block->type != MAPPED) || !block->backing->rdma_capable ||
            (first && (!block->reservation || block->reservation != first->reservation ||
                       block->device != first->device)))
            return NULL;
        cuda_address start = backing_base(block);
        covered += earlier(base + size, start + block->backing->size) - later(base, start);
        first = first && first->base < block->base ? first : block;
    }
    return covered == size ? first : NULL;
}

int cuMemGetHandleForAddressRange(void *handle, cuda_address base, size_t size, int type,
                                  unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    if (profile & NO_DMA_BUF)
        return NV_ERROR_NOT_SUPPORTED;
    struct block *block = exportable(base, size);
    if (!block || (base | size) % PAGE || flags || type != NV_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
        return NV_ERROR_INVALID_VALUE;
    if (block->device != current_context()->device)
        return NV_ERROR_INVALID_CONTEXT;

    bool whole = base == backing_base(block) && size == block->backing->size;
    int fd = whole && block->backing->fd >= 0 ? block->backing->fd : mirror_of(base, size);
    exports_merge(base, size);
    /* A dma-buf's size cannot change, and each one is an open file of its own. */
    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    if ((fd = open(path, O_RDWR | O_CLOEXEC)) < 0)
        return NV_ERROR_OUT_OF_MEMORY;
    *(int *)handle = fd;
    COUNT(exports, 1);
    return CUDA_OK;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
    ENTER(NEEDS_CONTEXT);
    if (profile & NO_FLUSH_CALL)
        return NV_ERROR_NOT_SUPPORTED;
    if (target != NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX ||
        scope != NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)
        return NV_ERROR_INVALID_VALUE;
    exports_merge(0, SIZE_MAX);
    COUNT(flushes, (profile & NEEDS_FLUSH) != 0);
    return CUDA_OK;
}
