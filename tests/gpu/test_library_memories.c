/* Which memory and which contexts the library takes, and what it refuses. */
#include "tests/gpu/suite.h"

#include <sys/wait.h>

static void move(struct guarded from, struct guarded to, uint64_t flags)
{
    static uint64_t seed;
    tensord_op *publish;
    tensord_op *receive;
    guarded_fill(from, ++seed);
    assert_ok(PUBLISH(&publish, FROM_GPU(from, flags)));
    assert_ok(RECEIVE(&receive, INTO_GPU(to, 0)));
    const struct tensord_result *result = tensord_op_result(receive);
    ck_assert(result->received == from.size && result->tensor->dims[0] == from.size);
    ck_assert(result->tensor->data == to.data);
    ck_assert_pstr_eq(result->warning, NULL);
    ck_assert_pstr_eq(tensord_op_result(publish)->warning, NULL);
    assert_arrives(receive, to, seed);
    if (flags & TENSORD_LEND)
        ck_assert_int_eq(wait_for_release(publish), TENSORD_RELEASE_READ);
    tensord_op_free(publish);
    wait_until_empty(writer);
}

/* One plain copy, the kernel, one request at its largest, and slices. */
START_TEST(every_kind_of_memory_moves_in_every_context)
{
    const size_t sizes[] = {1, 100 * KIB + 3, 2 * MIB, 2 * MIB + 1};
    struct test_gpu *gpu = _i % 2 ? own_context() : gpu_numbered(0);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct guarded from = guarded_new(gpu, _i / 2, sizes[i]);
        struct guarded to = guarded_new(gpu, _i / 2, sizes[i]);
        move(from, to, 0);
        move(from, to, TENSORD_LEND);
    }
}

START_TEST(a_transfer_leaves_the_thread_s_context_as_it_was)
{
    struct guarded here = blank_on_gpu(SLICED);
    struct guarded there = guarded_new(other_gpu(), TEST_MEMORY_DEVICE, SLICED);
    void *const contexts[] = {other_gpu()->context, NULL};
    for (size_t i = 0; i < ARRAY_SIZE(contexts); i++) {
        void *current;
        CUDA_MUST(cu.cuCtxSetCurrent(contexts[i]));
        move(here, there, 0);
        move(there, here, TENSORD_LEND);
        CUDA_MUST(cu.cuCtxGetCurrent(&current));
        ck_assert_ptr_eq(current, contexts[i]);
    }
}

START_TEST(no_context_is_made_on_another_gpu)
{
    for (enum test_memory kind = TEST_MEMORY_DEVICE; kind <= TEST_MEMORY_MAPPED; kind++) {
        struct guarded from = guarded_new(gpu_numbered(1), kind, 100 * KIB);
        struct guarded to = guarded_new(gpu_numbered(1), kind, 100 * KIB);
        move(from, to, 0);
        move(from, to, TENSORD_LEND);
    }
    int device;
    int is_active;
    CUDA_MUST(cu.cuDeviceGet(&device, 0));
    CUDA_MUST(cu.cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &is_active));
    ck_assert(!is_active);
    ck_assert(!test_driver.count || test_driver.count("contexts_made_0") == 0);
}

START_TEST(one_call_mixes_gpus_and_the_host)
{
    const size_t size = MIB + 8;
    uint8_t *expected = fill_pattern(malloc(5 * size), 5 * size, 1);
    uint8_t *ordinary = malloc(size);
    uint8_t *pinned = test_gpu_allocate(gpu_numbered(0), TEST_MEMORY_PINNED, size);
    tensord_block *block = pattern_block(reader, size, 2);
    struct guarded here = blank_on_gpu(size);
    struct guarded there = guarded_new(other_gpu(), TEST_MEMORY_DEVICE, size);
    const struct tensord_range ranges[] = {
        *RANGE_OF(here),          {ordinary, .length = size},
        *RANGE_OF(there),         {tensord_block_data(block), .length = size},
        {pinned, .length = size},
    };
    publish_pattern("x", 0, 5 * size, 1);
    assert_ok(RECEIVE(NULL, .flags = TENSORD_GPU, .peer = peers[0], .name = "x", .ranges = ranges,
                      .range_count = 5));
    ck_assert(guarded_equals(here, expected) && guarded_equals(there, expected + 2 * size));
    ck_assert(memcmp(ordinary, expected + size, size) == 0);

    tensord_op *back;
    assert_ok(
        tensord_publish(reader,
                        TENSORD_OPTIONS(publish, .flags = TENSORD_GPU, .name = "y",
                                        BYTES(NULL, 5 * size), .ranges = ranges, .range_count = 5),
                        NULL, &failure));
    assert_ok(RECEIVE(&back, .name = "y"));
    assert_pattern(back, 5 * size, 1);
    tensord_block_free(block);
    free(ordinary);
    free(expected);
}

START_TEST(a_larger_destination_keeps_its_end)
{
    const size_t sizes[] = {0, 1000, 3 * MIB};
    struct guarded to = blank_on_gpu(_i ? SLICED : 2000);
    uint8_t *expected = malloc(to.size);
    for (size_t i = 0; i < ARRAY_SIZE(sizes) && sizes[i] < to.size; i++) {
        tensord_op *op;
        publish_pattern("x", (int64_t)i, sizes[i], 1);
        assert_ok(RECEIVE(&op, INTO_GPU(to, 0), .step = (int64_t)i));
        ck_assert_uint_eq(tensord_op_result(op)->received, sizes[i]);
        tensord_op_free(op);
        fill_pattern(memset(expected, GUARDED_BLANK, to.size), sizes[i], 1);
        ck_assert(guarded_equals(to, expected));
    }
    tensord_op *dead;
    assert_ok(PUBLISH(NULL, .flags = TENSORD_DEAD, .name = "x", .step = 9));
    assert_ok(RECEIVE(&dead, INTO_GPU(to, 0), .step = 9));
    ck_assert(tensord_op_result(dead)->dead && guarded_equals(to, expected));
    tensord_op_free(dead);
    wait_until_empty(writer);
    free(expected);
}

