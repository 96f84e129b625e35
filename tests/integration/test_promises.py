"""The seven promises, in order. test_access.py has the rest of the sixth."""

import random
import re
import signal

import pytest
from harness import KIB, MIB, fails
from harness.scenes import UNTOUCHED, EndlessCopier, parked, stalled_transfer, transfer, within

SHORT_GRACE = {"timeouts.grace": "200ms"}
# A frame of messages on an unencrypted TCP link, whose first message has the type SETTLE.
SETTLE = re.compile(rb"\x01\0{7}.{4}\0{8}\x10\0\0\0", re.S)


def test_exact_at_every_size_around_a_boundary(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    sizes = [(1 << power) + off for power in (1, 6, 8, 12, 14, 16, 18, 20) for off in (-1, 0, 1)]
    random.Random(1).shuffle(sizes)
    for step, size in enumerate(sizes):
        producer.publish(name, size, seed=step, step=step)
    ops = [
        reader.start_receive(ends[0], name, seed=step, step=step, into=reader.alloc(size))
        for step, size in enumerate(sizes)
    ]
    assert [op.wait().shape for op in ops] == [[size] for size in sizes]


@pytest.mark.parametrize("encrypt", [True, False], ids=["tls", "plain"])
def test_exact_or_failed_when_a_reader_wakes_after_a_drop_and_a_reuse(cluster, large, encrypt):
    a, b = cluster.pair({"tcp.encrypt": encrypt, "timeouts.peer": "3s"})
    for size in (large, 256 * KIB):  # the second fits in the sockets' buffers
        scene = stalled_transfer(a, b, size)
        scene.producer.remove("x")
        if scene.publish.released(0.5):
            scene.lent.fill(2)
        b.thaw()
        assert scene.publish.released() == "dropped"
        scene.lent.fill(2)
        assert scene.receive.outcome() in ("OK", "ABORTED")
        if scene.receive.outcome() == "OK":
            scene.buffer.check(1)
        a.wait_for(parked_requests=0)


def test_a_request_ends_by_its_deadline_and_names_the_cause(ends, name):
    reader = ends[1].client()
    parked(ends[0], reader, "later")  # the link is up, and a later deadline is first in line
    with within(ends[1], 10), fails("DEADLINE_EXCEEDED") as failure:
        reader.receive(ends[0], name, timeout=0.1)
    assert name in failure.value.report
    assert failure.value.json["waited_seconds"] >= 0.1


def test_a_request_ends_though_its_peer_is_frozen(cluster):
    a, b = cluster.pair({**SHORT_GRACE, "timeouts.peer": "1h"})
    reader = b.client()
    cancelled = parked(a, reader, "x", into=reader.alloc(64))
    with a.frozen(), within(b, 10):
        late = reader.start_receive(a, "y", timeout=0.1)
        with fails("CANCELLED"):
            cancelled.cancel().wait()
        assert late.outcome() in ("DEADLINE_EXCEEDED", "UNAVAILABLE")
    transfer(a, b)


def test_each_request_ends_once_when_cancels_race_with_publishes(ends, name):
    count, choose = 60, random.Random(2)
    producer, reader = ends[0].client(), ends[1].client()
    ops = [reader.start_receive(ends[0], name, seed=1 + step, step=step) for step in range(count)]
    published = producer.start_publish(name, 20 * KIB, count=count)
    for op in choose.sample(ops, count // 2):
        op.cancel()
    assert published.tally(count) == {"OK": count}
    for step, op in enumerate(ops):
        if op.outcome() == "CANCELLED":
            op = reader.start_receive(ends[0], name, seed=1 + step, step=step)
        op.wait()
    ends[0].wait_for(tensors=0, parked_requests=0)


@pytest.mark.parametrize("encrypt", [True, False], ids=["tls", "plain"])
def test_a_returned_buffer_stays_quiet_when_a_frozen_sender_wakes(cluster, large, encrypt):
    a, b = cluster.pair({**SHORT_GRACE, "tcp.encrypt": encrypt})
    scene = stalled_transfer(a, b, large)
    a.freeze()
    scene.receive.cancel()
    b.thaw()
    if scene.receive.outcome() != "CANCELLED":
        assert cluster.transport == "rdma", "only an adapter can finish for a frozen daemon"
        scene.receive.wait()
        scene.producer.start_publish("x", buffer=scene.lent, lend=True)
    scene.buffer.fill(UNTOUCHED)
    # The next request on the link, which the sender's late bytes must not reach either.
    successor = scene.reader.start_receive(a, "y", seed=2)
    a.thaw()
    scene.producer.publish("y", large, seed=2)
    successor.wait()
    scene.reader.receive(a, "x", seed=1)
    scene.buffer.check(UNTOUCHED)


def test_a_returned_buffer_stays_quiet_after_a_cancel_in_mid_transfer(pair, large):
    producer, reader = pair[0].client(), pair[1].client()
    producer.publish("x", buffer=producer.alloc(large, seed=1), lend=True, keep=True)
    buffer, outcomes = reader.alloc(large), []
    for timeout in (0.001, 0.004, 0.02):
        outcomes.append(reader.start_receive(pair[0], "x", into=buffer, timeout=timeout).outcome())
        buffer.fill(UNTOUCHED)
        pair[0].wait_for(parked_requests=0)
        transfer(*pair)
        buffer.check(UNTOUCHED)
    assert outcomes[0] != "OK"


def test_nothing_is_lost_until_a_reader_confirms(ends):
    publish = (producer := ends[0].client()).publish("x", buffer=producer.alloc(99, 1), lend=True)
    refuses, dies, confirms = (ends[1].client() for _ in range(3))
    refuses.receive(ends[0], "x", seed=1, confirm_later=True).finish("DATA_LOSS", "disk full")
    dies.receive(ends[0], "x", seed=1, confirm_later=True)
    dies.kill()
    held = confirms.receive(ends[0], "x", seed=1, confirm_later=True)
    assert publish.released(0) is None
    held.finish()
    assert publish.released() == "read"


def test_nothing_is_lost_when_the_readers_daemon_dies_in_mid_transfer(cluster, large):
    a, b = cluster.pair()
    scene = stalled_transfer(a, b, large)
    b.kill()
    with fails("UNAVAILABLE"):
        scene.receive.wait()
    b.start()
    scene.reader.receive(a, "x", seed=1, into=scene.buffer)
    assert scene.publish.released() == "read"


def test_one_clients_death_in_mid_transfer_fails_nobody_else(pair, large):
    a, b = pair
    producer, victim, bystander = a.client(), b.client(), b.client()
    ops = [
        parked(a, client, "x", seed=1, into=client.alloc(large)) for client in (victim, bystander)
    ]
    with b.counting() as growth:
        producer.publish("x", large, keep=True)
        victim.kill()
        producer.kill()
        ops[1].wait()
    assert growth["links_lost"] == 0


def test_a_frozen_peer_delays_no_other(cluster, large):
    a, b = cluster.pair()
    producer, readers = a.client(), [a.client(), cluster.daemon(on=1).client()]
    buffers = [reader.alloc(256 * KIB) for reader in readers]
    producer.publish("y", 256 * KIB, keep=True)
    readers[1].receive(a, "y", seed=1, into=buffers[1])
    scene = stalled_transfer(a, b, large)
    with within(a, 15):  # so half a second's delay of each would show
        for reader, buffer in 15 * list(zip(readers, buffers)):
            reader.receive(a, "y", seed=1, into=buffer)
    assert a.counters()["links_lost"] == 0 and scene.publish.released(0) is None
    b.thaw()
    scene.receive.wait()


@pytest.mark.root  # to trace the daemon
def test_a_reader_has_its_result_before_the_sender_is_told(local):
    """Otherwise the death of the reader's daemon in between would lose the tensor."""
    a, b = local.pair({"tcp.encrypt": False})
    producer, reader = a.client(), b.client()
    buffer = reader.alloc(2 * MIB)
    producer.publish("x", 2 * MIB, seed=1, user_data=b"result")
    tracer = b.trace("-yy", "-xx", "-s", "4096", "-e", "sendto,sendmsg,write,writev")
    reader.receive(a, "x", seed=1, into=buffer)
    a.wait_for(tensors=0)
    tracer.send_signal(signal.SIGINT)
    writes = [
        (socket, bytes.fromhex("".join(re.findall(r"\\x(..)", data))))
        for socket, data in re.findall(
            r"^\w+\(\d+<(UNIX|TCP)[^ ]* (.*)", tracer.finish().stderr, re.M
        )
    ]
    result = [socket == "UNIX" and b"result" in data for socket, data in writes].index(True)
    settle = [socket == "TCP" and bool(SETTLE.search(data)) for socket, data in writes].index(True)
    assert result < settle


def test_busy_workers_hold_up_no_cancel_and_no_small_transfer(local):
    a, b = local.pair({"daemon.workers": 1})
    hog, reader = EndlessCopier(a), b.client()
    copies = [hog.start_copy(checksum) for checksum in (False, True)]
    with fails("CANCELLED"):
        parked(a, reader, "never").cancel().wait()
    transfer(a, b)
    transfer(a, a)
    assert hog.claims() == 2
    assert [hog.cancel(copy) for copy in copies] == ["CANCELLED"] * 2


@pytest.mark.root
def test_no_buffer_shows_another_users_bytes(cluster):
    a, b = cluster.pair({"daemon.socket_mode": "0666"})
    first, second = ((a.client(user=user), b.client(user=user)) for user in (1, 2))
    # The sizes go inline, through the daemons' own buffers, and in bulk. Each time the other user
    # has just moved more bytes under the same name, which a wrong length or cache would show.
    for size in (200, 12 * KIB, 60 * KIB, 300 * KIB):
        first[0].publish("x", size, seed=1, user_data=b"secret")
        first[1].receive(a, "x", seed=1)
        buffer = second[1].alloc(size)
        for short in (size // 2 + 1, 0):
            second[0].publish("x", short, seed=2)
            got = second[1].receive(a, "x", seed=2, into=buffer.fill(UNTOUCHED))
            assert (got.shape, got.user_data) == ([short], b"")
            buffer.check(UNTOUCHED, offset=short, length=size - short, origin=short)


def test_rdma_is_never_silently_replaced(lab):
    strict, automatic = lab.daemon(), lab.daemon({"daemon.transport": "auto"})
    plain = lab.daemon({"daemon.transport": "tcp"}, on=1)
    plain.client().publish("x", keep=True)
    with fails("UNAVAILABLE|FAILED_PRECONDITION", "transport"):
        strict.client().receive(plain, "x", fail_fast=True)
    assert strict.counters()["tcp_received_bytes"] == 0
    assert_falls_back_aloud(automatic, plain)


def test_a_fall_back_to_tcp_is_logged_and_shown(local):
    plain = local.daemon()
    plain.client().publish("x")
    assert_falls_back_aloud(local.daemon({"daemon.transport": "auto"}), plain)


def assert_falls_back_aloud(daemon, plain):
    daemon.client().receive(plain, "x", seed=1)
    (peer,) = daemon.status()["peers"]
    assert peer["transport"] == "tcp" and peer["fallback_reason"]
    daemon.wait_for_log(re.escape(peer["fallback_reason"]))
