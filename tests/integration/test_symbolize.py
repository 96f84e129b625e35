"""The call-stack format, both ways, against PyTorch and Python's pickle. No daemon is involved."""

import json
import pickle
import struct
import subprocess
import zipfile
from pathlib import Path

import pytest
from callstack import (
    CULPRIT_LINE,
    MAP,
    MODELS,
    exported,
    handle_of,
    pytorch,
    unpickled,
    unzipped,
    written,
    zipped,
)
from harness import MIB

MORE_MODELS = sorted((Path(__file__).resolve().parents[3] / "shared/models").glob("*.ptl"))
FRAMES = [
    {"function": "main", "file": "train.py", "line": 7, "text": "loss = model(x)"},
    {"class": "Model", "function": "forward", "file": "net.py", "line": 20, "text": "  block(x)"},
    {
        "class": "net.Block",
        "instance": "layers.3",
        "function": "forward",
        "file": "größe.py",
        "line": 140,
        "text": "# λ\nscores = q @ k\n",
        "start": 14,
        "end": 19,
    },
]


@pytest.fixture
def symbolize(build, tmp_path):
    def run(archive, *arguments, refused=False):
        if isinstance(archive, bytes):
            (tmp_path / "model.ptl").write_bytes(archive)
            archive = tmp_path / "model.ptl"
        argv = [build / "tensorctl", "symbolize", archive, *map(str, arguments)]
        result = subprocess.run(argv, capture_output=True, timeout=120, check=False)
        assert result.returncode == int(refused), result.stderr
        assert result.stderr.count(b"\n") == int(refused)
        return (result.stderr if refused else result.stdout).decode()

    return run


def stacks_in(symbolize, archive, *handle):
    return json.loads(symbolize(archive, *handle, "--json"))["handles"]


def python_table(entries, records):
    """An archive in the form without a string table."""
    return zipped({MAP: pickle.dumps(entries, 2), "a.debug_pkl": pickle.dumps(records, 2)})


def one_range(text, start=0, end=1, tag=0):
    return (0, ((text, "f.py", 1), start, end), tag)


if MORE_MODELS:

    @pytest.mark.parametrize("path", MORE_MODELS, ids=lambda path: path.stem)
    def test_archives_of_other_versions(symbolize, path):
        expected = json.loads(path.with_suffix(".json").read_text())
        if "refused" in expected:
            assert "_save_mobile_debug_info=True" in symbolize(path, "--json", refused=True)
            return
        assert stacks_in(symbolize, path) == expected["handles"]
        if path.with_suffix(".txt").exists():
            assert symbolize(path) == path.with_suffix(".txt").read_text()


@pytest.mark.parametrize("kind", ["scripted", "traced", "frozen"])
def test_an_operation_leads_to_its_line(symbolize, kind):
    archive = exported()[kind]
    handles = sorted(entry[0] for entry in unpickled(unzipped(archive)[MAP]))
    assert [stack["handle"] for stack in stacks_in(symbolize, archive)] == handles
    [stack] = stacks_in(symbolize, archive, handle_of(archive, "aten::matmul"))
    assert stack["module_path"] == "top(Model).block(Block).attn(Attention)"
    last = stack["frames"][-1]
    assert (last["file"], last["line"], last["function"]) == (str(MODELS), CULPRIT_LINE, "project")
    assert len(stack["frames"]) == stack["hierarchy"].count(")::")
    assert stack["frames"][0]["function"] == "<unknown>"


def test_pytorch_and_we_print_the_same_for_its_records_and_ours(symbolize, build, tmp_path):
    real = exported()["scripted"]
    records = unzipped(real)
    stacks = [{"handle": e[0], "op": e[2], "frames": FRAMES} for e in unpickled(records[MAP])]
    ours = written(build, stacks)
    names = [name for name in records if name.endswith(".debug_pkl")]
    records.update(dict.fromkeys(names, ours["ranges.debug_pkl"]), **{MAP: ours[MAP]})
    archives = {tmp_path / "real.ptl": real, tmp_path / "ours.ptl": zipped(records)}
    for path, content in archives.items():
        path.write_bytes(content)

    errors = json.loads(pytorch("run", *archives))
    for path, error in zip(archives, errors):
        _, hierarchy, frames = symbolize(path, handle_of(real, "aten::matmul")).split("\n", 2)
        assert hierarchy in error
        assert frames in error
    assert "layers.3(Block)::forward" in errors[1]
    assert 'File "train.py", line 7, in main\n' in errors[1]
    assert '"größe.py", line 141, in forward\n# λ\nscores = q @ k\n         ~~~~~ <--' in errors[1]


def test_pickle_reads_what_we_write_with_its_sharing(build):
    handles = [-(2**63), -1, 2**63 - 1, *range(65400, 65700)]
    stacks = [
        {"handle": handle, "op": "publish", "frames": [{**FRAMES[0], "line": line}, *FRAMES[1:]]}
        for line, handle in enumerate(handles)
    ]
    entries, (kind, strings, records) = map(unpickled, written(build, stacks).values())
    assert [entry[0] for entry in entries] == handles
    assert kind == "FORMAT_WITH_STRING_TABLE"
    assert len(strings) == len(set(strings)) == 6
    assert len(records) == len(handles) + 2

    first, last = entries[0][3][2], entries[-1][3][2]
    assert first is not last
    assert first[0] is last[0]
    assert first[2] is last[2]
    assert first[2][0] == ("net.Block", "layers.3")
    (indexes, file, line), start, end = next(r[1] for r in records if r[2] == entries[0][1])
    assert (strings[file], line) == ("größe.py", 140)
    assert "".join(strings[i] for i in indexes).encode()[start:end] == b"q @ k"


