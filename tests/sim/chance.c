/* Seeded chance, and allocations that fail. The linker's --wrap sends the daemon's calls here. */
#include "tests/sim/sim.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

void *__real_malloc(size_t size);
void __real_free(void *memory);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);
void __wrap_free(void *memory);

void *sure_malloc(size_t size)
{
    world.live_allocations++;
    return __real_malloc(size);
}

void *__wrap_malloc(size_t size)
{
    return is_unlucky() ? NULL : sure_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    void *memory = __wrap_malloc(count * size);
    if (memory)
        explicit_bzero(memory, count * size);
    return memory;
}

void __wrap_free(void *memory)
{
    world.live_allocations -= memory != NULL;
    __real_free(memory);
}

uint64_t below(uint64_t bound)
{
    world.random++;
    return XXH3_64bits_withSeed(&world.random, sizeof(world.random), world.seed) % bound;
}

bool one_in(uint64_t odds)
{
    return below(odds) == 0;
}

bool is_unlucky(void)
{
    return world.failures_per_thousand && below(1000) < world.failures_per_thousand;
}

void trace(const char *format, ...)
{
    if (!world.is_verbose)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%9.3f  ", (double)world.now / SECOND);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void violated(const char *promise, const char *file, int line)
{
    printf("%s:%d: broken: %s\n", file, line, promise);
    fflush(stdout);
    abort();
}
