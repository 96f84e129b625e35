/* What two ends of an RDMA channel agree on: credits, streams, targets and set-up messages. */
#include "daemon/transport/verbs/credits.h"
#include "daemon/transport/verbs/setup_message.h"
#include "daemon/transport/verbs/stream.h"
#include "daemon/transport/verbs/target.h"
#include "proto/rails.pb-c.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

#define PART (64 * KIB)
#define IN_TRANSIT_MAX 256

static struct error error;

static uint32_t below(unsigned *seed, uint32_t limit)
{
    return (uint32_t)rand_r(seed) % limit;
}

/* A sender, a receiver and ACKs that move at random speeds. */
START_TEST(credits_never_overrun_or_deadlock)
{
    unsigned seed = (unsigned)_i;
    uint32_t receives = _i % 2 ? 16 + below(&seed, 240) : 16;
    uint32_t most_slots = 1 + below(&seed, 17);
    struct credits credits = {.peer_receives = receives};
    struct batch unacknowledged = {0};
    uint32_t transit[IN_TRANSIT_MAX];
    uint32_t sent = 0, read = 0, unread_slots = 0, acks = 0;
    bool holds = true;
    for (int step = 0; step < 20000; step++) {
        uint32_t slots = below(&seed, most_slots);
        slots = MIN(slots, credits_free_slots(&credits));
        uint32_t who = below(&seed, step / 500 % 2 ? 3 : 30);
        if (who == 0 && read < sent) {
            slots = transit[read++ % IN_TRANSIT_MAX];
            unread_slots -= slots;
            if (batch_add(&unacknowledged, receives, slots)) {
                unacknowledged = (struct batch){0};
                acks++;
            }
        } else if (who == 1 && acks) {
            acks--;
            holds &= credits_return(&credits);
        } else if (credits_has_receive(&credits)) {
            credits_take(&credits, slots);
            transit[sent++ % IN_TRANSIT_MAX] = slots;
            unread_slots += slots;
        }
        holds &= sent - read + unacknowledged.receives + ACKS_IN_FLIGHT_MAX <= receives;
        holds &= unread_slots <= RING_SLOTS && acks <= ACKS_IN_FLIGHT_MAX;
        if (read == sent && !acks)
            holds &= credits_has_receive(&credits) && credits_free_slots(&credits);
    }
    ck_assert(holds);
    ck_assert_uint_gt(read, 1000);
    ck_assert(!credits_return(&(struct credits){.peer_receives = 16}));
}
END_TEST

#define RESENDABLE 100

struct stream_write {
    uint64_t position;
    size_t size;
    uint8_t data[30];
};

/* A lane that the sender has left may lose its writes, or deliver them much later. */
START_TEST(a_stream_that_changes_lanes_arrives_once_and_in_order)
{
    unsigned seed = (unsigned)_i;
    static struct stream_write lanes[2][RESENDABLE];
    size_t counts[2] = {0}, unread = 0, present = 0;
    struct stream stream = {0};
    bool holds = true;
    for (int step = 0; step < 20000; step++) {
        uint32_t what = below(&seed, 100);
        size_t lane = what % 2;
        if (what < 20) {
            for (uint32_t left = below(&seed, 60); left; left--)
                byte_queue_append(&stream.kept,
                                  (struct bytes){&(uint8_t){stream_end(&stream) % 251}, 1});
        } else if (what < 22) {
            present = !present;
            counts[present] = unread = 0;
            stream_rewind(&stream);
        } else if (what < 60) {
            struct bytes unsent = stream_unsent(&stream);
            struct stream_write write = {.position = stream.sent};
            write.size = MIN(MIN(unsent.size, sizeof(write.data)), RESENDABLE - unread);
            if (!write.size)
                continue;
            memcpy(write.data, unsent.data, write.size);
            lanes[present][counts[present]++] = write;
            unread += write.size;
            stream_advance(&stream, write.size, RESENDABLE);
        } else if (counts[lane]) {
            struct stream_write write = lanes[lane][0];
            memmove(lanes[lane], lanes[lane] + 1, --counts[lane] * sizeof(write));
            unread -= lane == present ? write.size : 0;
            uint64_t expected = stream.received;
            struct bytes news = {write.data, write.size};
            holds &= stream_receive(&stream, write.position, &news);
            for (size_t i = 0; i < news.size; i++)
                holds &= news.data[i] == (expected + i) % 251;
        }
    }
    ck_assert(holds);
    ck_assert_uint_gt(stream.received, 20000);
    ck_assert(!stream_receive(&stream, stream.received + 1, &(struct bytes){0}));
    byte_queue_release(&stream.kept);
}
END_TEST

