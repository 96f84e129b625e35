"""A tensor that stands in for a published weight, so that vLLM's loaders can choose from it.

Views, such as `narrow`, `chunk` or `t`, move nothing: they only change a tensor without data. Any
other operation reads the part that the view shows, and then runs on that.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tensord

_aten = torch.ops.aten


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass
class Weight:
    key: str
    whole: Any  # on the meta device
    read: Callable[[Weight, Box], Any]
    changed: Any = None  # all of it, once a loader has written to it

    def shard(self, tensor: Any, box: Box) -> tensord.Shard:
        return tensord.Shard(tensor, self.whole.shape, box.offset)


class StandIn(torch.Tensor):
    weight: Weight
    shown: Any  # a view of `weight.whole`

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, weight: Weight, shown: Any) -> StandIn:
        self: StandIn = torch.Tensor._make_wrapper_subclass(
            cls,
            shown.shape,
            shown.stride(),
            shown.storage_offset(),
            dtype=shown.dtype,
            device="cpu",
        )
        self.weight, self.shown = weight, shown
        return self

    def __repr__(self) -> str:
        return f"StandIn({self.weight.key!r}, {tuple(self.shape)})"

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, **options: Any) -> Any:
        return self.fetch().numpy(**options)

    def as_box(self) -> tuple[Box, list[int | None]] | None:
        """If it shows a box, in any order of axes: that, and for each of its axes the view's."""
        whole, shown = self.weight.whole, self.shown
        if self.weight.changed is not None or not shown.numel():
            return None
        axis_of = {shown.stride(i): i for i, size in enumerate(shown.shape) if size > 1}
        axes = [
            axis_of.get(step) if n > 1 else None for n, step in zip(whole.shape, whole.stride())
        ]
        shape = tuple(1 if axis is None else shown.shape[axis] for axis in axes)
        start = shown.storage_offset()
        offset = tuple(start // step % n for n, step in zip(whole.shape, whole.stride()))
        fits = all(at + size <= n for at, size, n in zip(offset, shape, whole.shape))
        return (Box(offset, shape), axes) if fits and math.prod(shape) == shown.numel() else None

    def fetch(self) -> Any:
        """A real tensor with its values."""
        weight, shown = self.weight, self.shown
        if not shown.numel():
            return torch.empty(shown.shape, dtype=shown.dtype, device="cpu")
        if weight.changed is not None:
            return weight.changed.as_strided(shown.shape, shown.stride(), shown.storage_offset())
        if found := self.as_box():
            part = weight.read(weight, found[0])
            steps = dict(zip(found[1], part.stride()))
            return part.as_strided(shown.shape, [steps.get(i, 1) for i in range(shown.dim())])
        row = weight.whole.stride(0) if weight.whole.dim() else 1
        first, start = divmod(shown.storage_offset(), row)
        rows = (start + elements_spanned(shown) - 1) // row + 1
        sizes = weight.whole.shape
        box = Box((first, *(0 for _ in sizes[1:]))[: len(sizes)], (rows, *sizes[1:])[: len(sizes)])
        part = weight.read(weight, box)
        return part.as_strided(shown.shape, shown.stride(), part.storage_offset() + start)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if func is _aten.copy_.default and first.is_meta:  # vLLM counts elements this way
            return first
        if func is _aten._has_compatible_shallow_copy_type.default:
            return False
        if isinstance(first, StandIn):
            if torch.Tag.inplace_view in func.tags and func is not _aten.detach_.default:
                raise tensord.UnimplementedError(f"a loader calls {func} on {first.weight.key!r}")
            if func.is_view and (views := first._views(func, args[1:], kwargs)) is not None:
                return views
            if func._schema.is_mutable and (weight := first.weight).changed is None:
                weight.changed = StandIn(weight, weight.whole).fetch().clone()
        args, kwargs = tree_map_only(StandIn, StandIn.fetch, (args, kwargs))
        return func(*args, **kwargs)

    def _views(self, func: Any, args: Any, kwargs: Any) -> Any:
        """None if it turns out to be a copy or of another type, as `reshape` and `to` can be."""
        if func.overloadpacket is _aten.to or any(map(torch.is_tensor, tree_leaves(args))):
            return None
        result = func(self.shown, *args, **kwargs)
        for each in tree_leaves(result):
            if each.dtype != self.dtype or not torch._C._is_alias_of(each, self.shown):
                return None
        return tree_map_only(torch.Tensor, lambda each: StandIn(self.weight, each), result)


def elements_spanned(tensor: Any) -> int:
    return 1 + int(sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())))
