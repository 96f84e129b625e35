/* What channel.h promises, of the TCP and loopback channels. */
#include "tests/unit/daemon/channel_rig.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <sys/mman.h>

static struct error error;
static struct rig_end *const sender = &rig.ends[0];

static uint64_t below(uint64_t limit)
{
    return (uint64_t)random() % limit;
}

/* `size` bytes in pieces of `length`, backwards, with gaps, within twice that size of `offset`. */
static struct range_list *scattered(struct memory *memory, uint64_t offset, uint64_t size,
                                    uint64_t length)
{
    uint64_t count = size / length;
    uint64_t stride = length + below(length + 1);
    uint32_t *indexes = calloc(count + 1, sizeof(*indexes));
    for (uint64_t i = 0; i < count; i++)
        indexes[i] = (uint32_t)(count - 1 - i);
    struct range pieces = {memory, offset, length, count, stride, indexes, 0, 0};
    struct range rest = {memory, offset + count * stride, size % length, 1, 0, NULL, 0, 0};
    struct range_list *list = range_list_new(2, count, &error);
    ck_assert(range_list_add(list, &pieces, UINT64_MAX, &error) &&
              range_list_add(list, &rest, UINT64_MAX, &error));
    free(indexes);
    return list;
}

static uint64_t some_length(void)
{
    static const uint64_t lengths[] = {7, 512, 4096, 16383, 16384, 100001, GIB};
    return lengths[below(ARRAY_SIZE(lengths))];
}

static void assert_exact(const struct rig_transfer *transfer)
{
    struct range_walk from = {transfer->outbound.layout, transfer->outbound.selection, 0, 0};
    struct range_walk to = {.layout = transfer->inbound.ranges};
    for (uint64_t at = 0; at < transfer->arrived;) {
        struct piece source = range_walk_at(&from, at, transfer->arrived - at);
        struct piece copy = range_walk_at(&to, at, source.length);
        if (memcmp(rig.source->base + source.offset, rig.destination->base + copy.offset,
                   copy.length) != 0)
            ck_abort_msg("transfer %u differs near byte %zu", transfer->inbound.index, (size_t)at);
        at += copy.length;
    }
}

static bool is_over(const struct rig_transfer *transfer)
{
    return transfer->is_written && transfer->arrived >= transfer->outbound.posted;
}

START_TEST(scattered_content_and_messages_arrive_exactly_both_ways)
{
    static const uint64_t sizes[] = {1,     4096,  65535,  65536,  65536,  65536,
                                     65536, 65537, 262143, 262145, 600001, 2500000};
    srandom((unsigned)_i);
    struct rig_end *receiver = rig_connect(_i % RIG_KINDS, 1 + (unsigned)_i / RIG_KINDS);
    uint64_t offset = 0;
    size_t said = 0;
    for (uint32_t i = 0; i < RIG_TRANSFERS; i++) {
        uint64_t size = sizes[i / 2];
        struct range_list *selection = below(3) ? NULL : scattered(NULL, 0, size, some_length());
        struct rig_transfer *transfer = rig_prepare(
            i, scattered(rig.source, below(99), selection ? 2 * size : size, some_length()),
            selection, scattered(rig.destination, offset, size, some_length()));
        offset += 2 * size;
        struct bytes message = {rig.source->base + said, 1 + below(size / 4 + 1)};
        sender->channel->ops->send(sender->channel, message);
        said += message.size;
        rig_write(i % 2 ? sender : receiver, transfer);
    }
    for (const struct rig_transfer *each = rig.transfers; each < rig.transfers + RIG_TRANSFERS;
         each++) {
        RIG_RUN_UNTIL(is_over(each));
        ck_assert_uint_eq(each->arrived, each->outbound.bytes);
        assert_exact(each);
    }
    RIG_RUN_UNTIL(byte_queue_size(&receiver->messages) >= said);
    ck_assert(
        bytes_equal(byte_queue_peek(&receiver->messages), (struct bytes){rig.source->base, said}));
}

START_TEST(no_later_message_passes_an_empty_write)
{
    struct rig_end *receiver = rig_connect(_i, 1);
    for (uint32_t i = 1; i < RIG_TRANSFERS; i++)
        rig_write(sender, rig_prepare_flat(i, 0, 64 * KIB));
    rig_write(sender, rig_prepare_flat(0, 0, 0));
    sender->channel->ops->send(sender->channel, bytes_of_string("later"));
    sender->channel->ops->flush(sender->channel);
    RIG_RUN_UNTIL(byte_queue_size(&receiver->messages));
    ck_assert_uint_eq(rig.transfers[0].content_events, 1);
}

