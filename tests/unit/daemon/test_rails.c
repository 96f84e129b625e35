/* Choosing ports, addresses and pairs of rails, on the attributes that real adapters report. */
#include "daemon/transport/verbs/pairing.h"
#include "tests/unit/suite.h"

#include <arpa/inet.h>
#include <stdio.h>

#define V1 IBV_GID_TYPE_ROCE_V1
#define V2 IBV_GID_TYPE_ROCE_V2
#define PORTS_MAX 12

static struct rdma_settings settings;
static struct port_facts ports[PORTS_MAX];
static struct port_choice choices[PORTS_MAX];
static struct ibv_gid_entry tables[PORTS_MAX][24];
static size_t used[RAILS_MAX];
static size_t port_count;
static uint64_t locking_limit;

static void reset(void)
{
    settings = (struct rdma_settings){.port = SETTING_AUTO,
                                      .gid_index = SETTING_AUTO,
                                      .mtu = SETTING_AUTO,
                                      .pkey_index = SETTING_AUTO};
    locking_limit = UINT64_MAX;
    port_count = 0;
}

static void add_gid(struct port_facts *port, uint32_t index, uint32_t type, const char *address)
{
    struct ibv_gid_entry *entry = &tables[port - ports][port->gid_count++];
    *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = port->number, .gid_type = type};
    ck_assert_int_eq(inet_pton(AF_INET6, address, entry->gid.raw), 1);
}

/* A ConnectX-6 at 100 Gb/s: mlx5 lists each address as RoCE v1 and then v2. */
static struct port_facts *add_roce(const char *device, uint8_t number)
{
    struct port_facts *port = &ports[port_count];
    *port = (struct port_facts){
        .device = device,
        .number = number,
        .attributes = {.state = IBV_PORT_ACTIVE,
                       .active_mtu = IBV_MTU_1024,
                       .max_msg_sz = GIB,
                       .pkey_tbl_len = 1,
                       .active_width = 2,
                       .active_speed = 32,
                       .link_layer = IBV_LINK_LAYER_ETHERNET,
                       .flags = IBV_QPF_GRH_REQUIRED},
        .gids = tables[port_count++],
    };
    add_gid(port, 0, V1, "fe80::ba59:9fff:fec3:1");
    add_gid(port, 1, V2, "fe80::ba59:9fff:fec3:1");
    return port;
}

static struct port_facts *add_roce_at(const char *device, const char *address)
{
    struct port_facts *port = add_roce(device, 1);
    add_gid(port, 2, V1, address);
    add_gid(port, 3, V2, address);
    return port;
}

/* A ConnectX-7 on NDR InfiniBand. */
static struct port_facts *add_infiniband(const char *device, uint16_t lid, const char *gid)
{
    struct port_facts *port = add_roce(device, 1);
    port->attributes.link_layer = IBV_LINK_LAYER_INFINIBAND;
    port->attributes.flags = 0;
    port->attributes.lid = lid;
    port->attributes.active_mtu = IBV_MTU_4096;
    port->attributes.active_speed = 128;
    port->attributes.pkey_tbl_len = 128;
    port->gid_count = 0;
    add_gid(port, 0, IBV_GID_TYPE_IB, gid);
    add_gid(port, 1, IBV_GID_TYPE_IB, "fe80::");
    return port;
}

static size_t choose(void)
{
    return rails_choose(ports, port_count, &settings, locking_limit, choices, used);
}

static struct endpoint best_of(size_t port)
{
    return (struct endpoint){&choices[port].rail, &choices[port].rail.addresses[0]};
}

static void assert_address(struct endpoint endpoint, const char *expected)
{
    struct endpoint_text text = endpoint_text(endpoint);
    ck_assert_str_eq(text.text, expected);
}

static void assert_rejected(size_t port, enum port_problem problem, const char *phrase)
{
    ck_assert_int_eq(choices[port].problem, problem);
    ck_assert_msg(strstr(choices[port].reason, phrase), "%s", choices[port].reason);
}

START_TEST(roce_prefers_the_routable_v2_address)
{
    add_roce_at("mlx5_0", "::ffff:10.1.2.3");
    ck_assert_uint_eq(choose(), 1);
    ck_assert_uint_eq(best_of(0).address->index, 3);
    assert_address(best_of(0), "10.1.2.3");
    ck_assert_uint_eq(choices[0].rail.mtu, 1024);
    ck_assert(choices[0].rail.gbps == 100);
}
END_TEST

