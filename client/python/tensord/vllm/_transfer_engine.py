"""`--weight-transfer-config '{"backend": "tensord"}'`, and its trainer's side."""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import dataclass
from typing import Any, ClassVar

from vllm.distributed.weight_transfer import base

import tensord

from . import _receiver
from ._plugin import register
from ._source import Source

register()  # a trainer's process has not loaded vLLM's plug-ins


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    hosts: list[str]
    name: str
    timeout: float | None = None
    offer: str | None = None


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    step: int | None = None


class WorkerEngine(base.WeightTransferEngine):
    """One call of `update_weights` brings a whole step, so nothing is left to start or finish."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _options: dict[str, Any] | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._options = vars(Source.of(vars(init_info)))

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self._options is None:
            raise tensord.FailedPreconditionError("call init_weight_transfer_engine first")
        source = Source.of({**self._options, "step": update_info.step})
        _receiver.of_worker().load(self.model, self.model_config, source, is_update=True)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self._options = None


@dataclass
class TrainerInfo(base.TrainerInitInfo):
    """For `WeightTransferTrainerFactory.trainer_init`."""

    backend: ClassVar[str] = "tensord"
    name: str = "policy"
    delta: bool = True


class TrainerEngine(base.TrainerWeightTransferEngine):
    """vLLM's sources gather whole tensors, which rank 0 publishes."""

    init_info_cls = TrainerInfo
    _info: TrainerInfo
    _td: tensord.Client
    _run: str
    _step = 0

    @classmethod
    def trainer_init(cls, init_info: TrainerInfo, *, client: Any, source: Any = None) -> Any:
        if source is None:
            raise tensord.InvalidArgumentError("the backend 'tensord' needs a source of weights")
        self = cls(client=client, source=source, is_sender=init_info.is_sender)
        if self.is_sender:
            self._info, self._td, self._run = init_info, tensord.connect(), uuid.uuid4().hex
            with contextlib.suppress(tensord.NotFoundError):  # an earlier job's higher steps
                self._td.drop(init_info.name, None)
            client.init_weight_transfer_engine(
                {"hosts": [self._td.address], "name": init_info.name}
            )
        return self

    def send_weights(self) -> None:
        # Every rank takes part in the gathers. A source may reuse its buffers.
        weights = {
            key: tensor.detach().to("cpu", copy=True)
            for key, tensor in self.source
            if self.is_sender
        }
        if not self.is_sender:
            return
        self._step += 1
        options: dict[str, Any] = {"rank": 0, "ranks": 1, "run": self._run, "keep_last": 2}
        name, delta = self._info.name, self._info.delta
        self._td.publish(name, weights, self._step, keep=True, delta=delta, **options)
        self.client.start_weight_update()
        self.client.update_weights({"step": self._step})
        self.client.finish_weight_update()

    def shutdown(self) -> None:
        if self.is_sender:
            self._td.close()
