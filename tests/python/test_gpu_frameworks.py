"""PyTorch's and CuPy's GPU tensors, and `device=`.

Where a framework has no CUDA, a stand-in gives it arrays of the test driver. That checks our side
of its interface, and says nothing about the framework itself.
"""

import contextlib
import ctypes
import importlib.util
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tensord
from gpu_support import cuda, noise
from support import eventually, published, same

pytestmark = pytest.mark.gpu


def torch_stand_in(torch, gpu, monkeypatch):
    """Its tensors are PyTorch's own, over addresses that only the driver can touch."""
    stream, arrays = gpu.stream(), {}

    class OnGpu(torch.Tensor):
        is_cpu, is_cuda, device = False, True, torch.device("cuda:0")

        def new_empty(self, *_, **__):
            raise RuntimeError("CUDA out of memory")

    def empty(shape, dtype, device):
        assert device == OnGpu.device
        plain = torch.zeros(shape, dtype=dtype)
        array = gpu.empty(max(plain.numel(), 1) * plain.element_size())
        memory = (ctypes.c_char * array.nbytes).from_address(array.address)
        tensor = torch.frombuffer(memory, dtype=dtype)[: plain.numel()].view(shape)
        arrays[array.address] = array.fill_bytes(0, stream)  # as work on memory that is reused
        return tensor.as_subclass(OnGpu)

    def put(tensor):
        made = empty(tensor.shape, tensor.dtype, OnGpu.device)
        arrays[made.data_ptr()].upload(tensor.flatten().view(torch.uint8).numpy(), stream)
        return made

    def get(tensor):
        assert isinstance(tensor, OnGpu)
        if not tensor.numel():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        data = torch.from_numpy(arrays[tensor.data_ptr()].download(stream))
        return data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

    current = SimpleNamespace(cuda_stream=stream.handle)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    host_empty = torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *a, **k: (empty if "device" in k else host_empty)(*a, **k)
    )
    return SimpleNamespace(put=put, get=get)


@pytest.fixture
def on_gpu(torch, gpu, monkeypatch):
    if cuda.controls():
        return torch_stand_in(torch, gpu, monkeypatch)
    return SimpleNamespace(put=torch.Tensor.cuda, get=lambda tensor: tensor.cpu())


@pytest.mark.parametrize("lend", [False, True])
def test_a_state_dict_in_place(torch, on_gpu, a, b, lend):
    state = {"w": torch.randn(300, 200).bfloat16(), "n": torch.arange(5)}
    ref = a.publish("m", {key: on_gpu.put(each) for key, each in state.items()}, lend=lend)
    out = {key: on_gpu.put(each * 0) for key, each in state.items()}
    version = out["w"]._version
    b.receive_async(ref, out=out).result()
    assert all(torch.equal(on_gpu.get(out[key]), state[key]) for key in state)
    assert out["w"]._version > version


def test_casts_and_transposes(torch, on_gpu, a, b):
    x = torch.randn(30, 20)
    out = on_gpu.put(torch.zeros(30, 20))
    b.receive(a.publish("x", on_gpu.put(x).T, dtype=torch.bfloat16), out=out.T, cast=True)
    assert torch.equal(on_gpu.get(out), x.bfloat16().float())


def test_every_way_to_receive_takes_a_device(torch, on_gpu, a, b):
    x = torch.randn(700, 900)
    tree = {"x": x, "tied": x, "none": torch.zeros(0, 2), "words": np.array([b"hi"]), "n": 3}
    ref, options = a.publish("t", tree, keep=True), {"device": "cuda", "framework": "torch"}
    a.push("q", tree)
    for got in (
        b.receive(ref, **options),
        b.receive_async([a.address], "t", device=torch.device("cuda:0")).result(),
        b.gather([ref], **options),
        next(b.subscribe(a.address, "t", **options)).value,
        b.receive_broadcast(ref, hosts=[b.address], **options),
        b.pull_async(a.address, "q", **options).result(),
    ):
        assert torch.equal(on_gpu.get(got["x"]), x) and got["tied"] is got["x"]
        assert on_gpu.get(got["none"]).shape == (0, 2)
        assert got["words"].tolist() == [b"hi"] and got["n"] == 3
    eventually(lambda: not published(a, "q"))

    sliced = b.receive(a.publish("x", x), index=np.s_[5:9, 100:], **options)
    assert torch.equal(on_gpu.get(sliced), x[5:9, 100:])
    writer = threading.Thread(target=a.publish_stream, args=("s", {"p": x, "q": x[0]}))
    writer.start()
    got = dict(b.receive_stream(a.address, "s", **options))
    assert torch.equal(on_gpu.get(got["p"]), x) and torch.equal(on_gpu.get(got["q"]), x[0])
    writer.join()


@pytest.mark.test_driver
def test_what_has_not_reached_the_device_is_not_consumed(torch, on_gpu, controls, a, b):
    x, options = torch.randn(100), {"device": 0, "framework": "torch", "timeout": 60}
    ref = a.publish("x", x)
    a.push("q", x)
    for take in (lambda: b.receive(ref, **options), lambda: b.pull(a.address, "q", **options)):
        controls.fail_call("cuMemcpyAsync")
        with pytest.raises(tensord.InternalError, match="cannot copy to the GPU"):
            take()
        assert torch.equal(on_gpu.get(take()), x)


class StandInCuPy:
    def __init__(self, gpu):
        stream = contextlib.nullcontext()
        device = contextlib.nullcontext()
        device.id = 0
        self.cuda = SimpleNamespace(Device=lambda _: device, get_current_stream=lambda *_: stream)
        self._gpu, self._arrays = gpu, {}

    def empty(self, shape, dtype):
        array = self._gpu.empty(shape, dtype)
        self._arrays[given := array.array_interface()] = array
        return given

    def asnumpy(self, given):
        return self._arrays[given].download()


def test_cupy_allocates_for_numpy_s_users(gpu, a, b, monkeypatch):
    x = noise(40, 50)
    ref = a.publish("x", x, keep=True)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(tensord.InvalidArgumentError, match="import PyTorch or CuPy"):
        b.receive(ref, device="cuda")
    is_real = not cuda.controls() and importlib.util.find_spec("cupy")
    cupy = importlib.import_module("cupy") if is_real else StandInCuPy(gpu)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    got = b.receive(ref, device="cuda:0")
    assert same(cupy.asnumpy(got), x) and same(a.receive(b.publish("y", got, lend=True)), x)


@pytest.mark.parametrize("device", ["cuda:x", "mps", "gpu", 1.5])
def test_other_devices_are_refused(a, device):
    with pytest.raises((tensord.InvalidArgumentError, TypeError), match="device"):
        a.receive("local", "x", device=device)


def test_the_cpu_is_a_device(a):
    assert same(a.receive(a.publish("x", noise(3)), device="cpu"), noise(3))
