"""What NumPy, safetensors and Transformers read as plain tensors, put reads too."""

import io
import json
import warnings
import zipfile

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


def plain_spellings():
    names = {name for name in np.sctypeDict if isinstance(name, str)} | {"c", "a3", "S3", "U2"}
    codes = {order + code for order in "<>=|" for code in "?bBhHiIlLqQpPefdFD"}
    for spelling in sorted(names | codes):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dtype = np.dtype(spelling)
        if dtype.kind in "biufcSU" and dtype.char not in "gG" and dtype.itemsize:
            yield spelling, dtype


def test_every_spelling_of_a_type_in_a_npz_file(daemon, tmp_path, name):
    with zipfile.ZipFile(path := tmp_path / "in.npz", "w") as archive:
        for spelling, dtype in plain_spellings():
            with archive.open(f"{spelling}.npy", "w") as file:
                header = {"descr": spelling, "fortran_order": False, "shape": (3,)}
                np.lib.format.write_array_header_1_0(file, header)
                file.write(np.arange(3).astype(dtype).tobytes())
    daemon.ctl("put", name, path, "--keep")
    found = {row["name"]: row["dtype"] for row in daemon.ctl_json("stat", "local", name)["tensors"]}
    assert found == {
        spelling: "string" if dtype.kind in "SU" else dtype.name
        for spelling, dtype in plain_spellings()
    }
    for spelling in ">f", ">D", "float32", "<H":
        assert get_array(daemon, "local", name, "--key", spelling, "--format", "npy").tolist() == [
            0,
            1,
            2,
        ]
    daemon.ctl("drop", name)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_npz_file_is_a_group(daemon, tmp_path, name, save):
    arrays = {"a/b.npy": SAMPLE.T, "é": np.array(2.5), "none": np.zeros((0, 2), "i2")}
    arrays["words"] = np.array(["cat", "naïve"])
    save(path := tmp_path / "in.npz", np.arange(100_000), **arrays)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", "no array")
    assert "left out README" in daemon.ctl("put", name, path, "--readers", 5).stderr
    for key, sent in (arrays | {"arr_0": np.arange(100_000)}).items():
        got = get_array(daemon, "local", name, "--key", key, "--format", "npy")
        assert (got.dtype, got.shape, got.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def zip_of(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize(
    "content, phrase",
    [
        (zip_of({"model/data.pkl": b"."}), "PyTorch's archive"),
        (zip_of({"a.txt": b"."}), "--files"),
        (zip_of({"a.npy": npy_bytes(np.array([{}]))}), "a.npy: it is an object array"),
        (zip_of({"a.npy": npy_bytes(SAMPLE)[:-1]}), "truncated"),
        (zip_of({"a.npy": npy_bytes(SAMPLE)}).replace(SAMPLE.tobytes(), bytes(48)), "CRC"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_zip_archive_without_good_arrays_is_refused(daemon, tmp_path, content, phrase):
    (path := tmp_path / "in").write_bytes(content)
    result = daemon.ctl("put", "x", path, check=False)
    assert result.returncode == 1 and phrase in result.stderr.splitlines()[-1]
    assert listed(daemon) == []


def test_a_safetensors_header_may_begin_with_space_and_hold_a_nul(daemon, name):
    sent = safetensors_bytes(TENSORS, {"comment": "before\0after"})
    padded = (int.from_bytes(sent[:8], "little") + 3).to_bytes(8, "little") + b"\n \t" + sent[8:]
    daemon.ctl("put", name, "-", input=padded)
    assert daemon.ctl("get", "local", name, "-o", "-", text=False).stdout == sent


@pytest.mark.parametrize(
    "index", ["model.safetensors.index.fp16.json", "unet.safetensors.fp16.index.json", "map.json"]
)
def test_every_way_to_name_an_index(daemon, tmp_path, name, index):
    folder = write_shards(tmp_path / "in")
    usual = contents(folder)
    (folder / INDEX).rename(folder / index)
    is_known = index != "map.json"
    for step, path in enumerate([folder / index, folder][: 1 + is_known]):
        assert daemon.ctl("put", name, path, "--step", step).stderr == ""
        daemon.ctl("get", "local", name, "--step", step, "-o", out := tmp_path / f"out{step}")
        assert contents(out) == (contents(folder) if is_known else usual)


def test_a_folder_gives_what_a_loader_would_take_and_names_the_rest(daemon, tmp_path, name):
    folder = write_shards(tmp_path / "in")
    chosen = contents(folder)
    rest = ["config.json", "consolidated.safetensors.index.json", "model.safetensors.index.x.json"]
    for file in rest:
        (folder / file).write_text("{}")
    assert f"warning: left out {', '.join(rest)}; --files" in daemon.ctl("put", name, folder).stderr
    daemon.ctl("get", "local", name, "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == chosen


@pytest.mark.parametrize("flags", [[], ["--stream"]], ids=["whole", "streamed"])
def test_the_index_decides_between_two_copies(daemon, tmp_path, name, flags):
    def floats(**values):
        return {key: ("F32", [1], np.float32(value).tobytes()) for key, value in values.items()}

    (tmp_path / "base.safetensors").write_bytes(safetensors_bytes(floats(a=1, b=2, c=3, d=4)))
    (tmp_path / "patch.safetensors").write_bytes(safetensors_bytes(floats(b=5, d=6, unlisted=7)))
    files = dict.fromkeys("ac", "base.safetensors") | dict.fromkeys("bd", "patch.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    producer = daemon.start_ctl("put", name, tmp_path, *flags)
    got = daemon.ctl("get", "local", name, "-o", "-", *flags, text=False).stdout
    assert got == safetensors_bytes(floats(a=1, c=3, b=5, d=6, unlisted=7))
    assert "left out 2 tensors of base.safetensors" in producer.finish().stderr


@pytest.mark.parametrize(
    "flags, warns", [("x.pt", True), ("x.npy", False), ("x", False), ("x.pt --format npy", False)]
)
def test_a_npy_header_under_another_ending_is_warned_of(daemon, tmp_path, name, flags, warns):
    put_array(daemon, name, SAMPLE)
    result = daemon.ctl("get", "local", name, "-o", *flags.split(), cwd=tmp_path)
    assert ("x.pt gets a .npy header" in result.stderr) == warns == bool(result.stderr)
    assert list(contents(tmp_path).values()) == [npy_bytes(SAMPLE)]


def test_what_needs_files_says_so(daemon, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(20))
    for path in tmp_path, tmp_path / "model.gguf":
        assert_refused(daemon.ctl("put", "x", path, check=False), 1, "--files")
