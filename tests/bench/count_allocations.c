/* For LD_PRELOAD: counts allocations in the first 8 bytes of the file $ALLOCATIONS_FILE. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *memory, size_t size);

static atomic_ullong before_start;
static atomic_ullong *allocations = &before_start;

__attribute__((constructor)) static void map_counter(void)
{
    const char *path = getenv("ALLOCATIONS_FILE");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    allocations = mmap(NULL, sizeof(*allocations), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (allocations == MAP_FAILED)
        abort();
    close(fd);
}

void *malloc(size_t size)
{
    ++*allocations;
    return __libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
    ++*allocations;
    return __libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
    ++*allocations;
    return __libc_realloc(ptr, size);
}
