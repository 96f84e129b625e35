"""What only RDMA has: devices, ports, rails, registrations and queues. test_paths.py has the faults
that a link survives.
"""

import contextlib

import pytest
from harness import KIB, MIB, eventually, fails, pattern
from harness.cluster import PATIENT
from rdma_scenes import (
    BOTH_RAILS,
    BREAK_BUSY_CONNECTIONS,
    FEW_RETRIES,
    FIRST_RAIL,
    NOBODY,
    SECOND_RAIL,
    SHORT_QUEUES,
    SMALL_CHUNKS,
    Flow,
    changed,
    link_of,
    packets,
    port_down,
    rails_of,
    start,
    wait_for_both_rails,
)

pytestmark = pytest.mark.guests


@pytest.mark.roce
def test_the_device_carries_the_bytes_in_chunks_at_the_smaller_mtu(lab):
    a, b = start(lab, {**FIRST_RAIL, "rdma.chunk_size": "8K"}, {**FIRST_RAIL, "rdma.mtu": 1024})
    flow = Flow(a, b, MIB)
    flow.move()
    (rail,) = link_of(a)["rails"]
    assert (rail["mtu"], rail["peer_mtu"], rail["path_mtu"]) == (4096, 1024, 1024)
    assert (rail["address"], rail["peer_address"]) == (a.host.address, b.host.address)

    before = packets(b, "rxe0")
    with a.counting() as sender, b.counting() as receiver:
        flow.move()
    assert packets(b, "rxe0") - before >= MIB // 1024
    assert sender["rdma_sent_bytes"] == receiver["rdma_received_bytes"] == MIB
    assert MIB // (8 * KIB) <= sender["work_requests"] < MIB // (4 * KIB)
    for growth in (sender, receiver):
        assert growth["registrations"] == growth["copied_bytes"] == growth["tcp_sent_bytes"] == 0


def test_ports_with_different_mtus_agree(lab):
    # Soft-RoCE takes its MTU from the interface.
    with changed(lab.hosts[1], "ip link set eth1 mtu 1500", "ip link set eth1 mtu 9000"):
        a, b = lab.pair(SECOND_RAIL)
        Flow(a, b, 100 * KIB).move()
        assert [link_of(daemon)["rails"][0]["path_mtu"] for daemon in (a, b)] == [1024, 1024]


def test_regions_are_registered_in_parts_and_pieces_cross_their_edges(lab):
    size = 600 * KIB
    limits = [{**BOTH_RAILS, "rdma.max_registration": limit} for limit in ("64K", "100K")]
    a, b = start(lab, limits[0], {**limits[1], "rdma.queue_depth": 16})
    wait_for_both_rails(a, b)
    flow = Flow(a, b, size)
    flow.move()
    assert a.counters()["live_registrations"] >= 2 * 10
    assert b.counters()["live_registrations"] >= 2 * 6

    # More pieces than a send queue holds, some inline and some not, in bulk and then as small ones.
    for step, (length, count) in enumerate([(3, 9000), (1001, 300), (3, 700), (1001, 9)]):
        places = [(11 * i) % (count + 1) for i in range(count)]
        pieces = [flow.source.range(64 * KIB - 500, length, count=count, stride=length + 5)]
        flow.source.fill(1)
        flow.target.fill(2)
        flow.producer.publish("y", length * count, ranges=pieces, lend=True, step=step)
        into = [flow.target.range(100 * KIB - 9, length, indexes=places, stride=length + 1)]
        flow.reader.receive(a, "y", ranges=into, step=step)
        source, expected = pattern(1, size), bytearray(pattern(2, size))
        for i, place in enumerate(places):
            start_at = 64 * KIB - 500 + i * (length + 5)
            end_at = 100 * KIB - 9 + place * (length + 1)
            expected[end_at : end_at + length] = source[start_at : start_at + length]
        assert flow.target.read() == expected

    for daemon in (a, b):
        daemon.close_clients()
    for daemon in (a, b):
        daemon.wait_for(live_registrations=0, registered_bytes=0, links_lost=0)


