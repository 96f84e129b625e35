"""put and get for large models: keys, slices, gathers, relays and streams."""

import json
import signal

import numpy as np
import pytest
from cli_helpers import (
    INDEX,
    TENSORS,
    assert_refused,
    contents,
    get_array,
    listed,
    put_array,
    safetensors_bytes,
    succeeded,
    write_shards,
)
from harness import KIB, MIB, eventually

CUBE = np.arange(4 * 5 * 6, dtype="i4").reshape(4, 5, 6)
MODEL = {"embed": CUBE, "a=b": CUBE[0], "large": np.arange(MIB, dtype="i4")}


def file_of(arrays, metadata=None):
    tensors = {key: ("I32", list(each.shape), each.tobytes()) for key, each in arrays.items()}
    return safetensors_bytes(tensors, metadata)


def get_bytes(daemon, *arguments):
    return daemon.ctl("get", *arguments, "-o", "-", text=False).stdout


def refusal(daemon, *arguments):
    return daemon.ctl("get", *arguments, "-o", "-", check=False)


def test_only_the_chosen_keys_move_and_count_as_one_reader(pair, transport, name):
    a, b = pair
    a.ctl("put", name, "-", input=file_of(MODEL, {"format": "pt"}))
    with a.counting() as growth:
        got = get_bytes(b, a.address, name, "--key", "a=b", "--key", "embed", "--key", "a=b")
    assert got == file_of({"a=b": CUBE[0], "embed": CUBE}, {"format": "pt"})
    assert growth[f"{transport}_sent_bytes"] < 64 * KIB
    eventually(lambda: listed(a) == [])


def test_slices_of_a_tensor(tcp_pair, tmp_path, name):
    a, b = tcp_pair
    reference = put_array(a, name, CUBE, "--keep", "--step", 4)
    for text, index in [("1:3", np.s_[1:3]), ("-2:,...,:1", np.s_[-2:, :, :1]), ("2:2", np.s_[:0])]:
        assert np.array_equal(get_array(b, reference, "--slice", text), CUBE[index])
    summary = b.ctl_json(
        "get", a.address, name, "--newest", "--slice", ":,:2", "-o", tmp_path / "x"
    )
    assert (summary["step"], summary["shape"], summary["bytes"]) == (4, [4, 2, 6], 192)


def test_slices_of_a_group(tcp_pair, name):
    a, b = tcp_pair
    a.ctl("put", name, "-", "--keep", input=file_of(MODEL))
    got = get_bytes(b, a.address, name, "--slice", "a=b=:,1:2", "--slice", ":2")
    assert got == file_of({"embed": CUBE[:2], "a=b": CUBE[0][:, 1:2], "large": MODEL["large"][:2]})
    alone = get_array(b, a.address, name, "--key", "embed", "--slice", "3:", "--format", "npy")
    assert np.array_equal(alone, CUBE[3:])


def test_some_keys_of_shards_become_one_file(daemon, tmp_path, name):
    daemon.ctl("put", name, write_shards(tmp_path / "in"))
    daemon.ctl("get", "local", name, "--key", "scalar", "-o", f"{tmp_path}/out/")
    expected = safetensors_bytes({"scalar": TENSORS["scalar"]}, {"of": "b-1.safetensors"})
    assert contents(tmp_path / "out") == {"model.safetensors": expected}


@pytest.mark.parametrize(
    "flags, phrases",
    [
        ("--key embde", ["NOT_FOUND", "embde"]),
        ("--slice embde=:1", ["NOT_FOUND", "embde"]),
        ("--dim embde=0", ["NOT_FOUND", "embde"]),
        ("--slice embed=:5", ["OUT_OF_RANGE", "embed"]),
        ("--slice :1,:1", ["INVALID_ARGUMENT", "large"]),
        ("--key embed --key large --format npy", ["FAILED_PRECONDITION", "group"]),
    ],
)
def test_a_choice_that_cannot_be_had_loses_nothing(daemon, name, flags, phrases):
    daemon.ctl("put", name, "-", input=file_of(MODEL))
    assert_refused(refusal(daemon, "local", name, *flags.split()), 1, *phrases, report=True)
    assert get_bytes(daemon, "local", name, "--no-wait") == file_of(MODEL)


