"""What rests on `watch`: shards, queues and a peer's listing, on both transports."""

import numpy as np
import pytest
from cli_helpers import SAMPLE, get_array, npy_bytes, put_array, write_shards
from harness import eventually, fails
from test_access import FRIEND, GRANTS, OPEN, OWNER
from test_upgrade import upgrade

WEIGHT = np.random.default_rng(1).integers(0, 1 << 16, (96, 256), dtype=np.uint16)
ROWS = [(0, 40), (40, 40), (40, 41), (41, 96)]  # uneven, and one is empty


def publish_rank(client, name, rank, **options):
    rows = WEIGHT[slice(*ROWS[rank])]
    layout = {"shape": rows.shape, "whole": WEIGHT.shape, "offset": [ROWS[rank][0], 0]}
    member = {"rank": rank, "ranks": len(ROWS), "run": "first", **options}
    client.publish(name, data=rows.tobytes(), dtype="uint16", **layout, **member)


def start_reading(client, daemons, name, start, stop):
    """Returns a function that waits for these columns, and checks them."""
    wanted = WEIGHT[:, start:stop]
    buffer = client.alloc(wanted.nbytes)
    box = {"shape": wanted.shape, "offset": [0, start], "buffer": buffer}
    gather = client.start_on_hosts("gather", daemons, name, **box)

    def check():
        assert gather.wait().received == wanted.nbytes
        assert buffer.read() == wanted.tobytes()

    return check


def test_rows_on_two_hosts_are_read_as_columns(pair, transport, name):
    a, b = pair
    writers = [a.client(), b.client()]
    with b.counting() as growth:
        readers = [
            start_reading(a.client(), [b, a], name, 0, 100),
            start_reading(b.client(), [a, b], name, 100, 256),
        ]
        for rank in range(len(ROWS)):
            publish_rank(writers[rank % 2], name, rank, readers=2)
        for check in readers:
            check()
    needed = WEIGHT[:41, 100:].nbytes
    assert needed <= growth[f"{transport}_received_bytes"] < needed + 1024  # and two manifests
    for daemon in pair:
        daemon.wait_for(tensors=0, parked_requests=0)


def test_members_and_watches_survive_an_upgrade(local):
    a, b = local.pair()
    producer, reader = a.client(), b.client()
    for rank in range(3):
        publish_rank(producer, "x", rank, keep=True)
    producer.publish("q", seed=1, queue=True)
    held = reader.start_on_hosts("pull", [a], "q", seed=1, confirm_later=True).wait()
    pull = reader.start_on_hosts("pull", [a], "q", seed=1)
    check = start_reading(reader, [a], "x", 3, 9)
    # The driver has no progress thread, so its flows move only while it waits.
    eventually(lambda: pull.outcome(0.05) is None and a.counters()["parked_requests"] == 3)
    for daemon in a, b, a:
        upgrade(daemon)
    assert pull.outcome(0) is None
    held.finish("CANCELLED")
    pull.wait()
    publish_rank(producer, "x", 3, keep=True)
    check()
    rows = reader.query("list", peer=a.address, name="x")["tensors"]
    assert [(row["member_of"], row["ranks"], row["tensors"]) for row in rows] == [("x", 4, 1)] * 4
    publish_rank(producer, "x", 0, run="second", keep_last=1)
    assert producer.remove("x") == 1


def test_a_peers_listing_comes_in_pages(pair, name):
    a, b = pair
    a.client().start_publish(name, count=600).tally(600)
    reader, steps, cursor = b.client(), [], None
    while cursor or not steps:
        page = reader.query("list", cursor, peer=a.address, name=name)
        steps += [row["step"] for row in page["tensors"]]
        cursor = page["next"]
    assert steps == list(range(600))
    with fails("INVALID_ARGUMENT", "next"):
        reader.query("list", "nonsense", peer=a.address)
    with fails("INVALID_ARGUMENT", "take a peer"):
        reader.query("status", peer=a.address)


@pytest.mark.root
def test_a_user_watches_and_lists_only_what_it_may_read(local):
    a, b = local.pair(OPEN, config=GRANTS)
    owner, friend = a.client(user=OWNER), b.client(user=FRIEND)
    for space in "daemon", "team":
        owner.publish("q", space=space, queue=True)
    assert friend.query("list", peer=a.address)["tensors"] == []
    assert len(friend.query("list", peer=a.address, space="team")["tensors"]) == 1
    with fails("PERMISSION_DENIED", "daemon"):
        friend.query("list", peer=a.address, space="daemon")
    with fails("PERMISSION_DENIED", "daemon"):
        friend.start_on_hosts("pull", [a], "q", space="daemon").wait()
    with fails("PERMISSION_DENIED", "another user"):
        a.client(user=FRIEND).remove("q", space="team", all_steps=True)
    friend.start_on_hosts("pull", [a], "q", seed=1, space="team").wait()


def test_watches_count_against_the_limits(local):
    a, b = local.pair({"limits.parked_requests": 2})
    reader = b.client()
    waiting = [reader.start_on_hosts("pull", [a], "q") for _ in range(2)]
    for pull in waiting:
        assert pull.outcome(0.2) is None
    a.wait_for(parked_requests=2)
    with fails("RESOURCE_EXHAUSTED", "parked_requests"):
        reader.start_on_hosts("pull", [a], "q").wait()
    reader.kill()
    a.wait_for(parked_requests=0)


def test_tensorctl_gets_shows_lists_and_drops_shards(tcp_pair, name, tmp_path):
    a, b = tcp_pair
    for rank in range(len(ROWS)):
        publish_rank(tcp_pair[rank // 3].client(), name, rank, keep=True)
    hosts = f"{b.address},{a.address}"
    assert np.array_equal(get_array(b, hosts, name, "--key", "w", "--format", "npy"), WEIGHT)
    columns = get_array(a, hosts, name, "--key", "w", "--slice", ":,5:9", "--format", "npy")
    assert np.array_equal(columns, WEIGHT[:, 5:9])
    alone = a.ctl("get", "local", name, "-o", tmp_path / "x", "--no-wait", check=False)
    assert 'it lacks rank 3 of 4, and so "w"[41:96, 0:256]' in alone.stderr

    summary = b.ctl_json("stat", a.address, name)
    assert (summary["ranks"], summary["ranks_found"], summary["run"]) == (4, 3, "first")
    assert summary["tensors"][0]["shape"] == list(WEIGHT.shape)
    assert "3 of 4 ranks" in b.ctl("stat", a.address, name).stdout
    assert b.ctl("ls", name, "--peer", a.address).stdout.count("a group of 1 tensor\n") == 3
    assert a.ctl_json("drop", name)["removed"] == 3


def test_tensorctl_warns_of_what_is_dropped_or_ignored(daemon, name, tmp_path):
    put_array(daemon, name, SAMPLE, "--step", 5)
    late = daemon.ctl("put", name, "-", "--keep-last", 1, input=npy_bytes(SAMPLE))
    assert "warning: keep_last has dropped" in late.stderr
    daemon.ctl("put", name, write_shards(tmp_path / "in"), "--keep")
    twice = daemon.ctl("get", "local,local", name, "-o", tmp_path / "out.safetensors")
    assert "warning" in twice.stderr and "is ignored" in twice.stderr