START_TEST(holes_and_link_local_addresses_are_passed_over)
{
    struct port_facts *port = add_roce("mlx5_0", 1);
    add_gid(port, 2, V2, "::");
    add_gid(port, 3, V2, "::ffff:169.254.7.1");
    choose();
    ck_assert_uint_eq(best_of(0).address->index, 1);
    add_gid(port, 7, V2, "fd00:1::5");
    choose();
    assert_address(best_of(0), "fd00:1::5");
    add_gid(port, 12, V1, "::ffff:192.168.1.5");
    add_gid(port, 13, V2, "::ffff:192.168.1.5");
    add_gid(port, 15, V2, "::ffff:10.0.0.5");
    choose();
    ck_assert_uint_eq(best_of(0).address->index, 13);
}
END_TEST

START_TEST(a_full_table_keeps_its_best_addresses)
{
    struct port_facts *port = add_roce("mlx5_0", 1);
    for (uint32_t index = 2; index < 20; index++)
        add_gid(port, index, V2, "fe80::9");
    add_gid(port, 200, V2, "::ffff:10.0.0.5");
    choose();
    ck_assert_uint_eq(choices[0].rail.address_count, RAIL_ADDRESSES_MAX);
    ck_assert_uint_eq(best_of(0).address->index, 200);
}
END_TEST

START_TEST(settings_pin_the_gid_and_lower_the_mtu)
{
    add_roce_at("mlx5_0", "::ffff:10.1.2.3");
    settings.gid_index = 2;
    settings.mtu = 512;
    choose();
    ck_assert_uint_eq(choices[0].rail.address_count, 1);
    ck_assert_int_eq(best_of(0).address->type, V1);
    ck_assert_uint_eq(choices[0].rail.mtu, 512);
    settings.mtu = 4096;
    choose();
    ck_assert_uint_eq(choices[0].rail.mtu, 1024);
    settings.pkey_index = 1;
    ck_assert_uint_eq(choose(), 0);
    assert_rejected(0, PORT_NO_ADDRESS, "rdma.pkey_index 1");
    settings.gid_index = 9;
    ck_assert_uint_eq(choose(), 0);
    assert_rejected(0, PORT_NO_ADDRESS, "rdma.gid_index 9");
}
END_TEST

START_TEST(every_port_that_works_is_used)
{
    struct error fault;
    error_set(&fault, STATUS_UNAVAILABLE, "cannot make a reliable queue pair");
    add_roce("efa_0", 1)->fault = &fault;
    add_infiniband("mlx5_0", 0, "fe80::1")->attributes.state = IBV_PORT_INIT;
    add_infiniband("mlx5_1", 12, "fe80::2");
    add_infiniband("mlx5_2", 13, "fe80::3");
    ck_assert_uint_eq(choose(), 2);
    ck_assert(used[0] == 2 && used[1] == 3);
    assert_rejected(0, PORT_DEVICE_FAULT, "queue pair");
    assert_rejected(1, PORT_NOT_ACTIVE, "initializing");
}
END_TEST

static void add_eight_infiniband_ports(void)
{
    for (uint16_t i = 0; i < 8; i++)
        add_infiniband("mlx5_ib", i + 1, "fe80::1");
}

START_TEST(front_end_and_storage_adapters_are_left_out)
{
    add_roce_at("mlx5_an0", "::ffff:10.0.0.4")->attributes.active_speed = 128;
    add_eight_infiniband_ports();
    add_infiniband("mlx5_storage", 20, "fe80::2")->attributes.active_speed = 64;
    add_roce_at("rxe0", "::ffff:10.0.0.5")->is_software = true;
    ck_assert_uint_eq(choose(), 8);
    ck_assert(used[0] == 1 && used[7] == 8);
    assert_rejected(0, PORT_NOT_CHOSEN, "InfiniBand");
    assert_rejected(9, PORT_NOT_CHOSEN, "faster");
    assert_rejected(10, PORT_NOT_CHOSEN, "Soft-RoCE");
}
END_TEST

START_TEST(among_equal_roce_ports_the_default_route_marks_the_front_end)
{
    add_roce_at("mlx5_0", "::ffff:10.0.0.4")->has_default_route = true;
    add_roce("mlx5_1", 1)->attributes.active_speed = 128;
    ck_assert_uint_eq(choose(), 1);
    assert_rejected(1, PORT_NOT_CHOSEN, "routable");
    add_roce_at("mlx5_2", "::ffff:10.2.0.4");
    ck_assert_uint_eq(choose(), 2);
    add_roce_at("mlx5_3", "::ffff:10.3.0.4");
    ck_assert_uint_eq(choose(), 2);
    assert_rejected(0, PORT_NOT_CHOSEN, "front-end");
}
END_TEST

