"""Runs a model's own `load_weights` on stand-ins, and notes which box goes to which memory.

A copy into a parameter is put off, so that one request can later bring all of them, in place and as
deltas. If a loader touches that memory again, the copy is made first.
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tensord

from ._stand_in import Box, StandIn, Weight, elements_spanned

_CASTABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


class Piece(NamedTuple):
    weight: Weight
    box: Box
    tensor: Any


class _Copy(NamedTuple):
    start: int  # addresses
    end: int
    piece: Piece


class Plan(TorchDispatchMode):
    """`read` returns a box at once, in a new tensor. With `keep`, `taken` has all of those."""

    def __init__(self, read: Callable[[Weight, Box], Any], *, keep: bool) -> None:
        super().__init__()
        self._read_now, self._keep = read, keep
        self._storages: set[int] = set()
        self._copies: list[_Copy] = []  # apart, and in the order of addresses
        self.taken: list[Piece] = []

    @property
    def put_off(self) -> list[Piece]:
        return [copy.piece for copy in self._copies]

    def run(self, model: Any, contents: Mapping[str, tensord.TensorInfo]) -> set[str] | None:
        """Returns the names of the parameters that were loaded, if the model tells them."""
        own = *model.parameters(), *model.buffers()
        self._storages = {each.untyped_storage().data_ptr() for each in own if _has_memory(each)}
        with torch.no_grad(), self:
            loaded: set[str] | None = model.load_weights(self._stand_ins(contents))
            _replace_stand_ins(model)
        return loaded

    def _stand_ins(self, contents: Mapping[str, tensord.TensorInfo]) -> Iterator[tuple[str, Any]]:
        for key, info in contents.items():
            if not isinstance(dtype := getattr(torch, info.dtype, None), torch.dtype):
                raise tensord.InvalidArgumentError(f"{key!r} is {info.dtype}, which PyTorch lacks")
            whole = torch.empty(info.shape, dtype=dtype, device="meta")
            yield key, StandIn(Weight(key, whole, self._read), whole)

    def _read(self, weight: Weight, box: Box) -> Any:
        tensor = self._read_now(weight, box)
        if not self._keep:
            return tensor
        self.taken.append(Piece(weight, box, tensor))
        return tensor.clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_always_view(func):
            for each in tree_leaves((args, kwargs)):
                if _has_memory(each):
                    self._copy_now(*_span_of(each))
        if func is torch.ops.aten.copy_.default and self._put_off(*args[:2]):
            return args[0]
        return func(*args, **(kwargs or {}))

    def _put_off(self, target: Any, source: Any) -> bool:
        if not (
            isinstance(source, StandIn)
            and _has_memory(target)
            and target.untyped_storage().data_ptr() in self._storages
            and target.shape == source.shape
            and (target.dtype == source.dtype or {target.dtype, source.dtype} <= _CASTABLE)
            and (found := source.as_box())
        ):
            return False
        box, axes = found
        strides = [1 if axis is None else target.stride(axis) for axis in axes]
        piece = Piece(source.weight, box, target.data.as_strided(box.shape, strides))
        bisect.insort(self._copies, _Copy(*_span_of(target), piece), key=operator.itemgetter(0))
        return True

    def _copy_now(self, start: int, end: int) -> None:
        first = bisect.bisect_right(self._copies, start, key=operator.itemgetter(1))
        last = bisect.bisect_left(self._copies, end, key=operator.itemgetter(0))
        for _, _, (weight, box, target) in self._copies[first:last]:
            target.copy_(self._read(weight, box))
        del self._copies[first:last]


def in_rounds(pieces: list[Piece]) -> list[dict[str, tensord.Shard]]:
    """A request takes one box of each key, and a fused weight can have several."""
    rounds: list[dict[str, tensord.Shard]] = []
    counts: dict[str, int] = {}
    for weight, box, tensor in pieces:
        count = counts[weight.key] = counts.get(weight.key, 0) + 1
        if count > len(rounds):
            rounds.append({})
        rounds[count - 1][weight.key] = weight.shard(tensor, box)
    return rounds


def _is_always_view(func: Any) -> bool:
    """Operations that are made of others, such as `reshape`, copy where a view will not do."""
    is_composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return bool(func.is_view and (not is_composite or func is torch.ops.aten.narrow.default))


def _has_memory(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_wrapper = torch._C._dispatch_keys(value).has(torch.DispatchKey.Python)  # as stand-ins are
    return not (is_wrapper or value.is_meta or 0 in value.shape)


def _span_of(tensor: Any) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + elements_spanned(tensor) * tensor.element_size()


def _replace_stand_ins(model: Any) -> None:
    """A few models keep what they are given."""
    for module in model.modules():
        for name, value in [*vars(module).items(), *module._buffers.items()]:
            if isinstance(value, StandIn):
                setattr(module, name, value.fetch())
        for name, value in list(module._parameters.items()):
            if isinstance(value, StandIn):
                setattr(module, name, torch.nn.Parameter(value.fetch(), requires_grad=False))
