/* Waiting, threads, memory, forks, closing, and the daemon's death. */
#include "tests/unit/client/running_daemon.h"

#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

/* Enough to fill the socket in both directions before anything is collected. */
START_TEST(batches_complete_once_each_through_the_descriptor)
{
    enum {
        COUNT = 6000
    };
    static uint64_t received[COUNT];
    for (uint64_t i = 0; i < COUNT; i++)
        assert_ok(RECEIVE(NULL, .name = "x", .step = i, .tag = i, .data = &received[i], .bytes = 8,
                          .flags = TENSORD_NOTIFY | TENSORD_MORE));
    tensord_flush(reader);
    for (uint64_t i = 0; i < COUNT; i++)
        assert_ok(PUBLISH(NULL, .name = "x", .step = i, BYTES(&i, 8), .flags = TENSORD_MORE));
    synchronise(writer);

    static bool seen[COUNT];
    for (size_t total = 0; total < COUNT;) {
        struct tensord_event events[100];
        ck_assert(is_readable(tensord_fd(reader), 60000));
        size_t count = tensord_poll(reader, events, ARRAY_SIZE(events), 0);
        for (size_t i = 0; i < count; i++, total++) {
            uint64_t tag = events[i].tag;
            if (events[i].status || events[i].op || seen[tag] || received[tag] != tag)
                ck_abort_msg("the event with tag %d is wrong", (int)tag);
            seen[tag] = true;
        }
    }
    ck_assert(!is_readable(tensord_fd(reader), 0));
}

START_TEST(a_lend_has_two_events_and_a_freed_operation_none)
{
    tensord_block *block = pattern_block(writer, 8, 0);
    tensord_op *ops[2];
    for (int i = 0; i < 2; i++)
        assert_ok(PUBLISH(&ops[i], .name = "x", .step = i, .tag = 40 + i,
                          .flags = TENSORD_LEND | TENSORD_NOTIFY,
                          BYTES(tensord_block_data(block), 8)));
    for (int i = 0; i < 2; i++) {
        assert_ok(RECEIVE(NULL, .name = "x", .step = i));
        wait_for_release(ops[i]);
    }
    tensord_op_free(ops[0]);
    struct tensord_event events[4];
    ck_assert(is_readable(tensord_fd(writer), 0));
    ck_assert_uint_eq(tensord_poll(writer, events, 4, 0), 1);
    ck_assert(events[0].kind == TENSORD_EVENT_DONE && events[0].op == ops[1]);
    ck_assert_uint_eq(tensord_poll(writer, events, 4, 0), 1);
    ck_assert(events[0].kind == TENSORD_EVENT_RELEASED && events[0].tag == 41);
    tensord_wake(writer);
    ck_assert_uint_eq(tensord_poll(writer, events, 4, TENSORD_FOREVER), 0);
    tensord_op_free(ops[1]);
    tensord_block_free(block);
}

START_TEST(a_cancelled_or_freed_receive_writes_nothing)
{
    uint8_t memory[8] = {0};
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC, BYTES(memory, 8)));
    ck_assert_int_eq(tensord_wait(op, MILLISECOND), TENSORD_TIMED_OUT);
    tensord_cancel(op);
    assert_fails(outcome(op), CANCELLED, "");
    tensord_op_free(op);

    /* This one has succeeded in the daemon by the time that it is freed. */
    publish_pattern("x", 0, 8, 1);
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC, BYTES(memory, 8)));
    ck_assert(is_readable(tensord_fd(reader), 60000));
    tensord_op_free(op);
    synchronise(reader);
    ck_assert_mem_eq(memory, (uint8_t[8]){0}, 8);
    ck_assert_uint_eq(memory_of(reader).used_bytes, 0);
}

struct waiter {
    pthread_t thread;
    tensord_op *op;
    _Atomic bool has_returned;
    tensord_wait_result result;
};

static void *wait_forever(void *argument)
{
    struct waiter *waiter = argument;
    waiter->result = tensord_wait(waiter->op, TENSORD_FOREVER);
    waiter->has_returned = true;
    return NULL;
}

