"""The order of pinning, copying and waiting for CUDA tensors.

Host memory stands in for the device here, so this says nothing about a real GPU.
"""

import contextlib
from types import SimpleNamespace

import pytest
import tensord


@pytest.fixture
def device(torch, monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu, is_cuda = False, True

    calls = []

    def record(what):
        return lambda *arguments: calls.append((what, *arguments)) or 0

    def record_event():
        calls.append(("copy",))
        return SimpleNamespace(synchronize=record("wait"))

    runtime = SimpleNamespace(cudaHostRegister=record("pin"), cudaHostUnregister=record("unpin"))
    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
    yield SimpleNamespace(
        put=lambda tensor: tensor.clone().as_subclass(OnDevice),
        calls=lambda what: [call[1:2] for call in calls if call[0] == what],
    )
    tensord._cuda.unpin_all()


def test_regions_are_pinned_once_and_every_copy_is_waited_for(a, b, torch, device, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 256)
    x = torch.arange(512.0).view(32, 16).bfloat16()
    for step in range(5):
        out = {"x": device.put(x * 0), "t": device.put(x.T * 0)}
        b.receive(a.publish("g", {"x": device.put(x), "t": device.put(x).T}, step), out=out)
        assert torch.equal(out["x"], x) and torch.equal(out["t"], x.T)
    assert len(device.calls("copy")) == len(device.calls("wait")) == 5 * (2 + 8)
    pinned = device.calls("pin")
    assert 0 < len(pinned) == len(set(pinned)) <= a.memory().regions + b.memory().regions
    b.trim()
    assert device.calls("unpin") == pinned


def test_blocks_are_staged_and_cannot_be_lent(a, b, torch, device):
    theirs = [device.put(torch.arange(12.0).view(6, 2) * scale) for scale in (1, -1)]
    ours = [device.put(torch.zeros(4, 2)) for _ in theirs]
    b.receive(a.publish("kv", tensord.Blocks(theirs, [5, 1])), out=tensord.Blocks(ours, [0, 3]))
    assert ours[1].tolist() == [[-10, -11], [0, 0], [0, 0], [-2, -3]]
    with pytest.raises(tensord.InvalidArgumentError, match="shared memory"):
        a.publish("lent", theirs[0], lend=True)


def test_casts_go_through_the_stage(a, b, torch, device):
    x, out = torch.arange(12.0).view(3, 4) / 7, device.put(torch.zeros(3, 4))
    b.receive(a.publish("x", device.put(x), dtype=torch.bfloat16), out=out, cast=True)
    assert torch.equal(out, x.bfloat16().float())
