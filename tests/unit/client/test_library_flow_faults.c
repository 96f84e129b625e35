/* Seeded runs of flows through cancels, closes, deaths and restarts. The seed fixes the faults and
 * their order; the daemons are real, so their timing varies. TENSORD_FLOW_ROUNDS makes runs longer.
 *
 * Whatever happens, every flow ends, one that succeeds has the right bytes, one that fails has used
 * no share, and no memory or key is left behind. */
#include "tests/unit/client/streaming.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    READERS = 3,
    SIZE = MIB + 64,
    ITEMS = 12,
};

enum fault {
    FAULT_NONE,
    FAULT_CANCEL,
    FAULT_FREE,
    FAULT_CLOSE,
    FAULT_RESTART, /* of the daemon, by a kill */
    FAULTS
};

struct party {
    struct running_daemon daemon;
    struct tensord_daemon_info info;
    tensord_client *client;
    tensord_op *op;
    enum fault fault;
};

/* The readers, and last the producer. */
static struct party parties[READERS + 1];
static struct party *const producer = &parties[READERS];
static uint64_t random_state;
static int round_number;

#define CHECK(condition) ck_assert_msg(condition, "round %d: %s", round_number, #condition)

static int count_rounds(void)
{
    const char *rounds = getenv("TENSORD_FLOW_ROUNDS");
    return rounds ? (int)strtol(rounds, NULL, 10) : 6;
}

static uint64_t choose(uint64_t count)
{
    return next_random(&random_state) % count;
}

static void connect_party(struct party *party)
{
    party->client = connect_with_thread(&party->daemon);
    tensord_daemon_info(party->client, &party->info);
}

static void start_parties(void)
{
    for (struct party *party = parties; party <= producer; party++) {
        daemon_start(&party->daemon, "timeouts.lease=200ms");
        connect_party(party);
    }
}

static void end_parties(void)
{
    for (struct party *party = parties; party <= producer; party++) {
        tensord_close(party->client);
        daemon_remove(&party->daemon);
    }
}

static void strike(struct party *party, enum fault fault)
{
    party->fault = fault;
    if (fault == FAULT_CANCEL) {
        tensord_cancel(party->op);
    } else if (fault == FAULT_FREE) {
        tensord_op_free(party->op);
        party->op = NULL;
    } else if (fault == FAULT_CLOSE) {
        tensord_disconnect(party->client);
    } else if (fault == FAULT_RESTART) {
        daemon_end(&party->daemon, SIGKILL);
        daemon_start(&party->daemon, "timeouts.lease=200ms");
    }
}

static bool succeeds(const struct party *party)
{
    CHECK(!party->op || tensord_wait(party->op, PATIENCE) == TENSORD_READY);
    return party->op && tensord_op_result(party->op);
}

static void end_round(void)
{
    for (struct party *party = parties; party <= producer; party++) {
        tensord_op_free(party->op);
        party->op = NULL;
        if (party->fault >= FAULT_CLOSE) {
            tensord_close(party->client);
            connect_party(party);
        }
        party->fault = FAULT_NONE;
    }
    for (struct party *party = parties; party <= producer; party++) {
        wait_until_empty(party->client);
        for (int64_t deadline = monotonic_now() + PATIENCE / 3; memory_of(party->client).used_bytes;
             usleep(1000))
            CHECK(monotonic_now() < deadline);
    }
}

static void publish_on(struct party *party, uint32_t readers, uint64_t seed)
{
    void *data = fill_pattern(malloc(SIZE), SIZE, seed);
    assert_ok(tensord_publish(party->client,
                              TENSORD_OPTIONS(publish, .name = "x", .step = round_number,
                                              .readers = readers, BYTES(data, SIZE)),
                              NULL, &failure));
    free(data);
}

static void take_share(struct party *party)
{
    assert_ok(tensord_receive(party->client,
                              TENSORD_OPTIONS(receive, .name = "x", .step = round_number,
                                              .mode = TENSORD_DECLINE, .timeout_ns = PATIENCE / 3),
                              NULL, &failure));
}

static void drop_on(struct party *party)
{
    tensord_remove(party->client, TENSORD_OPTIONS(key, .name = "x", .step = round_number), NULL,
                   NULL);
}

/* The producer's party gathers, from the others. */
START_TEST(a_gather_reads_all_its_sources_or_none)
{
    random_state = _i + 1;
    uint8_t *room = malloc(READERS * SIZE);
    for (round_number = 0; round_number < 2 * count_rounds(); round_number++) {
        struct tensord_source sources[READERS];
        for (size_t i = 0; i < READERS; i++) {
            sources[i] = (struct tensord_source){.peer = parties[i].info.address};
            publish_on(&parties[i], 1, round_number + i);
        }
        const struct tensord_part part = {.data = choose(2) ? room : NULL, .bytes = READERS * SIZE};
        assert_ok(tensord_gather(
            producer->client,
            TENSORD_OPTIONS(gather,
                            .flags = TENSORD_ASYNC | TENSORD_CONFIRM_LATER | TENSORD_FAIL_FAST,
                            .name = "x", .step = round_number, .sources = sources,
                            .source_count = READERS, .joins = &(struct tensord_join){0},
                            .join_count = 1, .parts = &part, .part_count = 1),
            &producer->op, &failure));
        usleep(choose(3000));
        enum fault fault = choose(FAULTS);
        struct party *victim = fault == FAULT_RESTART ? &parties[choose(READERS + 1)] : producer;
        strike(victim, fault);

        bool has_all = succeeds(producer);
        CHECK(has_all || fault);
        for (size_t i = 0; has_all && i < READERS; i++)
            CHECK(has_pattern((uint8_t *)tensord_op_part(producer->op, 0)->data + i * SIZE, SIZE,
                              round_number + i));
        bool counts = has_all && producer->fault < FAULT_CLOSE;
        if (counts)
            tensord_confirm(producer->op);
        for (struct party *party = parties; !counts && party < producer; party++)
            if (party->fault != FAULT_RESTART)
                take_share(party);
        end_round();
    }
    free(room);
}