static void start_waiter(struct waiter *waiter)
{
    assert_ok(RECEIVE(&waiter->op, .name = "never", .flags = TENSORD_ASYNC));
    ck_assert_int_eq(pthread_create(&waiter->thread, NULL, wait_forever, waiter), 0);
}

static void ignore(int signal)
{
    (void)signal;
}

/* One of the two sleeps on the socket, and the other behind it. */
START_TEST(a_signal_interrupts_any_waiting_thread)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
    struct waiter waiters[2] = {0};
    start_waiter(&waiters[0]);
    start_waiter(&waiters[1]);
    for (int i = 1; i >= 0; i--) {
        for (; !waiters[i].has_returned; usleep(2000))
            pthread_kill(waiters[i].thread, SIGUSR1);
        pthread_join(waiters[i].thread, NULL);
        ck_assert_int_eq(waiters[i].result, TENSORD_INTERRUPTED);
        tensord_op_free(waiters[i].op);
    }
}

static size_t count_descriptors(void)
{
    size_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

START_TEST(a_close_ends_waits_and_leaves_results_valid)
{
    tensord_close(reader);
    publish_pattern("x", 0, 100, 3);
    size_t descriptors = count_descriptors();
    reader = daemon_connect(&home);
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "x"));
    struct waiter waiter = {0};
    start_waiter(&waiter);
    tensord_disconnect(reader);
    pthread_join(waiter.thread, NULL);
    assert_fails(outcome(waiter.op), CANCELLED, "");
    assert_fails(RECEIVE(NULL, .name = "x"), FAILED_PRECONDITION, "closed");
    tensord_close(reader);
    reader = NULL;
    tensord_op_free(waiter.op);
    assert_pattern(op, 100, 3);
    ck_assert_uint_eq(count_descriptors(), descriptors);
}

START_TEST(what_was_published_outlives_its_client)
{
    uint8_t data[100];
    assert_ok(
        PUBLISH(NULL, .name = "x", .flags = TENSORD_MORE, BYTES(fill_pattern(data, 100, 1), 100)));
    tensord_close(writer);
    writer = NULL;
    tensord_op *op;
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_NO_WAIT));
    assert_pattern(op, 100, 1);
}

/* Each round asks first and publishes after, on one client. Returns NULL, or what went wrong. */
static void *exchange(void *argument)
{
    uint64_t random = (uintptr_t)argument;
    char name[32];
    snprintf(name, sizeof(name), "thread %d", (int)random);
    const char *wrong = NULL;
    for (int step = 0; step < 60 && !wrong; step++) {
        size_t size = 1 + next_random(&random) % (step % 10 ? 5000 : 2 * MIB);
        void *data = fill_pattern(malloc(size), size, random);
        void *place = step % 3 ? NULL : malloc(size);
        tensord_op *op = NULL;
        if (tensord_receive(writer,
                            TENSORD_OPTIONS(receive, .name = name, .step = step,
                                            .flags = TENSORD_ASYNC, .data = place, .bytes = size),
                            &op, NULL) ||
            tensord_publish(writer,
                            TENSORD_OPTIONS(publish, .name = name, .step = step, BYTES(data, size)),
                            NULL, NULL) ||
            tensord_wait(op, PATIENCE) || !tensord_op_result(op))
            wrong = "an operation failed";
        else if (memcmp(tensord_op_result(op)->tensor->data, data, size) != 0)
            wrong = "the bytes differ";
        tensord_op_free(op);
        free(data);
        free(place);
    }
    return (void *)wrong;
}

START_TEST(threads_share_a_client)
{
    pthread_t threads[6];
    for (uintptr_t i = 0; i < ARRAY_SIZE(threads); i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, exchange, (void *)i), 0);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
        void *wrong;
        pthread_join(threads[i], &wrong);
        ck_assert_pstr_eq(wrong, NULL);
    }
}

