"""DLPack 1, and packed 4-bit floats."""

import ctypes
import struct

import numpy as np
import pytest
import tensord
from support import OnlyDLPack, numbers, same

FLOAT, FLOAT4, READ_ONLY, COPIED, PADDED = 2, 17, 1, 2, 4


class Exporter:
    """Writes the struct by hand, for what no framework here exports."""

    NAME = b"dltensor_versioned"

    def __init__(self, data, shape, kind, flags=0, major=1):
        self.data, self.shape = data, np.array(shape, "i8")
        tensor = data.ctypes.data, 1, 0, len(shape), *kind, self.shape.ctypes.data, 0, 0
        packed = struct.pack("IIPPQPiiiBBHPPQ", major, 1, 0, 0, flags, *tensor)
        self.managed = np.frombuffer(packed, "u1")

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, *, max_version):
        kinds = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new_capsule = ctypes.PYFUNCTYPE(*kinds)(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(self.managed.ctypes.data, self.NAME, None)


def test_flags_lanes_and_padding(a, b):
    x = numbers(3, 4)
    for step, (flags, text) in enumerate([(READ_ONLY, "read-only"), (COPIED, "only a copy")]):
        exporter = Exporter(x, [3], (FLOAT, 32, 4), flags)
        assert same(b.receive(a.publish("x", exporter, step)), x)
        with pytest.raises(tensord.InvalidArgumentError, match=text):
            b.receive(a.address, "x", out=exporter)
    padded = Exporter(np.array([1, 7, 10, 4], "u1"), [4], (FLOAT4, 4, 1), PADDED)
    got = b.receive(a.publish("padded", padded))
    assert (bytes(got.data), got.dtype, got.shape) == (b"\x71\x4a", "float4_e2m1fn", (4,))
    with pytest.raises(TypeError, match="DLPack 2"):
        a.publish("future", Exporter(x, [12], (FLOAT, 32, 1), major=2))


@pytest.mark.conda
def test_a_read_only_array_is_exported_only_by_dlpack_1(a, b):
    x = np.frombuffer(numbers(6).tobytes(), "f4")
    assert same(b.receive(a.publish("x", OnlyDLPack(x))), x)


@pytest.mark.conda
def test_packed_float4_in_pytorch(a, b, torch, tmp_path):
    from safetensors.torch import load_file

    def same_bytes(got, expected):
        return got.dtype == x.dtype and torch.equal(got.view(torch.uint8), expected)

    raw = torch.arange(32, dtype=torch.uint8).view(4, 8)
    x = raw.view(torch.float4_e2m1fn_x2)
    for step, value in enumerate([x, OnlyDLPack(x), x.T]):
        ref, expected = a.publish("x", value, step, readers=3), raw.T if step == 2 else raw
        assert bytes(b.receive(ref, framework="torch").data) == expected.numpy().tobytes()
        for out in b.empty(expected.shape, x.dtype), torch.empty(expected.T.shape, dtype=x.dtype).T:
            assert same_bytes(b.receive(ref, out=out), expected)

    assert same_bytes(b.receive(a.publish("tree", [x]), framework="torch")[0], raw)
    for rank in range(2):
        half = tensord.Shard(x[:, 4 * rank : 4 * rank + 4], x.shape, (0, 4 * rank))
        a.publish("m", {"w": half}, rank=rank, ranks=2, run="r", keep=True, dtype=torch.bfloat16)
    for index in np.s_[1:3, 2:7], np.s_[[3, 0]], np.s_[:, [7, 1]]:
        got = b.receive([a.address], "m", index={"w": index}, framework="torch")
        assert same_bytes(got["w"], raw[index])
    b.receive([a.address], "m", out=tensord.File(tmp_path / "m.safetensors"))
    assert same_bytes(load_file(tmp_path / "m.safetensors")["w"], raw)
