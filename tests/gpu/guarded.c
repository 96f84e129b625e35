#include "tests/gpu/guarded.h"

#include "tests/unit/client/patterns.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GUARD_BYTES 512

static void blank(struct test_gpu *gpu, uint8_t *start, size_t size)
{
    test_gpu_queue_fill(gpu, start, GUARDED_BLANK, size, gpu->stream);
    test_gpu_synchronize(gpu, gpu->stream);
}

struct guarded guarded_new(struct test_gpu *gpu, enum test_memory kind, size_t size)
{
    uint8_t *start = test_gpu_allocate(gpu, kind, size + 2 * GUARD_BYTES);
    blank(gpu, start, size + 2 * GUARD_BYTES);
    return (struct guarded){gpu, start + GUARD_BYTES, size};
}

void guarded_free(struct guarded memory)
{
    test_gpu_free(memory.gpu, memory.data - GUARD_BYTES);
}

struct guarded guarded_fill(struct guarded memory, uint64_t seed)
{
    void *bytes = fill_pattern(malloc(memory.size), memory.size, seed);
    test_gpu_copy(memory.gpu, memory.data, bytes, memory.size);
    free(bytes);
    return memory;
}

void guarded_clear(struct guarded memory)
{
    blank(memory.gpu, memory.data, memory.size);
}

static bool is_all(const uint8_t *bytes, size_t size, uint8_t value)
{
    return *bytes == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

uint8_t *guarded_read(struct guarded memory)
{
    uint8_t guards[2 * GUARD_BYTES];
    test_gpu_copy(memory.gpu, guards, memory.data - GUARD_BYTES, GUARD_BYTES);
    test_gpu_copy(memory.gpu, guards + GUARD_BYTES, memory.data + memory.size, GUARD_BYTES);
    if (!is_all(guards, sizeof(guards), GUARDED_BLANK)) {
        fprintf(stderr, "something wrote outside the %zu bytes at %p\n", memory.size, memory.data);
        abort();
    }
    uint8_t *bytes = malloc(memory.size);
    test_gpu_copy(memory.gpu, bytes, memory.data, memory.size);
    return bytes;
}

bool guarded_equals(struct guarded memory, const void *expected)
{
    uint8_t *bytes = guarded_read(memory);
    bool is_equal = memcmp(bytes, expected, memory.size) == 0;
    free(bytes);
    return is_equal;
}

bool guarded_has(struct guarded memory, uint64_t seed)
{
    void *expected = fill_pattern(malloc(memory.size), memory.size, seed);
    bool is_equal = guarded_equals(memory, expected);
    free(expected);
    return is_equal;
}

bool guarded_is_all(struct guarded memory, uint8_t value)
{
    uint8_t *bytes = guarded_read(memory);
    bool is_equal = is_all(bytes, memory.size, value);
    free(bytes);
    return is_equal;
}