START_TEST(a_tensor_that_does_not_fit_stays_published)
{
    size_t size = _i ? SLICED : 1000;
    struct guarded small = blank_on_gpu(size - 1);
    struct guarded right = blank_on_gpu(size);
    publish_pattern("x", 0, size, 1);
    assert_fails(RECEIVE(NULL, INTO_GPU(small, 0)), INVALID_ARGUMENT, "size mismatch");
    assert_fails(
        RECEIVE(NULL, INTO_GPU(right, 0), .dtype = TENSORD_FLOAT32, TENSORD_SHAPE(size / 4)),
        INVALID_ARGUMENT, "mismatch");
    ck_assert(guarded_is_all(small, GUARDED_BLANK) && guarded_is_all(right, GUARDED_BLANK));
    assert_fails(RECEIVE(NULL, INTO_GPU(right, 0), .selection_count = 1,
                         .selection = &(struct tensord_range){.offset = 1, .length = size}),
                 OUT_OF_RANGE, "");
    assert_still_published(size, 1);
}

START_TEST(what_cannot_work_is_refused)
{
    struct guarded memory = blank_on_gpu(4 * MIB);
    struct guarded too_long = {memory.gpu, memory.data, 64 * GIB};
    void *stream = memory.gpu->stream;
    tensord_fence *fence = NULL;
    uint8_t byte = 0;
    assert_fails(PUBLISH(NULL, FROM_GPU(too_long, TENSORD_LEND)), OUT_OF_RANGE, "past the end");
    assert_fails(RECEIVE(NULL, INTO_GPU(too_long, 0)), OUT_OF_RANGE, "past the end");
    assert_fails(PUBLISH(NULL, FROM_GPU(memory, TENSORD_HAND_OVER)), INVALID_ARGUMENT,
                 "cannot be handed over");
    assert_fails(RECEIVE(NULL, INTO_GPU(memory, TENSORD_MAY_ALLOCATE)), INVALID_ARGUMENT,
                 "no new block");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(&byte, 1), .stream = stream), INVALID_ARGUMENT,
                 "TENSORD_GPU");
    assert_fails(RECEIVE(NULL, .name = "x", .stream = stream), INVALID_ARGUMENT, "TENSORD_GPU");
    const struct tensord_range twice = {memory.data, .length = 8, .count = 2, .stride = 4};
    assert_fails(
        RECEIVE(NULL, .flags = TENSORD_GPU, .name = "x", .ranges = &twice, .range_count = 1),
        INVALID_ARGUMENT, "overlap");

    assert_fails(tensord_fence_add(writer, &fence, &byte, stream, &failure), INVALID_ARGUMENT,
                 "not in the memory");
    ck_assert_ptr_null(fence);
    assert_ok(tensord_fence_add(writer, &fence, memory.data, stream, &failure));
    assert_fails(RECEIVE(NULL, INTO_GPU(memory, 0), .fence = fence), INVALID_ARGUMENT,
                 "another client's");
    assert_ok(PUBLISH(NULL, FROM_GPU(memory, 0), .fence = fence));
    assert_fails(tensord_fence_add(writer, &fence, memory.data, stream, &failure),
                 FAILED_PRECONDITION, "used already");
    tensord_fence_free(fence);
}

START_TEST(a_forked_child_fails_cleanly_and_spoils_nothing)
{
    struct guarded from = pattern_on_gpu(100 * KIB, 1);
    struct guarded to = blank_on_gpu(from.size);
    tensord_fence *fence = NULL;
    tensord_op *waiting;
    int status;
    move(from, to, 0);
    assert_ok(tensord_fence_add(reader, &fence, to.data, NULL, &failure));
    assert_ok(RECEIVE(&waiting, INTO_GPU(to, TENSORD_ASYNC), .fence = fence, .step = 1));
    pid_t child = fork();
    if (child == 0) {
        assert_fails(PUBLISH(NULL, FROM_GPU(from, 0)), FAILED_PRECONDITION, "fork");
        tensord_fence_free(fence);
        tensord_op_free(waiting);
        tensord_close(reader);
        writer = daemon_connect(&hosts[0].daemon);
        assert_fails(PUBLISH(NULL, FROM_GPU(from, 0)), FAILED_PRECONDITION, "fork");
        publish_pattern("x", 1, to.size, 7);
        _exit(EXIT_SUCCESS);
    }
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    assert_arrives(waiting, to, 7);
    tensord_fence_free(fence);
    move(from, to, 0);
}

void add_gpu_tests(void)
{
    add_gpu_test(every_kind_of_memory_moves_in_every_context, ANY_DRIVER, 6);
    add_gpu_test(a_transfer_leaves_the_thread_s_context_as_it_was, ANY_DRIVER, 1);
    add_gpu_test(no_context_is_made_on_another_gpu, TWO_GPUS, 1);
    add_gpu_test(one_call_mixes_gpus_and_the_host, ANY_DRIVER, 1);
    add_gpu_test(a_larger_destination_keeps_its_end, ANY_DRIVER, 2);
    add_gpu_test(a_tensor_that_does_not_fit_stays_published, ANY_DRIVER, 2);
    add_gpu_test(what_cannot_work_is_refused, ANY_DRIVER, 1);
    add_gpu_test(a_forked_child_fails_cleanly_and_spoils_nothing, ANY_DRIVER, 1);
}