@pytest.mark.parametrize("lanes", [1, 2])
def test_rails_pair_in_any_order_and_share_the_bytes(lab, lanes):
    first = {**SHORT_QUEUES, "rdma.lanes_per_rail": 2}
    a, b = start(lab, first, {**first, "rdma.device": "rxe1,rxe0", "rdma.lanes_per_rail": lanes})
    wait_for_both_rails(a, b)
    before = [packets(b, device) for device in ("rxe0", "rxe1")]
    Flow(a, b).move()
    for device, earlier in zip(("rxe0", "rxe1"), before, strict=True):
        assert packets(b, device) - earlier >= 12
    assert sum(rail["received_bytes"] for rail in link_of(b)["rails"]) == 512 * KIB
    for daemon in (a, b):
        daemon.wait_for(queue_pairs=1 + 2 * lanes)


def test_a_transfer_registers_only_the_parts_that_it_touches(lab):
    a, b = lab.pair({**FIRST_RAIL, "rdma.max_registration": "64K"})
    flow = Flow(a, b, 4 * MIB)
    flow.source.fill(1)
    flow.producer.publish("y", buffer=flow.source, lend=True)
    wanted = [{"offset": MIB + 32 * KIB, "length": 64 * KIB}]
    flow.reader.receive(a, "y", selection=wanted, ranges=[flow.target.range(0, 64 * KIB)])
    # A buffer begins after a guard band, so each end touches two of its 65 parts.
    assert [daemon.counters()["registrations"] for daemon in (a, b)] == [2, 2]


def test_two_rails_meet_one_that_reaches_only_one_of_them(lab, lanes_per_rail):
    a, b = start(lab, BOTH_RAILS, SECOND_RAIL)
    Flow(a, b).move()
    Flow(b, a).move()
    assert rails_of(a) == [("rxe1", "rxe1")]
    a.wait_for_log("rail rxe0 reaches no rail of the peer")
    for daemon in (a, b):
        daemon.wait_for(queue_pairs=1 + lanes_per_rail)


def test_two_rails_share_one_that_reaches_both(lab):
    # Two devices on one cable: the second sits on a macvlan.
    only_own_arp = "/proc/sys/net/ipv4/conf/all/arp_ignore"
    add = f"""ip link add twin link eth1 up type macvlan mode bridge
        ip address add 198.51.100.3/24 dev twin noprefixroute
        ip route add 198.51.100.0/24 dev twin metric 9
        echo 1 >{only_own_arp}
        rdma link add rxe2 type rxe netdev twin"""
    remove = f"rdma link delete rxe2; ip link delete twin; echo 0 >{only_own_arp}"
    with changed(lab.hosts[0], add, remove):
        a, b = start(lab, {"rdma.device": "rxe1,rxe2"}, {**SECOND_RAIL, **SMALL_CHUNKS})
        Flow(a, b).move()
        eventually(lambda: len(rails_of(a)) == len(rails_of(b)) == 2)
        before = [packets(a, device) for device in ("rxe1", "rxe2")]
        Flow(b, a).move()
        assert rails_of(a) == [("rxe1", "rxe1"), ("rxe2", "rxe1")]
        for device, earlier in zip(("rxe1", "rxe2"), before, strict=True):
            assert packets(a, device) - earlier >= 8


@pytest.mark.roce
def test_rails_that_reach_nothing_say_so(lab):
    a, b = start(lab, {"rdma.device": "rxe0", **FEW_RETRIES}, {**SECOND_RAIL, **FEW_RETRIES})
    result = b.ctl("ping", a.address, check=False)
    assert result.returncode == 1
    for phrase in ("no RDMA path works", "192.0.2.1", "198.51.100.2"):
        assert phrase in result.stderr


@pytest.mark.plain_rxe
def test_a_gid_that_comes_back_at_another_index_is_found(lab):
    a, b = lab.pair({**SECOND_RAIL, **SHORT_QUEUES})
    flow = Flow(a, b)
    flow.move()
    index = link_of(a)["rails"][0]["gid_index"]
    gids = "/sys/class/infiniband/rxe1/ports/1/gids"
    shuffle = f"""ip -4 address flush dev eth1; ip address add 203.0.113.1/24 dev eth1
        until grep -q cb00:7101 {gids}/{index}; do sleep 0.05; done
        ip address add 198.51.100.1/24 dev eth1"""
    restore = "ip -4 address flush dev eth1; ip address add 198.51.100.1/24 dev eth1"
    with contextlib.ExitStack() as faults:
        with flow.half_moved():
            faults.enter_context(changed(a.host, shuffle, restore))
            a.wait_for_log(f"no longer at GID index {index}")
        (rail,) = link_of(a)["rails"]
        assert rail["address"] == "198.51.100.1"
        assert rail["gid_index"] != index


