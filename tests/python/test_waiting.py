"""Futures, asyncio, threads, signals and forks."""

import asyncio
import concurrent.futures
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensord
from support import PATIENCE, await_parked, eventually, frozen, numbers, same


def test_a_future_times_out_without_ending(a, b):
    future = b.receive_async(a.address, "x")
    with pytest.raises(TimeoutError, match="still in progress"):
        future.result(0.01)
    assert not future.done()
    a.publish("x", numbers(3))
    assert same(future.result(), numbers(3)) and future.done() and not future.cancel()


def test_futures_progress_while_nobody_waits(a, b):
    futures = [b.receive_async(a.address, "x"), b.receive_async(a.address, "g", keys=["k"])]
    x = a.empty(5000)
    loans = [a.publish("x", x, lend=True), a.publish("g", {"k": x}, lend=True)]
    called = threading.Semaphore(0)
    for loan in loans:
        loan.released.add_done_callback(lambda _: called.release())
    assert called.acquire(timeout=PATIENCE) and called.acquire(timeout=PATIENCE)
    assert futures[0].result().shape == futures[1].result()["k"].shape == (5000,)


@pytest.mark.parametrize("options", [{}, {"index": ...}])
@pytest.mark.parametrize("is_published", [False, True])
def test_cancel_loses_nothing(a, b, daemons, options, is_published):
    """A frozen daemon that has been sent the tensor delivers it as the cancel comes."""
    b.receive(a.publish("x", numbers(3), -1))  # the name is known, so no round trip comes first
    future = b.receive_async(a.address, "x", **options)
    await_parked(a)
    with frozen(daemons[1]):
        if is_published:
            a.publish("x", numbers(3))
        assert future.cancel()
    assert isinstance(future.exception(), tensord.CancelledError) and future.cancelled()
    if not is_published:
        a.publish("x", numbers(3))
    assert same(b.receive(a.address, "x", timeout=PATIENCE), numbers(3))


def test_cancel_says_when_it_is_too_late(a, b):
    future, x = b.receive_async(a.address, "x"), a.empty(3)
    a.publish("x", x, lend=True).released.result(PATIENCE)
    assert not future.cancel() and future.result().shape == (3,)


@pytest.mark.parametrize(
    "kind", [ValueError, asyncio.CancelledError, SystemExit, KeyboardInterrupt]
)
def test_a_callback_that_raises_stops_nothing(a, b, caplog, kind):
    def fail(_):
        raise kind

    called = threading.Semaphore(0)
    for step in range(2):
        future = b.receive_async(a.address, "x", step)
        future.add_done_callback(fail)
        future.add_done_callback(lambda _: called.release())
        a.publish("x", numbers(3), step)
        assert called.acquire(timeout=PATIENCE)
    assert caplog.text.count("a future's callback failed") == 2


def test_a_callback_may_use_and_close_its_client(a, daemons):
    td, got = daemons[1].connect(framework="numpy"), concurrent.futures.Future()

    def go_on(first):
        second = td.receive(a.address, "second")
        td.close()
        got.set_result((first.result(), second))

    td.receive_async(a.address, "first").add_done_callback(go_on)
    a.publish("first", numbers(1))
    a.publish("second", numbers(2))
    assert [len(each) for each in got.result(PATIENCE)] == [1, 2]


def test_futures_work_in_concurrent_futures_wait(a, b):
    futures = [b.receive_async(a.address, "x", step) for step in range(4)]
    assert not concurrent.futures.wait(futures, 0.01).done
    a.publish("x", numbers(2), 2)
    assert concurrent.futures.wait(futures, PATIENCE, "FIRST_COMPLETED").done == {futures[2]}
    a.fail("x", ValueError("no"), 1)
    assert concurrent.futures.wait(futures, PATIENCE, "FIRST_EXCEPTION").done == set(futures[1:3])
    futures[3].cancel()
    a.publish("x", numbers(2), 0)
    assert set(concurrent.futures.as_completed(futures, PATIENCE)) == set(futures)
    assert same(futures[0].result(), numbers(2)) and futures[3].cancelled()


def test_futures_work_in_asyncio_wait(a, b):
    async def main():
        futures = [b.receive_async(a.address, "x", step) for step in range(3)]
        assert await asyncio.wait(futures, timeout=0.01) == (set(), set(futures))
        threading.Timer(0.01, a.publish, ("x", numbers(2), 1)).start()
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        assert done == {futures[1]}
        for step in 0, 2:
            a.publish("x", numbers(2), step)
        assert [len(await each) for each in asyncio.as_completed(futures)] == [2, 2, 2]

    asyncio.run(main(), debug=True)  # which refuses calls into the loop from other threads