static bool child_behaves(tensord_op *op, tensord_block *block)
{
    bool is_right = RECEIVE(NULL, .name = "x") == TENSORD_FAILED_PRECONDITION &&
                    strstr(tensord_error_message(failure), "fork") &&
                    tensord_wait(op, TENSORD_FOREVER) == TENSORD_READY &&
                    tensord_op_status(op, NULL) == TENSORD_FAILED_PRECONDITION;
    tensord_op_free(op);
    tensord_block_free(block);
    tensord_close(reader);
    uint8_t data[8];
    return is_right &&
           !tensord_connect(TENSORD_OPTIONS(connect, .socket = home.socket), &writer, NULL) &&
           !PUBLISH(NULL, .name = "x", BYTES(fill_pattern(data, 8, 5), 8));
}

START_TEST(a_forked_child_is_told_and_harms_nothing)
{
    tensord_block *block = pattern_block(reader, 8, 0);
    tensord_op *op;
    assert_ok(
        RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC, BYTES(tensord_block_data(block), 8)));
    pid_t child = fork();
    if (child == 0)
        _exit(!child_behaves(op, block));
    int status;
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    assert_pattern(op, 8, 5);
    tensord_block_free(block);
}

START_TEST(the_daemons_end_is_told_and_a_new_one_is_found)
{
    tensord_block *source = pattern_block(writer, 100, 1);
    tensord_block *target = pattern_block(reader, 100, 0);
    void *data = tensord_block_data(source);
    int fd = tensord_fd(reader);
    tensord_op *lent;
    tensord_op *op;
    assert_ok(PUBLISH(&lent, .name = "x", .flags = TENSORD_LEND, BYTES(data, 100)));
    assert_ok(
        RECEIVE(&op, .name = "y", .flags = TENSORD_ASYNC, BYTES(tensord_block_data(target), 100)));
    synchronise(reader);
    daemon_end(&home, _i ? SIGTERM : SIGKILL);

    ck_assert(is_readable(fd, 60000));
    assert_fails(outcome(op), UNAVAILABLE, "");
    tensord_op_free(op);
    ck_assert_int_eq(wait_for_release(lent), TENSORD_RELEASE_STOPPED);
    assert_fails(RECEIVE(NULL, .name = "x"), UNAVAILABLE, home.socket);
    ck_assert(has_pattern(data, 100, 1) && !is_readable(fd, 0));

    daemon_start(&home, NULL);
    assert_ok(PUBLISH(NULL, .name = "x", .flags = TENSORD_LEND, BYTES(data, 100)));
    ck_assert(tensord_receive(reader,
                              TENSORD_OPTIONS(receive, .reference = tensord_op_reference(lent)),
                              NULL, NULL) != TENSORD_OK);
    assert_ok(
        RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC, BYTES(tensord_block_data(target), 100)));
    ck_assert(is_readable(fd, 60000));
    assert_pattern(op, 100, 1);
    tensord_op_free(lent);
    tensord_block_free(source);
    tensord_block_free(target);
}

START_TEST(a_restart_while_idle_goes_unnoticed_and_sites_return)
{
    for (int round = 0; round < 2; round++) {
        assert_fails(RECEIVE(NULL, .name = "x", .timeout_ns = 1), DEADLINE_EXCEEDED, __FILE__);
        daemon_end(&home, SIGKILL);
        daemon_start(&home, NULL);
    }
}

START_TEST(a_frozen_daemon_keeps_a_buffer_until_it_is_gone)
{
    tensord_block *target = pattern_block(reader, 100, 0);
    tensord_op *op;
    daemon_freeze(&home);
    assert_ok(RECEIVE(&op, .name = "y", .flags = TENSORD_ASYNC, .timeout_ns = 1,
                      BYTES(tensord_block_data(target), 100)));
    tensord_cancel(op);
    tensord_block_free(target);
    ck_assert_int_eq(tensord_wait(op, 20 * MILLISECOND), TENSORD_TIMED_OUT);
    ck_assert_uint_eq(memory_of(reader).used_bytes, 100);
    tensord_client *late;
    assert_fails(
        tensord_connect(TENSORD_OPTIONS(connect, .socket = home.socket, .timeout_ns = MILLISECOND),
                        &late, &failure),
        UNAVAILABLE, "did not answer");
    daemon_end(&home, SIGKILL);
    assert_fails(outcome(op), UNAVAILABLE, "stopped");
    ck_assert_uint_eq(memory_of(reader).used_bytes, 0);
    tensord_op_free(op);
}

