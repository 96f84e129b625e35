/* Seeded runs of the flows that take hosts, through cancels, closes, drops and restarts. The seed
 * fixes the faults and their order; the daemons are real, so their timing varies.
 * TENSORD_FLOW_ROUNDS makes runs longer. */
#include "tests/unit/client/hosts.h"
#include "tests/unit/client/streaming.h"

#include <stdlib.h>
#include <unistd.h>

enum fault {
    FAULT_NONE,
    FAULT_CANCEL,
    FAULT_FREE,
    FAULT_CLOSE,
    FAULT_DROP,    /* of one host's publications */
    FAULT_RESTART, /* of one host, by a kill */
    FAULTS
};

static uint64_t random_state;
static int round_number;
static tensord_client *client;

#define CHECK(condition) ck_assert_msg(condition, "round %d: %s", round_number, #condition)

static int count_rounds(void)
{
    const char *rounds = getenv("TENSORD_FLOW_ROUNDS");
    return 3 * (rounds ? (int)strtol(rounds, NULL, 10) : 6);
}

static uint64_t choose(uint64_t count)
{
    return next_random(&random_state) % count;
}

static void drop_on(struct host *host)
{
    tensord_remove(host->client, TENSORD_OPTIONS(key, .name = "x", .flags = TENSORD_ALL_STEPS),
                   NULL, NULL);
}

static void strike(tensord_op **op, enum fault fault, struct host *victim)
{
    usleep(choose(1500));
    if (fault == FAULT_CANCEL) {
        tensord_cancel(*op);
    } else if (fault == FAULT_FREE) {
        tensord_op_free(*op);
        *op = NULL;
    } else if (fault == FAULT_CLOSE) {
        tensord_close(client);
        client = connect_with_thread(&home);
    } else if (fault == FAULT_DROP) {
        drop_on(victim);
    } else if (fault == FAULT_RESTART) {
        host_kill(victim);
        host_start(victim);
    }
}

static bool succeeds(tensord_op *op)
{
    CHECK(!op || tensord_wait(op, PATIENCE) == TENSORD_READY);
    return op && tensord_op_result(op);
}

static void end_run(void)
{
    for (int64_t deadline = monotonic_now() + PATIENCE / 3; memory_of(client).used_bytes;
         usleep(1000))
        CHECK(monotonic_now() < deadline);
    tensord_close(client);
    for (struct host *host = hosts; host < hosts + HOSTS; host++)
        for (int64_t deadline = monotonic_now() + PATIENCE / 3;
             host_counter(host, "parked_requests"); usleep(1000))
            CHECK(monotonic_now() < deadline);
}

/* Every rank is on two hosts, so the loss of one host must not matter. */
START_TEST(a_gather_outlives_any_one_host)
{
    random_state = _i + 1;
    client = connect_with_thread(&home);
    for (round_number = 0; round_number < count_rounds(); round_number++) {
        uint32_t value = (uint32_t)round_number;
        for (uint32_t i = 0; i < 2 * HOSTS; i++)
            publish_rank(&hosts[(i + i / HOSTS) % HOSTS], .step = round_number, .rank = i % HOSTS,
                         .ranks = HOSTS, .value = value, .readers = 2);
        tensord_op *op;
        assert_ok(tensord_gather(client,
                                 TENSORD_OPTIONS(gather, .flags = TENSORD_ASYNC, .name = "x",
                                                 .step = round_number, ALL_HOSTS),
                                 &op, &failure));
        enum fault fault = choose(FAULTS);
        strike(&op, fault, &hosts[choose(HOSTS)]);
        bool has_all = succeeds(op);
        CHECK(has_all || (fault >= FAULT_CANCEL && fault <= FAULT_CLOSE));
        CHECK(!has_all || has_only(op, value));
        tensord_op_free(op);
        for (struct host *host = hosts; host < hosts + HOSTS; host++)
            drop_on(host);
    }
    end_run();
}

/* After a fault the trainer starts a new run, as a real one would. The subscriber may miss the step
 * that was struck, but gets no mixture, nothing twice, and always the next whole one. */
