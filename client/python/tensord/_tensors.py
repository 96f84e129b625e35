"""Whatever a caller passes as a tensor, as a view or a place.

`plain` is the quick way, for a contiguous tensor in host memory. `place_of` handles all the rest,
and says why if it cannot.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _dtypes, _native
from ._dtypes import BITS, KNOWN, RawTensor
from ._places import Copy, Host, Place, Serialised, refuse_as_destination, wait_for
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Connection, View

_DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and memory pinned by CUDA or ROCm
# Packages whose arrays must never change, although their DLPack capsules do not say so.
_IMMUTABLE_PACKAGES = {"jax", "jaxlib", "pyarrow", "tensorflow"}


def _plain_array(array: Any, writer: Connection | None) -> View | None:
    dtype, flags = KNOWN.get(array.dtype), array.flags
    if dtype and flags.c_contiguous and (flags.writeable or not writer):
        return _native.address(array), dtype, array.shape, array
    return None


# By exact type. PyTorch's types join when they are first seen.
_plain: dict[type, Callable[[Any, Connection | None], View | None]] = {np.ndarray: _plain_array}
_mark_written: dict[type, Callable[[Any], None] | None] = {np.ndarray: None, type(None): None}


def plain(tensor: Any, writer: Connection | None = None) -> View | None:
    """`writer` is the connection that is to write to the tensor, if any."""
    view_of = _plain.get(type(tensor))
    return view_of(tensor, writer) if view_of else None


def mark_written(out: Any) -> None:
    """Tells the framework that tensors change. `plain` or `place_of` has accepted them."""
    if mark := _mark_written.get(type(out), _mark_members):
        mark(out)


def _mark_members(out: Any) -> None:
    if isinstance(out, Mapping | Place):
        for each in out.tensors() if isinstance(out, Place) else out.values():
            mark_written(each)


def _torch_place(tensor: Any, writable: bool) -> Place:
    from . import _torch

    if type(tensor) not in _mark_written:
        _mark_written[type(tensor)] = _torch.mark_written
        _plain.update(dict.fromkeys(_torch.PLAIN_TYPES, _torch.plain))
    return _torch.place_of(tensor, writable)


def _check_subclass(array: Any) -> None:
    kind = type(array)
    if isinstance(array, np.ma.MaskedArray):
        if np.any(array.mask):
            raise InvalidArgumentError(
                "a mask cannot move: pass `.filled()`, or `.data` and `.mask`"
            )
    elif kind.__module__.partition(".")[0] != "numpy" and getattr(array, "__dict__", None):
        raise InvalidArgumentError(
            f"a {kind.__name__} holds more than its data, in `{next(iter(vars(array)))}`: "
            "pass numpy.asarray() of it"
        )


def _numpy_place(array: Any, writable: bool) -> Place:
    if type(array) is not np.ndarray:
        _check_subclass(array)
        array = np.asarray(array)
    if array.dtype.kind in "OSUT":
        refuse_as_destination(writable, "an array of strings")
        encoded = _native.encode_strings(array.shape, array.ravel().tolist())
        return Serialised(encoded, _dtypes.STRING, array.shape)
    if not array.dtype.isnative:
        refuse_as_destination(writable, "in another machine's byte order")
        array = array.astype(array.dtype.newbyteorder("="))
    if not array.flags.writeable:
        refuse_as_destination(writable, "read-only")
    dtype = _dtypes.number_of(array.dtype)
    return Host(_native.address(array), dtype, array.shape, array.strides, array)


def _raw_place(raw: RawTensor, writable: bool) -> Place:
    dtype, shape, data = _dtypes.number_of(raw.dtype), tuple(raw.shape), memoryview(raw.data)
    if data.readonly or not BITS[dtype]:
        refuse_as_destination(writable, "read-only or serialised")
    if not data.c_contiguous or (BITS[dtype] and data.nbytes != _dtypes.size_of(dtype, shape)):
        raise InvalidArgumentError(f"the data does not hold a {_dtypes.text_of(dtype, shape)}")
    if not BITS[dtype]:
        return Serialised(data, dtype, shape)
    return Host(_native.address(data), dtype, shape, None, data)


def _is_immutable(tensor: Any) -> bool:
    if any(kind.__module__.partition(".")[0] in _IMMUTABLE_PACKAGES for kind in type(tensor).mro()):
        return True
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return memoryview(tensor).readonly
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        return bool(tensor.__array_interface__["data"][1])
    return False


def _dlpack_place(tensor: Any, writable: bool) -> Place:
    if writable and _is_immutable(tensor):
        refuse_as_destination(writable, f"read-only or immutable, as a {type(tensor).__name__} is")
    if tensor.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        if "torch" not in sys.modules:
            raise InvalidArgumentError("tensors on a device move through PyTorch: import it first")
        return place_of(sys.modules["torch"].from_dlpack(tensor), writable)
    try:
        capsule = tensor.__dlpack__()
    except BufferError as error:
        raise InvalidArgumentError(f"a {type(tensor).__name__} gave no DLPack: {error}") from None
    address, dtype, shape, steps = _native.dlpack(capsule)
    if writable and 0 not in shape and not _native.is_writable(address):
        refuse_as_destination(writable, "read-only")
    if steps is None:
        return Host(address, dtype, shape, None, capsule)
    if BITS[dtype] % 8:
        if Host(address, _dtypes.UINT8, shape, steps, None).is_contiguous():
            return Host(address, dtype, shape, None, capsule)
        raise InvalidArgumentError("elements of less than a byte must be contiguous")
    return Host(address, dtype, shape, [step * BITS[dtype] // 8 for step in steps], capsule)


def place_of(tensor: Any, writable: bool = False) -> Place:
    if isinstance(tensor, np.ndarray):
        return _numpy_place(tensor, writable)
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return _torch_place(tensor, writable)
    if isinstance(tensor, Place):
        return tensor.refreshed(writable)
    if isinstance(tensor, np.generic):
        refuse_as_destination(writable, "a scalar")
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


def source_view(place: Place) -> View | None:
    """For a snapshot. NumPy copies a strided tensor faster than a list of ranges does."""
    return place.view() if not isinstance(place, Host) or place.is_contiguous() else None


def content_of(connection: Connection, value: Any, lend: bool) -> View | dict[str, View] | None:
    """What to publish. A tensor that needs staging is copied once, however many keys it has."""
    staged: dict[object, tuple[View, Place]] = {}  # the place keeps its address from being reused
    copies: list[Copy] = []

    def view_of(tensor: Any) -> View:
        place = place_of(tensor)
        if view := place.view() if lend else source_view(place):
            return view
        if lend:
            raise InvalidArgumentError(
                "only shared memory in a regular layout can be lent: see Client.empty"
            )
        identity = place.identity()
        if identity not in staged:
            staging = place.staging(connection)
            copies.extend(place.store(staging))
            staged[identity] = staging.contiguous_view(), place
        return staged[identity][0]

    try:
        if isinstance(value, Mapping):
            return {key: plain(each) or view_of(each) for key, each in value.items()}
        return None if value is None else view_of(value)
    finally:
        wait_for(copies)
