"""A call that raises has used no share, however closely it crosses a success."""

import asyncio
import itertools
import sys

import numpy as np
import pytest
import tensord
from support import PATIENCE, await_parked, eventually, frozen, numbers, published, same

X = numbers(4, 32)

# One for each way in which a receive is finished.
WAYS = {
    "new": lambda td: {},
    "in place": lambda td: {"out": td.empty(X.shape)},
    "staged": lambda td: {"out": np.zeros(X.shape[::-1], "f4").T},
    "sliced": lambda td: {"index": np.s_[:4]},
}


def await_arrival(td):
    """Until the daemon has told its client that the tensor is there."""
    phases = ["waiting for the reader to confirm"]
    eventually(lambda: [each["phase"] for each in td.waits()["receives"]] == phases)


def still_there(td, ref):
    return same(td.receive(ref, timeout=PATIENCE), X)


@pytest.mark.parametrize("then", ["os._exit(0)", "time.sleep(1000)"])
def test_a_small_read_counts_though_its_reader_makes_no_further_call(a, b, script, then):
    loans = [a.publish("x", a.empty(4), step, lend=True) for step in range(20)]
    source = f"""
        td = tensord.connect(sys.argv[1])
        for step in range(20):
            td.receive(sys.argv[2], "x", step)
        {then}
    """
    script(source, b.socket, a.address)
    assert [loan.released.result(PATIENCE) for loan in loans] == ["read"] * 20


@pytest.mark.parametrize("way", WAYS)
def test_a_task_that_is_cancelled_after_the_tensor_has_arrived(a, b, way):
    async def main():
        task = asyncio.ensure_future(b.receive_async(a.address, "x", **WAYS[way](b)))
        await asyncio.sleep(0)
        ref = a.publish("x", X)
        await_arrival(b)  # without letting the loop run
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return ref

    assert still_there(b, asyncio.run(main()))


@pytest.mark.parametrize("way", WAYS)
def test_a_share_is_confirmed_once_the_task_has_its_value(a, b, way):
    async def main():
        task = asyncio.ensure_future(b.receive_async(a.address, "x", **WAYS[way](b)))
        await asyncio.sleep(0)
        a.publish("x", X)
        return await task

    assert same(asyncio.run(main()), X)
    eventually(lambda: not published(a))


@pytest.mark.parametrize("way", WAYS)
def test_a_loan_is_released_before_anybody_asks_for_the_result(a, b, way):
    x = a.empty(X.shape)
    x[...] = X
    futures = [b.receive_async(a.address, "x", step, **WAYS[way](b)) for step in range(2)]
    with pytest.raises(TimeoutError):
        futures[1].result(0.001)  # a wait that has ended holds nothing back
    for step, future in enumerate(futures):
        assert a.publish("x", x, step, lend=True).released.result(PATIENCE) == "read"
        assert same(future.result(), X)


class Interrupt(KeyboardInterrupt):
    pass


def interrupted_at(number, call):
    """Raises at the given one of the places where Python can run a signal handler.

    Returns what `call` returned and whether the place was reached.
    """
    places = itertools.count()
    reached = []

    def profile(frame, event, _):
        is_ours = "/tensord/" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(places) == number:
            reached.append(True)
            raise Interrupt

    try:
        sys.setprofile(profile)
        try:
            return call(), bool(reached)
        finally:
            sys.setprofile(None)
    except Interrupt as interrupt:
        return interrupt, True  # whose traceback keeps every frame's variables alive


@pytest.fixture
def reader(daemons):
    with daemons[1].connect(framework="numpy", call_sites=False) as td:
        yield td


@pytest.mark.parametrize("way", [*WAYS, "mapped", "broadcast"])
def test_an_interrupt_anywhere_in_a_blocking_call(a, b, reader, way):
    source = b if way == "mapped" else a
    for number in itertools.count():
        ref = source.publish("x", X, number)
        options = {"mapped": {"mapped": True}, "broadcast": {"hosts": [b.address]}}.get(way)
        options = options or WAYS[way](reader)
        receive = reader.receive_broadcast if way == "broadcast" else reader.receive
        got, reached = interrupted_at(number, lambda: receive(ref, **options))  # noqa: B023
        if not reached:
            break
        assert isinstance(got, Interrupt) and still_there(b, ref), number
    assert number > 5 and same(got, X)


@pytest.mark.parametrize("way", WAYS)
def test_an_interrupt_anywhere_in_a_future(a, b, reader, way):
    """The future keeps the value, or else the tensor stays published."""
    for number in itertools.count():
        ref, options, futures = a.publish("x", X, number), WAYS[way](reader), []

        def receive(ref=ref, options=options, futures=futures):
            futures.append(reader.receive_async(ref, **options))
            return futures[0].result()

        got, reached = interrupted_at(number, receive)
        if not reached:
            break
        assert isinstance(got, Interrupt), number
        if futures and not futures[0].exception(PATIENCE):
            assert same(futures[0].result(), X), number
        else:
            assert still_there(b, ref), number
    assert number > 5 and same(got, X)


def test_a_value_that_cannot_be_made_leaves_the_share(a, b):
    ref = a.publish("x", tensord.RawTensor(memoryview(b"no strings"), "string", (3,)))
    for _ in range(2):
        with pytest.raises(tensord.DataLossError):
            b.receive(ref)
    assert published(a) == [("x", 0)]


def test_calls_end_by_their_deadline_while_the_daemon_is_frozen(a, start_daemon):
    with start_daemon(**{"timeouts.grace": "100ms"}) as daemon, daemon.connect() as td:
        out, ref = np.zeros_like(X), a.publish("x", X)
        td.receive(td.publish("first", X), out=out)  # so that it has memory to receive through
        out[...] = 0
        options = {"timeout": 0.01}
        with frozen(daemon):

            async def main():
                calls = [td.receive_async(ref, **options), td.stat_async(ref, **options)]
                calls += [td.receive_async(ref, out=out, **options)]
                calls += [td.receive_async(ref, **WAYS["staged"](td), **options)]
                calls += [td.gather_async([ref], **options)]
                calls += [asyncio.to_thread(td.receive, ref, **options)]
                calls += [asyncio.to_thread(td.ping, "local", **options)]
                return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

            errors = asyncio.run(main())
        assert [type(each) for each in errors] == [tensord.DeadlineExceededError] * len(errors)
        assert same(td.receive(ref, framework="numpy"), X) and not out.any()


def test_a_dropped_future_takes_nothing(a, b):
    future = b.receive_async(a.address, "x")
    await_parked(a)
    del future
    eventually(lambda: not a.waits()["parked"])
    assert still_there(b, a.publish("x", X))
