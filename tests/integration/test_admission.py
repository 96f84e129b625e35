"""The reader's daemon bounds what arrives at once. tests/bench/priorities.py has the timings."""

import pytest
from harness import KIB, MIB, eventually
from harness.raw import RawClient, bytes_meta, memfd
from harness.scenes import UNTOUCHED, parked

TIGHT = {"limits.arriving": "1M", "daemon.socket_mode": "0666"}
ONE_BUFFER = pytest.mark.no_tsan  # a flood's receives all write to the same bytes


@pytest.mark.parametrize("low", [False, True])
def test_a_large_tensor_arrives_whole_in_parts(cluster, low):
    a, b = cluster.pair(TIGHT)
    size = 3 * MIB + 5
    a.client().publish("x", size, seed=4, checksum=True)
    with b.counting() as growth:
        b.client().receive(a, "x", seed=4, low_priority=low)
    assert growth["parts_requested"] >= 6
    assert growth[f"{cluster.transport}_received_bytes"] == size
    a.wait_for(tensors=0)
    assert b.counters()["arriving_bytes"] == 0


def test_parts_cut_through_selections_and_scattered_buffers(cluster):
    a, b = cluster.pair(TIGHT)
    piece, count = 300_001, 7
    a.client().publish("x", 2 * piece * count, seed=9)
    reader = b.client()
    buffer = reader.alloc(piece * count, seed=UNTOUCHED)
    slots = [3, 0, 6, 2, 5, 1, 4]
    reader.receive(
        a,
        "x",
        selection=[{"offset": 1, "length": piece, "count": count, "stride": 2 * piece}],
        ranges=[buffer.range(0, piece, indexes=slots, stride=piece)],
        checksum=True,
    )
    for number, slot in enumerate(slots):
        buffer.check(9, offset=slot * piece, length=piece, origin=1 + 2 * piece * number)


def test_receives_that_wait_for_their_publish_hold_up_no_other(local):
    a, b = local.pair(TIGHT)
    reader, producer = b.client(), a.client()
    shape = {"dtype": "uint8", "shape": [200 * KIB]}
    early = [
        parked(a, reader, "x", step=n, seed=n, into=reader.alloc(200 * KIB), **shape)
        for n in range(1, 9)
    ]
    assert 0 < b.counters()["arriving_bytes"] <= MIB // 2
    producer.publish("y", 4 * MIB)
    reader.receive(a, "y", seed=1)
    for step, receive in enumerate(early, 1):
        producer.publish("x", 200 * KIB, seed=step, step=step)
        receive.wait()


def place_behind_a_flood(local, flood_is_low=False, is_low=False, **user):
    """Asks for one tensor after 100 others, and returns how many of them arrive before it."""
    a, b = local.pair(TIGHT, config="[namespace team]\nusers = *\n")
    producer, flooder, reader = RawClient(a), RawClient(b), b.client(**user)
    size, key = 256 * KIB, {"space": b"team", "name": b"x"}
    ranges = [{"region": 1, "length": size}]
    for client in (producer, flooder):
        with memfd(size) as file:
            client.attach(file)
    for step in range(101):
        producer.call(**key, step=step, publish={"meta": bytes_meta(size), "ranges": ranges})
    buffer = reader.alloc(size)
    reader.query("ping", a.address)
    with a.frozen():
        for step in range(100):
            flooder.start(
                **key,
                step=step,
                receive={
                    "peer": a.address.encode(),
                    "buffer": ranges,
                    "low_priority": flood_is_low,
                },
            )
        b.wait_for(receives=100)
        reader.start_receive(a, "x", space="team", step=100, into=buffer, low_priority=is_low)
        b.wait_for(receives=101)
    return [producer.event().id for _ in range(101)].index(producer.last_id)


@pytest.mark.root
@pytest.mark.parametrize("low", [False, True])
@ONE_BUFFER
def test_users_take_turns(local, low):
    assert place_behind_a_flood(local, low, low, user=1) < 50


@ONE_BUFFER
def test_one_users_receives_arrive_in_order(local):
    assert place_behind_a_flood(local) > 50


@ONE_BUFFER
def test_normal_priority_passes_low(local):
    assert place_behind_a_flood(local, flood_is_low=True) < 50


@ONE_BUFFER
def test_low_priority_does_not_starve(local):
    assert place_behind_a_flood(local, is_low=True) < 50


def start_bulk(source, destination, size):
    """Returns receives that fill the window, once their first parts are asked for."""
    source.client().publish("bulk", size, keep=True)
    reader = destination.client()
    buffers = [reader.alloc(size) for _ in range(4)]
    bulk = [reader.start_receive(source, "bulk", seed=1, into=each) for each in buffers]
    eventually(lambda: destination.counters()["parts_requested"])
    return bulk


def test_a_frozen_sender_holds_up_no_other(local):
    a, b = local.pair(TIGHT)
    other = local.daemon()
    other.client().publish("x", 2 * MIB)
    bulk = start_bulk(a, b, 24 * MIB)
    with a.frozen():
        b.client().receive(other, "x", seed=1)
    for each in bulk:
        each.wait()


def test_a_drop_or_a_cancel_between_parts_ends_the_receive(local):
    a, b = local.pair(TIGHT)
    bulk = start_bulk(a, b, 24 * MIB)
    bulk[-1].cancel()
    a.client().remove("bulk")
    assert {each.outcome() for each in bulk} <= {"OK", "ABORTED", "CANCELLED"}
    a.wait_for(tensors=0, parked_requests=0)
    b.wait_for(arriving_bytes=0, links_lost=0)