def test_auto_falls_back_when_the_device_is_removed_and_older_regions_return(lab):
    retrying = {"daemon.transport": "auto", "timeouts.rdma_retry": "500ms", "timeouts.peer": "12s"}
    a, b = lab.pair({**SECOND_RAIL, **SHORT_QUEUES, **retrying})
    flow = Flow(a, b)
    flow.move()
    registrations = a.counters()["live_registrations"]
    add = "rdma link add rxe1 type rxe netdev eth1; chmod a+rw /dev/infiniband/*"
    with contextlib.ExitStack() as faults:
        with flow.half_moved():
            # This returns only once the daemon has closed the device.
            faults.enter_context(changed(a.host, "rdma link delete rxe1", add))
            a.wait_for_log("rxe1 was removed")
        assert link_of(b)["transport"] == "tcp"
        assert "rdma.device" in link_of(b)["fallback_reason"]
        a.wait_for(live_registrations=0, queue_pairs=0, tensors=0)

    def moves_by_rdma():
        with b.counting() as growth:
            flow.move()
        return growth["rdma_received_bytes"] >= flow.source.size

    eventually(moves_by_rdma)
    assert a.counters()["live_registrations"] == registrations


def limited_pair(lab, limit, settings=None):
    """Only the second daemon has the limit."""
    settings = {**PATIENT, **(settings or {})}
    wrapper = ["prlimit", f"--memlock={limit}"]
    return lab.daemon(settings, 0), lab.daemon(settings, 1, user=NOBODY, wrapper=wrapper)


def test_idle_registrations_make_room_at_both_ends_of_a_transfer(lab):
    a, b = limited_pair(lab, 2 * MIB)
    flows = [Flow(*ends, 400 * KIB) for _ in range(3) for ends in ((a, b), (b, a))]
    waiting = Flow(a, b, 400 * KIB)
    waiting.step = 100
    receive = waiting.ask()
    a.wait_for(parked_requests=1)
    for flow in flows + flows[:2]:
        arrival = flow.ask()
        flow.publish()
        arrival.wait()
        flow.a.wait_for(tensors=0)
    waiting.publish()
    receive.wait()
    counters = b.counters()
    assert counters["registrations"] > counters["live_registrations"]
    assert counters["links_lost"] == counters["paths_lost"] == 0


def test_memory_that_fits_the_limit_only_once_uses_one_rail(lab):
    # This leaves room for the queues, which a real adapter counts against the limit too.
    size = 2100 * KIB
    a, b = limited_pair(lab, 4 * MIB)
    wait_for_both_rails(a, b)
    Flow(a, b, size).move()
    assert sorted(rail["received_bytes"] for rail in link_of(b)["rails"]) == [0, size]
    Flow(b, a, size).move()
    assert sorted(rail["sent_bytes"] for rail in link_of(b)["rails"]) == [0, size]


@pytest.mark.parametrize("limited_end", ["reader", "holder"])
@pytest.mark.parametrize("dialler", ["reader", "holder"])
def test_auto_sends_what_cannot_be_registered_by_tcp_and_says_why(lab, limited_end, dialler):
    free, limited = limited_pair(lab, 2 * MIB, {"daemon.transport": "auto"})
    a, b = (free, limited) if limited_end == "reader" else (limited, free)
    first, second = (b, a) if dialler == "reader" else (a, b)
    first.ctl("ping", second.address)
    # The first fits the limit only without the link's own buffers, and so fails late.
    for size in (2 * MIB, 3 * MIB):
        with b.counting() as growth:
            Flow(a, b, size).move()
        assert (growth["tcp_received_bytes"], growth["rdma_received_bytes"]) == (size, 0)
    with b.counting() as growth:
        Flow(a, b, 64 * KIB).move()
    assert (growth["tcp_received_bytes"], growth["rdma_received_bytes"]) == (0, 64 * KIB)
    assert link_of(limited)["transport"] == "rdma"
    assert "locked-memory limit is 2" in link_of(limited)["fallback_reason"]
    assert "cannot register" in link_of(free)["fallback_reason"]
    limited.wait_for_log("some tensors go by TCP")
    b.wait_for(links_made=1, links_lost=0)


def test_the_tcp_path_breaks_alone_and_its_transfers_go_on(lab):
    a, b = limited_pair(lab, 2 * MIB, {"daemon.transport": "auto", "tcp.encrypt": "no"})
    flows = Flow(a, b, 6 * MIB), Flow(b, a, 6 * MIB)
    breaker = a.host.spawn(["python3", "-c", BREAK_BUSY_CONNECTIONS, str(a.process.pid), "6"])
    while breaker.returncode is None:
        for flow in flows:
            flow.move()
    assert breaker.wait() == 0
    for daemon in (a, b):
        assert daemon.counters()["paths_lost"] >= 3
        daemon.wait_for(links_made=1, links_lost=0)


