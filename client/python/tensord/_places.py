"""Where a caller's tensor lies, in the terms of the library: an address, or a list of ranges.

`plain` is the fast path, for a contiguous tensor in host memory. `place_of` handles all the rest.
What cannot be said in ranges is staged: copied through a block of shared memory.
"""

from __future__ import annotations

import abc
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from . import _dtypes, _native
from ._dtypes import BITS, KNOWN, RawTensor
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Box, Range, Shape, View

_RANGES_MAX = 1 << 16
_PIECES_MAX = 1 << 22
_RUN_MIN = 64  # a destination of shorter runs is faster through a copy
_DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and memory pinned by CUDA or ROCm

_COMPLEX = {number for number, name in _dtypes.NAMES.items() if name.startswith("complex")}

_torch_types: set[type] = set()


def plain(tensor: Any, writable: bool = False) -> View | None:
    kind = type(tensor)
    if kind in _torch_types:
        dtype = KNOWN.get(tensor.dtype)
        try:
            if dtype and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
                if dtype not in _COMPLEX or not tensor.is_conj():
                    return tensor.data_ptr(), dtype, tensor.shape, tensor
        except RuntimeError:
            pass  # it is sparse or the like, and place_of says so
    elif kind is np.ndarray:
        dtype, flags = KNOWN.get(tensor.dtype), tensor.flags
        if dtype and flags.c_contiguous and (flags.writeable or not writable):
            return _native.address(tensor), dtype, tensor.shape, tensor
    return None


class Copy(Protocol):
    """A copy to or from a device, which may still be running."""

    def synchronize(self) -> None: ...


class Place(abc.ABC):
    dtype: int
    shape: Shape

    @abc.abstractmethod
    def view(self, shortest_run: int = 1) -> View | None:
        """None if it has to be staged."""

    @abc.abstractmethod
    def narrow(self, box: Box) -> Place: ...

    @abc.abstractmethod
    def store(self, staging: Host, rows: Any = None) -> list[Copy]:
        """Copies this, or the chosen rows of it, to `staging`."""

    @abc.abstractmethod
    def load(self, staging: Host, rows: Any = None) -> list[Copy]:
        """The other way."""

    def identity(self) -> object:
        """Equal for tied tensors."""
        return id(self)

    def check_writable(self) -> None:  # noqa: B027
        """For a place that the caller made, and now gives as `out`."""

    def destination(self) -> View | None:
        return self.view(_RUN_MIN)

    def staging(self, connection: _native.Connection) -> Host:
        block = connection.alloc(_dtypes.size_of(self.dtype, self.shape))
        return Host(_native.address(block), self.dtype, self.shape, None, block)


class Host(Place):
    """Strided memory of this process. Strides are in bytes; None means row-major."""

    def __init__(
        self, address: int, dtype: int, shape: Shape, strides: Sequence[int] | None, owner: object
    ) -> None:
        self.address, self.dtype, self.shape, self.owner = address, dtype, tuple(shape), owner
        self._strides = strides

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
        *outer, (count, stride) = loops
        range_count = math.prod(size for size, _ in outer)
        if (
            length < shortest_run
            or range_count > _RANGES_MAX
            or range_count * count > _PIECES_MAX
            or any(step <= 0 for _, step in loops)
        ):
            return None
        offsets = itertools.product(*(range(0, size * step, step) for size, step in outer))
        ranges: list[Range] = [
            (self.address + sum(offset), length, count, stride, None) for offset in offsets
        ]
        return ranges, self.dtype, self.shape, self.owner

    def narrow(self, box: Box) -> Host:
        strides = self.strides
        offset = sum(start * stride for (start, _), stride in zip(box, strides, strict=True))
        return Host(self.address + offset, self.dtype, shape_of(box), strides, self.owner)

    def row(self, number: int) -> Host:
        first, *rest = self.strides
        return Host(self.address + number * first, self.dtype, self.shape[1:], rest, self.owner)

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

    def store(self, staging: Host, rows: Any = None) -> list[Copy]:
        if 0 in staging.shape:
            return []
        if rows is not None:
            np.take(self.array(), rows, axis=0, out=staging.array(), mode="clip")
        elif self._strides is None and staging._strides is None:
            np.copyto(staging._flat().array(), self._flat().array())
        else:
            np.copyto(staging.array(), self.array())
        return []

    def load(self, staging: Host, rows: Any = None) -> list[Copy]:
        if rows is None or 0 in staging.shape:
            return staging.store(self)
        self.array()[rows] = staging.array()
        return []


class Serialised(Host):
    """Content whose size does not follow from its shape, as that of strings."""

    def __init__(self, data: Any, dtype: int, shape: Shape) -> None:
        super().__init__(_native.address(data), dtype, shape, None, data)
        self.size = memoryview(data).nbytes

    def contiguous_view(self) -> View:
        return [(self.address, self.size, 1, 0, None)], self.dtype, self.shape, self.owner


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def _refuse_as_destination(writable: bool, what: str) -> None:
    if writable:
        raise InvalidArgumentError(f"`out` cannot be {what}")


