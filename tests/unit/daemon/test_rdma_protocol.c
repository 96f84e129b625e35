/* What two ends of an RDMA channel agree on: credits, targets and set-up messages. */
#include "daemon/transport/verbs/credits.h"
#include "daemon/transport/verbs/setup_message.h"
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

static struct wire_target describe(const struct range_list *list, size_t rails)
{
    struct target_keys keys = {rails, part_size, key_at};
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

static size_t described_size(struct range range, size_t rails)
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
    ck_assert_uint_lt(described_size(range, 2), 50);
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
    struct range_list *list = random_list(&seed);
    size_t rails = 1 + below(&seed, 3);
    struct wire_target description = describe(list, rails);
    struct target target;
    ck_assert_msg(target_read(&target, &description, list->bytes, &error), "%s", error.message);
    struct range_walk walk = {.layout = list};
    for (uint64_t at = 0; at < list->bytes;) {
        size_t rail = below(&seed, (uint32_t)rails);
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
    sent.path = (struct path){1, 2, 3, 4};
    sent.end = (struct lane_end){17, 5, 0x1234, 16};
    sent.chosen_count = PATHS_MAX;
    ck_assert(crosses());
    ck_assert_mem_eq(&received.path, &sent.path, sizeof(sent.path));
    ck_assert_mem_eq(&received.end, &sent.end, sizeof(sent.end));
    sent.chosen[5].follower_rail = RAILS_MAX;
    ck_assert(!crosses());
    sent.chosen_count = 0;
    sent.end.receives = ACKS_IN_FLIGHT_MAX;
    ck_assert(!crosses());
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, credits_never_overrun_or_deadlock, 0, 16);
    tcase_add_test(tests, descriptions_are_compact);
    tcase_add_loop_test(tests, every_byte_goes_to_its_place_under_its_key, 0, 24);
    tcase_add_loop_test(tests, a_bad_description_is_refused, 0, ARRAY_SIZE(scatters));
    tcase_add_test(tests, the_largest_offer_crosses_and_an_impossible_one_does_not);
    tcase_add_test(tests, a_lane_must_fit_the_offers);
}
