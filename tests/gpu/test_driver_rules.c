/* The test driver catches a breach of each of its rules. Calls of `cu` here play the library. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/lib/gpu/cuda_kernel.h"
#include "tests/gpu/cuda_support.h"
#include "tests/unit/suite.h"

#define SIZE ((size_t)1 << 16)
#define GRANULE ((size_t)2 << 20)
#define PIN (NV_MEMHOSTREGISTER_PORTABLE | NV_MEMHOSTREGISTER_DEVICEMAP)
#define AT(pointer) ((cuda_address)(uintptr_t)(pointer))
#define GIVES(call, error) ck_assert_int_eq(call, NV_ERROR_##error)
#define COUNTS(name, value) ck_assert_int_eq(test_driver.count(name), value)

static struct test_gpu *gpu;
static char *device;
static char *host; /* SIZE bytes that are pinned, and as many that are not */
static cuda_address alias;
static void *stream, *event, *module, *kernel;

static void start(void)
{
    gpu = test_gpu_open(0);
    ck_assert_ptr_nonnull(test_driver.count);
    device = test_gpu_allocate(gpu, TEST_MEMORY_DEVICE, 2 * SIZE);
    host = mmap(NULL, 2 * SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CUDA_MUST(cu.cuCtxPushCurrent_v2(gpu->context));
    CUDA_MUST(cu.cuMemHostRegister_v2(host, SIZE, PIN));
    CUDA_MUST(cu.cuMemHostGetDevicePointer_v2(&alias, host, 0));
    CUDA_MUST(cu.cuStreamCreateWithPriority(&stream, NV_STREAM_NON_BLOCKING, 0));
    CUDA_MUST(cu.cuEventCreate(&event, NV_EVENT_DISABLE_TIMING));
    CUDA_MUST(cu.cuModuleLoadData(&module, CUDA_KERNEL_TEXT));
    CUDA_MUST(cu.cuModuleGetFunction(&kernel, module, CUDA_KERNEL_NAME));
}

static void finish(void)
{
    cu.cuModuleUnload(module);
    cu.cuEventDestroy_v2(event);
    cu.cuStreamDestroy_v2(stream);
    cu.cuMemHostUnregister(host);
    CUDA_MUST(cu.cuCtxPopCurrent_v2(NULL));
    COUNTS("library_alive", 0);
    test_gpu_close(gpu);
    COUNTS("alive", 0);
}

static int copy(void *to, const void *from, size_t size)
{
    return cu.cuMemcpyAsync(AT(to), AT(from), size, stream);
}

static int device_byte(const char *at)
{
    char value;
    test_gpu_copy(gpu, &value, at, 1);
    return value;
}

/* The table is in the second half of the pin. */
static void launch(cuda_address to, cuda_address from, size_t size)
{
    cuda_address table = alias + SIZE / 2, count = 1;
    memcpy(host + SIZE / 2, (cuda_address[]){to, from, size}, 3 * sizeof to);
    CUDA_MUST(
        cu.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, (void *[]){&table, &count}, NULL));
}

static void launch_and_wait(cuda_address to, cuda_address from, size_t size)
{
    launch(to, from, size);
    CUDA_MUST(cu.cuStreamSynchronize(stream));
}

static uint64_t attribute_of(const void *pointer, int attribute)
{
    uint64_t value = 0;
    CUDA_MUST(cu.cuPointerGetAttributes(1, &attribute, (void *[]){&value}, AT(pointer)));
    return value;
}

static void on_a_thread(void *(*function)(void *))
{
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, function, NULL), 0);
    pthread_join(thread, NULL);
}

static void *push(void *unused)
{
    CUDA_MUST(cu.cuCtxPushCurrent_v2(gpu->context));
    return unused;
}

/* ---- Breaches that abort ---- */

static void free_under_a_copy(void)
{
    copy(device, host, 8);
    test_gpu_free(gpu, device);
}

static void unpin_under_a_copy(void)
{
    copy(device, host + 8, 8);
    cu.cuMemHostUnregister(host);
}

