"""Places: where a caller's tensor lies, whichever framework it belongs to.

The library takes a view: an address, or a list of ranges. A place that has no view, such as a
transposed tensor, is staged: copied through a block of shared memory.
"""

from __future__ import annotations

import abc
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _dtypes, _native
from ._casts import cast
from ._dtypes import BITS
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._gpu import Gpu
    from ._native import Box, Range, Shape, View

_RANGES_MAX = 1 << 16
PIECES_MAX = 1 << 22
RUN_MIN = 64  # shorter runs move faster through a copy


class Place(abc.ABC):
    dtype: int
    shape: Shape

    @abc.abstractmethod
    def view(self, shortest_run: int = 1) -> View | None:
        """None if it has to be staged."""

    @abc.abstractmethod
    def identity(self) -> object:
        """Equal for places that are the same elements in the same order, as tied weights are."""

    @abc.abstractmethod
    def bounds(self) -> list[tuple[int, int]] | None:
        """Spans of addresses that cover it, or None if two elements in one span might overlap."""

    @abc.abstractmethod
    def footprint(self) -> list[Range]:
        """Exactly its bytes, in any order."""

    @abc.abstractmethod
    def narrow(self, box: Box) -> Place: ...

    @abc.abstractmethod
    def store(self, staging: Host, rows: Any = None) -> None:
        """Copies this, or the chosen rows of it, to `staging`, which may have another dtype."""

    @abc.abstractmethod
    def load(self, staging: Host, rows: Any = None) -> None:
        """Copies `staging` to this, or to the chosen rows of it."""

    def refreshed(self, writable: bool) -> Place:
        """For a place that the caller made earlier: where its tensors lie now."""
        return self

    def tensors(self) -> list[Any]:
        """For a place that the caller made: the tensors that it was made from."""
        return []

    def on_gpus(self) -> Iterable[Gpu]:
        """The parts of it that are in a GPU's memory."""
        return ()

    def source(self) -> View | None:
        """For a snapshot."""
        return self.view(RUN_MIN)

    def destination(self) -> View | None:
        return self.view(RUN_MIN)

    def staging(self, connection: _native.Connection, dtype: int) -> Host:
        block = connection.alloc_stage(_dtypes.size_of(dtype, self.shape))
        return Host(_native.address(block), dtype, self.shape, None, block)