START_TEST(a_subscriber_gets_each_step_whole_and_once)
{
    random_state = _i + 1;
    client = connect_with_thread(&home);
    tensord_subscription *subscription;
    assert_ok(tensord_subscribe(client, TENSORD_OPTIONS(subscribe, .name = "x", ALL_HOSTS),
                                &subscription, &failure));
    char run[] = "a";
    int64_t step = 0;
    uint32_t value = 0;
    uint32_t last_seen = 0;
    for (round_number = 0; round_number < count_rounds(); round_number++) {
        const struct tensord_gather_options *next =
            TENSORD_OPTIONS(gather, .flags = TENSORD_ASYNC, .subscription = subscription);
        enum fault fault = choose(FAULTS);
        fault = fault == FAULT_CLOSE || fault == FAULT_FREE ? FAULT_NONE : fault;
        tensord_op *op;
        assert_ok(tensord_gather(client, next, &op, &failure));
        for (int attempt = 0; attempt <= (fault >= FAULT_DROP); attempt++, step++) {
            value++;
            for (uint32_t i = 0, first = (uint32_t)choose(HOSTS); i < HOSTS; i++)
                publish_rank(&hosts[(first + i) % HOSTS], run, step, (first + i) % HOSTS, HOSTS,
                             value, .keep_last = 2);
            if (!attempt)
                strike(&op, fault, &hosts[choose(HOSTS)]);
            if (!attempt && fault >= FAULT_DROP) {
                run[0] = (char)(run[0] == 'z' ? 'a' : run[0] + 1);
                step = -1;
            }
        }
        for (;;) {
            bool has_step = succeeds(op);
            CHECK(has_step || fault == FAULT_CANCEL);
            uint32_t seen = has_step ? *(uint32_t *)tensord_op_part(op, 0)->data : last_seen;
            CHECK(!has_step || (seen > last_seen && has_only(op, seen)));
            tensord_op_free(op);
            if ((last_seen = seen) == value)
                break;
            assert_ok(tensord_gather(client, next, &op, &failure));
        }
    }
    tensord_subscription_free(subscription);
    end_run();
}

static tensord_op *start_pull(void)
{
    tensord_op *op;
    assert_ok(tensord_pull(client,
                           TENSORD_OPTIONS(pull, .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER,
                                           .name = "x", ALL_HOSTS),
                           &op, &failure));
    return op;
}

/* Confirms the item, which is the number of its host, and counts it. */
static void take(tensord_op *op, unsigned *deliveries)
{
    deliveries[*(uint32_t *)tensord_op_result(op)->tensor->data % HOSTS]++;
    CHECK(*(uint32_t *)tensord_op_result(op)->tensor->data / HOSTS == (uint32_t)round_number);
    assert_ok(tensord_finish(op, NULL, NULL, &failure));
}

START_TEST(no_item_is_lost_unless_its_host_is)
{
    random_state = _i + 1;
    client = connect_with_thread(&home);
    for (round_number = 0; round_number < count_rounds(); round_number++) {
        tensord_op *op = start_pull();
        for (uint32_t i = 0; i < HOSTS; i++)
            assert_ok(tensord_push(hosts[i].client,
                                   TENSORD_OPTIONS(publish, .name = "x", .dtype = TENSORD_UINT32,
                                                   .data = &(uint32_t){round_number * HOSTS + i},
                                                   .max_unread = 1),
                                   NULL, &failure));
        enum fault fault = choose(FAULTS);
        size_t victim = choose(HOSTS);
        unsigned deliveries[HOSTS] = {0};
        strike(&op, fault, &hosts[victim]);
        bool has_item = succeeds(op);
        CHECK(has_item || (fault >= FAULT_CANCEL && fault <= FAULT_CLOSE));
        if (has_item && fault != FAULT_CLOSE)
            take(op, deliveries);
        tensord_op_free(op);
        for (size_t i = 0; i < HOSTS; i++) {
            while (!deliveries[i] && !(fault >= FAULT_DROP && i == victim)) {
                CHECK(succeeds(op = start_pull()));
                take(op, deliveries);
                tensord_op_free(op);
            }
        }
        for (size_t i = 0; i < HOSTS; i++) {
            CHECK(deliveries[i] <= 1);
            wait_until_empty(hosts[i].client);
        }
    }
    end_run();
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    use_hosts(tests);
    tcase_set_timeout(tests, 7.0 * count_rounds());
    tcase_add_loop_test(tests, a_gather_outlives_any_one_host, 0, 2);
    tcase_add_loop_test(tests, a_subscriber_gets_each_step_whole_and_once, 0, 2);
    tcase_add_loop_test(tests, no_item_is_lost_unless_its_host_is, 0, 2);
}
