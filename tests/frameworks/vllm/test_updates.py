"""Loads and updates of a toy model, whose loader does whatever a test says."""

import abc
import importlib
import subprocess
import sys
import threading
import types
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import pytest
import tensord
import torch
from simulated import on_ranks
from support import await_parked, frozen
from tensord.vllm import Weights, _identity, _plugin, _prefix_cache, _receiver
from tensord.vllm._ranks import Ranks
from tensord.vllm._receiver import Receiver
from tensord.vllm._source import Source

PLAIN = SimpleNamespace(quantization=None, use_mla=False)
QUANTIZED = SimpleNamespace(quantization="fp8", use_mla=False)
SIDE = 512
WHOLE = 4 * SIDE * SIDE


class Toy(torch.nn.Module):
    def __init__(self, loader=torch.Tensor.copy_, shape=(SIDE, SIDE), dtype=torch.float32):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
        self.loader = loader

    def load_weights(self, weights):
        loaded = set()
        for key, weight in weights:
            if key == "w":
                self.loader(self.w.data, weight)
                loaded.add(key)
        return loaded


@pytest.fixture
def trainer(hosts, monkeypatch):
    monkeypatch.setattr(_identity, "weights_step", "0")
    with hosts[0].connect() as td:
        yield td
    for host in hosts:
        with host.connect() as td:
            td.clear("toy")


@pytest.fixture
def receiver(hosts):
    return on_ranks([hosts[1]], lambda _: Receiver(Ranks.of_engine()))[0]


def publish(trainer, step, job="job", **options):
    weight = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    weight[step, :5] = len(job)
    member = {"rank": 0, "ranks": 1, "run": job}
    trainer.publish("toy", {"w": weight}, step, keep=True, delta=True, **member, **options)
    return weight


def update(receiver, model, trainer, step=None, config=PLAIN, **options):
    source = Source([trainer.address], "toy", step, **options)
    return receiver.load(model, config, source, is_update=True)


def add_in_place(param, weight):
    half = weight[:256]
    weight += 1
    param[:256].copy_(half)


# With the part of the weight that has to move.
LOADERS = {
    "rows": (lambda p, w: p[:128].copy_(w.narrow(0, 128, 128)), 1 / 4),
    "columns": (lambda p, w: p[:, 8:136].copy_(w.chunk(4, 1)[2]), 1 / 4),
    "transposed": (lambda p, w: p[:128].copy_(w.t()[128:256]), 1 / 4),
    "one row": (lambda p, w: p[3].copy_(w[5]), 1 / 512),
    "assigned": (lambda p, w: p.__setitem__(slice(256), w[256:]), 1 / 2),
    "reshaped": (lambda p, w: p[:128].view(2, 64, -1).copy_(w.view(8, 64, -1)[2:4]), 1 / 4),
    "across rows": (lambda p, w: p[0, :24].copy_(w.flatten()[500:524]), 2 / 512),
    "every other": (lambda p, w: p[:256].copy_(w[::2]), 511 / 512),
    "broadcast": (lambda p, w: p.copy_(w[7]), 1 / 512),
    "expanded": (lambda p, w: p.copy_(w[7].expand(SIDE, -1)), 1 / 512),
    "scalar": (lambda p, w: p.fill_(w[3, 4].item()), 4 / WHOLE),
    "list": (lambda p, w: p[0].copy_(torch.tensor(w[1].tolist())), 1 / 512),
    "chosen rows": (lambda p, w: p[:2].copy_(w[torch.tensor([9, 4])]), 1),
    "cast first": (lambda p, w: p[:128].copy_(w[:128].to(torch.bfloat16)), 1 / 4),
    "other type": (lambda p, w: p[:128].view(torch.int32).copy_(w[:128].view(torch.int32)), 1 / 4),
    "computed": (lambda p, w: p[:256].copy_(torch.cat([w[:128], -w[384:]])), 1 / 2),
    "changed after": (lambda p, w: p.copy_(w)[5:9].neg_(), 1),
    "read after": (lambda p, w: (p[:256].copy_(w[:256]), p[256:].copy_(p[:256])), 1 / 2),
    "copied by reshape": (lambda p, w: p.copy_(p.copy_(w).t().reshape(-1).view(SIDE, -1)), 1),
    "overwritten": (lambda p, w: (p.copy_(w), p[:128].copy_(w[384:])), 5 / 4),
    "two boxes": (lambda p, w: (p[:128].copy_(w[384:]), p[128:256].copy_(w[:128])), 1 / 2),
    "interleaved": (lambda p, w: (p[:, :256].copy_(w[:, 256:]), p[:, 256:].copy_(w[:, :256])), 1),
    "through a temporary": (lambda p, w: p.copy_(torch.empty_like(p).copy_(w)), 1),
    "counted on meta": (lambda p, w: torch.empty_like(p, device="meta").copy_(w), 0),
    "changed in place": (add_in_place, 1),
    "empty": (lambda p, w: p[:0].copy_(w[:0]), 0),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LOADERS)
