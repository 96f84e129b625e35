"""`--load-format tensord`."""

from __future__ import annotations

import dataclasses
from typing import Any

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from . import _receiver
from ._ranks import Ranks
from ._source import Source


class Loader(BaseModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._source = Source.of(load_config.model_loader_extra_config or {})

    def download_model(self, model_config: Any) -> None:
        """Only the configuration and the tokenizer come from files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        if model_config.runner_type == "draft":  # it must not take the place of the model's offer
            receiver = _receiver.Receiver(Ranks.of_engine())
            source = dataclasses.replace(self._source, offer=None)
        else:
            receiver, source = _receiver.of_worker(), self._source
        receiver.load(model, model_config, source, is_update=False)
