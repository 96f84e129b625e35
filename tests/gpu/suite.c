/* Each test is a case of its own, so that CK_RUN_CASE=NAME picks it. */
#include "tests/gpu/suite.h"

#include <errno.h>
#include <sys/wait.h>

#define TIMEOUT_SECONDS 120
#define OWN_CONTEXT 2

static Suite *suite;
static int gpu_count;
static bool has_controls;
static struct test_gpu *gpus[OWN_CONTEXT + 1];

struct test_gpu *gpu_numbered(int ordinal)
{
    return gpus[ordinal] = gpus[ordinal] ?: test_gpu_open(ordinal);
}

struct test_gpu *own_context(void)
{
    return gpus[OWN_CONTEXT] = gpus[OWN_CONTEXT] ?: test_gpu_open_own_context(0);
}

struct test_gpu *other_gpu(void)
{
    return gpu_count > 1 ? gpu_numbered(1) : own_context();
}

struct guarded blank_on_gpu(size_t size)
{
    return guarded_new(gpu_numbered(0), TEST_MEMORY_DEVICE, size);
}

struct guarded pattern_on_gpu(size_t size, uint64_t seed)
{
    return guarded_fill(blank_on_gpu(size), seed);
}

struct held_stream hold_new_stream(void)
{
    void *stream = test_gpu_stream(gpu_numbered(0), false);
    return (struct held_stream){stream, test_gpu_hold(gpu_numbered(0), stream)};
}

tensord_status try_flow(enum flow flow, struct guarded from, struct guarded to, void *stream,
                        tensord_op **op)
{
#define FOR_ALL .flags = TENSORD_GPU | TENSORD_ASYNC, .name = "x", .stream = stream
#define INTO_PART .parts = &PART_IN(NULL, to), .part_count = 1
    if (flow == FLOW_RECEIVE)
        return RECEIVE(op, INTO_GPU(to, TENSORD_ASYNC), .stream = stream);
    if (flow == FLOW_GATHER)
        return tensord_gather(
            reader, TENSORD_OPTIONS(gather, FOR_ALL, INTO_PART, .hosts = peers, .host_count = 1),
            op, &failure);
    if (flow == FLOW_BROADCAST)
        return tensord_receive_broadcast(reader,
                                         TENSORD_OPTIONS(broadcast, FOR_ALL, INTO_PART,
                                                         .peer = peers[0], .hosts = peers + 1,
                                                         .host_count = 1),
                                         op, &failure);
    return tensord_copy(reader,
                        TENSORD_OPTIONS(copy, FOR_ALL, .to = RANGE_OF(to), .to_count = 1,
                                        .from = RANGE_OF(from), .from_count = 1),
                        op, &failure);
}

tensord_op *start_flow(enum flow flow, struct guarded from, struct guarded to, void *stream)
{
    tensord_op *op;
    assert_ok(try_flow(flow, from, to, stream, &op));
    return op;
}

void assert_still_published(size_t size, uint64_t seed)
{
    tensord_op *op;
    assert_ok(
        tensord_receive(hosts[0].client, TENSORD_OPTIONS(receive, .name = "x"), &op, &failure));
    assert_pattern(op, size, seed);
}

uint64_t bytes_arrived(void)
{
    return host_counter(&hosts[1], "tcp_received_bytes");
}

int64_t count_staged(struct host *host, const char *reason)
{
    json_t *status = host_status(host);
    int64_t count = -1;
    size_t position;
    json_t *row;
    json_array_foreach (json_object_get(json_object_get(status, "gpu"), "staged"), position, row)
        if (strcmp(json_string_value(json_object_get(row, "reason")), reason) == 0)
            count = json_integer_value(json_object_get(row, "transfers"));
    json_decref(status);
    ck_assert_msg(count >= 0, "there is no reason %s", reason);
    return count;
}

static void close_clients(void)
{
    tensord_close(writer);
    tensord_close(reader);
    writer = reader = NULL;
    if (has_controls) {
        ck_assert_int_eq(test_driver.count("queued"), 0);
        ck_assert_int_eq(test_driver.count("library_alive"), 0);
        ck_assert_int_eq(test_driver.count("pushed"), 0);
    }
}

void connect_again(void)
{
    close_clients();
    writer = daemon_connect(&hosts[0].daemon);
    reader = daemon_connect(&hosts[1].daemon);
}

void start_again_with(const char *setting)
{
    end_hosts();
    host_start_with(&hosts[0], setting);
    host_start_with(&hosts[1], setting);
    connect_again();
}

static void set_up(void)
{
    ck_assert_int_eq(test_gpu_count(), gpu_count);
    /* No daemon runs there, but the hosts keep their key in it. */
    ck_assert_ptr_nonnull(mkdtemp(strcpy(home.folder, "/tmp/tensord-test-XXXXXX")));
    start_again_with(NULL);
}

static void tear_down(void)
{
    end_hosts();
    close_clients();
    tensord_error_free(failure);
    daemon_remove(&home);
    for (size_t i = 0; i < ARRAY_SIZE(gpus); i++)
        if (gpus[i])
            test_gpu_close(gpus[i]);
}

void add_gpu_test(const TTest *test, enum need need, int rounds)
{
    if (need == TEST_DRIVER ? !has_controls : need == TWO_GPUS && gpu_count < 2) {
        printf("left out: %s, which needs %s\n", test->name,
               need == TWO_GPUS ? "two GPUs" : "the test driver");
        return;
    }
    TCase *tests = tcase_create(test->name);
    tcase_set_timeout(tests, TIMEOUT_SECONDS);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, test, 0, rounds);
    suite_add_tcase(suite, tests);
}

/* In a child, since no child of a process that has started CUDA can use it. */
static void look_at_driver(void)
{
    int status = 0;
    pid_t child = fork();
    if (child == 0) {
        int count = test_gpu_count();
        _exit(2 * count + (test_driver.count != NULL));
    }
    if (child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status)) {
        gpu_count = WEXITSTATUS(status) / 2;
        has_controls = WEXITSTATUS(status) % 2;
    }
}

int main(void)
{
    look_at_driver();
    if (!gpu_count) {
        fprintf(stderr, "%s: libcuda.so.1 is missing, or has no GPU\n",
                program_invocation_short_name);
        return EXIT_FAILURE;
    }
    suite = suite_create(program_invocation_short_name);
    add_gpu_tests();
    fflush(stdout);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    bool has_passed = srunner_ntests_run(runner) > 0 && srunner_ntests_failed(runner) == 0;
    srunner_free(runner);
    return has_passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
