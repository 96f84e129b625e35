"""Tensors that are boxes of larger ones."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import InvalidArgumentError, OutOfRangeError

if TYPE_CHECKING:
    from ._native import Box, Shape


@dataclass(frozen=True, eq=False, init=False)
class Shard:
    """`tensor`, as the box at `offset` of a larger tensor of `shape`: to publish, or as `out`."""

    tensor: Any
    shape: Shape
    offset: Shape

    def __init__(self, tensor: Any, shape: Sequence[int], offset: Sequence[int]) -> None:
        sizes, starts = tuple(map(operator.index, shape)), tuple(map(operator.index, offset))
        if len(sizes) != len(starts) or not all(0 <= each < 1 << 63 for each in sizes + starts):
            raise InvalidArgumentError(f"a shard cannot lie at {starts} in a shape of {sizes}")
        vars(self).update(tensor=tensor, shape=sizes, offset=starts)


def box_of(shard: Shard, own_shape: Shape) -> Box:
    """Where it lies, given the shape that its tensor has."""
    box = tuple((start, start + size) for start, size in zip(shard.offset, own_shape))
    if len(own_shape) != len(shard.shape) or any(
        stop > size for (_, stop), size in zip(box, shard.shape)
    ):
        raise OutOfRangeError(
            f"a shard of {tuple(own_shape)} at {shard.offset} does not fit in {shard.shape}"
        )
    return box


def is_dtensor(value: Any) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def is_sharded(value: Any) -> bool:
    return isinstance(value, Shard) or is_dtensor(value)


def shards_of(value: Any) -> list[Shard] | None:
    """The boxes of a `Shard` or a DTensor, of which there is at least one; otherwise None."""
    if isinstance(value, Shard):
        return [value]
    if not is_dtensor(value):
        return None
    from . import _dtensor

    return _dtensor.shards_of(value)