static void unmap_a_granule_under_a_copy(void)
{
    char *mapped = test_gpu_allocate(gpu, TEST_MEMORY_MAPPED, 2 * GRANULE);
    copy(mapped + GRANULE - 4, host, 8);
    cu.cuMemUnmap(AT(mapped) + GRANULE, GRANULE);
}

static void unmap_a_pin_under_a_copy(void)
{
    copy(device, host, 8);
    munmap(host, SIZE);
    cu.cuStreamSynchronize(stream);
}

static void unmap_before_unpinning(void)
{
    munmap(host, SIZE);
    cu.cuMemHostUnregister(host);
}

static void copy_over_a_pins_end(void)
{
    copy(device, host + 1, SIZE);
}

static void make_a_needless_context(void)
{
    void *context;
    cu.cuDevicePrimaryCtxRetain(&context, 1);
    cu.cuDevicePrimaryCtxRelease_v2(1);
}

static void release_what_was_not_retained(void)
{
    cu.cuDevicePrimaryCtxRelease_v2(0);
}

static void push_without_a_pop(void)
{
    on_a_thread(push);
}

static void pop_without_a_push(void)
{
    cu.cuCtxPopCurrent_v2(NULL);
    cu.cuCtxPopCurrent_v2(NULL);
}

static void use_a_destroyed_event(void)
{
    cu.cuEventDestroy_v2(event);
    cu.cuEventQuery(event);
}

static void give_the_kernel_a_host_address(void)
{
    launch_and_wait(AT(device), AT(host), 8);
}

static void give_the_kernel_unpinned_memory(void)
{
    launch_and_wait(AT(device), AT(host + SIZE), 8);
}

static void give_the_kernel_too_much(void)
{
    launch_and_wait(AT(device) + 2 * SIZE - 7, alias, 8);
}

static void give_the_kernel_another_device(void)
{
    launch_and_wait(AT(test_gpu_allocate(test_gpu_open(1), TEST_MEMORY_DEVICE, 8)), alias, 8);
}

static void free_under_a_kernel(void)
{
    launch(AT(device), alias, 8);
    test_gpu_free(gpu, device);
}

static void unload_a_queued_kernel(void)
{
    launch(AT(device), alias, 8);
    cu.cuModuleUnload(module);
}

static void end_a_context_in_use(void)
{
    test_gpu_close(gpu);
}

static void exit_with_things_left(void)
{
    cu.cuCtxPopCurrent_v2(NULL);
    exit(0);
}

static const struct breach {
    void (*commit)(void);
    const char *report;
} breaches[] = {
    {free_under_a_copy, "cuMemFree_v2: a queued copy uses"},
    {unpin_under_a_copy, "cuMemHostUnregister: a queued copy uses"},
    {unmap_a_granule_under_a_copy, "cuMemUnmap: a queued copy uses"},
    {unmap_a_pin_under_a_copy, "which are not mapped"},
    {unmap_before_unpinning, "unmapped while pinned"},
    {copy_over_a_pins_end, "over the end of a pin"},
    {make_a_needless_context, "on device 1, and had no memory"},
    {release_what_was_not_retained, "more often than it was retained"},
    {push_without_a_pop, "never popped"},
    {pop_without_a_push, "pushed no context"},
    {use_a_destroyed_event, "was destroyed"},
    {give_the_kernel_a_host_address, "by their host address"},
    {give_the_kernel_unpinned_memory, "neither on a device nor pinned"},
    {give_the_kernel_too_much, "run past"},
    {give_the_kernel_another_device, "another context"},
    {free_under_a_kernel, "a queued kernel uses"},
    {unload_a_queued_kernel, "still queued"},
    {end_a_context_in_use, "cuMemHostRegister_v2 made is left behind"},
    {exit_with_things_left, "exit: what cuMem"},
};

START_TEST(a_breach_aborts_with_one_line)
{
    int ends[2], status;
    ck_assert_int_eq(pipe(ends), 0);
    pid_t child = fork();
    if (!child) {
        dup2(ends[1], STDERR_FILENO);
        start();
        breaches[_i].commit();
        _exit(0);
    }
    close(ends[1]);
    waitpid(child, &status, 0);
    char line[1000] = "";
    ck_assert_int_gt(read(ends[0], line, sizeof line - 1), 0);
    ck_assert_msg(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT, "%d: %s", status, line);
    ck_assert_msg(strstr(line, "test driver: ") == line && strstr(line, breaches[_i].report), "%s",
                  line);
    ck_assert_str_eq(strchr(line, '\n'), "\n");
}
END_TEST

