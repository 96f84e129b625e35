#include "daemon/transport/memory.h"

#include "common/aligned_map.h"
#include "common/rail_region.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Asking the file itself could block, if it is of another kind. */
static bool is_dma_buf(int fd)
{
    char text[512];
    snprintf(text, sizeof(text), "/proc/self/fdinfo/%d", fd);
    FILE *facts = fopen(text, "re");
    bool has_exporter = false;
    while (facts && !has_exporter && fgets(text, sizeof(text), facts))
        has_exporter = bytes_start_with(bytes_of_string(text), bytes_of_string("exp_name:"));
    if (facts)
        fclose(facts);
    return has_exporter;
}

/* A memfd may stand in for one. Nothing maps it, and no adapter would register it. */
static bool measure_dma_buf(int fd, uint64_t *size, struct error *error)
{
    off_t end = fcntl(fd, F_GET_SEALS) >= 0 || is_dma_buf(fd) ? lseek(fd, 0, SEEK_END) : -1;
    *size = (uint64_t)end;
    return end > 0 ||
           error_set(error, STATUS_INVALID_ARGUMENT, "the region is not a dma-buf, or is empty");
}

bool memory_measure(int fd, enum memory_kind kind, uint64_t *size, struct error *error)
{
    if (kind == MEMORY_DMA_BUF)
        return measure_dma_buf(fd, size, error);
    /* Seals before size: until it is sealed, the client can still shrink it. */
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the region is not a memfd sealed against shrinking");
    struct stat file;
    struct statfs system;
    if (fstat(fd, &file) < 0 || fstatfs(fd, &system) < 0)
        return error_set_errno(error, errno, "cannot measure the region");
    /* Touching a hole punched in hugetlbfs raises SIGBUS once the pool is empty. */
    if (system.f_type != TMPFS_MAGIC)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the region is on hugetlbfs: use a plain memfd");
    if (file.st_size <= 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the region is empty");
    *size = (uint64_t)file.st_size;
    return true;
}

static char *rail_in_name(int fd)
{
    char path[32];
    char name[128] = "";
    char rail[96];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    return readlink(path, name, sizeof(name) - 1) > 0 &&
                   sscanf(name, "/memfd:" RAIL_REGION_PREFIX "%95s", rail) == 1
               ? strdup(rail)
               : NULL;
}

struct memory *memory_open(struct context *context, int fd, uint64_t size, struct gpu *gpu,
                           void (*on_unused)(void *owner), void *owner, struct error *error)
{
    struct memory *memory = malloc(sizeof(*memory));
    uint8_t *base = memory && !gpu ? aligned_map(fd, size, PROT_READ | PROT_WRITE) : NULL;
    if (!memory || (!base && !gpu)) {
        error_set_errno(error, errno, "cannot map a region of %s", text_of_size(size).text);
        free(memory);
        return NULL;
    }
    if (base)
        madvise(base, size, MADV_DONTDUMP);
    *memory = (struct memory){
        .kind = gpu ? MEMORY_DMA_BUF : MEMORY_MEMFD,
        .fd = fd,
        .size = size,
        .base = base,
        .gpu = gpu,
        .only_rail = rail_in_name(fd),
        .context = context,
        .references = 1,
        .on_unused = on_unused,
        .owner = owner,
    };
    return memory;
}

struct memory *memory_ref(struct memory *memory)
{
    memory->references++;
    return memory;
}

static void unmap(struct job *job)
{
    struct memory *memory = CONTAINER_OF(job, struct memory, teardown);
    if (memory->registration)
        memory->registration->undo(memory->registration);
    if (memory->base)
        munmap(memory->base, memory->size);
    close(memory->fd);
}

static void destroy(struct job *job)
{
    struct memory *memory = CONTAINER_OF(job, struct memory, teardown);
    if (memory->registration)
        memory->registration->destroy(memory->registration);
    free(memory->only_rail);
    free(memory);
}

void memory_unref(struct memory *memory)
{
    if (--memory->references)
        return;
    if (memory->on_unused)
        memory->on_unused(memory->owner);
    memory->teardown = (struct job){.run = unmap, .finish = destroy};
    workers_submit(memory->context->workers, memory->registration ? QUEUE_TEARDOWN : QUEUE_MEMORY,
                   &memory->teardown);
}