def test_a_cut_cable_under_the_tcp_path_fails_only_its_transfers(lab):
    settings = {"daemon.transport": "auto", "timeouts.peer": "4s", "timeouts.grace": "6s"}
    a, b = limited_pair(lab, 2 * MIB, settings)
    wait_for_both_rails(a, b)
    large, small = Flow(a, b, 3 * MIB), Flow(a, b, 64 * KIB)
    large.move()
    with port_down(b.host, "eth0"):
        receive = large.ask()
        large.publish()
        with fails("UNAVAILABLE", "no TCP connection"):
            receive.wait()
        large.producer.remove("x", step=large.step)
        small.step = 100
        small.move()
    wait_for_both_rails(a, b)
    large.move()
    b.wait_for(links_made=1, links_lost=0)


def test_the_locked_memory_limit_fails_one_transfer_and_is_named(lab):
    a, b = limited_pair(lab, 2 * MIB)
    small, large = Flow(a, b, 64 * KIB), Flow(a, b, 4 * MIB)
    receive = large.ask()
    large.publish()
    with fails("RESOURCE_EXHAUSTED", "register", "locked-memory limit is 2", "LimitMEMLOCK"):
        receive.wait()
    large.producer.remove("x", step=1)
    small.move()

    large.reader.publish("back", buffer=large.target, lend=True)
    with fails("RESOURCE_EXHAUSTED", "locked-memory limit is 2"):
        large.producer.receive(b, "back", into=large.source)
    b.wait_for(links_lost=0, tensors=1)

    checks = b.client().query("doctor")["checks"]
    (failed,) = (check for check in checks if not check["ok"])
    assert failed["check"] == "locked memory"
    assert "LimitMEMLOCK" in failed["remedy"]


@pytest.mark.roce
def test_status_and_doctor_explain_ports_that_are_not_used(lab):
    def complaints(daemon):
        checks = daemon.client().query("doctor")["checks"]
        return {check["check"]: check["detail"] for check in checks if not check["ok"]}

    assert [port["used"] for port in lab.daemon().status()["ports"]] == [True, True]
    plain = lab.daemon(FIRST_RAIL)
    first, second = plain.status()["ports"]
    assert (first["device"], first["used"], first["address"]) == ("rxe0", True, "192.0.2.1")
    assert (second["device"], second["used"]) == ("rxe1", False)
    assert "rdma.device" in second["reason"]
    assert complaints(plain) == {}

    auto = {"daemon.transport": "auto"}
    wrong = lab.daemon({**auto, "rdma.device": "rxe1,mlx5_7", "rdma.gid_index": 9})
    found = complaints(wrong)
    assert "mlx5_7" in found["device"]
    assert "rdma.gid_index 9" in found["address"]
    with port_down(wrong.host):
        assert "rxe1 port 1 is down" in complaints(wrong)["port"]
    with changed(plain.host, "chmod o-rw /dev/infiniband/*", "chmod o+rw /dev/infiniband/*"):
        assert "/dev/infiniband/uverbs" in complaints(lab.daemon(auto, user=NOBODY))["permissions"]


def test_many_peers_bursting_at_a_stopped_daemon_overrun_nothing(lab):
    count, size = 300, 500  # more writes than a lane has receives
    target = lab.daemon(PATIENT)
    senders = [lab.daemon(PATIENT, on=1) for _ in range(3)]
    reader, producers = target.client(), [sender.client() for sender in senders]
    receives = []
    for sender, producer in zip(senders, producers, strict=True):
        producer.publish("x", size, step=-1)
        reader.receive(sender, "x", step=-1)
        receives.append(reader.start_receive(sender, "x", count=count))
    for sender in senders:
        sender.wait_for(parked_requests=count)
    with target.frozen():
        for producer in producers:
            assert producer.start_publish("x", size, count=count).tally(count) == {"OK": count}
        for sender in senders:
            assert 200 * size < sender.counters()["rdma_sent_bytes"] < count * size
    for receive in receives:
        assert receive.tally(count, seed=1, size=size) == {"OK": count}
    target.wait_for(links_made=len(senders), links_lost=0)