def _torch_place(torch: Any, tensor: Any, writable: bool) -> Place:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise InvalidArgumentError("only dense tensors with data can move")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgumentError(
            f"a {type(tensor).__name__} wraps its data: pass the plain tensor, as from to_local()"
        )
    _torch_types.add(type(tensor))
    if tensor.is_conj() or tensor.is_neg():
        _refuse_as_destination(writable, "a lazily conjugated or negated view")
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_cpu:
        from ._cuda import Device

        return Device(tensor)
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return Host(tensor.data_ptr(), _dtypes.number_of(tensor.dtype), tensor.shape, strides, tensor)


def _numpy_place(array: Any, writable: bool) -> Place:
    if array.dtype.kind in "OSUT":
        _refuse_as_destination(writable, "an array of strings")
        encoded = _native.encode_strings(array.shape, array.ravel().tolist())
        return Serialised(encoded, _dtypes.STRING, array.shape)
    if not array.dtype.isnative:
        _refuse_as_destination(writable, "in another machine's byte order")
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.flags.writeable:
        _refuse_as_destination(writable, "read-only")
    dtype = _dtypes.number_of(array.dtype)
    return Host(_native.address(array), dtype, array.shape, array.strides, array)


def _raw_place(raw: RawTensor, writable: bool) -> Place:
    dtype, shape, data = _dtypes.number_of(raw.dtype), tuple(raw.shape), memoryview(raw.data)
    if data.readonly or not BITS[dtype]:
        _refuse_as_destination(writable, "read-only or serialised")
    if not data.c_contiguous or (BITS[dtype] and data.nbytes != _dtypes.size_of(dtype, shape)):
        raise InvalidArgumentError(f"the data does not hold a {_dtypes.text_of(dtype, shape)}")
    if not BITS[dtype]:
        return Serialised(data, dtype, shape)
    return Host(_native.address(data), dtype, shape, None, data)


def _dlpack_place(tensor: Any, writable: bool) -> Place:
    if tensor.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        if "torch" not in sys.modules:
            raise InvalidArgumentError("tensors on a device move through PyTorch: import it first")
        return place_of(sys.modules["torch"].from_dlpack(tensor), writable)
    capsule = tensor.__dlpack__()
    address, dtype, shape, steps = _native.dlpack(capsule)
    if steps is None:
        return Host(address, dtype, shape, None, capsule)
    if BITS[dtype] % 8:
        if Host(address, _dtypes.UINT8, shape, steps, None).is_contiguous():
            return Host(address, dtype, shape, None, capsule)
        raise InvalidArgumentError("elements of less than a byte must be contiguous")
    return Host(address, dtype, shape, [step * BITS[dtype] // 8 for step in steps], capsule)


def place_of(tensor: Any, writable: bool = False) -> Place:
    if isinstance(tensor, Place):
        if writable:
            tensor.check_writable()
        return tensor
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return _torch_place(torch, tensor, writable)
    if isinstance(tensor, np.ndarray):
        return _numpy_place(tensor, writable)
    if isinstance(tensor, np.generic):
        _refuse_as_destination(writable, "a scalar")
        return _numpy_place(np.asarray(tensor), writable)
    if isinstance(tensor, RawTensor):
        return _raw_place(tensor, writable)
    if hasattr(tensor, "__dlpack__"):
        return _dlpack_place(tensor, writable)
    try:
        buffer = memoryview(tensor)
    except TypeError:
        kind = type(tensor).__name__
        raise TypeError(f"a {kind} is no tensor: it has neither DLPack nor a buffer") from None
    return _numpy_place(np.asarray(buffer), writable)


def wait_for(copies: Iterable[Copy]) -> None:
    for copy in copies:
        copy.synchronize()


class Snapshots:
    """Views for one publish. What needs staging is copied once, however many keys it has."""

    def __init__(self, connection: _native.Connection, lend: bool) -> None:
        self._connection, self._lend = connection, lend
        self.staged: dict[object, tuple[View, Place]] = {}
        self.copies: list[Copy] = []

    def view(self, tensor: Any) -> View:
        place = place_of(tensor)
        # NumPy copies short runs faster than a list of ranges does.
        if self._lend or not isinstance(place, Host) or place.is_contiguous():
            if view := place.view():
                return view
        if self._lend:
            raise InvalidArgumentError(
                "only shared memory in a regular layout can be lent: see Client.empty"
            )
        identity = place.identity()
        if identity not in self.staged:
            staging = place.staging(self._connection)
            self.copies += place.store(staging)
            self.staged[identity] = staging.contiguous_view(), place
        return self.staged[identity][0]