/* ---- Rule 1 ---- */

START_TEST(the_host_faults_on_a_device_address)
{
    start();
    signal(SIGSEGV, SIG_DFL); /* in place of a sanitizer's handler */
    *(volatile char *)device = 1;
}
END_TEST

START_TEST(a_freed_address_returns_with_a_new_id)
{
    start();
    uint64_t id = attribute_of(device, NV_POINTER_ATTRIBUTE_BUFFER_ID);
    test_gpu_free(gpu, device);
    ck_assert_uint_eq(attribute_of(device, NV_POINTER_ATTRIBUTE_MEMORY_TYPE), 0);
    GIVES(copy(device, host, 8), INVALID_VALUE);
    ck_assert_ptr_eq(test_gpu_allocate(gpu, TEST_MEMORY_DEVICE, 2 * SIZE), device);
    ck_assert_uint_gt(attribute_of(device, NV_POINTER_ATTRIBUTE_BUFFER_ID), id);
    finish();
}
END_TEST

START_TEST(mapped_memory_has_no_context_and_an_id_for_each_mapping)
{
    start();
    char *mapped = test_gpu_allocate(gpu, TEST_MEMORY_MAPPED, 2 * GRANULE);
    ck_assert_uint_eq(attribute_of(mapped, NV_POINTER_ATTRIBUTE_CONTEXT), 0);
    ck_assert_uint_ne(attribute_of(mapped, NV_POINTER_ATTRIBUTE_BUFFER_ID),
                      attribute_of(mapped + GRANULE, NV_POINTER_ATTRIBUTE_BUFFER_ID));
    cuda_address base;
    size_t size;
    CUDA_MUST(cu.cuMemGetAddressRange_v2(&base, &size, AT(mapped) + GRANULE + 5));
    ck_assert(base == AT(mapped) + GRANULE && size == GRANULE);
    ck_assert_uint_eq(attribute_of(mapped + GRANULE, NV_POINTER_ATTRIBUTE_RANGE_SIZE), 2 * GRANULE);
    finish();
}
END_TEST

/* ---- Rule 2 ---- */

START_TEST(work_runs_late_and_reads_its_source_then)
{
    start();
    test_driver.seed(_i);
    CUDA_MUST(copy(device, host, 1));
    launch(AT(device) + 1, alias, 1);
    CUDA_MUST(cu.cuEventRecord(event, stream));
    host[0] = 5;
    ck_assert_int_eq(device_byte(device), 0);
    for (int polls = 1; _i % 2 ? cu.cuEventQuery(event) : cu.cuStreamQuery(stream); polls++)
        ck_assert_int_lt(polls, 4);
    ck_assert(device_byte(device) == 5 && device_byte(device + 1) == 5);
    finish();
}
END_TEST