def test_more_holds_requests_until_a_flush(a, b):
    futures = [a.publish_async("x", numbers(2), step, more=True) for step in range(3)]
    a.flush()
    assert all(same(b.receive(a.address, "x", step), numbers(2)) for step in range(3))
    assert [future.result().step for future in futures] == [0, 1, 2]


def test_asyncio(a, b):
    async def main():
        receives = asyncio.gather(*(b.receive_async(a.address, "x", step) for step in range(50)))
        for step in range(50):
            await a.publish_async("x", numbers(step), step)
        assert all(same(got, numbers(step)) for step, got in enumerate(await receives))

        abandoned = b.receive_async(a.address, "never", out=b.empty(4))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(abandoned, 0.02)
        assert abandoned.cancelled()

        loan = await a.publish_async("lent", a.empty(4), lend=True)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(loan.released, 0.02)
        await b.decline_async(loan)
        assert await loan.released == "declined"

    asyncio.run(main())
    asyncio.run(asyncio.wait_for(b.receive_async(a.publish("second loop", b"x")), PATIENCE))


def test_threads_share_a_client_and_wait_without_the_gil(a, b):
    def echo(name):
        for step in range(40):
            b.publish(f"pong{name}", b.receive(a.address, f"ping{name}", step), step)

    def ask(name):
        for step in range(40):
            reply = a.receive_async(b.address, f"pong{name}", step)
            a.publish(f"ping{name}", numbers(step + name), step)
            assert same(reply.result(), numbers(step + name))

    with ThreadPoolExecutor(8) as pool:
        for job in [pool.submit(role, name) for role in (echo, ask) for name in range(4)]:
            job.result()


def test_close_ends_every_wait(a, daemons):
    td = daemons[1].connect()
    called = threading.Event()
    td.receive_async(a.address, "x").add_done_callback(lambda _: called.set())
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(td.receive, a.address, "y")
        await_parked(a, 2)
        td.close()
        assert isinstance(blocked.exception(PATIENCE), tensord.Error) and called.wait(PATIENCE)
    td.close()


def test_a_client_has_one_thread_which_ends_with_it(a, daemons):
    before = set(os.listdir("/proc/self/task"))
    td = daemons[1].connect()
    td.receive_async(a.publish("x", b"x"), index=...).result()
    [thread] = set(os.listdir("/proc/self/task")) - before
    del td
    eventually(lambda: thread not in os.listdir("/proc/self/task"))


def test_a_program_may_exit_while_callbacks_run(b, script):
    job = script(
        """
        td = tensord.connect(sys.argv[1])
        for _ in range(8):
            td.stat_async("local", "x", timeout=0.01).add_done_callback(lambda _: time.sleep(0.02))
        pending = td.receive_async("local", "never", out=td.empty(4), timeout=999)
        time.sleep(0.05)
        """,
        b.socket,
    )
    assert job.wait(PATIENCE) == 0


def test_ctrl_c_cancels_the_receive(a, b, script):
    reader = script(
        """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        td = tensord.connect(sys.argv[1])
        try:
            td.receive(sys.argv[2], "x", timeout=999)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        input()
        print(td.receive(sys.argv[2], "x").tolist())
        """,
        b.socket,
        a.address,
    )
    await_parked(a)
    reader.send_signal(signal.SIGINT)
    assert reader.stdout.readline() == "interrupted\n"
    assert a.waits()["parked"] == []
    a.publish("x", b"\1\2")
    assert reader.communicate("\n", PATIENCE)[0] == "[1, 2]\n"


def test_a_forked_child_gets_a_clear_error_and_can_connect_again(script):
    parent = script(
        """
        daemon = tensord.private_daemon()
        td = daemon.connect()
        kept, pending = td.receive(td.publish("x", b"a")), td.receive_async("local", "from child")
        if os.fork() == 0:
            for call in lambda: td.publish("y", b"b"), pending.result:
                try:
                    call()
                except tensord.FailedPreconditionError as error:
                    print("fork" in str(error))
            td.close()
            tensord.connect(daemon.socket).publish("from child", kept)
            sys.exit()
        os.wait()
        print(pending.result().tolist(), td.receive(td.publish("z", b"c")).tolist())
        """
    )
    assert parent.communicate(timeout=PATIENCE)[0] == "True\nTrue\n[97] [99]\n"
