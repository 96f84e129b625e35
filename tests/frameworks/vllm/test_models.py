"""vLLM's own models end with the same parameters from tensord as from plain tensors."""

import importlib
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
from simulated import on_ranks
from tensord.vllm import _identity
from tensord.vllm._ranks import Ranks
from tensord.vllm._receiver import Receiver
from tensord.vllm._source import Source
from vllm import ModelRegistry
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import initialize_model

SIZES = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 256, "max_position_embeddings": 64, "pad_token_id": 0}
EXPERTS = {"num_key_value_heads": 2, "num_experts_per_tok": 2}

# With vLLM's module, what to set, and whether a rank reads no more than it keeps.
MODELS = {
    "llama": (
        "llama",
        {"num_key_value_heads": 1, "vocab_size": 250},
        True,
    ),  # shared heads, padding
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True}, True),
    "phi3": ("phi3", {}, True),  # fused in the checkpoint
    "gpt2": ("gpt2", {"activation_function": "relu"}, True),  # transposed
    "gpt_neox": ("gpt_neox", {}, False),  # heads in another order
    "mixtral": ("mixtral", {"num_local_experts": 4, **EXPERTS}, True),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 64, **EXPERTS}, True),
    "mamba": ("mamba", {}, False),  # a loader computes before it slices
}


class Group(threading.local):
    world_size, rank_in_group, is_first_rank, is_last_rank = 1, 0, True, True
    device_group = SimpleNamespace(rank=lambda: 0, size=lambda: 1)


@pytest.fixture
def tensor_group(monkeypatch):
    for name in "_TP", "_PP", "_DP", "_EP":
        monkeypatch.setattr(parallel_state, name, Group())
    monkeypatch.setattr(_identity, "weights_step", "0")
    return parallel_state._TP


@pytest.fixture(params=MODELS)
def family(request, tmp_path):
    module, settings, is_frugal = MODELS[request.param]
    config = transformers.AutoConfig.for_model(request.param, **SIZES | settings)
    source = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [name := type(source).__name__]
    config.dtype = torch.float32
    config.save_pretrained(tmp_path)
    ours = importlib.import_module(f"vllm.model_executor.models.{module}")
    ModelRegistry.register_model(name, getattr(ours, name))  # or a process would inspect it
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "swap_space": 0}
    engine = EngineArgs(str(tmp_path), dtype="float32", max_model_len=64, **options)
    state = {key: torch.randn_like(each) for key, each in source.named_parameters()}
    return SimpleNamespace(config=engine.create_engine_config(), state=state, is_frugal=is_frugal)


@pytest.mark.parametrize("replica_size", [1, 4])
def test_two_ranks_load_and_a_replica_loads_from_them(family, tensor_group, hosts, replica_size):
    def join(size, rank):
        tensor_group.world_size, tensor_group.rank_in_group = size, rank

    def new_model(size, rank):
        join(size, rank)
        family.config.compilation_config.static_forward_context.clear()
        model = initialize_model(family.config).requires_grad_(False)
        for each in model.parameters():
            each.data.fill_(7)
        return model

    def load(size, daemon, source):
        models = [new_model(size, rank) for rank in range(size)]

        def work(rank):
            join(size, rank)
            receiver = Receiver(Ranks.of_engine())
            model_config = family.config.model_config
            return receiver, receiver.load(models[rank], model_config, source, is_update=False)

        results = on_ranks([daemon] * size, work)
        for rank, model in enumerate(models):
            right = new_model(size, rank)
            right.load_weights((key, each.clone()) for key, each in family.state.items())
            torch.testing.assert_close(model.state_dict(), right.state_dict(), rtol=0, atol=0)
            kept = 4 * sum(each.numel() for each in model.parameters())
            assert (results[rank][1]["moved_bytes"] <= kept) == (family.is_frugal or size == 1)
        return [receiver for receiver, _ in results]

    with hosts[0].connect() as td:
        td.publish("model", family.state, keep=True)
        try:
            running = load(2, hosts[1], Source([td.address], "model", offer="replica"))
        finally:
            td.drop("model")
    try:
        load(replica_size, hosts[2], Source([hosts[1].address], "replica", timeout=60))
    finally:
        for receiver in running:
            receiver._offer.withdraw()
