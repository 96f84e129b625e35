/* GPUs for C tests, on the real driver or the test driver, whichever dlopen finds. A helper that
 * fails aborts. Helpers leave the thread's context as it was, and the test driver neither counts
 * nor fails their calls. Any thread may call them, but one at a time for each GPU. */
#pragma once

#include <stdbool.h>

#include "tests/gpu/cuda_test_calls.h"

#define CUDA_CALL_FIELD(name, ...) int (*name)(__VA_ARGS__);
#define CUDA_CONTROL_FIELD(type, name, ...) type (*name)(__VA_ARGS__);

/* Filled by test_gpu_count. What a driver lacks is NULL, so `test_driver.count` tells them apart.
 */
extern struct test_cuda {
    CUDA_EVERY_CALL(CUDA_CALL_FIELD)
} cu;
extern struct test_driver {
    TEST_DRIVER_CONTROLS(CUDA_CONTROL_FIELD)
} test_driver;

#define CUDA_MUST(call) test_cuda_must(call, #call, __FILE__, __LINE__)
void test_cuda_must(int status, const char *call, const char *file, int line);

/* Loads and starts the driver, the first time. 0 if there is none. */
int test_gpu_count(void);

struct test_gpu {
    int device;
    void *context;
    bool own_context;
    void *stream; /* for test_gpu_copy */
    struct test_gpu_possession *possessions;
};

/* With the device's primary context, or a new one. */
struct test_gpu *test_gpu_open(int ordinal);
struct test_gpu *test_gpu_open_own_context(int ordinal);

/* Releases its holds, waits for its work, and frees all that was made from it. */
void test_gpu_close(struct test_gpu *gpu);

/* Around a test's own calls of `cu`. */
void test_gpu_enter(struct test_gpu *gpu);
void test_gpu_leave(void);

enum test_memory {
    TEST_MEMORY_DEVICE,
    TEST_MEMORY_MANAGED,
    TEST_MEMORY_MAPPED, /* a mapping for each granule, as PyTorch's expandable segments have */
    TEST_MEMORY_PINNED,
};

void *test_gpu_allocate(struct test_gpu *gpu, enum test_memory kind, size_t size);
void test_gpu_free(struct test_gpu *gpu, void *memory); /* may wait for every stream */

/* A blocking stream is tied to the legacy default stream. */
void *test_gpu_stream(struct test_gpu *gpu, bool blocking);
void test_gpu_synchronize(struct test_gpu *gpu, void *stream);

/* Later work in `stream` waits until the hold is released. */
struct test_hold *test_gpu_hold(struct test_gpu *gpu, void *stream);
void test_hold_release(struct test_hold *hold);

/* These return at once, and happen after the work that `stream` has. `from` is copied first. */
void test_gpu_queue_write(struct test_gpu *gpu, void *to, const void *from, size_t size,
                          void *stream);
void test_gpu_queue_fill(struct test_gpu *gpu, void *to, int value, size_t size, void *stream);

/* Copies either way now, waiting for no other stream. */
void test_gpu_copy(struct test_gpu *gpu, void *to, const void *from, size_t size);