START_TEST(a_low_locked_memory_limit_gives_fewer_rails_and_lanes)
{
    add_eight_infiniband_ports();
    ck_assert(choose() == 8 && choices[0].rail.lanes == 2);
    locking_limit = 8 * MIB;
    ck_assert(choose() == 2 && choices[0].rail.lanes == 1);
    assert_rejected(7, PORT_NOT_CHOSEN, "locked-memory limit");
    settings.lanes_per_rail = 3;
    ck_assert(choose() == 2 && choices[0].rail.lanes == 3);
}
END_TEST

START_TEST(unsafe_adapters_are_refused_by_name)
{
    ck_assert(strstr(adapter_refusal("ibp3s0", "mlx4_core", IBV_TRANSPORT_IB)->why, "ConnectX-3"));
    ck_assert(strstr(adapter_refusal("mlx4_0", "", IBV_TRANSPORT_IB)->remedy, "ConnectX-4"));
    ck_assert(strstr(adapter_refusal("rdmap0s6", "efa", IBV_TRANSPORT_UNSPECIFIED)->why, "EFA"));
    ck_assert(strstr(adapter_refusal("irdma0", "ice", IBV_TRANSPORT_IWARP)->remedy, "RoCE mode"));
    ck_assert(!adapter_refusal("mlx5_4", "mlx5_core", IBV_TRANSPORT_IB));
}
END_TEST

START_TEST(a_full_partition_and_a_forwarding_lid_are_used)
{
    add_infiniband("mlx5_0", 12, "fec0:0:21:1::1")->full_partition = 3;
    add_infiniband("mlx5_1", 40, "fec0:0:22:2::2");
    add_infiniband("mlx5_2", 41, "fec0:0:23:1::3");
    choose();
    ck_assert_uint_eq(choices[0].rail.pkey_index, 3);
    ck_assert_uint_eq(rail_route(best_of(0), best_of(1), &settings).dlid, 0x22);
    ck_assert_uint_eq(rail_route(best_of(0), best_of(2), &settings).dlid, 41);
}
END_TEST

START_TEST(further_addresses_are_tried_but_no_link_local_one)
{
    add_gid(add_roce_at("a", "::ffff:10.7.0.1"), 5, V2, "fd00:1::1");
    add_gid(add_roce_at("b", "::ffff:10.7.0.2"), 5, V2, "fd00:1::2");
    choose();
    const struct rail *a = &choices[0].rail;
    uint8_t own;
    uint8_t other;
    rails_match(a, &choices[1].rail, &own, &other);
    ck_assert(rails_next_match(a, &choices[1].rail, &own, &other));
    assert_address((struct endpoint){a, &a->addresses[own]}, "fd00:1::1");
    ck_assert(!rails_next_match(a, &choices[1].rail, &own, &other));
    assert_address((struct endpoint){a, &a->addresses[own]}, "10.7.0.1");
}
END_TEST

START_TEST(a_device_list_gives_rails_in_its_order)
{
    add_roce("mlx4_0", 1)->attributes.state = IBV_PORT_DOWN;
    add_roce("mlx4_0", 2);
    add_roce("mlx5_1", 1);
    add_roce("mlx5_10", 1);
    settings.device = (struct string_list){(char *[]){"mlx5_1", "gone", "mlx4_0", "mlx5_1"}, 4};
    ck_assert_uint_eq(choose(), 2);
    ck_assert(used[0] == 2 && used[1] == 1);
    ck_assert(!choices[3].wanted);

    settings.port = 1;
    ck_assert_uint_eq(choose(), 1);
    settings.device = (struct string_list){(char *[]){"mlx4_0:2"}, 1};
    ck_assert_uint_eq(choose(), 1);
    ck_assert_uint_eq(used[0], 1);
}
END_TEST

