/* An event loop never spins, blocks or loses an event; and the progress thread. */
#include "tests/unit/client/streaming.h"

#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

static bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

START_TEST(a_disconnect_gives_its_events_and_then_falls_quiet)
{
    tensord_block *block = pattern_block(reader, 8, 0);
    tensord_op *mapped;
    struct tensord_event events[8];
    int fd = tensord_fd(reader);
    /* A mapping keeps the connection open, and the daemon goes on writing to it. */
    publish_pattern("mapped", 0, 8, 1);
    assert_ok(RECEIVE(&mapped, .name = "mapped", .mode = _i ? TENSORD_MAP : TENSORD_READ));
    assert_ok(RECEIVE(NULL, .name = "x", .flags = TENSORD_NOTIFY, .tag = 1));
    assert_ok(tensord_publish(reader,
                              TENSORD_OPTIONS(publish, .name = "lent",
                                              .flags = TENSORD_LEND | TENSORD_NOTIFY, .tag = 2,
                                              BYTES(tensord_block_data(block), 8)),
                              NULL, &failure));
    ck_assert(!tensord_is_closed(reader));
    tensord_disconnect(reader);
    assert_ok(tensord_receive(writer, TENSORD_OPTIONS(receive, .name = "lent"), NULL, &failure));

    unsigned seen = 0;
    for (int wakes = 0; is_readable(fd, 20); wakes++) {
        ck_assert_int_lt(wakes, 3);
        for (size_t i = tensord_poll(reader, events, ARRAY_SIZE(events), 0); i--;) {
            ck_assert_int_eq(events[i].status, events[i].tag == 1 ? TENSORD_CANCELLED : TENSORD_OK);
            seen += 1U << (events[i].tag + events[i].kind);
        }
    }
    ck_assert_uint_eq(seen, 2 + 4 + 8);
    ck_assert(tensord_is_closed(reader) && !tensord_poll(reader, events, 1, TENSORD_FOREVER));
    tensord_op_free(mapped);
    tensord_block_free(block);
}

START_TEST(an_edge_triggered_loop_gets_both_events_of_a_lend)
{
    tensord_block *block = pattern_block(writer, 8, 0);
    tensord_op *op;
    struct tensord_event events[8];
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
    int loop = epoll_create1(0);
    ck_assert_int_eq(epoll_ctl(loop, EPOLL_CTL_ADD, tensord_fd(writer), &edge), 0);
    assert_ok(
        PUBLISH(&op, .name = "x", .flags = TENSORD_LEND, BYTES(tensord_block_data(block), 8)));
    assert_ok(RECEIVE(NULL, .name = "x"));
    wait_for_release(op);
    tensord_notify(op, 5);
    for (tensord_event_kind kind = TENSORD_EVENT_DONE; kind <= TENSORD_EVENT_RELEASED; kind++) {
        ck_assert_int_eq(epoll_wait(loop, &edge, 1, 0), 1);
        ck_assert_uint_eq(tensord_poll(writer, events, ARRAY_SIZE(events), 0), 1);
        ck_assert(events->kind == kind && events->tag == 5 && events->op == op);
    }
    close(loop);
    tensord_op_free(op);
    tensord_block_free(block);
}

static long own_page_faults(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt;
}

/* Whoever copies into fresh memory takes its page faults. */
START_TEST(with_a_thread_a_poll_does_no_slow_work)
{
    const size_t size = 32 * MIB;
    uint8_t *room = malloc(size);
    struct tensord_event event;
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    assert_fails(tensord_start_thread(reader, NULL, &failure), ALREADY_EXISTS, "thread");
    assert_ok(RECEIVE(NULL, .name = "x", .flags = TENSORD_NOTIFY, BYTES(room, size)));
    assert_ok(RECEIVE(NULL, .name = "y", .flags = TENSORD_NOTIFY));
    publish_pattern("x", 0, size, 1);
    publish_pattern("y", 0, size, 1);
    long before = own_page_faults();
    for (size_t count = 0; count < 2; count += tensord_poll(reader, &event, 1, 0))
        ck_assert(is_readable(tensord_fd(reader), 60000));
    ck_assert_int_lt(own_page_faults() - before, 1000);
    ck_assert(has_pattern(room, size, 1));
    free(room);
}

