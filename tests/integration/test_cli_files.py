"""put and get: every format comes out equal, and a get that fails loses nothing."""

import io
import json
import os
import signal
import subprocess

import numpy as np
import pytest
from cli_helpers import (
    INDEX,
    SAMPLE,
    TENSORS,
    assert_refused,
    contents,
    get_array,
    listed,
    npy_bytes,
    put_array,
    safetensors_bytes,
    write_shards,
)
from harness import MIB, eventually

RANDOM = np.random.default_rng(1)


def filled(shape, dtype):
    return RANDOM.integers(0, 100, shape).astype(dtype)


def assert_same(received, sent):
    assert received.dtype == sent.dtype.newbyteorder("=")
    assert received.shape == sent.shape
    assert np.array_equal(received, sent)


def test_a_file_crosses_unchanged(pair, name):
    a, b = pair
    sent = npy_bytes(RANDOM.random((300, 500)))
    a.ctl("put", name, a.host.write(f"{a.folder}/{name}.npy", sent), "--step", "-3", "--checksum")
    path = f"{b.folder}/{name}.npy"
    summary = b.ctl_json("get", "--step=-3", "-o", path, a.address, name)
    assert b.host.read(path) == sent
    assert (summary["dtype"], summary["shape"], summary["step"]) == ("float64", [300, 500], -3)
    eventually(lambda: listed(a) == [])


