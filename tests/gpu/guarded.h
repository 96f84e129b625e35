/* Memory of a test GPU between two guard bands. It lasts as long as its GPU. */
#pragma once

#include "tests/gpu/cuda_support.h"

#define GUARDED_BLANK 0xb1

struct guarded {
    struct test_gpu *gpu;
    uint8_t *data;
    size_t size;
};

/* It starts blank. */
struct guarded guarded_new(struct test_gpu *gpu, enum test_memory kind, size_t size);
void guarded_free(struct guarded memory);

/* These wait for none of the test's other streams. Patterns are those of fill_pattern. */
struct guarded guarded_fill(struct guarded memory, uint64_t seed);
void guarded_clear(struct guarded memory);

/* These abort if a guard band has changed. The caller frees what the first gives. */
uint8_t *guarded_read(struct guarded memory);
bool guarded_has(struct guarded memory, uint64_t seed);
bool guarded_equals(struct guarded memory, const void *expected);
bool guarded_is_all(struct guarded memory, uint8_t value);
