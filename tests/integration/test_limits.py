"""Each limit refuses with its key's name, and gives its room back."""

import contextlib
import pickle
import socket
import zipfile

import pytest
from harness import KIB, MIB, Failure, eventually, fails, pattern
from harness.scenes import parked, transfer


def fill_until_refused(key, take, most=40):
    """Returns what was taken before limits.`key` was reached."""
    taken = []
    with fails("RESOURCE_EXHAUSTED", f"limits.{key}"):
        for number in range(most):
            taken.append(take(number))
    assert taken, "even the first was refused"
    return taken


def succeeds(action):
    try:
        return action() or True
    except Failure as failure:
        assert failure.status != "RESOURCE_EXHAUSTED"
        raise


@pytest.mark.parametrize(
    "key, value", [("memory", "8M"), ("memory_per_user", "8M"), ("regions", 7), ("descriptors", 7)]
)
def test_regions_are_limited(local, key, value):
    daemon = local.daemon({f"limits.{key}": value})
    client = daemon.client()

    def lend(step):
        buffer = client.alloc(MIB, seed=step, kind="memfd")
        client.publish("x", buffer=buffer, lend=True, step=step).free()
        return buffer

    buffers = fill_until_refused(key, lend)
    assert len(buffers) == 7
    client.remove("x", step=0)
    buffers[0].free()
    eventually(lambda: succeeds(lambda: lend(0)))


def test_a_reader_without_memory_leaves_the_tensor(cluster):
    a, b = cluster.daemon(), cluster.daemon({"limits.memory": "1M"}, on=1)
    a.client().publish("x", 2 * MIB)
    with fails("RESOURCE_EXHAUSTED", "limits.memory"):
        b.client().receive(a, "x")
    a.client().receive(a, "x", seed=1)


def test_a_small_memory_limit_still_serves_small_tensors(local):
    daemon = local.daemon({"limits.memory": "1M"})
    transfer(daemon, daemon, size=KIB)


@pytest.mark.root
def test_one_users_memory_limit_spares_the_others(local):
    daemon = local.daemon({"limits.memory_per_user": "8M", "daemon.socket_mode": "0666"})
    greedy = [daemon.client(user=1) for _ in range(2)]
    taken = fill_until_refused(
        "memory_per_user",
        lambda n: greedy[n % 2].publish(
            "x", buffer=greedy[n % 2].alloc(MIB, kind="memfd"), lend=True, step=n
        ),
    )
    assert len(taken) == 7
    transfer(daemon, daemon, size=MIB, user=2)


def test_tensors_failures_and_promises_share_a_limit(local):
    client = local.daemon({"limits.tensors": 5}).client()
    assert len(fill_until_refused("tensors", lambda step: client.publish("x", step=step))) == 5
    for take in (client.fail, client.promise):
        with fails("RESOURCE_EXHAUSTED", "limits.tensors"):
            take("y")
    client.remove("x")
    client.publish("y")


@pytest.mark.parametrize("key", ["parked_requests", "receives"])
def test_waiting_requests_are_limited(cluster, key):
    a, b = cluster.pair({f"limits.{key}": 3})
    reader = b.client()
    waiting = [parked(a, reader, "x", seed=1 + step, step=step) for step in range(3)]
    with fails("RESOURCE_EXHAUSTED", f"limits.{key}"):
        reader.receive(a, "x", step=3)
    a.client().start_publish("x", count=4).tally(4)
    for op in waiting:
        op.wait()
    reader.receive(a, "x", seed=4, step=3)


def test_bookkeeping_is_limited(local):
    client = local.daemon({"limits.bookkeeping": "1M"}).client()
    note = pattern(1, 4096)
    fill_until_refused("bookkeeping", lambda n: client.publish("x", step=n, user_data=note), 300)
    client.remove("x", all_steps=True)
    client.publish("x", user_data=note)


def test_debug_tables_are_limited_and_transfers_go_on(local):
    daemon = local.daemon({"limits.debug_tables": "1K"})
    archive = f"{daemon.folder}/model.ptl"
    with zipfile.ZipFile(archive, "w") as file:
        table = tuple((handle, (0, "aten::add", None)) for handle in range(2000))
        file.writestr("model/callstack_debug_map.pkl", pickle.dumps(table, protocol=2))
    with fails("RESOURCE_EXHAUSTED", "limits.debug_tables"):
        daemon.client().add_archive(archive)
    transfer(daemon, daemon)


def test_clients_are_limited(local):
    daemon = local.daemon({"limits.clients": 3})
    clients = [eventually(lambda: succeeds(daemon.client)) for _ in range(3)]
    with fails("RESOURCE_EXHAUSTED", "limits.clients"):
        daemon.client()
    clients[0].close()
    eventually(lambda: succeeds(daemon.client))


def test_peers_are_limited(local):
    daemon, others = local.daemon({"limits.peers": 1}), [local.daemon(), local.daemon()]
    reader = daemon.client()
    parked(others[0], reader, "x")
    with fails("RESOURCE_EXHAUSTED", "limits.peers"):
        reader.receive(others[1], "x")


def test_unauthenticated_connections_are_limited(local):
    a, b = local.pair({"limits.unauthenticated": 4})
    before = a.descriptors()
    host, port = a.address.split(":")
    with contextlib.ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(socket.create_connection((host, int(port))))
        a.wait_for_log("limits.unauthenticated")
        eventually(lambda: a.descriptors() <= before + 4)
    transfer(a, b)