def test_a_dead_step_is_read_whatever_is_chosen(daemon, name):
    for flags in (["--key", "w"], ["--slice", ":1"]):
        daemon.ctl("put", name, "--dead")
        assert get_bytes(daemon, "local", name, *flags) == b""
        assert listed(daemon) == []


def test_shards_of_a_tensor_are_gathered(pair, name):
    a, b = pair
    references = [put_array(a, name, CUBE[:, :2], "--keep"), put_array(b, name, CUBE[:, 2:])]
    assert_refused(refusal(b, f"{a.address},local", name), 1, "INVALID_ARGUMENT", report=True)
    got = get_array(b, f"{a.address}, local", name, "--dim", "-2", "--slice", ":,1:4", "--peek")
    assert np.array_equal(got, CUBE[:, 1:4])
    assert np.array_equal(get_array(b, ",".join(references), "--dim", 1), CUBE)
    assert listed(b) == []


def test_shards_of_a_group_are_gathered_or_none_is_used(tcp_pair, name):
    a, b = tcp_pair
    a.ctl("put", name, "-", input=file_of({"rows": CUBE[:1], "same": CUBE, "cut": CUBE[..., :2]}))
    b.ctl("put", name, "-", input=file_of({"rows": CUBE[1:], "same": -CUBE, "cut": CUBE[..., 2:]}))
    source = [f"{a.address},local", name, "--dim", "rows=0", "--dim", "cut=2"]
    assert_refused(b.ctl("get", *source, "-o", "/dev/full", check=False), 1, "/dev/full")
    assert get_bytes(b, *source) == file_of({"rows": CUBE, "same": CUBE, "cut": CUBE})
    eventually(lambda: listed(a) + listed(b) == [])


def test_relays_make_the_source_send_once(local, tmp_path):
    source, *relays = (local.daemon() for _ in range(4))
    source.ctl("put", "model", "-", "--readers", 3, input=file_of(MODEL, {"format": "pt"}))
    hosts = ",".join(relay.address for relay in relays)
    flags = [source.address, "model", "--relay", hosts, "--patience", "2m", "--timeout", "10m"]
    readers = [relay.start_ctl("get", *flags, "-o", tmp_path / relay.name) for relay in relays]
    assert [succeeded(reader).stderr for reader in readers] == [""] * 3
    assert list(contents(tmp_path).values()) == [file_of(MODEL, {"format": "pt"})] * 3
    for daemon in [source, *relays]:
        eventually(lambda daemon=daemon: listed(daemon) == [])
    assert source.counters()["tcp_sent_bytes"] < 5 * MIB


def test_a_relay_that_never_comes_is_passed_over(tcp_pair, tmp_path, name):
    a, b = tcp_pair
    put_array(a, name, CUBE)
    flags = ["--relay", f"{a.address},unlisted", "--position", 2, "--patience", "50ms"]
    result = b.ctl("get", a.address, name, *flags, "-o", tmp_path / "x.npy")
    assert "warning" in result.stderr and a.address in result.stderr
    assert np.array_equal(np.load(tmp_path / "x.npy"), CUBE)


def test_a_stream_brings_shards_to_each_reader(tcp_pair, tmp_path, name):
    a, b = tcp_pair
    folder = write_shards(tmp_path / "in")
    readers = [
        daemon.start_ctl("get", a.address, name, "--stream", "-o", out, "--step", 2, "--json")
        for daemon, out in [(a, tmp_path / "new"), (b, f"{tmp_path}/named/")]
    ]
    a.ctl("put", name, folder, "--stream", "--readers", 2, "--window", 16, "--step", 2)
    assert [json.loads(succeeded(reader).stdout)["step"] for reader in readers] == [2, 2]
    assert contents(tmp_path / "new") == contents(tmp_path / "named") == contents(folder)
    assert INDEX in contents(folder)


