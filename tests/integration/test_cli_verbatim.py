"""put --files: whatever went in comes out, and nothing lands outside the target."""

import os
import random
import signal
import subprocess

import pytest
from cli_helpers import INDEX, assert_refused, listed, succeeded
from harness import KIB, MIB, eventually

SMALL_WINDOW = ["--window", "256K"]


def make_folder(folder, large=300 * KIB + 1):
    bytes_of = random.Random(1).randbytes
    files = {
        b"config.json": b"{}\n",
        b".metadata": bytes_of(70),
        b"empty": b"",
        b"weights/part 1/__0_0.distcp": bytes_of(large),
        b"weights/same-size": bytes_of(70),
        "naïve 100%41\n\x1b[2J".encode(): b"a",
        b"latin-\xe9": b"b",
        b"...": b"c",
        b"run.sh": b"#!/bin/sh\n",
    }
    for name, content in files.items():
        path = folder / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (folder / "run.sh").chmod(0o755)
    (folder / "weights/void").mkdir()
    return folder


def tree(folder):
    """Links count as what they are, and so differ from what they lead to."""
    return {
        str(path.relative_to(folder)): (
            os.readlink(path)
            if path.is_symlink()
            else path.is_dir() or (path.read_bytes(), os.access(path, os.X_OK))
        )
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("flags", [[], SMALL_WINDOW], ids=["whole", "streamed"])
def test_a_folder_comes_out_as_it_went_in(tcp_pair, tmp_path, name, flags):
    a, b = tcp_pair
    folder = make_folder(tmp_path / "in")
    producer = a.start_ctl("put", name, f"{folder}/", "--files", "--readers", 2, *flags)
    targets = [f"{tmp_path}/out.npy", f"{tmp_path}/named/"]
    readers = [b.start_ctl("get", a.address, name, "-o", target) for target in targets]
    assert [succeeded(each).stderr for each in (*readers, producer)] == [""] * 3
    assert tree(tmp_path / "out.npy") == tree(tmp_path / "named") == tree(folder)
    assert sorted(os.listdir(tmp_path)) == ["in", "named", "out.npy"]
    eventually(lambda: listed(a) == [])


@pytest.mark.parametrize("flags", [[], SMALL_WINDOW, ["--stream"]], ids=str)
@pytest.mark.parametrize("size", [0, 300 * KIB])
def test_one_file_goes_to_a_file_a_folder_or_a_pipe(daemon, tmp_path, name, flags, size):
    (path := tmp_path / "model.gguf").write_bytes(content := random.Random(2).randbytes(size))
    path.chmod(0o700)
    for step, target in enumerate([tmp_path / "x.bin", f"{tmp_path}/out/", "-"]):
        producer = daemon.start_ctl("put", name, path, "--files", "--step", step, *flags)
        get = ["get", "local", name, "--step", step, "-o", target]
        result = daemon.ctl(*get, *(flags if flags == ["--stream"] else []), text=False)
        succeeded(producer)
    assert result.stdout == content
    whole = content, True
    assert tree(tmp_path) == {
        "model.gguf": whole,
        "x.bin": whole,
        "out": True,
        "out/model.gguf": whole,
    }


def test_links_are_sent_as_what_they_lead_to(daemon, tmp_path, name):
    """A model in Hugging Face's cache is a folder of links."""
    blobs = make_folder(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in blobs.iterdir():
        (snapshot / path.name).symlink_to(f"../blobs/{path.name}")
    os.mkfifo(snapshot / "pipe")
    assert "warning: left out" in daemon.ctl("put", name, snapshot, "--files").stderr
    daemon.ctl("get", "local", name, "-o", tmp_path / "out")
    assert tree(tmp_path / "out") == tree(blobs)

    for target, phrase in ("lost", "link to nothing"), (".", "a folder around it"):
        (snapshot / "bad").symlink_to(target)
        (snapshot / "pipe").unlink(missing_ok=True)
        result = daemon.ctl("put", name, snapshot, "--files", check=False)
        assert_refused(result, 1, f"{snapshot}/bad", phrase)
        (snapshot / "bad").unlink()


@pytest.mark.parametrize("flags", [[], SMALL_WINDOW], ids=["whole", "streamed"])
def test_a_link_in_the_target_is_never_followed(daemon, tmp_path, name, flags):
    folder = make_folder(tmp_path / "in")
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_bytes(b"old")
    (out := tmp_path / "out").mkdir()
    (out / "other").write_bytes(b"stays")
    (out / "config.json").symlink_to("../outside/file")
    (out / "weights").symlink_to("../outside")
    before = tree(out)
    producer = daemon.start_ctl("put", name, folder, "--files", *flags)
    result = daemon.ctl("get", "local", name, "-o", out, check=False)
    assert_refused(result, 1, f"{out}/weights is in the way")
    assert tree(out) == before

    (out / "weights").unlink()
    daemon.ctl("get", "local", name, "-o", out)
    succeeded(producer)
    assert tree(out) == tree(folder) | {"other": (b"stays", False)}
    assert tree(outside) == {"file": (b"old", False)}


def test_an_earlier_checkpoint_cannot_stand_in_for_the_new_one(daemon, tmp_path, name):
    for folder, file in ("in", INDEX), ("out", "model.safetensors"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_bytes(b"x")
    daemon.ctl("put", name, tmp_path / "in", "--files")
    result = daemon.ctl("get", "local", name, "-o", tmp_path / "out", check=False)
    assert_refused(result, 1, "model.safetensors from another checkpoint")
    for target in tmp_path / "in" / INDEX, "-":
        assert_refused(daemon.ctl("get", "local", name, "-o", target, check=False), 1, "no folder")
    daemon.ctl("get", "local", name, "-o", tmp_path / "new")


def test_a_folder_past_the_memory_limit_streams_along_a_chain(local, tmp_path):
    source, *relays = (local.daemon({"limits.memory": "16M"}) for _ in range(4))
    folder = make_folder(tmp_path / "in", 40 * MIB)
    kept = source.ctl("put", "ckpt", folder, "--files", "--keep", check=False)
    assert_refused(kept, 1, "RESOURCE_EXHAUSTED")
    producer = source.start_ctl("put", "ckpt", folder, "--files", "--readers", 3)
    hosts = ",".join(relay.address for relay in relays)
    flags = [source.address, "ckpt", "--relay", hosts, "--patience", "2m", "--timeout", "10m"]
    readers = [relay.start_ctl("get", *flags, "-o", tmp_path / relay.name) for relay in relays]
    assert [succeeded(reader).stderr for reader in readers] == [""] * 3
    assert "streaming" in succeeded(producer).stderr
    for relay in relays:
        assert tree(tmp_path / relay.name) == tree(folder)
    for daemon in [source, *relays]:
        eventually(lambda daemon=daemon: listed(daemon) == [])
    assert source.counters()["tcp_sent_bytes"] < 41 * MIB


def test_a_relay_keeps_only_a_window_for_a_reader_that_has_turned_away(local, tmp_path):
    source, first, second = (local.daemon() for _ in range(3))
    folder = make_folder(tmp_path / "in", 4 * MIB)
    producer = source.start_ctl("put", "ckpt", folder, "--files", "--readers", 2, *SMALL_WINDOW)
    get = ["get", source.address, "ckpt", "--stream", "--relay"]
    chain = f"{first.address},{second.address}"
    late = second.start_ctl(*get, chain, "--patience", "50ms", "-o", tmp_path / "second")
    eventually(lambda: second.counters()["tcp_received_bytes"] > 64 * KIB)
    first.ctl(*get, chain, "--patience", "10m", "-o", tmp_path / "first")
    assert succeeded(late).stderr.count("reading from the source") == 1
    succeeded(producer)
    assert tree(tmp_path / "first") == tree(tmp_path / "second") == tree(folder)
    eventually(lambda: sum(row["bytes"] for row in first.ctl_json("ls")["tensors"]) <= 512 * KIB)


@pytest.mark.no_tsan
def test_a_stream_that_is_cut_short_leaves_nothing(local, tmp_path):
    daemon = local.daemon()
    folder = make_folder(tmp_path / "in", 4 * MIB)
    (out := tmp_path / "out").mkdir()
    ctl = [daemon.host.program("tensorctl"), "--socket", daemon.socket]
    # The second reader never comes, so the first gets only a window's worth.
    put = [*ctl, "put", "ckpt", folder, "--files", "--readers", "2", *SMALL_WINDOW]
    for victim in "reader", "producer":
        step = ["--step", str(len(victim))]
        get = [*ctl, "get", "local", "ckpt", "-o", out / "new", *step]
        with (
            subprocess.Popen([*put, *step]) as producer,
            subprocess.Popen(get, stderr=subprocess.DEVNULL) as reader,
        ):
            eventually(lambda: list(out.glob(".tensord-*/config.json")))
            if victim == "reader":
                reader.send_signal(signal.SIGTERM)
                reader.wait()
            producer.kill()
        assert reader.returncode == (-signal.SIGTERM if victim == "reader" else 1)
        assert tree(out) == {}
    eventually(lambda: all(row["state"] == "failed" for row in daemon.ctl_json("ls")["tensors"]))


@pytest.mark.root
def test_a_full_disk_loses_nothing(daemon, tmp_path, name):
    folder = make_folder(tmp_path / "in", MIB)
    daemon.ctl("put", name, folder, "--files")
    get = [daemon.host.program("tensorctl"), "--socket", daemon.socket, "get", "local", name]
    script = f"""mount -t tmpfs -o size=512k none {tmp_path} && cd {tmp_path} || exit 9
        "$@" -o out; status=$?; ls -A; exit $status"""
    result = daemon.host.run(["unshare", "--mount", "bash", "-c", script, "-", *get], check=False)
    assert_refused(result, 1, "No space left", "out/weights/part 1")
    assert result.stdout == ""
    daemon.ctl("get", "local", name, "-o", tmp_path / "out")
    assert tree(tmp_path / "out") == tree(folder)
