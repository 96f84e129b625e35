"""The entry points of the tests' platform. vLLM loads these while it is only half imported."""

import functools
import time


def platform():
    return "cpu_platform.Platform"


def prepare():
    """Saves CPU time: no process is started to inspect the model, and idle workers sleep."""
    from vllm import ModelRegistry
    from vllm.distributed.device_communicators import shm_broadcast
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    shm_broadcast.sched_yield = functools.partial(time.sleep, 0.002)
