"""PyTorch copies tensors on AMD's GPUs. The host's memory stands in for one here."""

import contextlib
from types import SimpleNamespace

import pytest
import tensord


@pytest.fixture
def put(torch, monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu, is_cuda = False, True

    monkeypatch.setattr(torch.version, "hip", "6.0")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=list))
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    return lambda tensor: tensor.clone().as_subclass(OnDevice)


def test_groups_and_casts(a, b, torch, put, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 256)
    x = torch.arange(512.0).view(32, 16) / 7
    out = {"x": put(x * 0), "t": put(x.T * 0)}
    ref = a.publish("g", {"x": put(x), "t": put(x).T}, dtype=torch.bfloat16)
    b.receive(ref, out=out, cast=True)
    assert torch.equal(out["x"], x.bfloat16().float()) and torch.equal(out["t"], out["x"].T)


def test_blocks_are_staged_and_cannot_be_lent(a, b, torch, put):
    theirs = [put(torch.arange(12.0).view(6, 2) * scale) for scale in (1, -1)]
    ours = [put(torch.zeros(4, 2)) for _ in theirs]
    b.receive(a.publish("kv", tensord.Blocks(theirs, [5, 1])), out=tensord.Blocks(ours, [0, 3]))
    assert ours[1].tolist() == [[-10, -11], [0, 0], [0, 0], [-2, -3]]
    with pytest.raises(tensord.InvalidArgumentError, match="can be lent"):
        a.publish("lent", theirs[0], lend=True)
