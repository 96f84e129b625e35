"""Futures, asyncio, threads, signals and forks."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensord
from support import PATIENCE, await_parked, eventually, numbers, same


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


@pytest.mark.parametrize("options", [{}, {"index": slice(1)}])
def test_cancel_loses_nothing(a, b, options):
    future = b.receive_async(a.address, "x", **options)
    await_parked(a)
    assert future.cancel()
    assert isinstance(future.exception(), tensord.CancelledError) and future.cancelled()
    assert same(b.receive(a.publish("x", numbers(3))), numbers(3))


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


def test_background_threads_end_with_their_clients(a, daemons):
    before = set(threading.enumerate())
    td = daemons[1].connect()
    td.receive_async(a.publish("x", b"x")).result()
    [thread] = set(threading.enumerate()) - before
    del td
    eventually(lambda: not thread.is_alive())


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