@pytest.mark.parametrize("code", "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split())
def test_every_numpy_type_in_the_other_byte_and_memory_order(daemon, name, code):
    values = filled((3, 70, 2), "f8") + (1j * filled((3, 70, 2), "f8") if code[0] == "c" else 0)
    sent = np.asfortranarray(values.astype(np.dtype(code).newbyteorder("S")))
    put_array(daemon, name, sent)
    assert_same(get_array(daemon, "local", name), sent)


@pytest.mark.parametrize(
    "sent, version",
    [
        (SAMPLE, (2, 0)),
        (SAMPLE.T, (3, 0)),
        (np.array(2.5), None),
        (filled((4, 0, 2), "i4"), None),
        (filled((1,) * 30 + (2, 3), "u2").T, None),
        (np.array([["cat", ""], ["naïve €", "🙂\0x"]], dtype=">U7").T, None),
        (np.array([b"ascii", b"", b"a\0b"]), None),
        (np.array([b"\xff\xfe", b"x"]), None),
        (np.array([], dtype="U1"), None),
    ],
)
def test_versions_shapes_and_strings(tcp_pair, tmp_path, name, sent, version):
    a, b = tcp_pair
    (tmp_path / "no ending").write_bytes(npy_bytes(sent, version))
    a.ctl("put", name, tmp_path / "no ending")
    assert_same(get_array(b, a.address, name), sent)


@pytest.mark.parametrize(
    "content, phrase",
    [
        (npy_bytes(SAMPLE)[:-1], "truncated: it has 175 bytes and needs 176"),
        (npy_bytes(SAMPLE)[:40], "truncated"),
        (npy_bytes(SAMPLE) * 2, "trailing bytes"),
        (npy_bytes(np.array([{}])), "object array"),
        (npy_bytes(np.zeros(2, [("x", "f4")])), "structured array"),
        (npy_bytes(np.zeros(2, "M8[s]")), "int64"),
        (b"\x93NUMPY\x04\x00" + bytes(20), "version 4.0"),
        (safetensors_bytes(TENSORS)[:-1], "truncated"),
        (safetensors_bytes(TENSORS) + b"x", "trailing bytes"),
        (b"PK\3\4" + bytes(40), ".npz"),
        (b"version https://git-lfs", "Git LFS"),
        (b"1,2,3\n", "--dtype"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_or_pipe_is_refused(daemon, tmp_path, content, phrase):
    (path := tmp_path / "x.npy").write_bytes(content)
    assert_refused(
        daemon.ctl("put", "x", path, check=False), 1, f"INVALID_ARGUMENT: {path}", phrase
    )
    assert_refused(daemon.ctl("put", "x", "-", input=content, check=False), 1, "standard", phrase)
    assert listed(daemon) == []


def test_raw_bytes(daemon, tmp_path):
    (path := tmp_path / "in").write_bytes(SAMPLE.tobytes())
    daemon.ctl("put", "shaped", path, "--dtype", "float32", "--shape", "3,4", "--readers", "2")
    assert_same(get_array(daemon, "local", "shaped"), SAMPLE)
    daemon.ctl("get", "local", "shaped", "-o", tmp_path / "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == SAMPLE.tobytes()

    row = filled(100_000, "f2")
    daemon.ctl("put", "row", "-", "--dtype", "half", input=row.tobytes())
    assert_same(get_array(daemon, "local", "row"), row)

    wrong = daemon.ctl("put", "x", path, "--dtype", "int8", "--shape", "7x7", check=False)
    assert_refused(wrong, 1, "48 bytes, but int8[7,7] has 49")


def test_a_type_that_npy_lacks_stays_published(tcp_pair, tmp_path, name):
    a, b = tcp_pair
    a.ctl("put", name, "-", "--dtype", "bfloat16", "--shape", "3", input=b"abcdef")
    result = b.ctl("get", a.address, name, "-o", tmp_path / "x.npy", check=False)
    assert_refused(result, 1, "FAILED_PRECONDITION", "bfloat16[3]", ".safetensors")
    b.ctl("get", a.address, name, "-o", tmp_path / "x.safetensors")
    expected = safetensors_bytes({name: ("BF16", [3], b"abcdef")})
    assert contents(tmp_path) == {"x.safetensors": expected}


@pytest.mark.parametrize(
    "tensors, metadata", [(TENSORS, {"format": "pt", "é": "\n"}), (TENSORS, None), ({}, {})]
)
def test_safetensors_come_out_byte_for_byte(tcp_pair, tmp_path, name, tensors, metadata):
    a, b = tcp_pair
    sent = safetensors_bytes(tensors, metadata)
    a.ctl("put", name, "-", input=sent)
    described = b.ctl_json("stat", a.address, name)["tensors"]
    assert [(t["name"], t["shape"]) for t in described] == [(n, t[1]) for n, t in tensors.items()]
    assert_refused(b.ctl("get", a.address, name, "-o", tmp_path / "x.npy", check=False), 1, "group")
    b.ctl("get", a.address, name, "-o", tmp_path / "x.safetensors")
    assert contents(tmp_path) == {"x.safetensors": sent}


def test_safetensors_come_out_aligned(daemon, name):
    odd, wide = {"odd": ("U8", [3], b"abc")}, {"wide": ("F32", [1], b"1234")}
    daemon.ctl("put", name, "-", input=safetensors_bytes(odd | wide))
    received = daemon.ctl("get", "local", name, "-o", "-", text=False).stdout
    assert received == safetensors_bytes(wide | odd)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_come_out_as_they_went_in(tcp_pair, tmp_path, name, encoding):
    a, b = tcp_pair
    sent = contents(folder := write_shards(tmp_path / "in"))
    (folder / INDEX).write_text(sent[INDEX].decode(), encoding, newline="\r\n")
    a.ctl("put", name, folder, "--readers", "2")
    b.ctl("get", a.address, name, "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == sent
    merged = b.ctl("get", a.address, name, "-o", "-", text=False).stdout
    assert merged == safetensors_bytes(TENSORS, {"of": "b-1.safetensors"})


@pytest.mark.parametrize(
    "changes, phrase",
    [
        ({"lost": "a-2.safetensors"}, '"lost" is not in a-2.safetensors'),
        ({"lost": "c.safetensors"}, "c.safetensors: cannot open it"),
        ({"scalar": "../in/a-2.safetensors"}, "not a plain file name"),
    ],
)
def test_an_index_must_agree_with_its_shards(daemon, tmp_path, changes, phrase):
    folder = write_shards(tmp_path / "in", **changes)
    assert_refused(daemon.ctl("put", "x", folder, check=False), 1, phrase)


@pytest.mark.parametrize(
    "index_name, file",
    [(INDEX, "../out.safetensors"), (INDEX, "config.json"), (f"../{INDEX}", "a.safetensors")],
)
def test_a_publisher_cannot_choose_other_paths(daemon, tmp_path, index_name, file):
    layout = {"index_name": index_name, "index": {"weight_map": dict.fromkeys(TENSORS, file)}}
    daemon.ctl(
        "put", "x", "-", input=safetensors_bytes(TENSORS, {"tensord.shards": json.dumps(layout)})
    )
    result = daemon.ctl("get", "local", "x", "-o", f"{tmp_path}/out/", check=False)
    assert_refused(result, 1, "not a plain file name")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("stale", [INDEX, "model.safetensors"])
def test_a_folder_never_ends_up_with_two_checkpoints(daemon, tmp_path, name, stale):
    (out := tmp_path / "out").mkdir()
    (out / stale).write_bytes(b"old")
    if stale == INDEX:
        daemon.ctl("put", name, "-", input=safetensors_bytes(TENSORS))
    else:
        daemon.ctl("put", name, write_shards(tmp_path / "in"))
    assert_refused(daemon.ctl("get", "local", name, "-o", out, check=False), 1, stale, "remove it")
    assert contents(out) == {stale: b"old"}
    (out / stale).unlink()
    daemon.ctl("get", "local", name, "-o", out)


@pytest.mark.parametrize("size", [0, 1, MIB, MIB + 1, 20 * MIB + 3])
def test_a_pipe_of_unknown_size_arrives_whole(daemon, name, size):
    sent = RANDOM.bytes(size)
    daemon.ctl("put", name, "-", "--dtype", "uint8", input=sent)
    assert get_array(daemon, "local", name).tobytes() == sent


def npy_header(descr, count):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": (count,)}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def safetensors_header(size):
    text = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    "start, flags",
    [
        (b"", ["--dtype", "uint8"]),
        (b"", ["--dtype", "string", "--shape", "1"]),
        (npy_header("|u1", 1 << 30), []),
        (npy_header("|S8", 1 << 27), []),
        (safetensors_header(1 << 30), []),
    ],
    ids=["raw", "raw-strings", "npy", "npy-strings", "safetensors"],
)
def test_a_pipe_past_the_limit_is_refused_before_it_is_read(local, start, flags):
    daemon = local.daemon({"limits.memory": "16M"})
    put = [daemon.host.program("tensorctl"), "--socket", daemon.socket, "put", "x", "-", *flags]
    with subprocess.Popen(put, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        with pytest.raises(BrokenPipeError):
            for piece in [start, *[bytes(MIB)] * 18]:
                process.stdin.write(piece)
        assert b"RESOURCE_EXHAUSTED" in process.stderr.read()
    assert process.returncode == 1


def get_in_shell(daemon, script, *arguments, wrapper=()):
    """`get` in the script is the whole command."""
    argv = [daemon.host.program("tensorctl"), "--socket", daemon.socket, "get", *arguments]
    script = 'set -o pipefail; argv=("$@"); get() { "${argv[@]}" "$@"; }; ' + script
    return daemon.host.run([*wrapper, "bash", "-c", script, "-", *argv], check=False)


@pytest.mark.parametrize(
    "size, script, phrase",
    [
        (MIB, "ulimit -f 1; get -o old.npy", "RESOURCE_EXHAUSTED"),
        (10, "get -o /dev/full", "No space left"),
        (10, "get -o missing/x.npy", "NOT_FOUND"),
        (10, "get -o /dev/ptmx", "terminal"),
        (10, "get -o - >&-", "standard output"),
        (MIB, "get -o - | head -c 1", "Broken pipe"),
        (10, "get -o - | head -c 1", "Broken pipe"),
    ],
)
def test_output_that_fails_loses_nothing(tcp_pair, tmp_path, name, size, script, phrase):
    a, b = tcp_pair
    (tmp_path / "old.npy").write_bytes(b"old")
    put_array(a, name, sent := filled(size, "u1"))
    result = get_in_shell(b, f"cd {tmp_path}; {script}", a.address, name)
    assert_refused(result, 1, phrase, report="ulimit" in script)
    assert contents(tmp_path) == {"old.npy": b"old"}
    assert_same(get_array(b, a.address, name), sent)


@pytest.mark.root
@pytest.mark.parametrize("output", ["old.safetensors", "- >>old.safetensors", "shards/"])
def test_a_full_disk_loses_nothing(daemon, tmp_path, name, output):
    folder = write_shards(tmp_path / "in")
    large = {"z.weight": ("U8", [MIB], bytes(MIB))}
    (folder / "b-1.safetensors").write_bytes(safetensors_bytes(large))
    daemon.ctl("put", name, folder)
    script = f"""mount -t tmpfs -o size=512k none {folder} && cd {folder} || exit 9
        echo old >old.safetensors; get -o {output}; status=$?; ls -A; cat old*; exit $status"""
    result = get_in_shell(daemon, script, "local", name, wrapper=["unshare", "--mount"])
    assert_refused(result, 1, "RESOURCE_EXHAUSTED", "No space left")
    assert result.stdout == "old.safetensors\nold\n"
    daemon.ctl("get", "local", name, "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(folder)


@pytest.mark.no_tsan
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_nothing(tcp_pair, tmp_path, name, number):
    a, b = tcp_pair
    get = [b.host.program("tensorctl"), "--socket", b.socket, "get", a.address, name, "-o"]
    with subprocess.Popen([*get, tmp_path / "x.npy"]) as waiting:
        a.wait_for(parked_requests=1)
        waiting.send_signal(number)
    assert waiting.returncode == -number
    assert contents(tmp_path) == {}

    put_array(a, name, sent := filled(MIB, "u1"))
    with subprocess.Popen([*get, "-"], stdout=subprocess.PIPE) as writing:
        assert writing.stdout.read(1)
        writing.send_signal(number)
        assert writing.wait() == -number
    assert_same(get_array(b, a.address, name), sent)


def test_a_replaced_file_keeps_its_mode_and_its_link(daemon, tmp_path, name):
    (tmp_path / "real.npy").touch(0o600)
    (tmp_path / "link.npy").symlink_to("real.npy")
    put_array(daemon, name, SAMPLE)
    daemon.ctl("get", "local", name, "-o", "link.npy", cwd=tmp_path)
    assert (tmp_path / "link.npy").is_symlink()
    assert (tmp_path / "real.npy").stat().st_mode & 0o777 == 0o600
    assert_same(np.load(tmp_path / "real.npy"), SAMPLE)


def test_a_terminal_shows_progress(daemon, name):
    put = [daemon.host.program("tensorctl"), "--socket", daemon.socket, "put", name, "-"]
    terminal, its_end = os.openpty()
    content = npy_bytes(np.zeros(24 * MIB, "u1"))

    with subprocess.Popen(
        put, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=its_end
    ) as process:
        process.stdin.write(content[:MIB])
        # The bar is only for work that has taken a tenth of a second.
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.15)
        process.communicate(content[MIB:])
    os.close(its_end)
    shown = os.read(terminal, 4096)
    os.close(terminal)
    assert b"reading [########" in shown and b" 33% 8" in shown
