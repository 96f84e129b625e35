"""Streams within a window, and broadcast."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
from support import (
    PATIENCE,
    await_parked,
    eventually,
    numbers,
    published,
    same,
    sending,
    sent_bytes,
)

WINDOW = 1 << 20


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def layers(count, on_each=lambda: None):
    reused = np.empty(WINDOW // 40, "f4")
    for number in range(count):
        on_each()
        reused[...] = number
        yield f"layer{number}", reused


def test_a_stream_stays_within_its_window(a, b, threads):
    held, holding = [], []
    items = layers(200, lambda: held.append(a.memory().used_bytes))
    writer = threads.submit(a.publish_stream, "model", items, 3, window=WINDOW, timeout=PATIENCE)
    eventually(lambda: len(held) > 10)
    for number, (key, tensor) in enumerate(b.receive_stream(a.address, "model", 3)):
        assert key == f"layer{number}" and (tensor == number).all()
        holding.append(b.memory().used_bytes)
    writer.result()
    assert len(holding) == 200
    assert max(held) <= WINDOW * 1.05 and max(holding) <= WINDOW * 1.05
    eventually(lambda: not a.ls())


def test_a_tensor_larger_than_the_window_travels_alone(a, b, threads):
    model = {"small": numbers(3), "large": numbers(9000), "last": numbers(2, 2).T}
    writer = threads.submit(a.publish_stream, "model", model, window=1000, timeout=PATIENCE)
    assert same(dict(b.receive_stream(a.address, "model")), model)
    writer.result()


def test_the_generators_exception_reaches_the_reader(a, b, threads):
    def broken():
        await_parked(a)
        yield "first", numbers(3)
        raise OSError("the disk is gone")

    writer = threads.submit(a.publish_stream, "model", broken())
    with pytest.raises(tensord.UnknownError, match=r"(?s)the disk is gone.*in broken"):
        list(b.receive_stream(a.address, "model"))
    assert isinstance(writer.exception(), OSError)


def test_a_reader_that_leaves_stops_the_producer(a, b, threads):
    writer = threads.submit(a.publish_stream, "model", layers(200), window=WINDOW, timeout=PATIENCE)
    with contextlib.closing(b.receive_stream(a.address, "model")) as stream:
        next(stream)
    with pytest.raises(tensord.AbortedError):
        writer.result()
    assert published(a) == []


def test_a_reader_that_leaves_blocks_nobody(a, b, c, threads):
    options = {"window": WINDOW, "readers": 2, "timeout": PATIENCE}
    writer = threads.submit(a.publish_stream, "model", layers(100), **options)
    stayer = threads.submit(lambda: [key for key, _ in c.receive_stream(a.address, "model")])
    for _ in b.receive_stream(a.address, "model"):
        break
    assert stayer.result() == [f"layer{number}" for number in range(100)]
    writer.result()


def test_the_producers_error_reaches_a_reader_that_lags(a, b, threads):
    has_begun = threading.Event()

    def broken():
        yield from layers(5)
        has_begun.wait(PATIENCE)
        raise OSError("the disk is gone")

    writer = threads.submit(a.publish_stream, "model", broken(), window=WINDOW)
    stream = b.receive_stream(a.address, "model")
    next(stream)
    has_begun.set()
    assert isinstance(writer.exception(), OSError)
    for reader in stream, b.receive_stream(a.address, "model"):
        with pytest.raises(tensord.UnknownError, match="the disk is gone"):
            list(reader)


def test_a_reader_never_gets_pieces_of_two_runs(a, b, threads):
    has_begun = threading.Event()

    def run(version):
        for number in range(8):
            yield f"w{number}", np.full(WINDOW // 16, version, "f4")
            if version == 1 and number == 2 and has_begun.wait(PATIENCE):
                raise TimeoutError

    first = threads.submit(a.publish_stream, "model", run(1), window=WINDOW)
    slow = b.receive_stream(a.address, "model")
    versions = {next(slow)[1][0]}
    has_begun.set()
    assert isinstance(first.exception(), TimeoutError)
    second = threads.submit(a.publish_stream, "model", run(2), window=WINDOW, timeout=PATIENCE)
    eventually(lambda: published(a))
    with pytest.raises(tensord.Error):
        versions.update(tensor[0] for _, tensor in slow)
    assert versions == {1}
    assert [tensor[0] for _, tensor in b.receive_stream(a.address, "model")] == [2] * 8
    second.result()


def test_a_stream_that_nobody_reads_times_out(a):
    with pytest.raises(tensord.DeadlineExceededError, match="nobody read"):
        a.publish_stream("model", layers(200), window=WINDOW, timeout=0.05)


@pytest.fixture
def readers(start_daemon):
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(start_daemon()) for _ in range(8)]
        clients = [stack.enter_context(each.connect(framework="numpy")) for each in daemons]
        yield daemons, clients, [each.address for each in daemons]


def start_all(threads, clients, ref, hosts, patience=PATIENCE):
    options = {"hosts": hosts, "patience": patience, "timeout": 10 * PATIENCE}
    return [threads.submit(td.receive_broadcast, ref, **options) for td in clients]


def test_eight_readers_cost_the_source_one_copy(a, readers, threads):
    _, clients, hosts = readers
    model = {"w": numbers(1000, 1001), "b": numbers(7, dtype="i2")}
    size = model["w"].nbytes
    with sending(a, size, size * 1.01):
        jobs = start_all(threads, clients, a.publish("model", model, readers=8), hosts)
        assert all(same(job.result(), model) for job in jobs)
    assert max(map(sent_bytes, clients)) <= size * 1.01
    eventually(lambda: not any(td.ls() for td in [a, *clients]))
    for step, value in enumerate([numbers(3), numbers(0), None]):
        jobs = start_all(threads, clients, a.publish("small", value, step, readers=8), hosts)
        assert all(
            job.result() is None if value is None else same(job.result(), value) for job in jobs
        )


def test_a_broadcast_fills_out(a, b, c, threads):
    model = {"w": numbers(600, 500), "b": numbers(7, dtype="i2"), "t": numbers(3, 5)}
    in_place = {key: b.empty(each.shape, each.dtype) for key, each in model.items()}
    some = {"w": np.zeros((600, 500), "f4"), "t": np.zeros((5, 3), "f4").T}
    ref, options = a.publish("model", model, readers=2), {"hosts": [c.address, b.address]}
    with pytest.raises(tensord.InvalidArgumentError, match=r"'w' comes as float32\[600,500\]"):
        c.receive_broadcast(ref, out={"w": some["w"].T}, **options)
    with sending(a, model["w"].nbytes, model["w"].nbytes * 1.01):
        last = threads.submit(b.receive_broadcast, ref, out=in_place, patience=PATIENCE, **options)
        c.receive_broadcast(ref, out=some, patience=PATIENCE, **options)
        assert last.result()["w"] is in_place["w"]
    assert same(in_place, model) and same(some, {key: model[key] for key in some})
    eventually(lambda: not any(td.ls() for td in (a, b, c)))


RELAY = """
    td = tensord.connect(sys.argv[1])
    td.receive_broadcast(tensord.Ref(sys.argv[2]), hosts=sys.argv[3:], patience=999, timeout=9999)