START_TEST(a_broadcast_reaches_every_reader_that_stays)
{
    random_state = _i + 1;
    for (round_number = 0; round_number < count_rounds(); round_number++) {
        const char *hosts[READERS];
        char source[sizeof(producer->info.address)];
        strcpy(source, producer->info.address);
        for (size_t i = 0; i < READERS; i++)
            hosts[i] = parties[i].info.address;
        publish_on(producer, READERS, round_number);
        for (size_t i = 0, first = choose(READERS); i < READERS; i++) {
            struct party *party = &parties[(first + i) % READERS];
            assert_ok(tensord_receive_broadcast(
                party->client,
                TENSORD_OPTIONS(broadcast, .flags = TENSORD_ASYNC | TENSORD_FAIL_FAST,
                                .peer = source, .name = "x", .step = round_number, .hosts = hosts,
                                .host_count = READERS, .patience_ns = 40 * MILLISECOND),
                &party->op, &failure));
        }
        usleep(choose(6000));
        enum fault fault = choose(FAULTS);
        strike(&parties[choose(READERS + (fault == FAULT_RESTART))], fault);

        for (struct party *party = parties; party < producer; party++) {
            bool has_all = succeeds(party);
            CHECK(has_all || party->fault || producer->fault);
            CHECK(!has_all ||
                  has_pattern(tensord_op_result(party->op)->tensor->data, SIZE, round_number));
            if (!has_all && !producer->fault && party->op && party->fault != FAULT_RESTART)
                take_share(producer);
        }
        /* Nobody knows whether those counted. */
        if (fault == FAULT_FREE || fault == FAULT_RESTART)
            drop_on(producer);
        end_round();
    }
}

/* Reads the reader's next tensor. False once its stream has ended. */
static bool read_next(struct party *party, int number, bool *is_whole)
{
    int run = -1;
    tensord_status status = party->op ? read_item(party->op, number, &run) : TENSORD_CANCELLED;
    CHECK(run < 0 || run == round_number % 50);
    *is_whole = !status && run < 0;
    CHECK(!*is_whole || number == ITEMS);
    if (status && !party->fault) {
        bool is_told =
            producer->fault == FAULT_RESTART || strstr(tensord_error_message(failure), "producer");
        ck_assert_msg(producer->fault && is_told, "round %d: %s", round_number,
                      tensord_error_message(failure));
    }
    tensord_error_free(failure);
    failure = NULL;
    return run >= 0;
}

/* A reader whose daemon dies cannot say that it has left, so only the producer's daemon does. */
static void strike_stream(void)
{
    struct party *victim = &parties[choose(READERS + 1)];
    if (!victim->fault)
        strike(victim, choose(victim == producer ? FAULTS : FAULT_RESTART));
}

START_TEST(a_stream_ends_cleanly_for_everyone)
{
    random_state = _i + 1;
    for (round_number = 0; round_number < 2 * count_rounds(); round_number++) {
        assert_ok(tensord_publish_stream(
            producer->client,
            TENSORD_OPTIONS(stream, .name = "s", .window = STREAM_WINDOW, .readers = READERS),
            &producer->op, &failure));
        synchronise(producer->client);
        bool is_reading[READERS];
        bool is_whole[READERS] = {0};
        for (size_t i = 0; i < READERS; i++) {
            is_reading[i] = true;
            assert_ok(
                tensord_receive_stream(parties[i].client,
                                       TENSORD_OPTIONS(stream, .flags = TENSORD_FAIL_FAST,
                                                       .peer = producer->info.address, .name = "s"),
                                       &parties[i].op, &failure));
        }
        for (int number = 0, written = 0; number <= ITEMS; number++) {
            int goal = number + 1 + (int)choose(3);
            for (; written < MIN(goal, ITEMS + 1) && !producer->fault; written++) {
                if (written == ITEMS)
                    assert_ok(tensord_finish(producer->op, NULL, NULL, &failure));
                else if (write_item(producer->op, round_number % 50, written))
                    assert_fails(TENSORD_ABORTED, ABORTED, "every reader has left");
            }
            for (size_t i = 0; i < READERS; i++)
                is_reading[i] = is_reading[i] && read_next(&parties[i], number, &is_whole[i]);
            if (number < ITEMS && choose(5) == 0)
                strike_stream();
        }
        bool has_stayer = false;
        for (size_t i = 0; i < READERS; i++) {
            has_stayer |= !parties[i].fault;
            CHECK(is_whole[i] || parties[i].fault || producer->fault);
        }
        CHECK(succeeds(producer) || producer->fault || !has_stayer);
        end_round();
    }
}

void add_tests(TCase *tests)
{
    use_daemon(tests);
    tcase_add_checked_fixture(tests, start_parties, end_parties);
    tcase_set_timeout(tests, 20.0 * count_rounds());
    tcase_add_loop_test(tests, a_gather_reads_all_its_sources_or_none, 0, 2);
    tcase_add_loop_test(tests, a_broadcast_reaches_every_reader_that_stays, 0, 2);
    tcase_add_loop_test(tests, a_stream_ends_cleanly_for_everyone, 0, 2);
}