START_TEST(infiniband_goes_by_lid)
{
    add_infiniband("mlx5_0", 12, "fe80::1");
    struct port_facts *other = add_infiniband("mlx5_1", 40, "fe80::2");
    add_infiniband("mlx5_2", 41, "fec0:0:0:7::3");
    settings.service_level = 3;
    choose();
    ck_assert_uint_eq(choices[0].rail.address_count, 1);
    assert_address(best_of(0), "LID 12");
    struct ibv_ah_attr route = rail_route(best_of(0), best_of(1), &settings);
    ck_assert(route.dlid == 40 && route.sl == 3 && route.port_num == 1 && !route.is_global);

    ck_assert(rail_route(best_of(0), best_of(2), &settings).is_global);
    other->attributes.flags = IBV_QPF_GRH_REQUIRED;
    choose();
    ck_assert(rail_route(best_of(0), best_of(1), &settings).is_global);
    ck_assert(rail_route(best_of(1), best_of(0), &settings).is_global);
}
END_TEST

START_TEST(roce_goes_by_gid_and_crosses_routers)
{
    add_roce_at("mlx5_0", "::ffff:10.1.2.3");
    add_roce_at("mlx5_1", "::ffff:10.9.2.4");
    settings.traffic_class = 106;
    choose();
    struct ibv_ah_attr route = rail_route(best_of(0), best_of(1), &settings);
    ck_assert(route.is_global && route.dlid == 0);
    ck_assert(route.grh.sgid_index == 3 && route.grh.traffic_class == 106);
    ck_assert_uint_ge(route.grh.hop_limit, 64);
    ck_assert_mem_eq(route.grh.dgid.raw, tables[1][3].gid.raw, 16);
}
END_TEST

START_TEST(two_ends_agree_on_a_family_and_a_subnet)
{
    struct port_facts *port = add_roce_at("a", "::ffff:192.168.0.1");
    add_gid(port, 5, V2, "::ffff:10.7.0.1");
    add_gid(port, 7, V2, "fd00:1::1");
    add_roce_at("b", "::ffff:10.7.0.2");
    add_roce_at("c", "fd00:1::2");
    add_infiniband("d", 5, "fe80::1");
    choose();
    const struct rail *a = &choices[0].rail;
    uint8_t own;
    uint8_t other;
    ck_assert(rails_match(a, &choices[1].rail, &own, &other));
    assert_address((struct endpoint){a, &a->addresses[own]}, "10.7.0.1");
    ck_assert(rails_match(a, &choices[2].rail, &own, &other));
    assert_address((struct endpoint){a, &a->addresses[own]}, "fd00:1::1");
    ck_assert(!rails_match(a, &choices[3].rail, &own, &other));
}
END_TEST

START_TEST(pacing_follows_the_speed_and_the_ports_limit)
{
    struct rail fast = {.gbps = 400, .max_message = GIB};
    struct rail slow = {.gbps = 2.5, .is_software = true, .max_message = 8 * MIB};
    struct pacing pacing = rail_pacing(&fast, &fast, &settings);
    ck_assert(pacing.window == 8 * MIB && pacing.chunk == MIB);
    pacing = rail_pacing(&slow, &fast, &settings);
    ck_assert(pacing.window == 256 * KIB && pacing.chunk == 128 * KIB);
    struct rail unknown = {.gbps = 2.5, .max_message = GIB};
    ck_assert_uint_eq(rail_pacing(&unknown, &fast, &settings).window, 2 * MIB);
    settings.chunk_size = 8 * GIB;
    ck_assert_uint_eq(rail_pacing(&fast, &slow, &settings).chunk, 8 * MIB);
    ck_assert_uint_eq(rail_pacing(&fast, &fast, &settings).chunk, GIB);
    settings.bulk_window = MIB;
    ck_assert_uint_eq(rail_pacing(&fast, &fast, &settings).chunk, MIB);
}
END_TEST

static void offer_ports(struct offer *offer, size_t first, size_t count)
{
    for (offer->count = 0; offer->count < count; offer->count++)
        offer->rails[offer->count] = choices[first + offer->count].rail;
}

static struct pairing *pair_ports(size_t leader_count)
{
    static struct offer leader;
    static struct offer follower;
    static struct pairing pairing;
    choose();
    offer_ports(&leader, 0, leader_count);
    offer_ports(&follower, leader_count, port_count - leader_count);
    pairing_init(&pairing, &leader, &follower);
    return &pairing;
}

static void assert_paths(const struct pairing *pairing, enum pair_state state, const char *expected)
{
    struct rail_pair paths[PATHS_MAX];
    char text[64] = "";
    size_t count = pairing_choose(pairing, state, paths);
    for (size_t i = 0; i < count; i++)
        snprintf(text + 4 * i, 9, "%u-%u ", paths[i].leader_rail, paths[i].follower_rail);
    ck_assert_str_eq(text, expected);
}

