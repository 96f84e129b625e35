"""The tensor transport: on the installed Ray, and called as Ray's current source calls it."""

import dataclasses
import importlib.util
import os
import subprocess
import sys
import time
import types

import pytest
import tensord
from support import CHECKOUT, PATIENCE, eventually, published

pytestmark = pytest.mark.conda

EXAMPLES = CHECKOUT / "examples" / "python"
SHORT_LEASE = 8.0


def test_the_example():
    command = [sys.executable, EXAMPLES / "ray_actors.py"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=2000, check=True)
    assert "2 replicas loaded by reference give the same output" in output.stdout
    assert "a replica that Ray restarted gives the same output" in output.stdout
    assert "as Ray's tensor transport, tensord moved the weights" in output.stdout


@pytest.fixture(scope="module")
def ray(daemons, tmp_path_factory):
    environment = os.environ.copy()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        import ray_actors

        os.environ["TENSORD_SOCKET"] = daemons[0].socket
        ray_actors.start_ray_on_loopback(str(tmp_path_factory.mktemp("ray")))
    yield ray_actors.ray
    ray_actors.ray.shutdown()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="module")
def new_actor(ray, torch):
    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self, lease):
            importlib.import_module("tensord.ray").LEASE = lease
            self.weight = torch.arange(6.0)

        @ray.method(tensor_transport="tensord")
        def tied(self):
            weight = self.weight
            return {"in": weight, "out": weight.detach(), "head": weight[:2], "same": weight}

        def values(self, state):
            return {key: tensor.tolist() for key, tensor in state.items()}

        def wait_until_freed(self):
            ray.experimental.wait_tensor_freed(self.weight, PATIENCE)

    return Actor.remote


@pytest.fixture(scope="module")
def consumer(new_actor):
    return new_actor(PATIENCE)


def test_tied_weights_arrive_and_are_freed(ray, new_actor, consumer, a):
    producer, whole = new_actor(PATIENCE), [0, 1, 2, 3, 4, 5]
    state = producer.tied.remote()
    expected = {"in": whole, "out": whole, "head": [0, 1], "same": whole}
    assert ray.get(consumer.values.remote(state)) == expected
    assert len(published(a, "ray/")) == 1
    del state
    ray.get(producer.wait_until_freed.remote())
    assert published(a, "ray/") == []


def test_tensors_stay_as_long_as_their_actor(ray, new_actor, consumer, a):
    producer = new_actor(SHORT_LEASE)
    state = producer.tied.remote()
    ray.wait([state], fetch_local=False)
    time.sleep(1.25 * SHORT_LEASE)
    assert ray.get(consumer.values.remote(state))["head"] == [0, 1]
    ray.kill(producer)
    assert published(a, "ray/")
    eventually(lambda: not published(a, "ray/"))


@pytest.fixture
def current(a, torch, monkeypatch):
    """The module under a stand-in for `ray.experimental` with the current release's signatures."""
    registered = []

    def register_tensor_transport(transport_name, devices, transport_manager_class, data_type):
        registered.append((transport_name, devices, transport_manager_class, data_type))

    fields = ["tensor_meta", ("tensor_device", str, None)]
    stand_in = types.SimpleNamespace(
        CommunicatorMetadata=object,
        TensorTransportManager=object,
        TensorTransportMetadata=dataclasses.make_dataclass("TensorTransportMetadata", fields),
        register_tensor_transport=register_tensor_transport,
    )
    spec = importlib.util.find_spec("tensord.ray")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "ray.experimental", stand_in)
    monkeypatch.setitem(sys.modules, "tensord.ray", module)
    monkeypatch.setenv("TENSORD_SOCKET", a.socket)
    spec.loader.exec_module(module)
    module.register()
    assert registered == [("TENSORD", ["cpu", "cuda"], module.Transport, torch.Tensor)]
    return module.Transport()


def test_the_current_interface(current, torch, a):
    weight = torch.arange(4.0)
    tensors = [weight, weight.detach(), torch.tensor(7)]
    sent = current.extract_tensor_transport_metadata("id", tensors)
    assert sent.tensor_device == "cpu"
    assert sent.tensor_meta == [(each.shape, each.dtype) for each in tensors]

    got = current.recv_multiple_tensors("id", sent, None, None)
    torch.testing.assert_close(got, tensors)
    assert got[0] is not got[1] and got[0].data_ptr() == got[1].data_ptr()

    buffers = [torch.zeros_like(each) for each in tensors]
    got = current.recv_multiple_tensors("id", sent, None, buffers)
    torch.testing.assert_close(buffers, tensors)
    assert list(map(id, got)) == list(map(id, buffers))

    current.garbage_collect("id", sent, tensors)
    assert len(tensors) == 3 and published(a, "ray/") == []


def test_gpus_are_awaited_and_the_receiver_uses_its_own(current, torch, monkeypatch):
    """Host memory that claims to be on a GPU stands in for one."""
    calls, empty = [], torch.empty

    def on(device):
        return types.SimpleNamespace(device=torch.device(device), shape=(2,), dtype=torch.float32)

    def publish(name, group, **options):
        calls.append("publish")
        return tensord.Client.publish(current._client, name, {k: torch.ones(2) for k in group})

    def allocate(shape, dtype, device):
        calls.append(device)
        return empty(shape, dtype=dtype)

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: calls.append(device.index))
    monkeypatch.setattr(current._client, "publish", publish, raising=False)
    sent = current.extract_tensor_transport_metadata("id", [on("cuda:3"), on("cuda:5")])
    assert (sorted(calls[:2]), calls[2:], sent.tensor_device) == ([3, 5], ["publish"], "cuda")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", allocate)
        assert current.recv_multiple_tensors("id", sent, None, None)[1].tolist() == [1, 1]
    assert calls[3:] == [torch.device("cuda")] * 2

    with pytest.raises(tensord.InvalidArgumentError, match="tensors on cpu and cuda"):
        current.extract_tensor_transport_metadata("mixed", [on("cuda:0"), on("cpu")])