static int last_to_write(uint64_t seed, bool in_a_batch)
{
    cuda_address to[] = {AT(device), AT(device)}, from[] = {AT(host + 1), AT(host + 2)};
    struct cuda_copy_attributes order = {.source_order = NV_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    host[1] = 1;
    host[2] = 2;
    test_driver.seed(seed);
    if (in_a_batch) {
        CUDA_MUST(cu.cuMemcpyBatchAsync_v2(to, from, (size_t[]){1, 1}, 2, &order, &(size_t){0}, 1,
                                           stream));
    } else {
        CUDA_MUST(cu.cuMemcpyAsync(to[0], from[0], 1, stream));
        CUDA_MUST(cu.cuMemcpyAsync(to[1], from[1], 1, gpu->stream));
    }
    CUDA_MUST(cu.cuCtxSynchronize());
    return device_byte(device);
}

START_TEST(the_seed_orders_streams_and_batches)
{
    start();
    int seen = 0;
    for (int seed = 0; seed < 20; seed++) {
        int last = last_to_write(seed, _i);
        ck_assert_int_eq(last_to_write(seed, _i), last);
        seen |= last;
    }
    ck_assert_int_eq(seen, 3);
    finish();
}
END_TEST

static bool stalls(void *which)
{
    CUDA_MUST(cu.cuMemsetD8Async(AT(device), 1, 1, which));
    for (int polls = 0; polls < 10; polls++)
        if (cu.cuStreamQuery(which) == CUDA_OK)
            return false;
    return true;
}

START_TEST(a_hold_spreads_only_through_the_legacy_stream)
{
    start();
    void *per_thread = (void *)CUDA_LAST_DEFAULT_STREAM;
    struct test_hold *hold = test_gpu_hold(gpu, test_gpu_stream(gpu, true));
    ck_assert(!stalls(per_thread));
    ck_assert(stalls(NULL));
    ck_assert(stalls(per_thread));
    ck_assert(!stalls(stream));
    test_hold_release(hold);
    CUDA_MUST(cu.cuStreamSynchronize(per_thread));
    finish();
}
END_TEST

START_TEST(the_librarys_streams_can_be_held)
{
    start();
    test_driver.hold_library(1);
    ck_assert(!stalls(stream));
    ck_assert(stalls(stream));
    COUNTS("queued", 1);
    ck_assert_int_eq(device_byte(device), 1);
    test_driver.release_library();
    ck_assert(!stalls(stream));
    finish();
}
END_TEST

/* ---- Rule 3 ---- */

START_TEST(an_unpinned_copy_blocks_and_is_counted)
{
    start();
    host[SIZE] = 9;
    CUDA_MUST(copy(device, host + SIZE, 1));
    ck_assert_int_eq(device_byte(device), 9);
    COUNTS("copies", 1);
    COUNTS("unpinned_copies", 1);
    finish();
}
END_TEST

static void *unpin(void *unused)
{
    push(NULL);
    CUDA_MUST(cu.cuMemHostUnregister(host));
    CUDA_MUST(cu.cuCtxPopCurrent_v2(NULL));
    return unused;
}

START_TEST(unpinning_waits_for_unrelated_work)
{
    start();
    void *other = test_gpu_stream(gpu, false);
    struct test_hold *hold = test_gpu_hold(gpu, other);
    test_gpu_queue_write(gpu, device, "\7", 1, other);
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, unpin, NULL), 0);
    while (!test_driver.count("waiting_threads"))
        usleep(1000);
    test_hold_release(hold);
    pthread_join(thread, NULL);
    ck_assert_int_eq(device_byte(device), 7);
    COUNTS("pinned_bytes", 0);
    COUNTS("most_pinned_bytes", SIZE);
    finish();
}
END_TEST

/* ---- Rule 4 ---- */

static void *copy_without_a_context(void *unused)
{
    GIVES(copy(device, host, 1), INVALID_CONTEXT);
    GIVES(cu.cuMemHostUnregister(host), INVALID_CONTEXT);
    return unused;
}

START_TEST(a_missing_or_wrong_context_fails)
{
    start();
    on_a_thread(copy_without_a_context);
    struct test_gpu *other = _i ? test_gpu_open(1) : test_gpu_open_own_context(0);
    test_gpu_enter(other);
    GIVES(copy(device, host, 1), INVALID_HANDLE);
    GIVES(cu.cuMemcpyAsync(AT(device), AT(host), 1, other->stream), INVALID_CONTEXT);
    GIVES(cu.cuEventRecord(event, NULL), INVALID_HANDLE);
    test_gpu_leave();
    COUNTS("contexts_made_1", _i);
    test_gpu_close(other);
    finish();
}
END_TEST

/* ---- Rule 5 ---- */

START_TEST(pins_cannot_overlap_or_end_elsewhere)
{
    start();
    GIVES(cu.cuMemHostRegister_v2(host + SIZE - 1, 2, PIN), HOST_MEMORY_ALREADY_REGISTERED);
    GIVES(cu.cuMemHostUnregister(host + 1), HOST_MEMORY_NOT_REGISTERED);
    mprotect(host + SIZE, SIZE, PROT_READ);
    GIVES(cu.cuMemHostRegister_v2(host + SIZE, SIZE, PIN), INVALID_VALUE);
    finish();
}
END_TEST

