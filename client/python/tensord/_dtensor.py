"""Which boxes of a DTensor a rank holds. This is imported once the caller has passed one.

PyTorch's own helper gives one offset for each dimension, which a strided shard does not have.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ._shards import Shard
from ._torch import torch
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Shape

# The positions along one dimension that a rank holds, in the order in which it holds them.
Runs: TypeAlias = list[range]


class Split(NamedTuple):
    """A placement: cuts each of `stripes` equal parts into `chunks`, and keeps the chosen ones."""

    chunks: int
    chosen: int
    stripes: int


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _chunk(runs: Runs, count: int, chosen: int) -> Runs:
    """As torch.chunk cuts: the last chunks may be short or empty."""
    size = -(-_length(runs) // count)
    start, kept = chosen * size, []
    for run in runs:
        kept.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in kept if run]


def _in_mesh_order(size: int, splits: tuple[Split, ...]) -> Runs:
    runs = [range(size)]
    for count, chosen, stripes in splits:
        parts = [_chunk(runs, stripes, stripe) for stripe in range(stripes)]
        runs = [run for part in parts for run in _chunk(part, count, chosen)]
    return runs


def _as_fsdp_cuts(splits: tuple[Split, ...]) -> tuple[Split, ...]:
    """FSDP cuts what tensor parallelism has left it, and calls that a strided shard.

    Where the sizes are uneven, that can be other rows than distribute_tensor would give.
    """
    if len(splits) < 2 or any(split.stripes > 1 for split in splits[1:]):
        return splits
    first, *later = splits
    is_fsdps = first.stripes == math.prod(split.chunks for split in later)
    return (*later, first._replace(stripes=1)) if is_fsdps else splits


@functools.lru_cache(4096)
def runs_of(size: int, splits: tuple[Split, ...], held: int) -> Runs | None:
    """None if these placements cannot have left a rank with `held` positions."""
    for order in _as_fsdp_cuts(splits), splits:
        if _length(runs := _in_mesh_order(size, order)) == held:
            return runs
    return None


def _splits_of(tensor: Any, coordinate: Any) -> list[tuple[Split, ...]]:
    """For each dimension of the tensor."""
    splits: list[tuple[Split, ...]] = [()] * tensor.ndim
    for count, chosen, placement in zip(tensor.device_mesh.shape, coordinate, tensor.placements):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            stripes = getattr(placement, "split_factor", 1)
            splits[placement.dim] += (Split(count, chosen, stripes),)
        elif not placement.is_replicate():
            raise InvalidArgumentError(
                f"a DTensor that is placed as {placement!r} holds no boxes: redistribute it first"
            )
    return splits


def local_of(tensor: Any) -> Any:
    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def shards_of(tensor: Any) -> list[Shard]:
    local, shape = local_of(tensor), tuple(tensor.shape)
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None and not shape:
        raise InvalidArgumentError("this rank is outside the mesh of a scalar DTensor")
    splits = [] if coordinate is None else _splits_of(tensor, coordinate)
    if coordinate is None or 0 in local.shape:
        return [Shard(local.new_empty([0] * len(shape)), shape, [0] * len(shape))]
    by_dim = list(map(runs_of, shape, splits, local.shape))
    if local.ndim != len(shape) or None in by_dim:
        raise InvalidArgumentError(
            f"a DTensor of {shape} that is placed as {tensor.placements} cannot have a local "
            f"tensor of {tuple(local.shape)} on this rank"
        )
    return _cut(local, shape, [runs or [] for runs in by_dim])


def _cut(local: Any, shape: Shape, by_dim: list[Runs]) -> list[Shard]:
    if all(len(runs) == 1 for runs in by_dim):
        return [Shard(local, shape, [runs[0].start for runs in by_dim])]
    local, shards = local.detach(), []
    with_starts = [zip(runs, itertools.accumulate(map(len, runs), initial=0)) for runs in by_dim]
    for box in itertools.product(*with_starts):
        piece = local[tuple(slice(start, start + len(run)) for run, start in box)]
        shards.append(Shard(piece, shape, [run.start for run, _ in box]))
    return shards
