"""The workers of one engine, as one of them sees the others."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tp_group

import tensord

T = TypeVar("T")


@dataclass
class Ranks:
    """Ranks count through the first pipeline stage, then through the next."""

    rank: int
    count: int
    gather: Callable[[Any], list[Any]]  # every rank's value, once all have called it

    @classmethod
    def of_engine(cls) -> Ranks:
        stage, stages = get_tp_group(), get_pp_group()

        def gather(value: Any) -> list[Any]:
            return [each for part in _gather(stages, _gather(stage, value)) for each in part]

        rank = stages.rank_in_group * stage.world_size + stage.rank_in_group
        return cls(rank, stages.world_size * stage.world_size, gather)

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work` on every rank. If it fails on one, all raise, and none is left waiting."""
        own: Exception | None = None
        try:
            value = work()
        except Exception as error:
            own = error
        for rank, failure in enumerate(self.gather(own and _portable(own))):
            if failure:
                kind, text = failure
                raise kind(f"rank {rank}: {text}") from own
        return value


def _portable(error: Exception) -> tuple[type[tensord.Error], str]:
    if isinstance(error, tensord.Error):
        return type(error), str(error)
    return tensord.UnknownError, f"{type(error).__name__}: {error}"


def _gather(group: Any, value: Any) -> list[Any]:
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values