def test_whatever_a_loader_does(trainer, receiver, name, mode):
    loader, part = LOADERS[name]
    model, right = Toy(loader), Toy(loader)
    right.load_weights([("w", publish(trainer, 0))])
    with mode():
        assert update(receiver, model, trainer)["moved_bytes"] == part * WHOLE
    assert torch.equal(model.w, right.w)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_the_model_may_have_another_type(trainer, receiver, dtype):
    weight, model = publish(trainer, 0), Toy(dtype=dtype)
    update(receiver, model, trainer)
    assert torch.equal(model.w, weight.to(dtype))


def test_a_scalar(trainer, receiver):
    trainer.publish("toy", {"w": torch.tensor(3.0)}, keep=True)
    for model in Toy(shape=()), Toy(lambda p, w: p.copy_(w.reshape(1)), shape=(1,)):
        update(receiver, model, trainer)
        assert model.w.item() == 3


def test_a_model_may_keep_what_it_is_given(trainer, receiver):
    model = Toy(lambda _, w: setattr(model, "kept", torch.nn.Parameter(w[3], requires_grad=False)))
    weight = publish(trainer, 0)
    update(receiver, model, trainer)
    trainer.drop("toy")
    assert type(model.kept) is torch.nn.Parameter and torch.equal(model.kept, weight[3])


def test_each_update_has_exactly_the_step_that_it_names(trainer, receiver):
    model, weights = Toy(LOADERS["two boxes"][0]), {}

    def saved_by(step, expected=None):
        result = update(receiver, model, trainer, step, timeout=20)
        right = Toy(model.loader)
        right.load_weights([("w", weights[result["step"]])])
        assert result["step"] == (expected or step) and torch.equal(model.w, right.w)
        return result["saved_bytes"] / (WHOLE / 2)

    weights |= {1: publish(trainer, 1)}
    assert saved_by(1) == 0
    weights |= {2: publish(trainer, 2)}
    assert saved_by(None, expected=2) > 0.9
    assert saved_by(2) == 0  # again
    weights |= {step: publish(trainer, step) for step in (3, 4)}
    saved_by(3)
    saved_by(4)
    weights |= {step: publish(trainer, step) for step in (9, 5)}  # out of order
    saved_by(9)
    saved_by(5)
    trainer.drop("toy", None)
    weights |= {1: publish(trainer, 1, "restarted")}
    saved_by(None, expected=1)
    weights |= {2: publish(trainer, 2, "restarted")}
    assert saved_by(2) > 0.9


def test_it_starts_over_if_the_step_goes_while_it_loads(trainer, receiver):
    weights = [publish(trainer, 0)]

    def loader(param, weight):
        if len(weights) == 1:
            weights.append(publish(trainer, 1, keep_last=1))
        param.copy_(weight)

    assert update(receiver, model := Toy(loader), trainer)["step"] == 1
    assert torch.equal(model.w, weights[1])


def test_a_replica_offers_only_its_latest_step(trainer, receiver, hosts):
    model = Toy()
    for step in 1, 2:
        weight = publish(trainer, step)
        update(receiver, model, trainer, offer="toy-replica" if step == 1 else None)
        assert [each["step"] for each in trainer.ls("toy-", peer=hosts[1].address)] == [step]
        assert torch.equal(trainer.receive([hosts[1].address], "toy-replica", step)["w"], weight)
    model.w[0, 0] = 99
    assert trainer.receive([hosts[1].address], "toy-replica", 2)["w"][0, 0] == 99, "it is a copy"


