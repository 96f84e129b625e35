"""An RDMA link outlives its paths: each closes and returns alone."""

import contextlib

import pytest
from harness import KIB, MIB, eventually, fails
from rdma_scenes import (
    FEW_RETRIES,
    SHORT_QUEUES,
    SMALL_CHUNKS,
    Flow,
    changed,
    port_down,
    rails_of,
    silenced,
    wait_for_both_rails,
)

pytestmark = pytest.mark.guests

# The first carries the ordered lane, and has the address that the daemons dial.
EITHER_CABLE = pytest.mark.parametrize("cable", [0, 1], ids=["first-cable", "second-cable"])
SEARCH_OFTEN = {"timeouts.rdma_retry": "100ms"}


def linked_pair(lab, settings=None):
    a, b = lab.pair({**SEARCH_OFTEN, **(settings or {})})
    wait_for_both_rails(a, b)
    return a, b


def only(cable):
    return [(f"rxe{cable}", f"rxe{cable}")]


def assert_same_link(*daemons):
    for daemon in daemons:
        daemon.wait_for(links_made=1, links_lost=0)


@EITHER_CABLE
@pytest.mark.parametrize("end", [0, 1], ids=["at-holder", "at-reader"])
def test_a_transfer_outlives_its_rail_and_the_rail_returns(lab, cable, end, lanes_per_rail):
    ends = a, b = linked_pair(lab, SHORT_QUEUES)
    flow = Flow(a, b)
    flow.move()
    with contextlib.ExitStack() as faults:
        with flow.half_moved():
            faults.enter_context(port_down(ends[end].host, f"eth{cable}"))
        eventually(lambda: rails_of(a) == rails_of(b) == only(1 - cable))
        Flow(b, a, 100).move()
        flow.move()
    wait_for_both_rails(a, b)
    Flow(b, a).move()
    for daemon in ends:
        daemon.wait_for(queue_pairs=1 + 2 * lanes_per_rail)
    assert_same_link(a, b)


def test_only_a_transfer_that_used_the_rail_is_asked_for_again(lab):
    a, b = linked_pair(lab)
    # A small buffer has a key only for the ordered lane's rail, and a large one for both.
    small, large = Flow(a, b, 4 * KIB), Flow(a, b)
    receives = []
    for name, flow in ("small", small), ("large", large):
        flow.producer.publish(name, flow.source.size, seed=1)
        flow.reader.receive(a, name, 1, into=flow.target)
        receives.append(flow.reader.start_receive(a, name, 2, flow.target, step=1))
    a.wait_for(parked_requests=2)
    with port_down(b.host, "eth0"), b.counting() as growth:
        eventually(lambda: rails_of(a) == only(1))
        for name, flow in ("small", small), ("large", large):
            flow.producer.publish(name, flow.source.size, seed=2, step=1)
        for receive in receives:
            receive.wait()
    assert (growth["parts_repeated"], growth["tensor_requests_sent"]) == (1, 0)
    assert growth["rdma_received_bytes"] == small.source.size + large.source.size
    assert_same_link(a, b)


@EITHER_CABLE
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (FEW_RETRIES, "transport retry counter exceeded"),
        ({"timeouts.peer": "8s"}, "the path has stalled|acknowledged nothing"),
    ],
    ids=["retries-run-out", "adapter-never-gives-up"],
)
def test_a_rail_that_dies_in_silence_is_left_and_found_again(lab, cable, settings, cause):
    a, b = linked_pair(lab, {**SMALL_CHUNKS, **settings})
    flow = Flow(a, b, 400 * KIB)
    flow.move()
    with silenced(a, b, cable):
        flow.move()
        a.wait_for_log(f"RDMA from rxe{cable} .*({cause})")
        assert rails_of(a) == only(1 - cable)
    assert b.counters()["parts_repeated"] >= 1
    wait_for_both_rails(a, b)
    assert_same_link(a, b)


def test_a_cancel_that_waits_for_a_dead_rail_closes_only_that_rail(lab):
    a, b = linked_pair(lab, {**SMALL_CHUNKS, "timeouts.peer": "20s", "timeouts.grace": "12s"})
    flow = Flow(a, b, 200 * KIB)
    flow.move()
    with silenced(a, b, 1):
        receive = flow.ask()
        flow.publish()
        a.wait_for(content_writes=2)
        with fails("CANCELLED"):
            receive.cancel().wait()
        a.wait_for_log("a cancel waits for it")
        flow.reader.receive(a, "x", flow.step, into=flow.target, step=flow.step)
    assert_same_link(a, b)


def test_a_removed_device_comes_back_as_a_new_rail(lab):
    a, b = linked_pair(lab, SHORT_QUEUES)
    flow = Flow(a, b)
    flow.move()
    # This request's key for the old device must not be used on the new one.
    receive = flow.ask()
    a.wait_for(parked_requests=1)
    add = "rdma link add rxe1 type rxe netdev eth1; chmod a+rw /dev/infiniband/*"
    with changed(b.host, "rdma link delete rxe1", add):
        eventually(lambda: rails_of(a) == only(0))
    wait_for_both_rails(a, b)
    flow.publish()
    receive.wait()
    flow.move()
    assert_same_link(a, b)


def test_messages_and_tensors_cross_once_while_cables_fail_in_turn(lab):
    a, b = linked_pair(lab)
    count = 60
    for turn, size in enumerate([0, 100, 20 * KIB, 5 * KIB]):
        name, ends = f"turn{turn}", [(a, b), (b, a)]
        producers = [holder.client() for holder, _ in ends]
        receives = [to.client().start_receive(holder, name, count=count) for holder, to in ends]
        publishes = [producer.start_publish(name, size, count=count) for producer in producers]
        with port_down(ends[turn // 2][0].host, f"eth{turn % 2}"):
            for publish, receive in zip(publishes, receives, strict=True):
                assert publish.tally(count) == {"OK": count}
                assert receive.tally(count, seed=1, size=size) == {"OK": count}
            eventually(lambda: len(rails_of(a)) == 1)
        wait_for_both_rails(a, b)
        for daemon in (a, b):
            daemon.wait_for(tensors=0, parked_requests=0)
    assert_same_link(a, b)


def test_queue_pairs_that_cannot_be_destroyed_delay_no_read(lab):
    # Soft-RoCE holds up ibv_destroy_qp while packets wait for a cable that has no carrier.
    a, b = linked_pair(lab, {"daemon.workers": 1})
    producer = a.client()
    producer.publish("large", 4 * MIB, seed=1)
    producer.publish("here", MIB, seed=2)
    reader = b.client()
    receive = reader.start_receive(
        a, "large", 1, reader.alloc(4 * MIB), shape=[4 * MIB], dtype="uint8"
    )
    eventually(lambda: a.counters()["rdma_sent_bytes"])
    with port_down(b.host):
        eventually(lambda: rails_of(a) == only(0))
        a.client().receive(a, "here", seed=2)
        receive.wait()
    assert_same_link(a, b)
