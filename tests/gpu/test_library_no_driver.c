/* In a process that has not started CUDA, whether or not the host has a driver. */
#include "tests/unit/client/running_daemon.h"

#include <dlfcn.h>

START_TEST(host_transfers_never_load_the_driver)
{
    tensord_op *op;
    publish_pattern("x", 0, MIB, 1);
    assert_ok(RECEIVE(&op, .flags = TENSORD_GPU, .name = "x"));
    assert_pattern(op, MIB, 1);
    ck_assert_ptr_null(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
}

START_TEST(gpu_transfers_say_what_is_missing_and_lose_nothing)
{
    const char *why =
        dlopen("libcuda.so.1", RTLD_NOW) ? "has not been started" : "cannot load CUDA's driver";
    uint8_t bytes[16] = {0};
    tensord_fence *fence = NULL;
    tensord_op *op;
    publish_pattern("x", 0, 8, 1);
    assert_fails(PUBLISH(NULL, .flags = TENSORD_GPU, .name = "y", BYTES(bytes, 8)),
                 FAILED_PRECONDITION, why);
    assert_fails(RECEIVE(NULL, .flags = TENSORD_GPU, .name = "x", BYTES(bytes, 8)),
                 FAILED_PRECONDITION, why);
    assert_fails(tensord_fence_add(reader, &fence, bytes, NULL, &failure), FAILED_PRECONDITION,
                 why);
    assert_fails(
        tensord_copy(reader,
                     TENSORD_OPTIONS(copy, .to = &(struct tensord_range){bytes, .length = 8},
                                     .from = &(struct tensord_range){bytes + 8, .length = 8},
                                     .to_count = 1, .from_count = 1),
                     NULL, &failure),
        FAILED_PRECONDITION, why);
    assert_ok(RECEIVE(&op, .name = "x"));
    assert_pattern(op, 8, 1);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_test(tests, host_transfers_never_load_the_driver);
    tcase_add_test(tests, gpu_transfers_say_what_is_missing_and_lose_nothing);
}