def test_a_large_transposed_weight_can_be_offered(trainer, receiver, hosts):
    weight = torch.arange(2100 * 2100.0).view(2100, 2100)
    trainer.publish("toy", {"w": weight}, keep=True)
    update(receiver, Toy(lambda p, w: p.copy_(w.t()), weight.shape), trainer, offer="toy-replica")
    assert torch.equal(trainer.receive([hosts[1].address], "toy-replica")["w"], weight)


def test_an_update_waits_for_the_readers_of_an_offer(trainer, receiver, hosts):
    model, replica = Toy(), hosts[1].address
    publish(trainer, 1)
    update(receiver, model, trainer, offer="toy-replica")
    (offered,) = trainer.ls("toy-", peer=replica)
    weight = publish(trainer, 2)
    with hosts[2].connect() as reader, hosts[1].connect() as td:
        reader.receive(replica, offered["name"], 1)
        reading = reader.receive_async(replica, offered["name"], 2)
        await_parked(td)
        with frozen(hosts[2]):
            update(receiver, model, trainer)
            publish(trainer, 3)
            updating = threading.Thread(target=update, args=[receiver, model, trainer])
            updating.start()
            updating.join(0.5)
            assert updating.is_alive() and torch.equal(model.w, weight)
        assert torch.equal(reading.result()["w"], weight)
    updating.join()
    assert not torch.equal(model.w, weight)


def test_twins_on_one_host_take_over_an_offer(trainer, receiver, hosts):
    (twin,) = on_ranks([hosts[1]], lambda _: Receiver(Ranks.of_engine()))
    weight = publish(trainer, 1)
    for each in receiver, twin:
        update(each, Toy(), trainer, offer="toy-replica")
    publish(trainer, 2)
    update(receiver, Toy(), trainer)
    assert torch.equal(
        trainer.receive([hosts[1].address], "toy-replica", 1, wait=False)["w"], weight
    )


def test_a_model_that_is_repacked_offers_a_copy(trainer, receiver, hosts):
    model, weight = Toy(), publish(trainer, 0)
    source = Source([trainer.address], "toy", offer="toy-replica")
    receiver.load(model, QUANTIZED, source, is_update=False)
    model.w.zero_()
    assert torch.equal(trainer.receive([hosts[1].address], "toy-replica")["w"], weight)
    with pytest.raises(tensord.UnimplementedError, match="quantized with fp8"):
        update(receiver, model, trainer, config=QUANTIZED)


