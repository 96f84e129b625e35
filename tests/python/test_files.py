"""Files in place of tensors."""

import json
import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensord
from support import PATIENCE, await_parked, eventually, numbers, published, same
from tensord import File

MODEL = {"w": numbers(8, 6), "b": numbers(5, dtype="i2")}


def load_safetensors(path):
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for key, each in header.items():
        first, last = each["data_offsets"]
        dtype = {"F32": "f4", "I16": "i2"}[each["dtype"]]
        tensors[key] = np.frombuffer(data[start:][first:last], dtype).reshape(each["shape"])
    return tensors


def test_npy_both_ways(a, b, tmp_path):
    np.save(tmp_path / "in.npy", numbers(3, 4).T)
    ref = a.publish("x", File(tmp_path / "in.npy"), 5, readers=3, metadata=b"m")
    assert same(b.receive(ref), numbers(3, 4).T)
    out = File(tmp_path / "out.npy")
    assert b.receive(a.address, "x", newest=True, out=out, details=True)[:3] == (out, 5, b"m")
    assert same(np.load(out.path), numbers(3, 4).T)
    assert b.receive_async(ref, out=out, index=np.s_[1:3]).result() is out
    assert same(np.load(out.path), numbers(3, 4).T[1:3])
    eventually(lambda: not published(a))


def test_raw_both_ways(a, b, tmp_path):
    out = File(tmp_path / "bytes", format="raw")
    b.receive(a.publish("x", numbers(6)), out=out)
    for step, shape in enumerate([None, (2, 3)]):
        got = a.receive(b.publish("y", File(out.path, dtype="float32", shape=shape), step))
        assert same(got, numbers(*shape or [6]))


def test_a_group_whole_by_keys_gathered_and_relayed(a, b, c, tmp_path):
    out = File(tmp_path / "model.safetensors")
    ref = a.publish("g", MODEL, keep=True, group_metadata={"format": "pt"})
    b.receive(ref, out=out)
    assert same(load_safetensors(out.path), MODEL)
    again = c.publish("g", out, keep=True)
    assert b.stat(again).group_metadata == {"format": "pt"}
    b.receive(ref, out=out, keys=["b"])
    assert same(load_safetensors(out.path), {"b": MODEL["b"]})
    b.gather([ref, again], dim={"w": 1}, out=out)
    assert same(load_safetensors(out.path), MODEL | {"w": np.hstack([MODEL["w"]] * 2)})
    b.receive_broadcast(ref, hosts=[b.address], out=out)
    assert same(load_safetensors(out.path), MODEL)


def test_a_file_that_cannot_be_written_uses_no_share(a, b, tmp_path):
    ref = a.publish("g", MODEL)
    for path in tmp_path / "missing" / "g.safetensors", tmp_path / "a group.npy":
        with pytest.raises(tensord.Error):
            b.receive(ref, out=File(path))
        with pytest.raises(tensord.Error):
            b.receive_async(ref, out=File(path)).result()
    assert b.receive(a.publish("dead", None), out=File(tmp_path / "dead.npy")) is None
    assert same(b.receive(ref), MODEL) and list(tmp_path.iterdir()) == []


def test_wrong_files_are_refused(a, tmp_path):
    (tmp_path / "text").write_text("no tensor")
    with pytest.raises(tensord.NotFoundError, match="missing"):
        a.publish("x", File(tmp_path / "missing"))
    with pytest.raises(tensord.InvalidArgumentError, match="text"):
        a.publish("x", File(tmp_path / "text"))
    with pytest.raises(tensord.InvalidArgumentError, match="lent"):
        a.publish("x", File(tmp_path / "text"), lend=True)
    with pytest.raises(tensord.InvalidArgumentError, match="'files', not 'pt'"):
        File("x", format="pt")
    assert a.ls() == []


def test_streams_from_and_to_files(a, b, tmp_path):
    out = File(tmp_path / "model.safetensors")
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(a.publish_stream, "s", MODEL, timeout=PATIENCE)
        b.receive_file_stream(a.address, "s", out=out)
        writer.result()
        assert same(load_safetensors(out.path), MODEL)
        writer = pool.submit(a.publish_stream, "s", out, 1, timeout=PATIENCE)
        assert same(dict(b.receive_stream(a.address, "s", 1)), MODEL)
        writer.result()


def test_ctrl_c_ends_a_stream_to_a_file(a, b, script, tmp_path):
    (folder := tmp_path / "out").mkdir()
    reader = script(
        """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        td, out = tensord.connect(sys.argv[1]), tensord.File(sys.argv[3])
        try:
            td.receive_file_stream(sys.argv[2], "s", out=out, timeout=999)
        except KeyboardInterrupt:
            print("interrupted")
        """,
        b.socket,
        a.address,
        folder / "model.safetensors",
    )
    await_parked(a)
    reader.send_signal(signal.SIGINT)
    assert reader.communicate(timeout=PATIENCE)[0] == "interrupted\n"
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("streamed", [False, True])
def test_a_folder_verbatim_and_what_is_left_out(a, b, tmp_path, caplog, streamed):
    source, out = File(tmp_path / "in", format="files"), File(tmp_path / "out")
    (source.path / "sub").mkdir(parents=True)
    (source.path / "sub/config.json").write_text("{}")
    os.mkfifo(source.path / "a\x1bpipe")
    if streamed:
        with ThreadPoolExecutor() as threads:
            reader = threads.submit(b.receive_file_stream, a.address, "f", out=out)
            a.publish_stream("f", source, timeout=PATIENCE)
            reader.result()
    else:
        b.receive(a.publish("f", source), out=out)
    assert (out.path / "sub/config.json").read_text() == "{}" and os.listdir(out.path) == ["sub"]
    assert "pipe" in caplog.messages[0] and caplog.messages[0].isprintable()