"""


@pytest.mark.parametrize("victim", ["process", "daemon"])
def test_readers_of_a_dead_relay_go_to_the_source(a, readers, threads, script, caplog, victim):
    """The relay dies while it waits for the one before it, and after the next has joined it."""
    daemons, clients, hosts = readers
    x = numbers(1 << 20)
    ref = a.publish("x", x, keep=True)
    with sending(a, 2 * x.nbytes, 2 * x.nbytes):
        relay = script(RELAY, daemons[3].socket, str(ref), *hosts)
        await_parked(clients[2])
        jobs = start_all(threads, clients[4:], ref, hosts)
        await_parked(clients[3], 2)
        os.kill(relay.pid if victim == "process" else daemons[3].pid, signal.SIGKILL)
        jobs += start_all(threads, clients[:3], ref, hosts)
        assert all(same(job.result(PATIENCE / 2), x) for job in jobs)
    assert hosts[3] in caplog.text


def test_a_relay_keeps_nothing_for_a_reader_that_never_comes(a, b, c):
    x = numbers(1 << 20)
    assert same(
        b.receive_broadcast(a.publish("x", x), hosts=[b.address, c.address], patience=0.05), x
    )
    eventually(lambda: not published(b) and b.memory().used_bytes == 0)


def test_a_relay_that_never_joins_is_passed_over(a, b, c):
    x = numbers(1 << 18)
    ref = a.publish("x", x)
    assert same(b.receive_broadcast(ref, hosts=[c.address, b.address], patience=0.05), x)
    with pytest.raises(tensord.InvalidArgumentError, match="rank"):
        b.receive_broadcast(ref, hosts=[c.address])