static char regions[3];

static uint64_t part_size(const struct target_keys *keys, const void *memory)
{
    (void)keys, (void)memory;
    return PART;
}

static uint32_t key_at(const struct target_keys *keys, const void *memory, uint64_t offset,
                       size_t rail)
{
    (void)keys;
    return (uint32_t)(((const char *)memory - regions) << 28 | rail << 24 | offset / PART);
}

static struct wire_target describe(const struct range_list *list, rail_set rails)
{
    struct target_keys keys = {rails, true, part_size, key_at};
    struct wire_target description;
    ck_assert(target_describe(list, list->bytes, &keys, &description, &error));
    return description;
}

static struct range_list *list_of(struct range range)
{
    struct range_list *list = range_list_new(1, range.indexes ? range.count : 0, &error);
    ck_assert(range_list_add(list, &range, INT64_MAX, &error));
    return list;
}

static size_t described_size(struct range range, rail_set rails)
{
    struct range_list *list = list_of(range);
    struct wire_target description = describe(list, rails);
    free((void *)description.scatter.data);
    free(list);
    return description.scatter.size;
}

START_TEST(descriptions_are_compact)
{
    struct range range = {.memory = regions, .offset = 5 * GIB, .length = PART, .count = 1};
    ck_assert_uint_eq(described_size(range, 1), 0);
    ck_assert_uint_eq(described_size(range, 0xf0), 4 + 4 * 4);
    range.offset++;
    ck_assert_uint_gt(described_size(range, 1), 0);
    range = (struct range){.memory = regions, .length = 2, .count = 100000, .stride = 4};
    ck_assert_uint_lt(described_size(range, 1), 80);
    uint32_t *indexes = calloc(range.count, sizeof(*indexes));
    range.indexes = indexes;
    ck_assert_uint_lt(described_size(range, 1), 4 * range.count + 80);
    free(indexes);
}
END_TEST

static struct range_list *random_list(unsigned *seed)
{
    uint32_t indexes[6];
    struct range_list *list = range_list_new(5, 5 * ARRAY_SIZE(indexes), &error);
    for (uint32_t left = 1 + below(seed, 5); left; left--) {
        for (size_t i = 0; i < ARRAY_SIZE(indexes); i++)
            indexes[i] = below(seed, 50);
        struct range range = {.memory = &regions[below(seed, 3)]};
        range.offset = below(seed, 2) * 4 * GIB + below(seed, MIB);
        range.length = 1 + below(seed, 3 * PART);
        range.count = 1 + below(seed, ARRAY_SIZE(indexes));
        range.stride = below(seed, 4 * PART);
        range.indexes = below(seed, 2) ? indexes : NULL;
        ck_assert(range_list_add(list, &range, INT64_MAX, &error));
    }
    return list;
}