class Host(Place):
    """Strided memory of this process. Strides are in bytes; None means row-major."""

    def __init__(
        self, address: int, dtype: int, shape: Shape, strides: Sequence[int] | None, owner: object
    ) -> None:
        self.address, self.dtype, self.shape, self.owner = address, dtype, tuple(shape), owner
        self._strides = strides

    @classmethod
    def of(cls, view: View) -> Host:
        """For a view that is one address."""
        address, dtype, shape, owner = view
        assert isinstance(address, int)
        return cls(address, dtype, shape, None, owner)

    @property
    def strides(self) -> Sequence[int]:
        if self._strides is not None:
            return self._strides
        if BITS[self.dtype] % 8 or not BITS[self.dtype]:
            raise InvalidArgumentError(f"{_dtypes.NAMES[self.dtype]} tensors move only whole")
        sizes = itertools.accumulate(self.shape[::-1], operator.mul, initial=BITS[self.dtype] // 8)
        return list(sizes)[-2::-1]

    def identity(self) -> object:
        strides = None if self.is_contiguous() else tuple(self.strides)
        return self.address, self.dtype, self.shape, strides

    def is_contiguous(self) -> bool:
        return self._strides is None or 0 in self.shape or not self.runs()[1]

    def contiguous_view(self) -> View:
        return self.address, self.dtype, self.shape, self.owner

    def runs(self) -> tuple[int, list[tuple[int, int]]]:
        """The length of a contiguous run, and the count and stride of each loop around it."""
        length, loops = BITS[self.dtype] // 8, list[tuple[int, int]]()
        for count, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if count == 1:
                continue
            if not loops and stride == length:
                length *= count
            elif loops and stride == loops[-1][0] * loops[-1][1]:
                loops[-1] = count * loops[-1][0], loops[-1][1]
            else:
                loops.append((count, stride))
        return length, loops[::-1]

    def view(self, shortest_run: int = 1) -> View | None:
        if self.is_contiguous():
            return self.contiguous_view()
        length, loops = self.runs()
        counts = [count for count, _ in loops]
        if (
            length < shortest_run
            or math.prod(counts[:-1]) > _RANGES_MAX
            or math.prod(counts) > PIECES_MAX
            or any(stride <= 0 for _, stride in loops)
        ):
            return None
        return ranges_of(self.address, length, loops), self.dtype, self.shape, self.owner

    def source(self) -> View | None:
        """NumPy copies a strided tensor faster than a list of ranges does."""
        return self.contiguous_view() if self.is_contiguous() else None

    def in_address_order(self) -> Host:
        """The same bytes, with no negative stride and the largest stride first."""
        if self._strides is None or 0 in self.shape:
            return self._flat()
        dims = list(zip(self._strides, self.shape, strict=True))
        lowest = self.address + sum(stride * (count - 1) for stride, count in dims if stride < 0)
        dims = sorted(((abs(stride), count) for stride, count in dims), reverse=True)
        shape, strides = tuple(count for _, count in dims), [stride for stride, _ in dims]
        return Host(lowest, self.dtype, shape, strides, self.owner)

    def bounds(self) -> list[tuple[int, int]] | None:
        if 0 in self.shape:
            return []
        if self._strides is None:
            return [(self.address, self.address + _dtypes.size_of(self.dtype, self.shape))]
        ordered = self.in_address_order()
        extent, loops = ordered.runs()
        for count, stride in loops[::-1]:
            if stride < extent:
                return None
            extent += stride * (count - 1)
        return [(ordered.address, ordered.address + extent)]

    def footprint(self) -> list[Range]:
        if 0 in self.shape:
            return []
        ordered = self.in_address_order()
        length, loops = ordered.runs()
        if any(stride < length for _, stride in loops):
            raise InvalidArgumentError("the elements of `out` overlap, as an expanded tensor's do")
        return ranges_of(ordered.address, length, sorted(loops) or [(1, 0)])

    def narrow(self, box: Box) -> Host:
        strides = self.strides
        offset = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
        return self._like(
            Host(self.address + offset, self.dtype, shape_of(box), strides, self.owner)
        )

    def row(self, number: int) -> Host:
        first, *rest = self.strides
        row = Host(self.address + number * first, self.dtype, self.shape[1:], rest, self.owner)
        return self._like(row)

    def _like(self, addresses: Host) -> Host:
        """A part of it, in the same kind of memory."""
        return addresses

    def array(self) -> Any:
        """The same memory, in a type of the same width."""
        interface = {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": tuple(self.strides),
            "typestr": _dtypes.carrier(self.dtype).str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def _flat(self) -> Host:
        size = _dtypes.size_of(self.dtype, self.shape)
        return Host(self.address, _dtypes.UINT8, (size,), None, self.owner)

    def store(self, staging: Host, rows: Any = None) -> None:
        if 0 in staging.shape:
            return
        if staging.dtype != self.dtype:
            chosen = self.array() if rows is None else self.array()[rows]
            by_torch = self._is_torch() or staging._is_torch()
            cast(staging.array(), staging.dtype, chosen, self.dtype, by_torch)
        elif rows is not None:
            np.take(self.array(), rows, axis=0, out=staging.array(), mode="clip")
        elif self._strides is None and staging._strides is None:
            _native.copy(staging.address, self.address, _dtypes.size_of(self.dtype, self.shape))
        else:
            np.copyto(staging.array(), self.array())

    def load(self, staging: Host, rows: Any = None) -> None:
        if rows is None or 0 in staging.shape:
            staging.store(self)
            return
        arrived = staging.array()
        if staging.dtype != self.dtype:
            arrived = np.empty(staging.shape, _dtypes.carrier(self.dtype))
            cast(arrived, self.dtype, staging.array(), staging.dtype, self._is_torch())
        self.array()[rows] = arrived

    def _is_torch(self) -> bool:
        return type(self.owner).__module__.partition(".")[0] == "torch"


class Serialised(Host):
    """Content whose size does not follow from its shape, as that of strings."""

    def __init__(self, data: Any, dtype: int, shape: Shape) -> None:
        super().__init__(_native.address(data), dtype, shape, None, data)
        self.size = memoryview(data).nbytes

    def contiguous_view(self) -> View:
        return [(self.address, self.size, 1, 0, None)], self.dtype, self.shape, self.owner


def ranges_of(address: int, length: int, loops: list[tuple[int, int]]) -> list[Range]:
    """One range for each turn of the outer loops."""
    *outer, (count, stride) = loops
    offsets = itertools.product(*(range(0, size * step, step) for size, step in outer))
    return [(address + sum(offset), length, count, stride, None) for offset in offsets]


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def refuse_as_destination(writable: bool, what: str) -> None:
    if writable:
        raise InvalidArgumentError(f"`out` cannot be {what}")


def check_apart(places: Iterable[Place]) -> None:
    """Refuses destinations that overlap themselves or each other, other than by being tied."""
    distinct = {place.identity(): place for place in places}.values()
    bounds = [place.bounds() for place in distinct]
    spans = sorted(span for each in bounds for span in each or ())
    if None in bounds or any(one[1] > other[0] for one, other in itertools.pairwise(spans)):
        _native.check_apart([piece for place in distinct for piece in place.footprint()])
