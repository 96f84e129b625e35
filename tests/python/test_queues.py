"""`push` and `pull`."""

import asyncio
import concurrent.futures

import pytest
import tensord
from support import PATIENCE, eventually, numbers, published, same, same_tree


def test_each_item_goes_to_one_consumer(a, b, daemons):
    def produce(producer):
        with daemons[producer % 2 * 2].connect() as td:
            for number in range(30):
                td.push("q", {"id": (producer, number), "x": numbers(number)}, max_unread=2)

    def consume(_):
        with daemons[1].connect(framework="numpy") as td:
            return [td.pull(hosts, "q", timeout=PATIENCE) for _ in range(45)]

    hosts = [daemons[0].address, daemons[2].address]
    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        pushed, pulled = threads.map(produce, range(3)), threads.map(consume, range(2))
        items = [item for each in pulled for item in each]
        list(pushed)
    assert sorted(item["id"] for item in items) == [(p, n) for p in range(3) for n in range(30)]
    assert all(same(item["x"], numbers(item["id"][1])) for item in items)
    with pytest.raises(tensord.NotFoundError):
        b.pull(hosts, "q", wait=False)


def test_max_unread_makes_a_producer_wait(a, b):
    a.push("q", 0, max_unread=1)
    with pytest.raises(tensord.DeadlineExceededError):
        a.push("q", -1, max_unread=1, timeout=0.01)
    x = numbers(3)
    waiting = a.push_async("q", x, max_unread=1, dtype="float16", metadata=b"m")
    x[...] = -1
    assert not waiting.done() and len(b.ls("q", peer=a.address)) == 1
    assert b.pull(a.address, "q") == 0
    waiting.result(PATIENCE)
    a.push_async("q", "its future is dropped", max_unread=1)
    got = b.pull([a.address], "q", details=True)
    assert same(got.value, numbers(3, dtype="f2")) and (got.metadata, got.source) == (
        b"m",
        a.address,
    )
    assert b.pull(a.address, "q", timeout=PATIENCE) == "its future is dropped"


@pytest.mark.parametrize("way", ["killed", "given back", "dropped"])
def test_an_unconfirmed_item_goes_to_another_consumer(a, b, script, way):
    item = {"n": 1, "x": [numbers(3)]}
    a.push("q", item)
    if way == "killed":
        consumer = script(
            """
            got = tensord.connect(sys.argv[1]).pull(sys.argv[2], "q", details=True, confirm=False)
            print(got.value["n"], flush=True)
            input()
            """,
            b.socket,
            a.address,
        )
        assert consumer.stdout.readline() == "1\n"
    else:
        held = [b.pull_async([a.address], "q", details=True, confirm=False).result(PATIENCE)]
    with pytest.raises(tensord.NotFoundError):
        b.pull([a.address], "q", wait=False)
    {"killed": lambda: consumer.kill(), "given back": lambda: held[0].give_back()}.get(
        way, lambda: held.clear()
    )()
    got = b.pull([a.address], "q", details=True, confirm=False, timeout=PATIENCE)
    assert same_tree(got.value, item) and published(a)
    got.confirm()
    got.confirm()
    del got
    eventually(lambda: not published(a))


def test_a_cancelled_pull_takes_nothing_and_a_lent_item_is_released(a, b):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(b.pull_async([a.address], "q"), 0.01)
        loan = await a.push_async("q", x, lend=True)
        return await b.pull_async([a.address], "q"), await loan.released

    x = a.empty(5)
    x[...] = 7
    got, reason = asyncio.run(main())
    assert same(got, x) and reason == "read"


def test_wrong_arguments(a):
    calls = {
        "max_unread": lambda: a.push("q", 1, max_unread=0),
        "shards": lambda: a.push("q", tensord.Shard(numbers(1), [2], [0])),
        "details=True": lambda: a.pull(["local"], "q", confirm=False),
        "one or more peers": lambda: a.pull([], "q"),
    }
    for text, call in calls.items():
        with pytest.raises(tensord.InvalidArgumentError, match=text):
            call()