START_TEST(every_byte_goes_to_its_place_under_its_key)
{
    unsigned seed = (unsigned)_i;
    struct range one_piece = {.memory = regions, .offset = PART + 5, .length = 900, .count = 1};
    struct range_list *list = _i % 4 ? random_list(&seed) : list_of(one_piece);
    rail_set rails = 1 + below(&seed, _i % 3 ? 7 : ALL_RAILS);
    struct wire_target description = describe(list, rails);
    struct target target;
    ck_assert_msg(target_read(&target, &description, list->bytes, &error), "%s", error.message);
    ck_assert_uint_eq(target.rails, rails);
    struct range_walk walk = {.layout = list};
    for (uint64_t at = 0; at < list->bytes;) {
        size_t rail = below(&seed, RAILS_MAX);
        if (!(rails & RAIL_BIT(rail)))
            continue;
        struct target_piece piece = target_at(&target, at, list->bytes - at, rail);
        struct piece real = range_walk_at(&walk, at, piece.length);
        ck_assert(piece.length && piece.length == real.length && piece.address == real.offset);
        ck_assert_uint_eq(piece.key, key_at(NULL, real.memory, real.offset, rail));
        ck_assert_uint_eq(piece.key,
                          key_at(NULL, real.memory, real.offset + real.length - 1, rail));
        at += piece.length;
    }
    target_release(&target);
    free((void *)description.scatter.data);
    free(list);
}
END_TEST

static const struct {
    uint32_t rails, region;
    uint64_t part_size, first_part, offset, length;
    const char *complaint;
} scatters[] = {
    {2, 0, PART, 1, PART, 100, NULL},
    {0, 0, PART, 1, PART, 100, "no rail"},
    {3, 0, PART, 1, PART, 100, "lacks a key"},
    {32, 0, PART, 1, PART, 100, "too many rails"},
    {2, 1, PART, 1, PART, 100, "unknown region"},
    {2, 0, 0, 1, PART, 100, "impossible size"},
    {2, 0, PART, UINT64_MAX, PART, 100, "impossible size"},
    {2, 0, PART, 1, PART - 1, 100, "begins before"},
    {2, 0, PART, 1, 2 * PART - 99, 100, "past the end"},
    {2, 0, PART, 1, UINT64_MAX, 100, "overflow"},
    {2, 0, PART, 1, PART, 99, "room for 99 bytes of 100"},
};

START_TEST(a_bad_description_is_refused)
{
    Pb__ScatterRegion region = PB__SCATTER_REGION__INIT;
    region.part_size = scatters[_i].part_size;
    region.first_part = scatters[_i].first_part;
    region.n_keys = 2;
    region.keys = (uint32_t[]){7, 8};
    Pb__Range range = PB__RANGE__INIT;
    range.region = scatters[_i].region;
    range.offset = scatters[_i].offset;
    range.length = scatters[_i].length;
    Pb__Scatter scatter = PB__SCATTER__INIT;
    scatter.rail_count = scatters[_i].rails;
    scatter.n_regions = scatter.n_ranges = 1;
    scatter.regions = (Pb__ScatterRegion *[]){&region};
    scatter.ranges = (Pb__Range *[]){&range};
    uint8_t packed[128];
    struct wire_target description = {.scatter = {packed, pb__scatter__pack(&scatter, packed)}};
    struct target target;
    ck_assert(target_read(&target, &description, 100, &error) == !scatters[_i].complaint);
    if (scatters[_i].complaint)
        ck_assert_msg(strstr(error.message, scatters[_i].complaint), "%s", error.message);
    target_release(&target);
}
END_TEST

START_TEST(a_short_description_needs_a_key_for_each_rail)
{
    const uint8_t packed[16] = {0, 0x05};
    for (size_t size = 1; size <= sizeof(packed); size++) {
        struct target target;
        struct wire_target description = {.scatter = {packed, size}};
        ck_assert(target_read(&target, &description, 100, &error) == (size == 12));
    }
}
END_TEST

static struct setup_message sent;
static struct setup_message received;

