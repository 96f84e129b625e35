"""Following a name."""

import asyncio
import socket

import numpy as np
import pytest
import tensord
from support import PATIENCE, numbers, same


def publish(clients, step, run="one"):
    for rank, td in enumerate(clients):
        piece = tensord.Shard(np.full(2, step, "f4"), [4], [2 * rank])
        td.publish("w", {"w": piece}, step, rank=rank, ranks=2, run=run, keep=True, keep_last=2)


def test_it_yields_the_newest_complete_step_and_follows_a_restart(a, b, c):
    out = {"w": np.zeros(4, "f4")}
    steps = b.subscribe([c.address, a.address], "w", out=out, timeout=PATIENCE)
    for step in 1, 2, 3:
        publish([a, c], step)
    publish([a], 4)
    assert next(steps).step == 3 and out["w"].tolist() == [3] * 4
    publish([c, a], 2, run="two")
    for got in steps:
        assert (got.step, got.run, got.value["w"].tolist()) == (2, "two", [2] * 4)
        break


def test_it_follows_a_plain_name_that_rolls_back_and_outlasts_an_error(a, b):
    steps = b.subscribe(a.address, "x", out=np.zeros(2, "f4"), timeout=PATIENCE)
    a.publish("x", numbers(3), 7, keep=True)
    with pytest.raises(tensord.InvalidArgumentError, match=r"float32\[3\]"):
        next(steps)
    for step in 8, 5:
        a.publish("x", numbers(2) + step, step, keep=True)
        got = next(steps)
        assert got.step == step and same(got.value, numbers(2) + step)
    with pytest.raises(tensord.DeadlineExceededError):
        next(b.subscribe(a.address, "never", timeout=0.01))


def test_a_step_that_goes_before_it_is_read_is_skipped(a, b, monkeypatch):
    plan = tensord._wanted.Wanted.plan

    def overtake(*arguments):
        monkeypatch.undo()
        a.publish("x", numbers(2), 1, keep=True, keep_last=1)
        return plan(*arguments)

    a.publish("x", numbers(1), keep=True)
    monkeypatch.setattr(tensord._wanted.Wanted, "plan", overtake)
    assert same(next(b.subscribe([a.address], "x", timeout=PATIENCE)).value, numbers(2))


def test_an_async_loop_waits_for_a_host_that_starts_later(b, torch):
    async def main():
        steps = b.subscribe([address], "m", out=ours)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(steps), 0.05)
        first = asyncio.ensure_future(anext(steps))
        await asyncio.sleep(0)
        with tensord.private_daemon(address) as daemon, daemon.connect() as td:
            td.publish("m", theirs.state_dict(), 1, keep=True)
            assert (await first).step == 1 and torch.equal(ours.weight, theirs.weight)
            td.publish("m", theirs.state_dict(), 2, keep=True)
            async for got in steps:
                return got

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    theirs, ours = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    got = asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert got.step == 2 and got.value is ours
