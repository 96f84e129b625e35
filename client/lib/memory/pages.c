#include "client/lib/memory/pages.h"

#include "client/lib/memory/parallel.h"
#include "common/aligned_map.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#define FILL_PART (2 * HUGE_PAGE_SIZE)

size_t pages_page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

uint64_t pages_physical_bytes(void)
{
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * pages_page_size();
}

bool pages_measure(int fd, size_t *size, struct error *error)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat status;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) < 0)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "the descriptor is not a memfd sealed against shrinking");
    if (status.st_size <= 0)
        return error_set(error, STATUS_INVALID_ARGUMENT, "the memfd is empty");
    *size = (size_t)status.st_size;
    return true;
}

bool pages_map(int fd, size_t size, int protection, struct pages *pages, struct error *error)
{
    *pages = (struct pages){aligned_map(fd, size, protection), size};
    return pages->base ||
           error_set_errno(error, errno, "cannot map %s of shared memory", text_of_size(size).text);
}

static bool lack_memory(struct pages pages, struct error *error)
{
    return error_set(error, STATUS_RESOURCE_EXHAUSTED, "cannot get %s of memory",
                     text_of_size(pages.size).text);
}

bool pages_touch(struct pages pages, struct error *error)
{
    if (madvise(pages.base, pages.size, MADV_POPULATE_WRITE) == 0)
        return true;
    if (errno == ENOMEM || errno == EFAULT || errno == EHWPOISON)
        return lack_memory(pages, error);
    /* Before Linux 5.14, or in a sandbox. Reading a hole in a memfd fills it too. */
    for (size_t at = 0, step = pages_page_size(); at < pages.size; at += step)
        (void)*(volatile uint8_t *)(pages.base + at);
    return true;
}

/* Unlike MADV_HUGEPAGE this works on memfds by default. It skips extents that are wholly empty.
 * A failure only leaves small pages. */
static void make_huge(struct pages pages)
{
    for (size_t at = 0; at + HUGE_PAGE_SIZE <= pages.size; at += HUGE_PAGE_SIZE) {
        if (madvise(pages.base + at, 1, MADV_POPULATE_WRITE) < 0)
            return;
        if (madvise(pages.base + at, HUGE_PAGE_SIZE, MADV_COLLAPSE) < 0 && errno != EAGAIN)
            return;
    }
}

struct fill_job {
    struct pages pages;
    _Atomic size_t next;
    atomic_bool has_failed;
};

static void *fill_parts(void *argument)
{
    struct fill_job *job = argument;
    for (size_t at; (at = atomic_fetch_add(&job->next, FILL_PART)) < job->pages.size;) {
        struct pages part = {job->pages.base + at, MIN(FILL_PART, job->pages.size - at)};
        struct error error;
        make_huge(part);
        if (!pages_touch(part, &error)) {
            atomic_store(&job->has_failed, true);
            break;
        }
    }
    return NULL;
}

bool pages_fill(struct pages pages, struct error *error)
{
    struct fill_job job = {.pages = pages};
    run_in_parallel(pages.size, fill_parts, &job);
    return !job.has_failed || lack_memory(pages, error);
}

int pages_create(size_t size, struct pages *pages, struct error *error)
{
    int fd = memfd_create("tensord", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || ftruncate(fd, (off_t)size) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) < 0)
        error_set_errno(error, errno, "cannot make %s of shared memory", text_of_size(size).text);
    else if (pages_map(fd, size, PROT_READ | PROT_WRITE, pages, error))
        return fd;
    if (fd >= 0)
        close(fd);
    return -1;
}

void pages_unmap(struct pages pages)
{
    if (pages.base)
        munmap(pages.base, pages.size);
}
