"""Element types, and received bytes as tensors of each framework."""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from . import _native
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Entry, Shape

Framework: TypeAlias = Literal["torch", "numpy"]
# Makes a tensor of a shape, from a buffer and an offset in it.
Maker: TypeAlias = Callable[["Shape", Any, int], Any]

NAMES = {number: name for number, name, _, _ in _native.dtypes()}
BITS = {number: bits for number, _, bits, _ in _native.dtypes()}
_NUMBERS = {name: number for number, name in NAMES.items()}
_NUMPY = {number: np.dtype(code) for number, _, _, code in _native.dtypes() if code}

UINT8 = _NUMBERS["uint8"]
STRING = _NUMBERS["string"]

# PyTorch's and NumPy's dtype objects that have been seen, for a lookup at C speed.
KNOWN: dict[object, int] = {dtype: number for number, dtype in _NUMPY.items()}


@dataclass(frozen=True)
class RawTensor:
    """Row-major bytes, for an element type that the framework lacks. It can be published too."""

    data: memoryview
    dtype: str
    shape: tuple[int, ...]


def number_of(dtype: Any) -> int:
    """Takes a name such as "bfloat16", or a dtype of NumPy or PyTorch."""
    if dtype in KNOWN:
        return KNOWN[dtype]
    if isinstance(dtype, str) and dtype in _NUMBERS:
        return _NUMBERS[dtype]
    if is_torch_dtype(dtype):
        name = str(dtype).removeprefix("torch.")
    else:
        dtype = np.dtype(dtype)
        name = dtype.name if dtype.isnative else dtype.str
    if name not in _NUMBERS or BITS[_NUMBERS[name]] % 8:
        raise InvalidArgumentError(f"tensord has no element type for {dtype}")
    if "qint" not in name and "quint" not in name:  # a quantised tensor is more than its bytes
        KNOWN[dtype] = _NUMBERS[name]
    return _NUMBERS[name]


def is_torch_dtype(dtype: object) -> bool:
    return type(dtype).__module__ == "torch"


def size_of(dtype: int, shape: Shape) -> int:
    return (math.prod(shape) * BITS[dtype] + 7) // 8


def text_of(dtype: int, shape: Shape) -> str:
    return f"{NAMES[dtype]}[{','.join(map(str, shape))}]"


def carrier(dtype: int) -> np.dtype[Any]:
    """A type of the same width that both NumPy and every PyTorch have."""
    return np.dtype({8: "u1", 16: "i2", 32: "i4", 64: "i8", 128: "c16"}[BITS[dtype]])


def _raw_maker(dtype: int) -> Maker:
    def make(shape: Shape, buffer: Any, offset: int) -> RawTensor:
        data = memoryview(buffer)[offset : offset + size_of(dtype, shape)]
        return RawTensor(data, NAMES[dtype], shape)

    return make


def _numpy_maker(dtype: int) -> Maker:
    kind = _NUMPY.get(dtype)
    if kind is None:
        try:
            kind = np.dtype(getattr(importlib.import_module("ml_dtypes"), NAMES[dtype]))
        except (ImportError, AttributeError):
            return _raw_maker(dtype)
    return lambda shape, buffer, offset: np.ndarray(shape, kind, buffer, offset)


def _torch_maker(dtype: int) -> Maker:
    torch = importlib.import_module("torch")
    wanted = getattr(torch, NAMES[dtype], None)
    if wanted is None or "qint" in NAMES[dtype] or "quint" in NAMES[dtype]:
        return _numpy_maker(dtype)
    # Going through NumPy is twice as fast as torch.frombuffer, and gives each its own storage.
    from_numpy = torch.from_numpy
    kind = _NUMPY[dtype] if dtype in _NUMPY else carrier(dtype)
    if dtype in _NUMPY:
        return lambda shape, buffer, offset: from_numpy(np.ndarray(shape, kind, buffer, offset))
    return lambda shape, buffer, at: from_numpy(np.ndarray(shape, kind, buffer, at)).view(wanted)


@functools.cache
def _maker(framework: str, dtype: int) -> Maker:
    if BITS[dtype] % 8:
        return _raw_maker(dtype)
    return _torch_maker(dtype) if framework == "torch" else _numpy_maker(dtype)


def choose(framework: str | None) -> str:
    if framework is None:
        return "torch" if "torch" in sys.modules else "numpy"
    if framework not in ("torch", "numpy"):
        raise InvalidArgumentError(f'the framework is "torch" or "numpy", not {framework!r}')
    return framework


def wrap(framework: str, entry: Entry, buffer: Any, base: int) -> Any:
    """The tensor that `entry` describes, as a view that keeps `buffer` alive."""
    dtype, shape, size, offset = entry
    if BITS[dtype]:
        return _maker(framework, dtype)(shape, buffer, base + offset if size else 0)
    data = memoryview(buffer)[base + offset : base + offset + size]
    if dtype != STRING:
        return RawTensor(data, NAMES[dtype], shape)
    return np.array(_native.decode_strings(bytes(data), math.prod(shape)), object).reshape(shape)


def wrap_result(framework: str, op: _native.Op) -> Any:
    """What a receive without a destination gave: a tensor, a dict of them, or None."""
    entry = op.entry()
    if entry is None:
        return None
    buffer, base = op.memory()
    if not op.is_group():
        return wrap(framework, entry, buffer, base)
    return {name: wrap(framework, each, buffer, base) for name, each in op.contents().items()}
