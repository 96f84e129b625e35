"""PyTorch's tensors as places. This is imported once the caller has passed one."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native
from ._casts import torch_dtype
from ._dtypes import BITS, KNOWN
from ._gpu import Convert, on_gpu
from ._places import Host, Place, refuse_as_destination
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Connection, View

torch: Any = importlib.import_module("torch")

PLAIN_TYPES = torch.Tensor, torch.nn.Parameter

_COMPLEX = {number for number, name in _dtypes.NAMES.items() if name.startswith("complex")}

# PyTorch 1.13 lacks the public forms of these.
storage_of = getattr(torch.Tensor, "untyped_storage", None) or torch.Tensor._storage
_increment_version = getattr(torch.autograd.graph, "increment_version", None)


def plain(tensor: Any, writer: Connection | None) -> View | None:
    """The view's owner is the storage, since `module.half()` gives a live tensor another one."""
    dtype = KNOWN.get(tensor.dtype)
    try:
        if not (dtype and tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
            return None
        if dtype in _COMPLEX and tensor.is_conj():
            return None
        address, storage = tensor.data_ptr(), storage_of(tensor)
    except RuntimeError:
        return None  # it is sparse or the like, and place_of says so
    if (
        not address
        or (tensor.storage_offset() + tensor.numel()) * BITS[dtype] > storage.nbytes() * 8
    ):
        return None
    # PyTorch wraps a read-only array without remembering that it is.
    if writer and not writer.is_writable(address):
        return None
    return address, dtype, tensor.shape, storage


def strided(tensor: Any, owner: object) -> Host:
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return Host(tensor.data_ptr(), _dtypes.number_of(tensor.dtype), tensor.shape, strides, owner)


def elements_spanned(tensor: Any) -> int:
    """How much storage lies from its first element to its last. The tensor must not be empty."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(int(count - 1) * int(stride) for count, stride in steps)


def check_storage(tensor: Any) -> Any:
    """Returns the storage, if that holds all of the tensor."""
    try:
        storage = storage_of(tensor)
        held = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError as error:
        raise InvalidArgumentError(f"only dense tensors with data can move: {error}") from None
    if 0 not in tensor.shape:
        needed = (tensor.storage_offset() + elements_spanned(tensor)) * tensor.element_size()
        if needed > held:
            raise InvalidArgumentError(
                f"the tensor's storage was freed or shrunk: it has {held} of {needed} bytes"
            )
    return storage


def _check_whole(tensor: Any) -> None:
    kind = type(tensor)
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise InvalidArgumentError("only dense tensors with data can move")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgumentError(
            f"a {kind.__name__} wraps its data: pass the plain tensor, as from to_local()"
        )
    for name, value in vars(tensor).items() if kind not in PLAIN_TYPES else ():
        if _holds_a_tensor(value):
            raise InvalidArgumentError(
                f"a {kind.__name__} holds more than its data, in `{name}`: pass plain tensors"
            )


def _holds_a_tensor(attribute: Any) -> bool:
    """A scale or a mask, by itself or in an object with the state of a quantisation."""
    is_object = hasattr(attribute, "__dict__") and not callable(attribute)
    values = [attribute, *vars(attribute).values()] if is_object else [attribute]
    return any(isinstance(value, torch.Tensor) for value in values)


def _on_gpu(tensor: Any, storage: object, convert: Convert | None = None) -> Host:
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    return on_gpu(strided(tensor, storage), stream, tensor.device.index, convert)


def _converted(tensor: Any, dtype: int) -> Host | None:
    """The GPU casts and transposes far faster than the host, if it has the memory and a kernel."""
    try:
        copy = tensor.new_empty(tensor.shape, dtype=torch_dtype(dtype)).copy_(tensor.detach())
    except RuntimeError:
        return None
    return _on_gpu(copy, copy)


def place_of(tensor: Any, writable: bool) -> Place:
    _check_whole(tensor)
    storage = check_storage(tensor)
    if tensor.is_conj() or tensor.is_neg():
        refuse_as_destination(writable, "a lazily conjugated or negated view")
        tensor = tensor.resolve_conj().resolve_neg()
        storage = storage_of(tensor)
    if tensor.is_cuda and torch.version.hip:
        from ._rocm import Rocm

        return Rocm(tensor)
    if tensor.is_cuda:
        return _on_gpu(tensor, storage, functools.partial(_converted, tensor))
    if not tensor.is_cpu:
        raise InvalidArgumentError(f"tensors on {tensor.device} cannot move: use .cpu()")
    if writable and 0 not in tensor.shape and not _native.is_writable(tensor.data_ptr()):
        refuse_as_destination(writable, "read-only")
    return strided(tensor, storage)


def mark_written(tensor: Any) -> None:
    """Raises the version counter, by which autograd notices that a saved tensor has changed."""
    if tensor.is_inference():
        return  # an inference tensor has no version counter
    if _increment_version:
        _increment_version(tensor)
    else:
        alias = tensor.detach() if tensor.requires_grad else tensor
        alias.copy_(alias)  # raises the counter, and copies no bytes