def test_a_stream_is_larger_than_the_memory_limit(local):
    a, b = local.pair({"limits.memory": "8M"})
    sent = file_of({f"layer{n}": np.arange(n, n + 64 * KIB, dtype="i4") for n in range(48)})
    path = a.host.write(f"{a.folder}/model.safetensors", sent)
    assert_refused(a.ctl("put", "whole", path, check=False), 1, "RESOURCE_EXHAUSTED")
    producer = a.start_ctl("put", "model", path, "--stream", "--window", "1M", "--checksum")
    assert get_bytes(b, a.address, "model", "--stream") == sent
    assert succeeded(producer).stdout == ""


def test_a_damaged_file_fails_both_ends_of_its_stream(daemon, tmp_path, name):
    reader = daemon.start_ctl("get", "local", name, "--stream", "-o", f"{tmp_path}/out/")
    result = daemon.ctl("put", name, "-", "--stream", input=file_of(MODEL)[:-1], check=False)
    assert_refused(result, 1, "truncated")
    assert_refused(reader.finish(), 1, "INVALID_ARGUMENT", "truncated", report=True)
    assert contents(tmp_path) == {}


def test_a_producer_that_is_killed_fails_its_reader(daemon, tmp_path, name):
    producer = daemon.start_ctl("put", name, "-", "--stream", "--window", 16)
    producer.write(file_of(MODEL)[:-1])
    eventually(lambda: listed(daemon))
    reader = daemon.start_ctl("get", "local", name, "--stream", "-o", tmp_path / "out")
    daemon.wait_for(parked_requests=1)
    producer.send_signal(signal.SIGKILL)
    result = reader.finish()
    assert result.returncode == 1 and "DEADLINE_EXCEEDED" not in result.stderr
    assert contents(tmp_path) == {}


def test_an_interrupted_reader_stops_the_producer(tcp_pair, tmp_path, name):
    a, b = tcp_pair
    sent = file_of({f"layer{n}": CUBE for n in range(8)})
    reader = b.start_ctl("get", a.address, name, "--stream", "-o", f"{tmp_path}/out/")
    a.wait_for(parked_requests=1)
    before = b.status()["transfers"]["OK"]
    producer = a.start_ctl("put", name, "-", "--stream", "--window", 16)
    producer.write(sent[: -4 * CUBE.nbytes])
    eventually(lambda: b.status()["transfers"]["OK"] >= before + 2)
    reader.send_signal(signal.SIGTERM)
    assert reader.wait() == -signal.SIGTERM
    assert contents(tmp_path) == {}
    producer.write(sent[-4 * CUBE.nbytes :])
    producer.close_stdin()
    assert_refused(producer.finish(), 1, "ABORTED", "left", report=True)


def test_a_stream_that_nobody_reads_times_out_and_keeps_nothing(daemon, name):
    flags = ["--stream", "--timeout", "50ms"]
    result = daemon.ctl("put", name, "-", *flags, input=file_of(MODEL), check=False)
    assert_refused(result, 1, "DEADLINE_EXCEEDED", report=True)
    eventually(lambda: all(row["state"] == "failed" for row in daemon.ctl_json("ls")["tensors"]))


def test_a_stream_is_of_a_group(daemon, tmp_path, name):
    np.save(tmp_path / "x.npy", CUBE)
    result = daemon.ctl("put", name, tmp_path / "x.npy", "--stream", check=False)
    assert_refused(result, 1, "one tensor")
    producer = daemon.start_ctl("put", name, write_shards(tmp_path / "in"), "--stream")
    result = daemon.ctl("get", "local", name, "--stream", "-o", tmp_path / "x.npy", check=False)
    assert_refused(result, 1, "group")
    daemon.ctl("get", "local", name, "--stream", "-o", tmp_path / "x.safetensors")
    succeeded(producer)