START_TEST(with_a_thread_a_receive_needs_no_call)
{
    tensord_op *op;
    assert_ok(tensord_start_thread(reader, NULL, &failure));
    assert_ok(RECEIVE(&op, .name = "x", .flags = TENSORD_ASYNC));
    publish_pattern("x", 0, MIB, 1);
    wait_until_empty(writer);
    while (!tensord_op_done(op))
        usleep(1000);
    assert_pattern(op, MIB, 1);
}

static sem_t heard;
static tensord_status statuses[2];

static void on_events(void *client)
{
    struct tensord_event event;
    while (tensord_poll(client, &event, 1, 0)) {
        statuses[event.tag] = event.status;
        if (!event.tag)
            tensord_disconnect(client);
        sem_post(&heard);
    }
}

START_TEST(a_callback_may_disconnect_and_still_hears_the_rest)
{
    sem_init(&heard, 0, 0);
    assert_ok(tensord_start_thread(
        reader, TENSORD_OPTIONS(thread, .on_events = on_events, .context = reader), &failure));
    assert_ok(RECEIVE(NULL, .name = "x", .flags = TENSORD_NOTIFY));
    assert_ok(RECEIVE(NULL, .name = "y", .flags = TENSORD_NOTIFY, .tag = 1));
    publish_pattern("x", 0, 8, 1);
    ck_assert(sem_wait(&heard) == 0 && sem_wait(&heard) == 0);
    ck_assert(statuses[0] == TENSORD_OK && statuses[1] == TENSORD_CANCELLED);
}

/* These would take a second each, and so pass the test's time limit, if starts waited for room. */
START_TEST(a_frozen_daemon_blocks_neither_starts_nor_a_bounded_disconnect)
{
    tensord_block *block = pattern_block(reader, 8, 0);
    tensord_op *exposed;
    struct tensord_event event;
    if (_i)
        tensord_fd(reader);
    assert_ok(RECEIVE(&exposed, .name = "x", .flags = TENSORD_ASYNC,
                      BYTES(tensord_block_data(block), 8)));
    daemon_freeze(&home);
    for (int step = 0; step < 3000; step++)
        assert_ok(RECEIVE(NULL, .name = "y", .step = step, .flags = TENSORD_NOTIFY));
    ck_assert(!tensord_disconnect_within(reader, 10 * MILLISECOND));
    ck_assert(!tensord_op_done(exposed) && !tensord_is_closed(reader));
    kill(home.pid, SIGCONT);
    ck_assert(tensord_disconnect_within(reader, PATIENCE));
    assert_fails(outcome(exposed), CANCELLED, "");
    size_t count = 0;
    while (tensord_poll(reader, &event, 1, 0))
        count += event.status == TENSORD_CANCELLED;
    ck_assert_uint_eq(count, 3000);
    tensord_op_free(exposed);
    tensord_block_free(block);
}

START_TEST(a_deadline_that_has_passed_is_not_the_default)
{
    assert_fails(RECEIVE(NULL, .name = "x", .timeout_ns = -5), DEADLINE_EXCEEDED, "");
    float data[6] = {0};
    tensord_op *op;
    assert_ok(
        PUBLISH(NULL, .name = "x", .dtype = TENSORD_FLOAT32, TENSORD_SHAPE(2, 3), .data = data));
    assert_ok(RECEIVE(&op, .name = "x", .mode = TENSORD_STAT));
    ck_assert(tensord_op_result(op)->tensor->rank == 2 &&
              tensord_op_result(op)->tensor->bytes == 24);
    tensord_op_free(op);
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_loop_test(tests, a_disconnect_gives_its_events_and_then_falls_quiet, 0, 2);
    tcase_add_test(tests, an_edge_triggered_loop_gets_both_events_of_a_lend);
    tcase_add_test(tests, with_a_thread_a_poll_does_no_slow_work);
    tcase_add_test(tests, with_a_thread_a_receive_needs_no_call);
    tcase_add_test(tests, a_callback_may_disconnect_and_still_hears_the_rest);
    tcase_add_loop_test(tests, a_frozen_daemon_blocks_neither_starts_nor_a_bounded_disconnect, 0,
                        2);
    tcase_add_test(tests, a_deadline_that_has_passed_is_not_the_default);
}
