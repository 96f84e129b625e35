"""Tensors in CUDA's memory. The library moves them; this says where they are, and after what work.

One that has no view, or needs a cast, goes through the host: its bytes are copied in the order of
their addresses, and rearranged there. That takes no memory on the GPU.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _dtypes, _native
from ._places import RUN_MIN, Host, Place, ranges_of

if TYPE_CHECKING:
    from ._native import Connection, Fence, Range, Shape, View

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

# Makes a contiguous copy in a dtype on the GPU, if the framework can.
Convert: TypeAlias = Callable[[int], Host | None]


class Gpu(Host):
    """It has a `Host`'s arithmetic, but this process cannot touch its addresses."""

    order: Order  # once it has been added to one

    def __init__(
        self, addresses: Host, stream: int, gpu: int | None, convert: Convert | None
    ) -> None:
        vars(self).update(vars(addresses))
        self.stream, self.gpu, self._convert = stream, gpu, convert

    def _like(self, addresses: Host) -> Gpu:
        part = copy.copy(self)
        vars(part).update(vars(addresses), _convert=None)
        return part

    def on_gpus(self) -> Iterable[Gpu]:
        return [self]

    def source(self) -> View | None:
        return self.view(RUN_MIN)

    def array(self) -> Any:
        raise TypeError("GPU memory is no NumPy array")

    def store(self, staging: Host, rows: Any = None) -> None:
        if 0 in staging.shape:
            return
        if rows is None and self._convert and (converted := self._convert(staging.dtype)):
            Order(self.order.connection, [converted])
            converted.store(staging)
            return
        ranges, twin = self._twin(staging, rows)
        self.order.copy(_whole(twin), ranges)
        if twin is not staging:
            twin.store(staging)

    def load(self, staging: Host, rows: Any = None) -> None:
        if 0 in staging.shape:
            return
        ranges, twin = self._twin(staging, rows)
        if twin is not staging:
            staging.store(twin)
        self.order.copy(ranges, _whole(twin))

    def _twin(self, staging: Host, rows: Any) -> tuple[list[Range], Host]:
        """Its bytes in long runs, and host memory that has its elements in that order."""
        if rows is None and staging.dtype == self.dtype and self.is_contiguous():
            return _whole(self), staging
        part = self if rows is None else self.row(0)
        ordered = part.in_address_order()
        length, loops = ordered.runs()
        ranges = ranges_of(ordered.address, length, loops or [(1, 0)])
        strides, first = _packed_like(part.shape, part.strides, _dtypes.size_of(self.dtype, ()))
        if rows is not None:
            shifts = [row * self.strides[0] for row in rows.tolist()]
            ranges = [(each[0] + shift, *each[1:]) for shift in shifts for each in ranges]
            strides = [_dtypes.size_of(self.dtype, part.shape), *strides]
        block = self.order.connection.alloc_stage(_dtypes.size_of(self.dtype, staging.shape))
        return ranges, Host(
            _native.address(block) + first, self.dtype, staging.shape, strides, block
        )


def on_gpu(
    addresses: Host, stream: int, gpu: int | None = None, convert: Convert | None = None
) -> Host:
    """An empty tensor may have no address, and needs no GPU."""
    return addresses if 0 in addresses.shape else Gpu(addresses, stream, gpu, convert)


def staged_copy(connection: Connection, place: Place, dtype: int) -> View:
    """A contiguous copy in host memory, after the work that the place's streams have now."""
    staging = place.staging(connection, dtype)
    Order(connection, [place])
    place.store(staging)
    return staging.contiguous_view()


def _packed_like(shape: Shape, strides: Sequence[int], size: int) -> tuple[list[int], int]:
    """Strides without gaps that keep the order of addresses, and the first element's offset."""
    packed, first = [0] * len(shape), 0
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(strides[dim]), shape[dim])):
        packed[dim] = -size if strides[dim] < 0 else size
        first += size * (shape[dim] - 1) * (strides[dim] < 0)
        size *= shape[dim]
    return packed, first


def _whole(place: Host) -> list[Range]:
    """For a place without gaps."""
    size = _dtypes.size_of(place.dtype, place.shape)
    return [(place.in_address_order().address, size, 1, 0, None)]


class Order:
    """The GPU work that a call comes after: what its tensors' streams have when `fence` is first
    asked for. That must be in the thread that looked at the tensors."""

    def __init__(self, connection: Connection, places: Iterable[Place] = ()) -> None:
        self.connection = connection
        self._streams: dict[object, tuple[int, int]] = {}
        self._fence: Fence | None = None
        for place in places:
            self.add(place)

    def add(self, place: Place) -> None:
        for each in place.on_gpus():
            each.order = self
            is_default = each.stream <= PER_THREAD_STREAM  # so each GPU has its own
            where = each.address if each.gpu is None and is_default else each.gpu
            self._streams.setdefault((where, each.stream), (each.address, each.stream))

    def fence(self) -> Fence | None:
        if self._streams and not self._fence:
            self._fence = self.connection.fence(list(self._streams.values()))
        return self._fence

    def copy(self, to: list[Range], source: list[Range]) -> None:
        """It returns only once nothing is being copied, even if it is interrupted."""
        self.connection.copy(to=to, source=source, fence=self.fence(), blocks=True)

    def passing(self, timeout: float | None) -> _native.Op:
        """An operation that ends once that work has. Copies then wait for nothing."""
        return self.connection.copy(to=[], source=[], fence=self.fence(), timeout=timeout)