START_TEST(planned_failures_happen_once_and_spare_clean_up)
{
    start();
    test_driver.fail_call("cuMemcpyAsync", 2, NV_ERROR_OUT_OF_MEMORY);
    CUDA_MUST(copy(device, host, 1));
    ck_assert_int_eq(device_byte(device), 0);
    GIVES(copy(device, host, 1), OUT_OF_MEMORY);
    CUDA_MUST(copy(device, host, 1));
    push(NULL);
    test_driver.fail_call(NULL, 1, 0);
    CUDA_MUST(cu.cuCtxPopCurrent_v2(NULL));
    GIVES(cu.cuStreamSynchronize(stream), UNKNOWN);
    CUDA_MUST(cu.cuStreamSynchronize(stream));

    test_driver.fail_rate(0.25);
    int failures = 0;
    for (int i = 0; i < 1000; i++)
        failures += cu.cuStreamQuery(stream) != CUDA_OK;
    ck_assert(failures > 200 && failures < 300);
    test_driver.fail_call("cuEventDestroy", 1, 0);
    test_driver.fail_rate(1);
    finish();
    COUNTS("injected_failures", 3 + failures);
}
END_TEST

START_TEST(a_fault_drops_work_and_lasts)
{
    start();
    test_gpu_hold(gpu, stream);
    CUDA_MUST(cu.cuMemsetD8Async(AT(host), 1, 1, stream));
    if (_i)
        test_driver.fault(0);
    else
        test_driver.fail_call(NULL, 1, NV_ERROR_ILLEGAL_ADDRESS);
    GIVES(cu.cuStreamSynchronize(stream), ILLEGAL_ADDRESS);
    GIVES(copy(device, host, 1), ILLEGAL_ADDRESS);
    finish();
    ck_assert_int_eq(host[0], 0);
}
END_TEST

static void call_the_driver(void *status)
{
    *(int *)status = cu.cuEventQuery(event);
}

START_TEST(calls_fail_after_a_fork_and_in_a_host_function)
{
    start();
    int status = 0;
    pid_t child = fork();
    if (!child)
        _exit(cu.cuEventQuery(event));
    waitpid(child, &status, 0);
    GIVES(WEXITSTATUS(status), NOT_INITIALIZED);
    CUDA_MUST(cu.cuLaunchHostFunc(stream, call_the_driver, &status));
    CUDA_MUST(cu.cuStreamSynchronize(stream));
    GIVES(status, NOT_PERMITTED);
    finish();
}
END_TEST

/* ---- Rules 6 and 7 ---- */

static int export(const char *base, size_t size, int *fd)
{
    return cu.cuMemGetHandleForAddressRange(fd, AT(base), size, NV_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
                                            0);
}

