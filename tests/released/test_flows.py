"""Streams, broadcasts and gathers whose ends are of different versions."""

import sys
from pathlib import Path

import pytest
from cli_helpers import safetensors_bytes
from flow_model import MODEL
from harness import eventually
from versions import BOTH_WAYS

both_ways = pytest.mark.parametrize("writer, reader", BOTH_WAYS, ids=["old-to-new", "new-to-old"])


@pytest.fixture
def start(versions, daemons):
    """Starts flow_end.py on a version's package, by default with that version's daemon."""
    started = []

    def start(version, *arguments, daemon=None):
        daemon = daemon or daemons[version]
        argv = [sys.executable, Path(__file__).with_name("flow_end.py"), daemon.socket, *arguments]
        started.append(daemon.host.spawn(argv, env=versions[version].package))
        return started[-1]

    yield start
    for process in started:
        process.kill_group()


def output_of(process):
    result = process.finish()
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def published(daemon):
    rows = daemon.ctl_json("ls")["tensors"]
    return [row["name"] for row in rows if row["state"] == "published"]


@pytest.mark.parametrize("writer", ["old", "new"])
def test_a_stream_reaches_readers_of_both_versions(start, daemons, writer):
    ends = [start(reader, "read_stream", daemons[writer].address) for reader in daemons]
    for end in [start(writer, "write_stream", 2), *ends]:
        output_of(end)
    eventually(lambda: not published(daemons[writer]))


@both_ways
def test_the_producers_error_reaches_the_reader(start, daemons, writer, reader):
    producer = start(writer, "write_broken_stream")
    consumer = start(reader, "read_broken_stream", daemons[writer].address)
    eventually(lambda: daemons[writer].counters()["parked_requests"])
    producer.write(b"\n")
    assert output_of(producer) == "raised"
    status, message = output_of(consumer).split(" ", 1)
    assert status == "INVALID_ARGUMENT" and "the disk is gone" in message


@both_ways
def test_a_reader_that_leaves_stops_the_producer(start, daemons, writer, reader):
    producer = start(writer, "write_stream", 1)
    start(reader, "leave_stream", daemons[writer].address)
    assert "AbortedError" in producer.finish().stderr
    assert not published(daemons[writer])


@pytest.mark.parametrize("chain", ["old new old new", "new old new old"])
def test_a_broadcast_is_relayed_through_both_versions(start, versions, daemons, local, chain):
    origin, *names = chain.split()
    source, relays = daemons[origin], [versions[name].daemon(local) for name in names]
    reference = output_of(start(origin, "publish_model", len(relays)))
    size = source.ctl_json("ls")["tensors"][0]["bytes"]
    hosts = [relay.address for relay in relays]
    readers = [
        start(name, "read_broadcast", reference, *hosts, daemon=relay)
        for name, relay in zip(names, relays)
    ]
    for reader in readers:
        output_of(reader)
    for daemon in [source, *relays]:
        eventually(lambda daemon=daemon: not published(daemon))
        assert daemon.counters()["tcp_sent_bytes"] < 1.1 * size


def test_tensorctl_streams_and_relays_with_old_python(start, versions, daemons, local, tmp_path):
    old, new = daemons["old"], daemons["new"]
    sent = safetensors_bytes({key: ("F32", [a.size], a.tobytes()) for key, a in MODEL.items()})
    reader = start("old", "read_stream", new.address)
    new.ctl("put", "model", "-", "--step", 3, "--stream", "--window", "1M", input=sent)
    output_of(reader)

    writer = start("old", "write_stream", 1)
    new.ctl("get", old.address, "model", "--step", 3, "--stream", "-o", tmp_path / "streamed")
    output_of(writer)
    assert (tmp_path / "streamed").read_bytes() == sent

    reference = versions["new"].daemon(local).ctl("put", "model", "-", "--readers", 2, input=sent)
    hosts = [new.address, old.address]
    reader = start("old", "read_broadcast", reference.stdout.strip(), *hosts)
    new.ctl("get", reference.stdout.strip(), "--relay", ",".join(hosts), "-o", tmp_path / "relayed")
    output_of(reader)
    assert (tmp_path / "relayed").read_bytes() == sent
    assert new.counters()["tcp_sent_bytes"] > 1.9 * len(sent)  # the stream, and the relay


def test_shards_of_both_versions_are_gathered(start, daemons):
    for end in [start(name, "publish_shard", rank) for rank, name in enumerate(daemons)]:
        output_of(end)
    peers = [daemon.address for daemon in daemons.values()]
    for end in [start(name, "gather_shards", *peers) for name in daemons]:
        output_of(end)
