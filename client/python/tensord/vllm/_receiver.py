"""Brings one step of weights into a worker's model, at its start or while it runs."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import logging
import uuid
from collections.abc import Iterator
from typing import Any

from vllm.platforms import current_platform

import tensord

from . import _identity
from ._offer import Offer
from ._plan import Piece, Plan, in_rounds
from ._ranks import Ranks
from ._source import Reader, Source, Subscriptions, origin_of

_ATTEMPTS = 3
_LAYERWISE = "vllm.model_executor.model_loader.reload"
_PLAIN_METHODS = {"NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}
_log = logging.getLogger("vllm.tensord")


class Receiver:
    """All ranks of an engine call it together, and get the same step or the same error."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._td = ranks.together(lambda: tensord.connect(process=f"vllm rank {ranks.rank}"))
        self._subscriptions = Subscriptions()
        self._offer = Offer(self._td, ranks)
        self._offered_as: str | None = None
        self._shared_model: Any = None

    def load(self, model: Any, config: Any, source: Source, *, is_update: bool) -> dict[str, int]:
        """Without a step in `source`, it starts over if the highest one goes while it is read."""
        self._offered_as = source.offer or self._offered_as
        attempts = _ATTEMPTS if source.step is None else 1
        while True:
            info = self._agree_on_step(source)
            try:
                return self._load(model, config, source, info, is_update)
            except (tensord.NotFoundError, tensord.AbortedError) as error:
                attempts -= 1
                if not attempts:
                    raise
                _log.warning("the weights went while they were read: %s", error)

    def _agree_on_step(self, source: Source) -> tensord.Info:
        def find() -> tensord.Info | None:
            if self.ranks.rank:
                return None
            info = self._td.stat(
                source.hosts,
                source.name,
                source.step or 0,
                newest=source.step is None,
                timeout=source.timeout,
                wait_for_peer=True,
            )
            if not info.contents:
                raise tensord.InvalidArgumentError(f"{source.name!r} is no mapping of weights")
            return info

        info: tensord.Info = self.ranks.gather(self.ranks.together(find))[0]
        return info

    def _load(
        self, model: Any, config: Any, source: Source, info: tensord.Info, is_update: bool
    ) -> dict[str, int]:
        reader = Reader(self._td, source, info.step, origin_of(info.run))
        is_plain = _keeps_weights_as_loaded(model, config)
        is_layerwise = is_update and not is_plain and bool(importlib.util.find_spec(_LAYERWISE))
        if is_update and config.quantization and not is_layerwise:
            raise tensord.UnimplementedError(
                f"this release of vLLM cannot update a model that is quantized "
                f"with {config.quantization}"
            )

        on_cpu = {each.is_cpu for each in model.parameters()}
        # Neither ROCm's memory nor that of offloaded parameters can be lent.
        lend = is_plain and len(on_cpu) == 1 and not current_platform.is_rocm()

        def fill() -> list[Piece]:
            self._offer.withdraw()
            if self._offered_as and lend and on_cpu == {True} and model is not self._shared_model:
                self._td.share(model)
                self._shared_model = model
            plan = Plan(reader.read_box, keep=bool(self._offered_as))
            with _layerwise(model, config) if is_layerwise else contextlib.nullcontext():
                loaded = plan.run(model, info.contents or {})
            if not (config.quantization or loaded is None):
                _check_complete(model, loaded, source, is_update)
            reader.read_rounds(in_rounds(plan.put_off), self._subscriptions)
            return plan.put_off + plan.taken

        _identity.weights_step = f"half loaded ({uuid.uuid4().hex[:8]})"
        pieces = self.ranks.together(fill)
        _identity.weights_step = str(info.step)
        if self._offered_as:
            self._offer.publish(self._offered_as, info.step, reader.origin, pieces, lend)
        _log.info("loaded step %d of %r: %d bytes", info.step, source.name, reader.moved_bytes)
        return {
            "step": info.step,
            "moved_bytes": reader.moved_bytes,
            "saved_bytes": reader.saved_bytes,
        }


@functools.cache
def of_worker() -> Receiver:
    """The one that the loader and later updates share."""
    return Receiver(Ranks.of_engine())


def _keeps_weights_as_loaded(model: Any, config: Any) -> bool:
    """Otherwise vLLM may repack them, or derive others from them, after loading."""
    methods = {type(getattr(each, "quant_method", None)).__name__ for each in model.modules()}
    is_packed = any(not each.numel() for each in model.parameters())
    return methods <= _PLAIN_METHODS and not (config.quantization or config.use_mla or is_packed)


@contextlib.contextmanager
def _layerwise(model: Any, config: Any) -> Iterator[None]:
    """vLLM then gives each layer its checkpoint's form again, and repacks it when it is full."""
    reload = importlib.import_module(_LAYERWISE)
    reload.initialize_layerwise_reload(model)
    try:
        yield
    finally:
        reload.finalize_layerwise_reload(model, config)


def _check_complete(model: Any, loaded: set[str], source: Source, is_update: bool) -> None:
    """An update may leave parameters as they are, such as frozen ones, but not all."""
    missing = [name for name, _ in model.named_parameters() if name not in loaded]
    if missing and not (is_update and loaded):
        raise tensord.InvalidArgumentError(
            f"{source.name!r} has nothing for {len(missing)} parameters, such as {missing[0]!r}"
        )