START_TEST(profiles_take_features_away)
{
    start();
    int value;
    test_driver.profile("no-batch, no-dma-buf,needs-flush,no-pin,no-kernel");
    GIVES(cu.cuMemcpyBatchAsync_v2(NULL, NULL, NULL, 0, NULL, NULL, 0, stream), NOT_SUPPORTED);
    GIVES(export(device, SIZE, &value), NOT_SUPPORTED);
    GIVES(cu.cuMemHostRegister_v2(host + SIZE, SIZE, PIN), OUT_OF_MEMORY);
    GIVES(cu.cuModuleLoadData(&module, CUDA_KERNEL_TEXT), JIT_COMPILER_NOT_FOUND);
    CUDA_MUST(
        cu.cuDeviceGetAttribute(&value, NV_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 0));
    ck_assert_int_lt(value, NV_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
    CUDA_MUST(cu.cuFlushGPUDirectRDMAWrites(0, NV_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
    COUNTS("flushes", 1);
    test_driver.reset();
    GIVES(cu.cuModuleLoadData(&module, ".entry another()"), INVALID_PTX);
    finish();
}
END_TEST

START_TEST(alignment_and_bounds_are_checked)
{
    start();
    int fd;
    cuda_address base;
    char *large = test_gpu_allocate(gpu, TEST_MEMORY_DEVICE, GRANULE);
    GIVES(export(device, SIZE, &fd), INVALID_VALUE);
    GIVES(export(large, SIZE + 1, &fd), INVALID_VALUE);
    GIVES(export(large, GRANULE + SIZE, &fd), INVALID_VALUE);
    GIVES(export(test_gpu_allocate(gpu, TEST_MEMORY_MANAGED, GRANULE), SIZE, &fd), INVALID_VALUE);
    GIVES(cu.cuMemAddressReserve(&base, SIZE, 0, 0, 0), INVALID_VALUE);
    GIVES(copy(device + 2 * SIZE - 1, host, 2), INVALID_VALUE);
    finish();
}
END_TEST

static void *query_during_a_capture(void *unused)
{
    int mode = NV_STREAM_CAPTURE_MODE_RELAXED;
    CUDA_MUST(cu.cuThreadExchangeStreamCaptureMode(&mode));
    CUDA_MUST(cu.cuEventQuery(event));
    CUDA_MUST(cu.cuThreadExchangeStreamCaptureMode(&mode));
    GIVES(cu.cuEventQuery(event), STREAM_CAPTURE_UNSUPPORTED);
    return unused;
}

START_TEST(a_capture_bars_threads_that_are_not_relaxed)
{
    start();
    int status;
    void *graph, *capturing = test_gpu_stream(gpu, true);
    CUDA_MUST(cu.cuStreamBeginCapture_v2(capturing, NV_STREAM_CAPTURE_MODE_GLOBAL));
    GIVES(cu.cuStreamIsCapturing(NULL, &status), STREAM_CAPTURE_IMPLICIT);
    CUDA_MUST(cu.cuStreamIsCapturing(capturing, &status));
    ck_assert_int_eq(status, NV_STREAM_CAPTURE_STATUS_ACTIVE);
    on_a_thread(query_during_a_capture);
    GIVES(cu.cuStreamEndCapture(capturing, &graph), STREAM_CAPTURE_INVALIDATED);
    finish();
}
END_TEST

static int file_byte(int fd, size_t offset)
{
    char value;
    ck_assert_int_eq(pread(fd, &value, 1, offset), 1);
    return value;
}

START_TEST(exports_that_overlap_share_the_devices_bytes)
{
    start();
    char *base = test_gpu_allocate(gpu, _i ? TEST_MEMORY_MAPPED : TEST_MEMORY_DEVICE, 3 * GRANULE);
    char *byte = base + GRANULE + 10;
    const size_t starts[] = {0, 0, 0, GRANULE, GRANULE};
    const size_t sizes[] = {3 * GRANULE, 3 * GRANULE, 2 * GRANULE, 2 * GRANULE, GRANULE};
    int fds[5];
    test_gpu_copy(gpu, byte, "\77", 1);
    for (int i = 0; i < 5; i++) {
        CUDA_MUST(export(base + starts[i], sizes[i], &fds[i]));
        ck_assert_int_eq(lseek(fds[i], 0, SEEK_END), sizes[i]);
        ck_assert_int_eq(file_byte(fds[i], byte - base - starts[i]), 077);
    }
    for (char writer = 0; writer < 5; writer++) {
        ck_assert_int_eq(pwrite(fds[+writer], &writer, 1, byte - base - starts[+writer]), 1);
        ck_assert_int_eq(device_byte(byte), writer);
        for (int i = 0; i < 5; i++)
            ck_assert_int_eq(file_byte(fds[i], byte - base - starts[i]), writer);
    }
    test_gpu_copy(gpu, byte, "\66", 1);
    finish();
    for (int i = 0; i < 5; i++)
        ck_assert_int_eq(file_byte(fds[i], byte - base - starts[i]), 066);
    COUNTS("exports", 5);
}
END_TEST

START_TEST(a_small_allocation_exports_with_its_whole_pages)
{
    start();
    int fd;
    size_t page = getpagesize(), lead = AT(device) % page;
    CUDA_MUST(export(device - lead, 2 * SIZE + page, &fd));
    test_gpu_copy(gpu, device + 2 * SIZE - 1, "\3", 1);
    ck_assert_int_eq(file_byte(fd, lead + 2 * SIZE - 1), 3);
    finish();
}
END_TEST

/* ---- All at once ---- */

/* Scatters a pin of its own over the device with the kernel, and copies it back. */
static void *round_trips(void *memory)
{
    enum {
        PIECES = 64,
        PIECE = 16,
        BYTES = PIECES * PIECE
    };
    struct {
        char out[BYTES], back[BYTES];
        cuda_address table[PIECES][3];
    } pin;
    void *own;
    push(NULL);
    CUDA_MUST(cu.cuStreamCreateWithPriority(&own, NV_STREAM_NON_BLOCKING, 0));
    for (int round = 1; round < 30; round++) {
        cuda_address base, count = PIECES;
        CUDA_MUST(cu.cuMemHostRegister_v2(&pin, sizeof pin, PIN));
        CUDA_MUST(cu.cuMemHostGetDevicePointer_v2(&base, &pin, 0));
        cuda_address table = base + 2 * BYTES;
        for (int i = 0; i < PIECES; i++) {
            memset(pin.out + i * PIECE, round + i, PIECE);
            memcpy(pin.table[i], (cuda_address[]){AT(memory) + i * PIECE, base + i * PIECE, PIECE},
                   sizeof pin.table[i]);
        }
        CUDA_MUST(
            cu.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, own, (void *[]){&table, &count}, NULL));
        CUDA_MUST(cu.cuMemcpyAsync(AT(pin.back), AT(memory), BYTES, own));
        CUDA_MUST(cu.cuStreamSynchronize(own));
        ck_assert_mem_eq(pin.back, pin.out, BYTES);
        CUDA_MUST(cu.cuMemHostUnregister(&pin));
    }
    CUDA_MUST(cu.cuStreamDestroy_v2(own));
    CUDA_MUST(cu.cuCtxPopCurrent_v2(NULL));
    return NULL;
}

START_TEST(threads_share_a_context)
{
    start();
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, round_trips, device + i * SIZE / 2), 0);
    for (int i = 0; i < 20; i++)
        test_hold_release(test_gpu_hold(gpu, NULL));
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    COUNTS("kernels", 4 * 29);
    finish();
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_breach_aborts_with_one_line, 0,
                        sizeof breaches / sizeof *breaches);
    tcase_add_test_raise_signal(tests, the_host_faults_on_a_device_address, SIGSEGV);
    tcase_add_test(tests, a_freed_address_returns_with_a_new_id);
    tcase_add_test(tests, mapped_memory_has_no_context_and_an_id_for_each_mapping);
    tcase_add_loop_test(tests, work_runs_late_and_reads_its_source_then, 0, 8);
    tcase_add_loop_test(tests, the_seed_orders_streams_and_batches, 0, 2);
    tcase_add_test(tests, a_hold_spreads_only_through_the_legacy_stream);
    tcase_add_test(tests, the_librarys_streams_can_be_held);
    tcase_add_test(tests, an_unpinned_copy_blocks_and_is_counted);
    tcase_add_test(tests, unpinning_waits_for_unrelated_work);
    tcase_add_loop_test(tests, a_missing_or_wrong_context_fails, 0, 2);
    tcase_add_test(tests, pins_cannot_overlap_or_end_elsewhere);
    tcase_add_test(tests, planned_failures_happen_once_and_spare_clean_up);
    tcase_add_loop_test(tests, a_fault_drops_work_and_lasts, 0, 2);
    tcase_add_test(tests, calls_fail_after_a_fork_and_in_a_host_function);
    tcase_add_test(tests, profiles_take_features_away);
    tcase_add_test(tests, alignment_and_bounds_are_checked);
    tcase_add_test(tests, a_capture_bars_threads_that_are_not_relaxed);
    tcase_add_loop_test(tests, exports_that_overlap_share_the_devices_bytes, 0, 2);
    tcase_add_test(tests, a_small_allocation_exports_with_its_whole_pages);
    tcase_add_test(tests, threads_share_a_context);
}