static void fill_offer(void)
{
    sent = (struct setup_message){.kind = SETUP_OFFER, .offer.count = RAILS_MAX};
    for (struct rail *rail = sent.offer.rails; rail < sent.offer.rails + RAILS_MAX; rail++) {
        rail->port = UINT8_MAX;
        rail->lid = UINT16_MAX;
        rail->needs_grh = true;
        rail->mtu = 4096;
        rail->max_message = UINT32_MAX;
        rail->address_count = RAIL_ADDRESSES_MAX;
        memset(rail->device, 'x', sizeof(rail->device) - 1);
        for (size_t i = 0; i < RAIL_ADDRESSES_MAX; i++) {
            rail->addresses[i].type = IBV_GID_TYPE_ROCE_V2;
            rail->addresses[i].gid.raw[i] = 1;
        }
    }
}

static bool crosses(void)
{
    uint8_t packed[SETUP_MESSAGE_MAX];
    struct bytes message = {packed, setup_message_write(&sent, packed)};
    return setup_message_read(message, &sent.offer, &sent.offer, &received, &error);
}

START_TEST(the_largest_offer_crosses_and_an_impossible_one_does_not)
{
    fill_offer();
    ck_assert(crosses());
    const struct rail *rail = &received.offer.rails[RAILS_MAX - 1];
    ck_assert(rail->lid == UINT16_MAX && rail->needs_grh && rail->addresses[7].gid.raw[7] == 1);
    ck_assert_str_eq(rail->device, sent.offer.rails[0].device);
    sent.offer.rails[3].mtu = 1500;
    ck_assert(!crosses());
    fill_offer();
    sent.offer.rails[3].address_count = 0;
    ck_assert(!crosses());
    fill_offer();
    sent.offer.rails[3].max_message = 0;
    ck_assert(!crosses());
}
END_TEST

START_TEST(a_lane_must_fit_the_offers)
{
    fill_offer();
    sent.kind = SETUP_LANE;
    sent.plan.rails = (struct rail_pair){1, 2, 3, 4};
    sent.end_count = 2;
    sent.ends[0] = (struct lane_end){17, 5, 0x1234, 16};
    sent.ends[1] = (struct lane_end){18, 6, 0x1235, 255};
    sent.chosen_count = PATHS_MAX;
    ck_assert(crosses());
    ck_assert_mem_eq(&received.plan.rails, &sent.plan.rails, sizeof(sent.plan.rails));
    ck_assert_mem_eq(received.ends, sent.ends, sizeof(sent.ends));
    sent.chosen[5].follower_rail = RAILS_MAX;
    ck_assert(!crosses());
    sent.chosen_count = 0;
    sent.ends[1].receives = ACKS_IN_FLIGHT_MAX;
    ck_assert(!crosses());
}
END_TEST

START_TEST(a_whole_lanes_losses_fit_one_message)
{
    sent = (struct setup_message){.kind = SETUP_LOST, .lost_count = LANE_RECEIVES_MAX};
    for (uint32_t i = 0; i < LANE_RECEIVES_MAX; i++)
        sent.lost[i] = (struct lost_content){UINT32_MAX - i, UINT64_MAX - i};
    ck_assert(crosses());
    ck_assert_uint_eq(received.lost_count, LANE_RECEIVES_MAX);
    ck_assert(received.lost[254].index == UINT32_MAX - 254);
    ck_assert(received.lost[254].bytes == UINT64_MAX - 254);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_stream_that_changes_lanes_arrives_once_and_in_order, 0, 8);
    tcase_add_test(tests, a_short_description_needs_a_key_for_each_rail);
    tcase_add_test(tests, a_whole_lanes_losses_fit_one_message);
    tcase_add_loop_test(tests, credits_never_overrun_or_deadlock, 0, 16);
    tcase_add_test(tests, descriptions_are_compact);
    tcase_add_loop_test(tests, every_byte_goes_to_its_place_under_its_key, 0, 24);
    tcase_add_loop_test(tests, a_bad_description_is_refused, 0, ARRAY_SIZE(scatters));
    tcase_add_test(tests, the_largest_offer_crosses_and_an_impossible_one_does_not);
    tcase_add_test(tests, a_lane_must_fit_the_offers);
}
