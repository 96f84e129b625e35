#include "common/aligned_map.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

/* Address space for `size` bytes that starts at a huge page's boundary. */
static uint8_t *reserve_aligned(size_t size)
{
    if (size > SIZE_MAX / 2) {
        errno = ENOMEM;
        return NULL;
    }
    size = roundup(size, (size_t)getpagesize());
    uint8_t *area = mmap(NULL, size + HUGE_PAGE_SIZE, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)area % HUGE_PAGE_SIZE;
    if (before)
        munmap(area, before);
    munmap(area + before + size, HUGE_PAGE_SIZE - before);
    return area + before;
}

uint8_t *aligned_map(int fd, size_t size, int protection)
{
    uint8_t *place = NULL;
    if (size >= HUGE_PAGE_SIZE) {
        place = reserve_aligned(size);
        if (!place)
            return NULL;
    }
    void *base = mmap(place, size, protection, MAP_SHARED | (place ? MAP_FIXED : 0), fd, 0);
    if (base != MAP_FAILED)
        return base;
    int cause = errno;
    if (place)
        munmap(place, size);
    errno = cause;
    return NULL;
}
