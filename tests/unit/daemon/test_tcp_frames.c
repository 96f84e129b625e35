/* The TCP channel, with the test as the daemon at the other end. */
#include "daemon/transport/tcp/frame.h"
#include "daemon/transport/tcp/pump.h"
#include "tests/unit/daemon/channel_rig.h"
#include "tests/unit/suite.h"

#include <sys/socket.h>
#include <unistd.h>

#define SIZE (256 * KIB)

static struct rig_end *const end = &rig.ends[0];
static int ordered;
static int bulk;

static void set_up(void)
{
    rig_set_up();
    rig_connect_to_test(&ordered, &bulk);
}

static void put(int fd, const void *data, size_t size)
{
    for (size_t done = 0; done < size; rig_turn()) {
        ssize_t sent = send(fd, (const uint8_t *)data + done, size - done, MSG_NOSIGNAL);
        done += (size_t)MAX(sent, 0);
    }
}

static void get(int fd, void *data, size_t size)
{
    for (size_t done = 0; done < size; rig_turn()) {
        ssize_t received = recv(fd, (uint8_t *)data + done, size - done, 0);
        done += (size_t)MAX(received, 0);
    }
}

static void put_frame(struct frame frame)
{
    frame = frame_swapped(frame);
    put(ordered, &frame, sizeof(frame));
}

static struct frame get_frame(enum frame_type type)
{
    struct frame frame;
    get(ordered, &frame, sizeof(frame));
    ck_assert_int_eq(frame.type, type);
    return frame_swapped(frame);
}

/* Once this returns, the channel has acted on every frame so far. */
static void settle(void)
{
    size_t before = byte_queue_size(&end->messages);
    put_frame((struct frame){.type = FRAME_MESSAGES, .size = 1});
    put(ordered, "!", 1);
    RIG_RUN_UNTIL(byte_queue_size(&end->messages) > before);
}

START_TEST(a_lent_chunk_counts_only_when_its_sender_vouches_for_it)
{
    bool sender_vouches = _i;
    struct rig_transfer *transfer = rig_prepare_flat(3, 0, SIZE);
    put_frame(
        (struct frame){.type = FRAME_CHUNK, .lane = 1, .is_lent = 1, .index = 3, .size = SIZE});
    put(bulk, rig.source->base, SIZE);
    ck_assert_uint_eq(get_frame(FRAME_READ).lane, 1);
    settle();
    ck_assert_uint_eq(transfer->arrived, 0);

    if (sender_vouches)
        put_frame((struct frame){.type = FRAME_INTACT, .lane = 1});
    close(ordered);
    RIG_RUN_UNTIL(end->has_failed);
    ck_assert_uint_eq(transfer->arrived, sender_vouches ? SIZE : 0);
}

START_TEST(a_lent_source_is_held_until_its_reader_has_read_it)
{
    struct rig_transfer *transfer = rig_prepare_flat(3, 0, SIZE);
    rig_write(end, transfer);
    struct frame chunk = get_frame(FRAME_CHUNK);
    ck_assert(chunk.is_lent && chunk.index == 3 && chunk.size == SIZE && chunk.position == 0);
    get(bulk, rig.destination->base, SIZE);
    ck_assert_int_eq(memcmp(rig.destination->base, rig.source->base, SIZE), 0);
    settle();
    ck_assert(!transfer->is_written);

    put_frame((struct frame){.type = FRAME_READ, .lane = 1});
    ck_assert_uint_eq(get_frame(FRAME_INTACT).lane, 1);
    ck_assert(transfer->is_written);
    ck_assert_uint_eq(rig.context.counters.copied_bytes, 0);
}

START_TEST(frames_may_come_a_byte_at_a_time)
{
    struct rig_transfer *transfer = rig_prepare_flat(3, 0, 2);
    struct frame frame =
        frame_swapped((struct frame){.type = FRAME_CONTENT, .index = 3, .size = 2});
    for (size_t i = 0; i < sizeof(frame); i++)
        put(ordered, (uint8_t *)&frame + i, 1);
    put(ordered, "a", 1);
    ck_assert_uint_eq(transfer->arrived, 0);
    put(ordered, "b", 1);
    settle();
    ck_assert_uint_eq(transfer->arrived, 2);
    ck_assert_mem_eq(rig.destination->base, "ab", 3);
}

/* Index 0 is open, for SIZE bytes. */
static const struct {
    struct frame frame;
    unsigned count;
    const char *phrase;
} offences[] = {
    {{.type = 0}, 1, "unknown type"},
    {{.type = FRAME_CONTENT, .index = 1, .size = 1}, 1, "no open buffer"},
    {{.type = FRAME_CONTENT, .size = SIZE + 1}, 1, "do not fit"},
    {{.type = FRAME_CHUNK, .lane = 0, .size = 1}, 1, "no bulk lane 0"},
    {{.type = FRAME_CHUNK, .lane = 2, .size = 1}, 1, "no bulk lane 2"},
    {{.type = FRAME_CHUNK, .lane = 1}, 1, "empty"},
    {{.type = FRAME_CHUNK, .lane = 1, .size = 2, .position = UINT64_MAX}, 1, "do not fit"},
    {{.type = FRAME_CHUNK, .lane = 1, .size = 2, .position = SIZE - 1}, 1, "do not fit"},
    {{.type = FRAME_CHUNK, .lane = 1, .size = SIZE}, 2, "do not fit"},
    {{.type = FRAME_CHUNK, .lane = 1, .size = 1}, PUMP_DEPTH + 1, "more than the lane holds"},
    {{.type = FRAME_READ, .lane = 1}, 1, "no chunk"},
    {{.type = FRAME_INTACT, .lane = 1}, 1, "no chunk"},
};

START_TEST(a_frame_against_the_rules_fails_the_channel)
{
    struct rig_transfer *transfer = rig_prepare_flat(0, 0, SIZE);
    for (unsigned i = 0; i < offences[_i].count; i++)
        put_frame(offences[_i].frame);
    RIG_RUN_UNTIL(end->has_failed);
    ck_assert_msg(strstr(end->failure.message, offences[_i].phrase), "%s", end->failure.message);
    ck_assert_uint_eq(transfer->content_events, 0);
}

START_TEST(a_bulk_lane_that_ends_in_mid_chunk_fails_the_channel)
{
    struct rig_transfer *transfer = rig_prepare_flat(0, 0, SIZE);
    put_frame((struct frame){.type = FRAME_CHUNK, .lane = 1, .size = SIZE});
    put(bulk, rig.source->base, SIZE - 1);
    close(bulk);
    RIG_RUN_UNTIL(end->has_failed);
    ck_assert_uint_eq(transfer->arrived, 0);
}

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, rig_tear_down);
    tcase_add_loop_test(tests, a_lent_chunk_counts_only_when_its_sender_vouches_for_it, 0, 2);
    tcase_add_test(tests, a_lent_source_is_held_until_its_reader_has_read_it);
    tcase_add_test(tests, frames_may_come_a_byte_at_a_time);
    tcase_add_loop_test(tests, a_frame_against_the_rules_fails_the_channel, 0,
                        ARRAY_SIZE(offences));
    tcase_add_test(tests, a_bulk_lane_that_ends_in_mid_chunk_fails_the_channel);
}