START_TEST(subnets_pair_rails_in_any_order)
{
    add_roce_at("mlx5_0", "::ffff:10.1.0.1");
    add_roce_at("mlx5_1", "::ffff:10.2.0.1");
    add_roce_at("mlx5_0", "::ffff:10.2.0.2");
    add_roce_at("mlx5_1", "::ffff:10.1.0.2");
    assert_paths(pair_ports(2), PAIR_UNTRIED, "0-1 1-0 ");
}
END_TEST

START_TEST(probes_correct_a_wrong_guess)
{
    for (uint16_t i = 0; i < 4; i++)
        add_infiniband(i % 2 ? "mlx5_1" : "mlx5_0", i + 1, "fe80::1");
    struct pairing *pairing = pair_ports(2);
    assert_paths(pairing, PAIR_UNTRIED, "0-0 1-1 ");
    for (const struct rail_pair *path; (path = pairing_next_useful(pairing));) {
        ck_assert(!pairing_is_settled(pairing));
        pairing_set(pairing, *path,
                    path->leader_rail == path->follower_rail ? PAIR_DEAD : PAIR_PROVEN);
    }
    ck_assert(pairing_is_settled(pairing));
    assert_paths(pairing, PAIR_PROVEN, "0-1 1-0 ");
}
END_TEST

START_TEST(no_pair_is_guessed_while_the_likely_ones_are_only_queued)
{
    for (uint16_t i = 0; i < 12; i++)
        add_infiniband("mlx5_0", i + 1, "fe80::1");
    struct pairing *pairing = pair_ports(6);
    size_t tries = 0;
    for (const struct rail_pair *pair; (pair = pairing_next_useful(pairing)); tries++)
        pairing_set(pairing, *pair, PAIR_TRYING);
    ck_assert_uint_eq(tries, 6);
    pairing_set(pairing, (struct rail_pair){.leader_rail = 2, .follower_rail = 2}, PAIR_DOUBTFUL);
    const struct rail_pair *guess = pairing_next_useful(pairing);
    ck_assert(guess->leader_rail == 2 || guess->follower_rail == 2);
}
END_TEST

START_TEST(two_rails_share_one)
{
    for (uint16_t i = 0; i < 3; i++)
        add_infiniband("mlx5_0", i + 1, "fe80::1");
    assert_paths(pair_ports(1), PAIR_UNTRIED, "0-0 0-1 ");
    struct pairing *pairing = pair_ports(2);
    assert_paths(pairing, PAIR_UNTRIED, "0-0 1-0 ");
    pairing_set(pairing, (struct rail_pair){.leader_rail = 0}, PAIR_TRYING);
    pairing_set(pairing, (struct rail_pair){.leader_rail = 1}, PAIR_PROVEN);
    ck_assert(!pairing_is_settled(pairing));
    assert_paths(pairing, PAIR_PROVEN, "1-0 ");
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, reset, NULL);
    tcase_add_test(tests, roce_prefers_the_routable_v2_address);
    tcase_add_test(tests, holes_and_link_local_addresses_are_passed_over);
    tcase_add_test(tests, a_full_table_keeps_its_best_addresses);
    tcase_add_test(tests, settings_pin_the_gid_and_lower_the_mtu);
    tcase_add_test(tests, every_port_that_works_is_used);
    tcase_add_test(tests, front_end_and_storage_adapters_are_left_out);
    tcase_add_test(tests, among_equal_roce_ports_the_default_route_marks_the_front_end);
    tcase_add_test(tests, a_low_locked_memory_limit_gives_fewer_rails_and_lanes);
    tcase_add_test(tests, unsafe_adapters_are_refused_by_name);
    tcase_add_test(tests, a_full_partition_and_a_forwarding_lid_are_used);
    tcase_add_test(tests, further_addresses_are_tried_but_no_link_local_one);
    tcase_add_test(tests, a_device_list_gives_rails_in_its_order);
    tcase_add_test(tests, infiniband_goes_by_lid);
    tcase_add_test(tests, roce_goes_by_gid_and_crosses_routers);
    tcase_add_test(tests, two_ends_agree_on_a_family_and_a_subnet);
    tcase_add_test(tests, pacing_follows_the_speed_and_the_ports_limit);
    tcase_add_test(tests, subnets_pair_rails_in_any_order);
    tcase_add_test(tests, probes_correct_a_wrong_guess);
    tcase_add_test(tests, no_pair_is_guessed_while_the_likely_ones_are_only_queued);
    tcase_add_test(tests, two_rails_share_one);
}