START_TEST(a_steady_state_makes_no_region)
{
    const size_t sizes[] = {100, 300 * KIB, 3 * MIB};
    uint64_t made = 0;
    for (int step = 0; step < 8; step++) {
        for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
            char name[] = {(char)('a' + i), 0};
            tensord_op *op;
            publish_pattern(name, step, sizes[i], step);
            assert_ok(RECEIVE(&op, .name = name, .step = step));
            assert_pattern(op, sizes[i], step);
            synchronise(writer);
        }
        uint64_t now = memory_of(writer).regions_made + memory_of(reader).regions_made;
        ck_assert(step == 0 || now == made);
        made = now;
    }
    tensord_trim(reader);
    ck_assert_uint_eq(memory_of(reader).region_bytes, 0);
}

START_TEST(idle_regions_go_back_unless_they_are_held)
{
    tensord_client *client;
    assert_ok(tensord_connect(TENSORD_OPTIONS(connect, .socket = home.socket, .idle_bytes = MIB),
                              &client, &failure));
    tensord_block *block = pattern_block(client, 3 * MIB, 0);
    tensord_block *region = tensord_block_region(block);
    void *address = tensord_block_data(block);
    ck_assert((uintptr_t)address % (2 * MIB) == 0 && tensord_block_size(region) >= 3 * MIB);
    tensord_block_free(block);
    block = pattern_block(client, 3 * MIB, 0);
    ck_assert_ptr_eq(tensord_block_data(block), address);
    tensord_block_free(block);
    ck_assert_uint_eq(memory_of(client).regions, 1);
    tensord_block_free(region);
    ck_assert_uint_eq(memory_of(client).regions, 0);
    tensord_close(client);
}

START_TEST(a_quota_is_named_and_idle_memory_gives_way)
{
    daemon_end(&home, SIGKILL);
    daemon_start(&home, "limits.memory=8M");
    synchronise(writer);
    tensord_block_free(pattern_block(writer, 4 * MIB, 0));
    tensord_block_free(pattern_block(writer, 7 * MIB, 0));

    tensord_block *block;
    void *data = calloc(9, MIB);
    assert_fails(tensord_alloc(writer, 9 * MIB, &block, &failure), RESOURCE_EXHAUSTED,
                 "limits.memory");
    assert_fails(PUBLISH(NULL, .name = "too large", BYTES(data, 9 * MIB)), RESOURCE_EXHAUSTED,
                 "\"too large\"");
    free(data);
    publish_pattern("x", 0, 5 * MIB, 1);
    assert_fails(RECEIVE(NULL, .name = "x"), RESOURCE_EXHAUSTED, "limits.memory");
    ck_assert_uint_eq(memory_of(reader).regions, 0);
    assert_ok(RECEIVE(NULL, .name = "x", .mode = TENSORD_STAT, .flags = TENSORD_NO_WAIT));
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_test(tests, batches_complete_once_each_through_the_descriptor);
    tcase_add_test(tests, a_lend_has_two_events_and_a_freed_operation_none);
    tcase_add_test(tests, a_cancelled_or_freed_receive_writes_nothing);
    tcase_add_test(tests, a_signal_interrupts_any_waiting_thread);
    tcase_add_test(tests, a_close_ends_waits_and_leaves_results_valid);
    tcase_add_test(tests, what_was_published_outlives_its_client);
    tcase_add_test(tests, threads_share_a_client);
    tcase_add_test(tests, a_forked_child_is_told_and_harms_nothing);
    tcase_add_loop_test(tests, the_daemons_end_is_told_and_a_new_one_is_found, 0, 2);
    tcase_add_test(tests, a_restart_while_idle_goes_unnoticed_and_sites_return);
    tcase_add_test(tests, a_frozen_daemon_keeps_a_buffer_until_it_is_gone);
    tcase_add_test(tests, a_steady_state_makes_no_region);
    tcase_add_test(tests, idle_regions_go_back_unless_they_are_held);
    tcase_add_test(tests, a_quota_is_named_and_idle_memory_gives_way);
}
