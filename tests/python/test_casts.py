"""`dtype` when publishing, and `cast` when receiving."""

import numpy as np
import pytest
import tensord
from support import PATIENCE, numbers, same, sending


def test_a_snapshot_casts_only_floats_and_ties_once(a, b):
    w = numbers(256, 256) / 7
    state = {"w": w, "tied": w, "back": w[::-1, :3], "ids": numbers(3, dtype="i8")}
    ref = a.publish("g", state, dtype="float16")
    with sending(a, w.nbytes // 2, w.nbytes // 2 + 4096):
        got = b.receive(ref)
    assert same(got, {k: v if k == "ids" else v.astype("f2") for k, v in state.items()})
    assert same(b.receive(a.publish("alone", w, dtype=np.float64)), w.astype("f8"))


def test_casts_round_as_pytorch_does(a, b, torch):
    x = torch.randn(64, 33, generator=torch.Generator().manual_seed(0)) * 1e3
    x[0, :3] = torch.tensor([float("inf"), 1e-42, -0.0])
    for step, value in enumerate([x, x.T, x[0, 5], x[:0], x.double(), x.numpy()[::-1]]):
        got = b.receive(a.publish("x", value, step, dtype=torch.bfloat16), framework="torch")
        expected = (x.flip(0) if step == 5 else value).bfloat16()
        assert torch.equal(got.view(torch.int16), expected.view(torch.int16))
        out = torch.zeros(expected.shape)
        b.receive_async(a.publish("y", got, step), out=out, cast=True).result(PATIENCE)
        assert torch.equal(out, expected.float())


@pytest.mark.parametrize("shared", [False, True])
def test_an_out_is_cast_only_if_asked(a, b, shared, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 256)
    x, memory = numbers(2, 3, 50, dtype="f2"), b.empty((2, 5, 50)) if shared else numbers(2, 5, 50)
    ref = a.publish("x", x, keep=True)
    with pytest.raises(tensord.InvalidArgumentError, match="pass cast=True"):
        b.receive([a.address], "x", out=memory[:, :3])
    for out, rows in (memory[:, :3], [0, 1, 2]), (tensord.Blocks(memory, [4, 0, 2]), [4, 0, 2]):
        memory[...] = -1
        b.receive(ref, out=out, cast=True)
        assert same(memory[:, rows], x.astype("f4")) and (memory == -1).sum() == 200
    assert same(b.receive(a.publish("kv", tensord.Blocks(memory, rows), dtype="float16")), x)


def test_what_no_cast_allows(a, b):
    with pytest.raises(tensord.InvalidArgumentError, match="floating type"):
        a.publish("x", numbers(2), dtype="int8")
    with pytest.raises(tensord.InvalidArgumentError, match=r"\['w'\]: a cast .* cannot be lent"):
        a.publish("x", {"w": a.empty(2)}, dtype="float16", lend=True)
    ref, memory = a.publish("g", {"p": numbers(4), "q": numbers(4)}), np.zeros(6)
    with pytest.raises(tensord.InvalidArgumentError, match="int32"):
        b.receive(ref, out={"p": np.zeros(4, "i4")}, cast=True)
    with pytest.raises(tensord.InvalidArgumentError, match="overlap|twice"):
        b.receive(ref, out={"p": memory[:4], "q": memory[2:]}, cast=True)
