"""What the tests of tensorctl share."""

import io
import json

import numpy as np

SAMPLE = np.arange(12, dtype=np.float32).reshape(3, 4)
INDEX = "model.safetensors.index.json"
TENSORS = {
    "z.weight": ("F32", [3, 4], SAMPLE.tobytes()),
    "couche.é": ("BF16", [3], b"abcdef"),
    "empty": ("I64", [0, 5], b""),
    "scalar": ("F8_E4M3", [], b"\x07"),
}


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def put_array(daemon, name, array, *flags):
    """Returns the reference."""
    return daemon.ctl("put", name, "-", *flags, input=npy_bytes(array)).stdout.strip()


def get_array(daemon, *arguments):
    return np.load(io.BytesIO(daemon.ctl("get", *arguments, "-o", "-", text=False).stdout))


def listed(daemon, *arguments):
    return [(row["name"], row["step"]) for row in daemon.ctl_json("ls", *arguments)["tensors"]]


def safetensors_bytes(tensors, metadata=None):
    """`tensors` maps names to a dtype, a shape and bytes. The layout is the reference writer's."""
    header, data = {} if metadata is None else {"__metadata__": metadata}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def write_shards(folder, **changes):
    folder.mkdir()
    names = list(TENSORS)
    shards = {"b-1.safetensors": names[:1], "a-2.safetensors": names[1:]}
    for file, held in shards.items():
        (folder / file).write_bytes(safetensors_bytes({n: TENSORS[n] for n in held}, {"of": file}))
    weights = {name: file for file, held in shards.items() for name in held} | changes
    index = {"metadata": {"total_size": 55}, "weight_map": {k: v for k, v in weights.items() if v}}
    (folder / INDEX).write_text(json.dumps(index, indent=2, ensure_ascii=False) + "\n")
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def succeeded(process):
    result = process.finish()
    assert result.returncode == 0, result.stderr
    return result


def assert_refused(result, code, *phrases, report=False):
    """One line names the cause. Only a transfer's report may follow it."""
    lines = result.stderr.splitlines()
    assert result.returncode == code, result.stderr
    assert len(lines) == 1 or report, result.stderr
    for phrase in ("tensorctl: ", *phrases):
        assert phrase in lines[0], result.stderr
