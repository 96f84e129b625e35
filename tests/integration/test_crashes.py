"""Clients and daemons that are killed, frozen, restarted or cut off."""

import signal

import pytest
from harness import MIB, eventually, fails
from harness.scenes import UNTOUCHED, parked, stalled_transfer, transfer


@pytest.fixture
def wary(transport):
    """Settings that give up on a silent peer soon, but not on one that is merely emulated."""
    return {"timeouts.peer": "3s" if transport == "rdma" else "1s"}


@pytest.mark.parametrize("forks", [False, True], ids=["alone", "with-a-child"])
def test_a_killed_client_frees_all_but_what_it_published(pair, forks):
    a, b = pair
    victim, other = a.client(), b.client()
    victim.publish("left behind", buffer=victim.alloc(MIB, seed=1, kind="memfd"), lend=True)
    victim.promise("promised/")
    parked(b, victim, "wanted", into=victim.alloc(MIB, kind="memfd"))
    trusting = parked(a, other, "promised/x")
    if forks:
        victim.fork()
    victim.kill()
    with fails("ABORTED", f"pid {victim.process.pid}", "promise"):
        trusting.wait()
    b.wait_for(parked_requests=0)
    a.wait_for(clients=1, regions=1, receives=0)
    other.receive(a, "left behind", seed=1)
    a.wait_for(regions=0, memory_bytes=0, live_registrations=0)


def test_a_stopped_client_stalls_nobody_and_loses_nothing(pair, name):
    a, b = pair
    count = 300
    sleeper = b.client()
    asked = parked(a, sleeper, name, count=count)
    sleeper.process.send_signal(signal.SIGSTOP)
    try:
        assert a.client().start_publish(name, 100, count=count).tally(count) == {"OK": count}
        transfer(a, b, size=MIB)
    finally:
        sleeper.process.send_signal(signal.SIGCONT)
    assert asked.tally(count, seed=1, size=100) == {"OK": count}


def test_a_killed_peer_is_noticed_without_waiting_for_silence(cluster):
    a, b = cluster.pair({"timeouts.peer": "1h"})
    reader = b.client()
    waiting = [parked(a, reader, "x", fail_fast=fail_fast) for fail_fast in (True, False)]
    a.kill()
    for op in waiting:
        with fails("UNAVAILABLE"):
            op.wait()
    with fails("UNAVAILABLE"):
        reader.receive(a, "z", timeout=0.2)
    patient = reader.start_receive(a, "y", seed=2)
    a.start().client().publish("y", seed=2)
    patient.wait()


def test_a_restart_empties_the_table_and_readers_are_told(cluster):
    a, b = cluster.pair()
    producer, reader = a.client(), b.client()
    publish = producer.publish("x", buffer=producer.alloc(64, seed=1), lend=True)
    reference = publish.reference
    reader.receive(None, seed=1, reference=reference, mode="peek")
    a.stop()
    assert publish.released() == "stopped"
    a.start()
    with fails("NOT_FOUND"):
        reader.receive(a, "x", no_wait=True)
    producer.publish("x", seed=2)
    with fails("NOT_FOUND|UNAVAILABLE", "restarted"):
        reader.receive(None, reference=reference)
    reader.receive(a, "x", seed=2)


def test_a_sender_killed_in_mid_transfer_gives_no_part_of_a_tensor(cluster, large):
    a, b = cluster.pair()
    scene = stalled_transfer(a, b, large)
    a.kill()
    b.thaw()
    assert scene.publish.released() == "stopped"
    if scene.receive.outcome() != "UNAVAILABLE":
        assert cluster.transport == "rdma", "only an adapter can finish for a frozen daemon"
        scene.receive.wait()
    a.start()
    scene.producer.publish("x", buffer=scene.lent.fill(2), lend=True)
    scene.reader.receive(a, "x", seed=2, into=scene.buffer)


def test_a_frozen_peer_is_noticed_and_a_retry_counts_once(cluster, wary):
    a, b = cluster.pair(wary)
    producer, reader = a.client(), b.client()
    hasty, patient = parked(a, reader, "y", fail_fast=True), parked(a, reader, "x", seed=1)
    with a.frozen():
        publish = producer.start_publish("x", readers=2)
        with fails("UNAVAILABLE"):
            hasty.wait()
    publish.wait()
    patient.wait()
    reader.receive(a, "x", seed=1)
    a.wait_for(tensors=0, parked_requests=0)


def test_a_cut_in_mid_transfer_heals_and_counts_one_reader(cuttable, wary, large):
    a, b = cuttable.pair(wary)
    scene = stalled_transfer(a, b, large)
    with cuttable.cut():
        b.thaw()
        with fails("UNAVAILABLE"):
            scene.reader.receive(a, "y", fail_fast=True)
    scene.receive.wait()
    assert scene.publish.released() == "read"


def test_a_confirmation_lost_in_a_cut_is_sent_again(cuttable, wary):
    a, b = cuttable.pair({**wary, "timeouts.lease": "1h"})
    producer = a.client()
    publish = producer.publish("x", buffer=producer.alloc(64, seed=1), lend=True)
    held = b.client().receive(a, "x", seed=1, confirm_later=True)
    with cuttable.cut():
        held.finish()
        for daemon in (a, b):
            eventually(lambda daemon=daemon: daemon.counters()["links_lost"])
        assert publish.released(0) is None
    assert publish.released() == "read"


def test_an_unreachable_readers_claim_lapses(cuttable, wary):
    a, b = cuttable.pair({**wary, "timeouts.lease": "100ms"})
    client = a.client()
    client.publish("x")
    b.client().receive(a, "x", seed=1, confirm_later=True)
    with cuttable.cut():
        client.receive(a, "x", seed=1)


def test_a_client_outlives_its_daemon(cluster, large):
    a, b = cluster.pair()
    scene = stalled_transfer(a, b, large)
    reader = scene.reader
    kept = reader.alloc(MIB, seed=5)
    b.kill()
    with fails("UNAVAILABLE"):
        scene.receive.wait()
    scene.buffer.fill(UNTOUCHED)
    with fails("UNAVAILABLE"):
        reader.publish("y")
    b.start()
    reader.publish("y", buffer=kept, lend=True)
    scene.producer.receive(b, "y", seed=5)
    reader.receive(a, "x", seed=1)
    scene.buffer.check(UNTOUCHED)