@pytest.mark.parametrize(
    ("published", "cause"),
    [
        ({"other": torch.ones(2)}, "has nothing for 1 parameters, such as 'w'"),
        ({"w": torch.ones(3, 3)}, "must match the size"),
        (torch.ones(2), "is no mapping of weights"),
    ],
)
def test_weights_that_do_not_fit(trainer, receiver, published, cause):
    trainer.publish("toy", published, keep=True)
    with pytest.raises(tensord.Error, match=cause):
        update(receiver, Toy(), trainer)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, 'needs "hosts" and "name"'),
        ({"host": "a", "name": "x"}, "'host' is none of hosts, name, step, timeout, offer"),
        ({"hosts": [1], "name": "x"}, "'int'"),
        ({"hosts": "a", "name": "x", "step": 1.5}, "1.5"),
        ({"hosts": "a", "name": "x", "offer": "x"}, "must differ"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(tensord.InvalidArgumentError, match=cause):
        Source.of(options)


def test_options_may_be_strings():
    options = {"hosts": "a, b:7", "name": "x", "step": "3", "timeout": "2"}
    assert Source.of(options) == Source(["a", "b:7"], "x", 3, 2.0)


def worker_with(model, caching=False):
    config = mock.MagicMock(
        model_config=PLAIN, cache_config=SimpleNamespace(enable_prefix_caching=caching)
    )
    return SimpleNamespace(
        vllm_config=config, model_runner=SimpleNamespace(get_model=lambda: model)
    )


def test_a_failure_of_one_rank_is_raised_by_the_last(trainer, hosts, monkeypatch):
    monkeypatch.setattr(_receiver, "of_worker", _receiver.of_worker.__wrapped__)
    publish(trainer, 0)

    def work(rank):
        try:
            model = Toy(shape=(SIDE, SIDE if rank else 3))
            return Weights.receive_weights(worker_with(model), [trainer.address], "toy")
        except tensord.Error as error:
            return error

    first, last = on_ranks([hosts[1]] * 2, work)
    assert "rank 0: RuntimeError" in str(last) and first == {"error": str(last)}


def test_no_update_without_the_plugin_that_resets_the_prefix_cache(hosts, monkeypatch):
    monkeypatch.setattr(_prefix_cache, "is_watched", False)
    with pytest.raises(tensord.FailedPreconditionError, match="has not loaded the plug-in"):
        on_ranks(hosts[:1], lambda _: Weights.receive_weights(worker_with(Toy(), True), "a", "x"))


def test_importing_the_package_imports_no_framework():
    code = "import sys, tensord.vllm; assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# What follows stands in for modules of later releases of vLLM.


def add_module(monkeypatch, name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)
    return module


def test_a_repacked_model_is_updated_layer_by_layer(trainer, receiver, monkeypatch):
    def loader(param, weight):
        model.unpacked = torch.empty(SIDE, SIDE)
        model.unpacked.copy_(weight)
        param.copy_(torch.from_numpy(2 * model.unpacked.numpy()))  # as a kernel, behind PyTorch

    model, weight, calls = Toy(loader), publish(trainer, 0), mock.Mock()
    hooks = {"initialize_layerwise_reload": calls.start, "finalize_layerwise_reload": calls.end}
    add_module(monkeypatch, "vllm.model_executor.model_loader.reload", **hooks)
    update(receiver, model, trainer, config=QUANTIZED)
    assert calls.mock_calls == [mock.call.start(model), mock.call.end(model, QUANTIZED)]
    assert torch.equal(model.w, 2 * weight)


class AnyEngine(abc.ABC):
    def __init__(self, **members):
        vars(self).update(members)

    @abc.abstractmethod
    def shutdown(self): ...


@dataclass
class AnyTrainerInfo:
    rank: int = field(kw_only=True)
    is_sender = property(lambda self: self.rank == 0)


def test_the_weight_transfer_engines(trainer, receiver, hosts, monkeypatch):
    package, factories = "vllm.distributed.weight_transfer", mock.Mock()
    base = SimpleNamespace(
        WeightTransferEngine=AnyEngine,
        TrainerWeightTransferEngine=AnyEngine,
        WeightTransferInitInfo=object,
        WeightTransferUpdateInfo=object,
        TrainerInitInfo=AnyTrainerInfo,
    )
    add_module(monkeypatch, package, base=base, factory=factories)
    monkeypatch.setattr(_plugin, "register", _plugin.register.__wrapped__)
    monkeypatch.setattr(_receiver, "of_worker", lambda: receiver)
    monkeypatch.setenv("TENSORD_SOCKET", hosts[0].socket)
    info = tensord.vllm.TrainerInfo("toy", rank=0)

    def registered(factory):
        backend, module, name = factory.register_engine.call_args.args
        assert backend == info.backend == "tensord"
        return getattr(importlib.import_module(module), name)

    model, weight = Toy(), torch.randn(SIDE, SIDE)
    worker = registered(factories.WeightTransferEngineFactory)(model=model, model_config=PLAIN)
    client = SimpleNamespace(
        init_weight_transfer_engine=lambda it: worker.init_transfer_engine(
            worker.init_info_cls(**it)
        ),
        start_weight_update=worker.start_weight_update,
        update_weights=lambda it: worker.receive_weights(worker.update_info_cls(**it)),
        finish_weight_update=worker.finish_weight_update,
    )
    trainers = registered(factories.WeightTransferTrainerFactory)
    sender = trainers.trainer_init(info, client=client, source=[("w", weight)])
    for _ in range(3):
        weight[0] += 1
        sender.send_weights()
        assert torch.equal(model.w, weight)
    sender.shutdown()