def test_an_archive_without_a_map_says_how_to_get_one(symbolize):
    unmapped = [content for name, content in exported().items() if name.startswith("unmapped")]
    assert len(unmapped) >= 4
    for content in unmapped:
        assert "_save_mobile_debug_info=True" in symbolize(content, refused=True)


def test_a_pipe_and_a_repacked_archive_read_like_the_file(symbolize, build):
    archive = exported()["scripted"]
    expected = symbolize(archive)
    argv = [build / "tensorctl", "symbolize", "-"]
    assert subprocess.check_output(argv, input=archive).decode() == expected
    assert symbolize(zipped(unzipped(archive), zipfile.ZIP_DEFLATED)) == expected


def test_bad_arguments(symbolize, tmp_path):
    assert "NOT_FOUND" in symbolize(exported()["scripted"], 99999, refused=True)
    assert "No such file" in symbolize(tmp_path / "absent", refused=True)
    assert "directory" in symbolize(tmp_path, refused=True)
    assert "not a PyTorch archive" in symbolize("/dev/zero", refused=True)


def test_the_first_record_of_a_tag_wins_and_old_records_are_skipped(symbolize):
    records = ((0, None), one_range("first"), one_range("second"))
    [stack] = stacks_in(symbolize, python_table(((5, 0, "op", None),), records))
    assert stack["frames"] == [{"file": "f.py", "line": 1, "function": "<unknown>", "text": "f"}]


def test_control_characters_do_not_reach_the_terminal(symbolize, build):
    evil = "x\x1b[2J\x9b\r\0\u202e"
    frame = dict.fromkeys(["class", "instance", "function", "file", "text"], evil)
    archive = zipped(written(build, [{"handle": 0, "op": evil, "frames": [frame]}]))
    for flags in [], ["--json"]:
        assert symbolize(archive, *flags).replace("\n", "").isprintable()
    assert stacks_in(symbolize, archive)[0]["frames"][1]["text"] == evil


def chain(depth, tag):
    node = None
    for _ in range(depth):
        node = (None, tag, node, "f")
    return node


def with_a_cycle():
    entries = []
    entries.append((0, -1, "op", entries))
    return python_table(entries, ())


def with_a_stated_size(size):
    archive = bytearray(zipped({MAP: pickle.dumps((), 2)}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", archive, archive.rindex(b"PK\1\2") + 24, size)
    return bytes(archive)


def with_expanding_sources():
    text = "x" * MIB
    return python_table((), tuple(one_range(text, tag=tag) for tag in range(300)))


BAD_ARCHIVES = {
    "it is empty": lambda: b"",
    "not a PyTorch archive": lambda: b"just some text",
    "incomplete": lambda: python_table((), ())[:-30],
    "CRC": lambda: python_table(((0, -1, "op", None),), ()).replace(b"op", b"po"),
    "stated size": lambda: with_a_stated_size(2),
    "more than 128 MiB": lambda: with_a_stated_size(2**31),
    "global other than": lambda: python_table(Path, ()),
    "cycle": with_a_cycle,
    "nested more than": lambda: zipped({MAP: b"\x80\x02N" + b"\x85" * 100_000 + b"."}),
    "handle 3 occurs twice": lambda: python_table(((3, -1, "a", None), (3, -1, "b", None)), ()),
    "tag 9 has no source range": lambda: python_table(((0, 9, "op", None),), ()),
    "a call is not": lambda: python_table(((0, -1, "op", (None, -1, 5, "f")),), ()),
    "a name is longer": lambda: python_table(((0, -1, "o" * 5000, None),), ()),
    "more than 256 times": with_expanding_sources,
    "expands to more than 16 MiB": lambda: python_table(
        ((0, -1, "op", chain(20, 0)),), (one_range("x" * MIB, end=MIB),)
    ),
}


@pytest.mark.parametrize("cause", BAD_ARCHIVES)
def test_a_bad_archive_gets_one_line_with_the_cause(symbolize, cause):
    assert cause in symbolize(BAD_ARCHIVES[cause](), refused=True)


@pytest.mark.parametrize("entries, cause", [(2**30, "more than 200000 entries"), (1, "damaged")])
def test_a_huge_sparse_file_is_refused_without_reading_it(symbolize, tmp_path, entries, cause):
    size = 64 << 30
    path = tmp_path / "sparse.ptl"
    with path.open("wb") as file:
        file.write(b"PK\3\4")
        file.seek(size)
        file.write(
            struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, *[entries] * 2, size, 0)
        )
        file.write(struct.pack("<4sIQI", b"PK\6\7", 0, size, 1))
        file.write(b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2))
    assert cause in symbolize(path, refused=True)
    path.unlink()
