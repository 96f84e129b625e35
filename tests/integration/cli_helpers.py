"""What the tests of tensorctl share."""

import io
import json

import numpy as np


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


def assert_refused(result, code, *phrases, report=False):
    """One line names the cause. Only a transfer's report may follow it."""
    lines = result.stderr.splitlines()
    assert result.returncode == code, result.stderr
    assert len(lines) == 1 or report, result.stderr
    for phrase in ("tensorctl: ", *phrases):
        assert phrase in lines[0], result.stderr
