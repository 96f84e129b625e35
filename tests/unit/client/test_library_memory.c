/* Apart from the idle pool, the memory that a client holds stays within twice what it uses. */
#include "tests/unit/client/streaming.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static void restart_with(const char *setting)
{
    daemon_end(&home, SIGKILL);
    daemon_start(&home, setting);
    synchronise(writer);
    synchronise(reader);
}

static uint64_t held_by(tensord_client *client)
{
    tensord_trim(client);
    return memory_of(client).region_bytes;
}

START_TEST(results_of_varying_sizes_hold_no_more_than_twice_theirs)
{
    tensord_op *kept[40];
    uint64_t random = _i + 1;
    uint64_t in_use = 0;
    for (size_t step = 0; step < ARRAY_SIZE(kept); step++) {
        size_t size = step % 2 ? 1 + next_random(&random) % (1U << (8 + step % 16)) : 8 * MIB;
        publish_pattern("x", (int64_t)step, size, step);
        assert_ok(RECEIVE(&kept[step], .name = "x", .step = (int64_t)step));
        if (step % 2)
            in_use += size;
        else
            tensord_op_free(kept[step]);
    }
    ck_assert_uint_eq(memory_of(reader).used_bytes, in_use);
    ck_assert_uint_le(held_by(reader), 2 * in_use + 2 * MIB);
    for (size_t step = 1; step < ARRAY_SIZE(kept); step += 2)
        assert_pattern(kept[step], tensord_op_result(kept[step])->received, step);
}

START_TEST(receives_that_are_posted_early_reserve_little)
{
    tensord_op *ops[32];
    struct running_daemon away = {0};
    struct tensord_daemon_info source;
    daemon_start(&away, NULL);
    tensord_close(reader);
    reader = daemon_connect(&away);
    tensord_daemon_info(writer, &source);
    publish_pattern("x", 0, 12 * MIB, 1);
    assert_ok(RECEIVE(NULL, .peer = source.address, .name = "x"));
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        assert_ok(RECEIVE(&ops[i], .peer = source.address, .name = "x", .step = (int64_t)i + 1,
                          .flags = TENSORD_ASYNC));
    synchronise(reader);
    ck_assert_uint_le(held_by(reader), 32 * MIB);
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
        publish_pattern("x", (int64_t)i + 1, 100, i);
        assert_ok(outcome(ops[i]));
    }
    ck_assert_uint_le(held_by(reader), MIB);
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        assert_pattern(ops[i], 100, i);
    daemon_remove(&away);
}

START_TEST(idle_memory_goes_to_whoever_needs_it)
{
    restart_with("limits.memory=32M");
    tensord_client *sleeper = connect_with_thread(&home);
    tensord_block_free(pattern_block(sleeper, 20 * MIB, 0));
    tensord_block *block;
    /* A busy machine may keep the sleeper's thread waiting for longer than one call tries. */
    for (int tries = 0; tensord_alloc(writer, 20 * MIB, &block, NULL); tries++)
        ck_assert_int_lt(tries, 50);
    ck_assert_uint_eq(memory_of(sleeper).region_bytes, 0);
    tensord_block_free(block);
    tensord_close(sleeper);
}

static long peak_kib(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

START_TEST(a_limit_refuses_before_the_memory_is_taken)
{
    const size_t size = GIB;
    restart_with("limits.memory=32M");
    void *zeros = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int fd = memfd_create("test", MFD_ALLOW_SEALING);
    ck_assert(ftruncate(fd, (off_t)size) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    long before = peak_kib();
    tensord_block *block;
    assert_fails(tensord_alloc(writer, size, &block, &failure), RESOURCE_EXHAUSTED,
                 "limits.memory");
    assert_fails(tensord_attach(writer, fd, NULL, &block, &failure), RESOURCE_EXHAUSTED,
                 "limits.memory");
    assert_fails(PUBLISH(NULL, .name = "x", BYTES(zeros, size)), RESOURCE_EXHAUSTED,
                 "limits.memory");
    assert_fails(RECEIVE(NULL, .name = "x", BYTES(zeros, size)), RESOURCE_EXHAUSTED,
                 "limits.memory");
    ck_assert_int_lt(peak_kib() - before, size / KIB / 8);
    ck_assert_uint_eq(memory_of(writer).regions + memory_of(reader).regions, 0);
    munmap(zeros, size);
    close(fd);
}

static uint64_t regions_for_lockstep(void *data, size_t size)
{
    tensord_close(writer);
    writer = daemon_connect(&home);
    for (int step = 0; step < 3; step++) {
        assert_ok(PUBLISH(NULL, .name = "x", .step = step, BYTES(data, size)));
        assert_ok(RECEIVE(NULL, .name = "x", .step = step));
    }
    return memory_of(writer).regions_made;
}

/* A snapshot waits only briefly for the last one's release, so a busy machine gets more tries. */
START_TEST(a_lockstep_of_publishing_and_receiving_reuses_one_region)
{
    const size_t size = 64 * MIB;
    void *data = calloc(1, size);
    for (int tries = 0; regions_for_lockstep(data, size) != 1; tries++)
        ck_assert_int_lt(tries, 30);
    ck_assert_uint_eq(memory_of(reader).regions_made, 1);
    free(data);
}

/* Forks a child that checks the pattern once *release is closed. */
static pid_t fork_watcher(const void *data, size_t size, int *release)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    pid_t child = fork();
    if (child == 0) {
        close(ends[1]);
        _exit(read(ends[0], ends, 1) != 0 || !has_pattern(data, size, 1));
    }
    close(ends[0]);
    *release = ends[1];
    return child;
}

/* _i: the result is small, large, or mapped. */
START_TEST(what_a_forked_child_can_see_is_not_reused)
{
    size_t size = _i ? 2 * MIB : 100;
    tensord_mode mode = _i == 2 ? TENSORD_MAP : TENSORD_READ;
    tensord_op *op;
    int release;
    int status;
    publish_pattern("x", 0, size, 1);
    assert_ok(RECEIVE(&op, .name = "x", .mode = mode));
    synchronise(reader);
    synchronise(writer);
    pid_t child = fork_watcher(tensord_op_result(op)->tensor->data, size, &release);
    tensord_op_free(op);
    for (int step = 1; step < 4; step++) {
        publish_pattern("x", step, size, 2);
        assert_ok(RECEIVE(&op, .name = "x", .step = step));
        assert_pattern(op, size, 2);
    }
    ck_assert(mode != TENSORD_MAP || count_keys(reader));
    close(release);
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    wait_until_empty(reader);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_loop_test(tests, results_of_varying_sizes_hold_no_more_than_twice_theirs, 0, 2);
    tcase_add_test(tests, receives_that_are_posted_early_reserve_little);
    tcase_add_test(tests, idle_memory_goes_to_whoever_needs_it);
    tcase_add_test(tests, a_limit_refuses_before_the_memory_is_taken);
    tcase_add_test(tests, a_lockstep_of_publishing_and_receiving_reuses_one_region);
    tcase_add_loop_test(tests, what_a_forked_child_can_see_is_not_reused, 0, 3);
}
