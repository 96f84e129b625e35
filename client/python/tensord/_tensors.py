"""Whatever a caller passes as a tensor, as a view or a place.

`plain` is the quick way, for a contiguous tensor in host memory. `place_of` handles all the rest,
and says why if it cannot.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _dtypes, _native
from ._dtypes import BITS, KNOWN, RawTensor
from ._gpu import LEGACY_STREAM, PER_THREAD_STREAM, on_gpu
from ._places import Host, Place, Serialised, refuse_as_destination
from ._shards import Shard, is_dtensor
from ._tree import PLAIN_TYPES
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Connection, View

_DLPACK_VERSION = 1, 1
_DLPACK_READ_ONLY, _DLPACK_COPIED, _DLPACK_PADDED = 1, 2, 4
_DLPACK_HOST_DEVICES = (1, 3, 11)  # CPU, and memory pinned by CUDA or ROCm
_DLPACK_CUDA_DEVICES = (2, 13)  # the second is managed memory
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


def is_tensor(value: Any) -> bool:
    """Whether it is meant as one, or as a shard of one. `place_of` may still refuse it."""
    kind = type(value)
    if kind in _plain:
        return True
    if kind in PLAIN_TYPES or kind is dict:
        return False
    if isinstance(value, Shard | RawTensor | np.generic | Place):
        return True
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return True
    try:
        memoryview(value)
    except TypeError:
        return False
    except (ValueError, BufferError):
        pass
    return True


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def mark_written(out: Any) -> None:
    """Tells the framework that tensors change. `plain` or `place_of` has accepted them."""
    if mark := _mark_written.get(type(out), _mark_members):
        mark(out)


def _mark_members(out: Any) -> None:
    for each in _members_of(out):
        mark_written(each)


def _members_of(out: Any) -> Iterable[Any]:
    if is_dtensor(out):
        from . import _dtensor, _torch

        _torch.mark_written(out)  # it has a counter of its own
        return [_dtensor.local_of(out)]
    if is_module(out):
        return [*out.parameters(), *out.buffers()]
    if isinstance(out, Mapping):
        return out.values()
    if isinstance(out, Shard):
        return [out.tensor]
    return out.tensors() if isinstance(out, Place) else out if isinstance(out, list | tuple) else ()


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
    if BITS[dtype] % 8:
        return _packed_place(array.view(np.uint8), dtype, writable)
    return Host(_native.address(array), dtype, array.shape, array.strides, array)


def _packed_place(padded: Any, dtype: int, writable: bool) -> Host:
    refuse_as_destination(writable, f"{_dtypes.NAMES[dtype]} with a whole byte for each element")
    data = _dtypes.packed(padded, dtype)
    return Host(_native.address(data), dtype, padded.shape, None, data)


def _jax_place(array: Any, writable: bool) -> Place:
    """NumPy gets a view of an array on the CPU, and a copy of one that is not on one CUDA GPU."""
    refuse_as_destination(writable, "read-only or immutable, as a JAX array is")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise InvalidArgumentError(
            "this JAX array lies on several hosts: publish a Shard of each addressable shard"
        )
    try:
        device, *others = array.devices()
        is_cuda = not others and device.platform == "gpu"
        is_cuda = is_cuda and array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
        # JAX packs no narrow type as DLPack does, and shows no stream to come after.
        if is_cuda and not BITS[_dtypes.number_of(array.dtype)] % 8:
            return _dlpack_place(array.block_until_ready(), writable, is_ready=True)
        return _numpy_place(np.asarray(array), writable)
    except RuntimeError as error:  # it was donated or deleted
        raise InvalidArgumentError(f"a JAX array gave no data: {error}") from None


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


def _capsule_of(tensor: Any, **options: int) -> object:
    try:
        try:
            return tensor.__dlpack__(max_version=_DLPACK_VERSION, **options)
        except TypeError:  # it is older than DLPack 1
            return tensor.__dlpack__(**options)
    except BufferError as error:
        raise InvalidArgumentError(f"a {type(tensor).__name__} gave no DLPack: {error}") from None


def _dlpack_place(tensor: Any, writable: bool, is_ready: bool = False) -> Place:
    if writable and _is_immutable(tensor):
        refuse_as_destination(writable, f"read-only or immutable, as a {type(tensor).__name__} is")
    kind, number = tensor.__dlpack_device__()
    if kind in _DLPACK_HOST_DEVICES:
        return _capsule_place(tensor, _capsule_of(tensor), writable, on_host=True)
    if kind in _DLPACK_CUDA_DEVICES:
        # The producer makes the stream that we name wait for its work. This one waits for no other.
        capsule = _capsule_of(tensor) if is_ready else _capsule_of(tensor, stream=PER_THREAD_STREAM)
        place = _capsule_place(tensor, capsule, writable, on_host=False)
        return on_gpu(place, PER_THREAD_STREAM, number)
    if "torch" not in sys.modules:
        raise InvalidArgumentError("tensors on such a device move through PyTorch: import it first")
    return place_of(sys.modules["torch"].from_dlpack(tensor), writable)


def _capsule_place(tensor: Any, capsule: object, writable: bool, on_host: bool) -> Host:
    address, dtype, shape, steps, flags = _native.dlpack(capsule)
    if flags & _DLPACK_COPIED:
        refuse_as_destination(writable, f"a {type(tensor).__name__}, which exports only a copy")
    if flags & _DLPACK_READ_ONLY or (
        writable and on_host and 0 not in shape and not _native.is_writable(address)
    ):
        refuse_as_destination(writable, "read-only")
    if flags & _DLPACK_PADDED and BITS[dtype] % 8:
        if not on_host:
            raise InvalidArgumentError("on a GPU, elements of less than a byte must be packed")
        padded = Host(address, _dtypes.UINT8, shape, steps, capsule)
        return _packed_place(padded.array(), dtype, writable)
    if steps is None:
        return Host(address, dtype, shape, None, capsule)
    if BITS[dtype] % 8:
        if Host(address, _dtypes.UINT8, shape, steps, None).is_contiguous():
            return Host(address, dtype, shape, None, capsule)
        raise InvalidArgumentError("elements of less than a byte must be contiguous")
    return Host(address, dtype, shape, [step * BITS[dtype] // 8 for step in steps], capsule)


def _cuda_array_place(array: Any, interface: Mapping[str, Any], writable: bool) -> Place:
    address, is_read_only = interface["data"]
    if is_read_only:
        refuse_as_destination(writable, "read-only")
    if interface.get("mask") is not None:
        raise InvalidArgumentError("a mask cannot move: pass the data and the mask apart")
    dtype = _dtypes.number_of(np.dtype(interface["typestr"]))
    place = Host(address, dtype, interface["shape"], interface.get("strides"), array)
    # None says that no work is pending. Versions before 3 do not say.
    return on_gpu(place, interface.get("stream", LEGACY_STREAM) or PER_THREAD_STREAM)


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
    if isinstance(tensor, getattr(sys.modules.get("jax"), "Array", ())):
        return _jax_place(tensor, writable)
    # It names the array's own stream, but has no word for types such as bfloat16.
    interface = getattr(tensor, "__cuda_array_interface__", None)
    if interface and not (interface["typestr"][1] == "V" and hasattr(tensor, "__dlpack__")):
        return _cuda_array_place(tensor, interface, writable)
    if hasattr(tensor, "__dlpack__"):
        return _dlpack_place(tensor, writable)
    try:
        buffer = memoryview(tensor)
    except TypeError:
        kind = type(tensor).__name__
        raise TypeError(f"a {kind} is no tensor: it has neither DLPack nor a buffer") from None
    return _numpy_place(np.asarray(buffer), writable)
