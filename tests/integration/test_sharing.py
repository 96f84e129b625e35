"""Users of one daemon: their shares of its limits, and what an operator can see and free."""

import contextlib
import pickle
import socket
import struct
import zipfile

import pytest
from harness import KIB, MIB, eventually, fails
from harness.raw import RawClient, request
from harness.scenes import transfer

# Every Debian system has these users.
GREEDY, MODEST = 1, 2
OPEN = {"daemon.socket_mode": "0666", "limits.user_share": 50}
GRANTS = "[namespace team]\nusers = *\n"


def pages(client, topic, field, **options):
    rows, cursor = [], None
    while True:
        page = client.query(topic, cursor, **options)
        rows += page[field]
        if not (cursor := page["next"]):
            return rows


def connect(daemon, client, user, number):
    daemon.client(user=user)


def publish(daemon, client, user, number):
    client.publish("x", step=number)


def fail(daemon, client, user, number):
    client.fail("x", step=number)


def lend_a_region(daemon, client, user, number):
    buffer = client.alloc(4 * KIB, seed=1, kind="memfd")
    client.publish("x", buffer=buffer, lend=True, step=number)


def add_user_data(daemon, client, user, number):
    client.publish("x", step=number, user_data=bytes(4 * KIB))


def add_debug_table(daemon, client, user, number):
    table = tuple((handle, -1, f"op{user}.{number}", None) for handle in range(500))
    with zipfile.ZipFile(path := f"{daemon.folder}/{user}.{number}.ptl", "w") as file:
        file.writestr("model/callstack_debug_map.pkl", pickle.dumps(table, protocol=2))
    client.add_archive(path)


def wait_for_a_tensor(daemon, client, user, number):
    before = daemon.counters()["parked_requests"]
    op = client.start_receive("local", "x", step=number)
    eventually(lambda: op.outcome(0) or daemon.counters()["parked_requests"] > before)
    if op.outcome(0):
        op.wait()


@pytest.mark.root
@pytest.mark.parametrize(
    "key, value, take",
    [
        ("clients", 12, connect),
        ("tensors", 12, publish),
        ("tensors", 12, fail),
        ("regions", 12, lend_a_region),
        ("bookkeeping", "400K", add_user_data),
        ("debug_tables", "4M", add_debug_table),
        ("receives", 12, wait_for_a_tensor),
        ("parked_requests", 12, wait_for_a_tensor),
    ],
)
def test_a_user_at_its_share_leaves_room_for_another(local, key, value, take):
    daemon = local.daemon({**OPEN, f"limits.{key}": value})
    greedy = daemon.client(user=GREEDY)
    with fails("RESOURCE_EXHAUSTED", f"its share of limits.{key}", "limits.user_share"):
        for taken in range(80):
            take(daemon, greedy, GREEDY, taken)
    assert taken >= 4
    take(daemon, daemon.client(user=MODEST), MODEST, 0)


@pytest.mark.root
def test_a_user_that_waits_for_many_addresses_leaves_room_for_another(local):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        names = [f"host{number}" for number in range(16)]
        config = "[peers]\n" + "".join(
            f"{n} = 127.0.0.1:{refusing.getsockname()[1]}\n" for n in names
        )
        daemon = local.daemon({**OPEN, "limits.peers": 16, "limits.user_share": 1}, config=config)
        greedy = daemon.client(user=GREEDY)
        waits = [greedy.start_receive(name, "x", wait_for_peer=True) for name in names]
        with fails("RESOURCE_EXHAUSTED", "its share of limits.peers"):
            waits[-1].wait()
        with fails("UNAVAILABLE", "refused"):
            daemon.client(user=MODEST).receive(names[-1], "x", fail_fast=True)
        assert waits[0].outcome(0) is None


def test_by_default_one_user_reaches_the_counts_of_release_0_1_0(daemon):
    limits = daemon.status()["limits"]
    released = {
        "clients": 4096,
        "regions": 32768,
        "tensors": 4_000_000,
        "receives": 1_000_000,
        "parked_requests": 1_000_000,
        "bookkeeping": 4 << 30,
        "debug_tables": 1 << 30,
    }
    for key, count in released.items():
        assert limits[key]["limit"] * 0.9 >= count, key


def test_a_close_that_blocks_delays_nobody(local):
    daemon = local.daemon()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def lingering():
            """Its last close waits for the server, which never reads."""
            stuck = socket.create_connection(server.getsockname())
            stuck.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
            stuck.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    stuck.send(bytes(MIB))
            return stuck

        greeting = request(id=1, greeting={"version": 1, "has_pidfd": True})
        attach = request(id=2, attach={"region": 1})
        as_pidfd, as_region, unasked = (
            RawClient(daemon, False),
            RawClient(daemon),
            RawClient(daemon),
        )
        with daemon.frozen():
            for client, data in ((as_pidfd, greeting), (as_region, attach), (unasked, b"\1")):
                with lingering() as stuck:
                    client.send(data, [stuck])
            unasked.close()
        assert as_region.event().done.code
        transfer(daemon, daemon)


@pytest.fixture
def shared(local):
    """Two users with tensors in their own namespaces and in a common one."""
    daemon = local.daemon(OPEN, config=GRANTS)
    greedy, modest = daemon.client(user=GREEDY), daemon.client(user=MODEST)
    for space in ("daemon", "daemon/job", "team"):
        greedy.publish("ckpt/a", 1000, space=space)
        greedy.publish("other", 24, space=space)
    modest.publish("ckpt/b", 7, space="team")
    modest.publish("ckpt/a", 5)
    return daemon, greedy, modest