START_TEST(a_stopped_write_delivers_what_it_says_it_posted)
{
    rig_connect(_i, 1);
    struct rig_transfer *begun = rig_prepare_flat(0, 0, 24 * MIB);
    struct rig_transfer *waiting = rig_prepare_flat(1, 0, MIB);
    rig_write(sender, begun);
    RIG_RUN_UNTIL(begun->outbound.posted);
    ck_assert(sender->channel->ops->write(sender->channel, &waiting->outbound, &error));
    sender->channel->ops->stop_write(sender->channel, &waiting->outbound);
    sender->channel->ops->stop_write(sender->channel, &begun->outbound);
    uint64_t posted = begun->outbound.posted;
    RIG_RUN_UNTIL(is_over(begun) && is_over(waiting));
    ck_assert_uint_lt(posted, begun->outbound.bytes);
    ck_assert_uint_eq(begun->arrived, posted);
    ck_assert_uint_eq(waiting->arrived, 0);
    assert_exact(begun);
}

START_TEST(a_short_write_does_not_wait_for_a_long_one_to_end)
{
    rig_connect(_i, 1);
    struct rig_transfer *longer = rig_prepare_flat(0, MIB, 24 * MIB);
    struct rig_transfer *shorter = rig_prepare_flat(1, 0, MIB);
    rig_write(sender, longer);
    rig_write(sender, shorter);
    RIG_RUN_UNTIL(shorter->arrived == MIB);
    ck_assert_uint_lt(longer->arrived, longer->outbound.bytes);
}

START_TEST(nothing_touches_a_buffer_once_the_channel_has_closed)
{
    struct rig_end *receiver = rig_connect(_i, 2);
    struct rig_transfer *transfer = rig_prepare_flat(0, 0, 24 * MIB);
    rig_write(sender, transfer);
    RIG_RUN_UNTIL(transfer->inbound.admitted);
    uint64_t arrived = transfer->arrived;
    rig_close(receiver);
    ck_assert_uint_eq(transfer->arrived, arrived);
    /* A thread that still wrote would now crash the test. */
    ck_assert_int_eq(mprotect(rig.destination->base, rig.destination->size, PROT_NONE), 0);
    RIG_RUN_UNTIL(sender == receiver || sender->has_failed);
}

START_TEST(content_beyond_its_buffer_fails_the_channel)
{
    struct rig_end *receiver = rig_connect(_i % RIG_KINDS, 1);
    struct rig_transfer *transfer = rig_prepare_flat(0, 0, _i < RIG_KINDS ? 100 : 100 * KIB);
    transfer->inbound.bytes--;
    rig_write(sender, transfer);
    RIG_RUN_UNTIL(receiver->has_failed);
    ck_assert(strstr(receiver->failure.message, "do not fit"));
    ck_assert_uint_eq(rig.destination->base[0], 0);
}

START_TEST(messages_that_nobody_takes_are_bounded)
{
    rig_connect(_i, 1);
    for (int i = 0; i < 66; i++)
        sender->channel->ops->send(sender->channel, (struct bytes){rig.source->base, MIB});
    RIG_RUN_UNTIL(sender->has_failed);
    ck_assert(strstr(sender->failure.message, "limits.bookkeeping"));
}

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, rig_set_up, rig_tear_down);
    tcase_add_loop_test(tests, scattered_content_and_messages_arrive_exactly_both_ways, 0,
                        3 * RIG_KINDS);
    tcase_add_loop_test(tests, no_later_message_passes_an_empty_write, 0, RIG_KINDS);
    tcase_add_loop_test(tests, a_stopped_write_delivers_what_it_says_it_posted, 0, RIG_KINDS);
    tcase_add_loop_test(tests, a_short_write_does_not_wait_for_a_long_one_to_end, 0, RIG_TLS);
    tcase_add_loop_test(tests, nothing_touches_a_buffer_once_the_channel_has_closed, 0, RIG_KINDS);
    tcase_add_loop_test(tests, content_beyond_its_buffer_fails_the_channel, 0, 2 * RIG_KINDS);
    tcase_add_loop_test(tests, messages_that_nobody_takes_are_bounded, 0, RIG_TLS);
}
