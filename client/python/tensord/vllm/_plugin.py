"""The entry point that vLLM calls in each of its processes. It connects to nothing."""

from __future__ import annotations

import functools
import importlib.util
import sys

from vllm.model_executor.model_loader import register_model_loader

from . import _prefix_cache
from ._loader import Loader
from ._orders import REPORTS_LOAD_ERRORS


@functools.cache
def register() -> None:
    register_model_loader("tensord")(Loader)
    _prefix_cache.watch()
    if importlib.util.find_spec("vllm.distributed.weight_transfer"):
        from vllm.distributed.weight_transfer import factory

        module = f"{__package__}._transfer_engine"
        factory.WeightTransferEngineFactory.register_engine("tensord", module, "WorkerEngine")
        if trainers := getattr(factory, "WeightTransferTrainerFactory", None):
            trainers.register_engine("tensord", module, "TrainerEngine")
    if not REPORTS_LOAD_ERRORS and "vllm.entrypoints.openai.serving_chat" in sys.modules:
        from . import _old_server

        _old_server.extend()