def keys_of(client, **options):
    rows = pages(client, "list_all", "tensors", **options)
    return [(row["user"], row["namespace"], row["name"]) for row in rows]


@pytest.mark.root
def test_root_sees_every_users_tensors_and_reads_none(shared):
    daemon, _, modest = shared
    root = daemon.client()
    users = {row["user"]: row for row in root.query("status")["users"]}
    assert (users["daemon"]["tensors"], users["daemon"]["tensor_bytes"]) == (6, 3072)
    assert users["daemon"]["memory_bytes"] >= 3072
    assert users["bin"]["namespaces"] == [
        {"namespace": "bin", "tensors": 1, "bytes": 5},
        {"namespace": "team", "tensors": 1, "bytes": 7},
    ]
    assert len(pages(root, "namespaces", "namespaces")) == len(keys_of(root, name="ckpt")) == 5
    with fails("PERMISSION_DENIED"):
        root.receive("local", "ckpt/a", space="bin")

    assert [row["user"] for row in modest.query("status")["users"]] == ["bin"]
    assert [row["namespace"] for row in pages(modest, "namespaces", "namespaces")] == [
        "bin",
        "team",
    ]
    assert keys_of(modest) == [("bin", "bin", "ckpt/a"), ("bin", "team", "ckpt/b")]


@pytest.mark.root
def test_root_clears_one_users_tensors_in_every_namespace(shared):
    daemon, greedy, modest = shared
    root = daemon.client()
    for topic, argument in (("clear_user", "daemon"), ("drain", None), ("drain", "cancel")):
        with fails("PERMISSION_DENIED", "only root"):
            modest.query(topic, argument)
    assert root.query("clear_user", "daemon", name="ckpt/") == {"removed": 3}
    assert {name for _, _, name in keys_of(greedy)} == {"other"}
    assert root.query("clear_user", str(GREEDY)) == {"removed": 3}
    assert root.query("clear_user", "nobody at all") == {"removed": 0}
    assert len(keys_of(root)) == 2
    assert modest.query("clear_user", "bin") == {"removed": 2}


def test_listings_of_many_namespaces_have_each_row_once(local):
    client = local.daemon().client()
    spaces = sorted(f"{client.welcome.user}/{number}" for number in range(600))
    for space in spaces:
        client.publish("x", dead=True, space=space, keep=True).free()
    assert [row["namespace"] for row in pages(client, "namespaces", "namespaces")] == spaces
    assert [space for _, space, _ in keys_of(client)] == spaces
    assert keys_of(client, name="w") == keys_of(client, name="y") == []
    (user,) = client.query("status")["users"]
    assert len(user["namespaces"]) + user["namespaces_omitted"] == 600
    for topic, cursor in (("list_all", "1:99:x"), ("list_all", "1:-1:x"), ("namespaces", "x")):
        with fails("INVALID_ARGUMENT", "next"):
            client.query(topic, cursor)


def test_a_draining_daemon_serves_what_it_has_and_takes_no_more(local):
    a, b = local.pair()
    client = a.client()
    client.publish("x", 100)
    assert client.query("drain") == {"draining": True, "tensors": 1, "bytes": 100}
    with fails("UNAVAILABLE", "draining"):
        client.publish("y")
    b.client().receive(a, "x", seed=1)
    eventually(lambda: client.query("drain")["tensors"] == 0)
    assert a.status()["draining"]
    assert not client.query("drain", "cancel")["draining"]
    client.publish("y")


def test_max_ttl_bounds_tensors_failures_and_renewals(local):
    client = local.daemon({"timeouts.max_ttl": "10m"}).client()
    client.publish("default")
    client.publish("long", ttl=36000)
    client.publish("renewed", ttl=300)
    client.receive("local", "renewed", mode="renew", ttl=36000)
    client.fail("failed", ttl=36000)
    lives = [row["ttl_s"] for row in client.query("list")["tensors"]]
    assert len(lives) == 4 and all(300 < life <= 600 for life in lives), lives


def test_keep_last_applies_to_a_publish_that_waited_for_a_reader(daemon):
    producer, reader = daemon.client(), daemon.client()
    producer.publish("w", step=1, keep=True)
    producer.publish("w", step=2)
    held = reader.receive("local", "w", step=2, confirm_later=True)
    waiting = producer.start_publish("w", step=2, keep=True, keep_last=1)
    daemon.wait_for(tensors=3)
    held.finish()
    waiting.wait()
    assert [row["step"] for row in producer.query("list")["tensors"]] == [2]


def test_only_a_receive_that_asks_outlasts_a_refusing_peer(local):
    early, late = local.daemon({"timeouts.peer": "200ms"}), local.daemon()
    late.stop()
    reader = early.client()
    patient = reader.start_receive(late, "x", seed=1, wait_for_peer=True)
    for _ in range(2):
        with fails("UNAVAILABLE", "refused", "wait_for_peer", "--wait-for-peer"):
            reader.receive(late, "x")
    with fails("UNAVAILABLE", "no link", "within"):
        reader.receive(late, "x", wait_for_peer=True, timeout=0.5)
    assert patient.outcome(0) is None
    late.start().client().publish("x")
    patient.wait()
