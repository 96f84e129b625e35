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

from . import _native, _tree
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Entry, Shape

Framework: TypeAlias = Literal["torch", "numpy", "jax"]
# Makes a tensor of a shape, from a buffer and an offset in it.
Maker: TypeAlias = Callable[["Shape", Any, int], Any]

NAMES = {number: name for number, name, _, _ in _native.dtypes()}
BITS = {number: bits for number, _, bits, _ in _native.dtypes()}

# PyTorch counts packed 4-bit floats two at a time, along the last dimension. Only this package has
# that type: the extension module turns a view of it into one of FLOAT4, as safetensors does.
FLOAT4_PAIRS = _native.FLOAT4_PAIRS
NAMES[FLOAT4_PAIRS], BITS[FLOAT4_PAIRS] = "float4_e2m1fn_x2", 8

_NUMBERS = {name: number for number, name in NAMES.items()}
_NUMPY = {number: np.dtype(code) for number, _, _, code in _native.dtypes() if code}

UINT8 = _NUMBERS["uint8"]
STRING = _NUMBERS["string"]
FLOAT4 = _NUMBERS["float4_e2m1fn"]
# What a cast applies to. Packed types and the e8m0 of their scales belong to a quantisation.
FLOATING = frozenset(
    number
    for number, name in NAMES.items()
    if "float" in name and not name.startswith(("float4_", "float6_", "float8_e8m0"))
)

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
    if name not in _NUMBERS:
        raise InvalidArgumentError(f"tensord has no element type for {dtype}")
    # A quantised tensor is more than its bytes, and NumPy pads what is narrower than a byte.
    if "qint" not in name and "quint" not in name and not BITS[_NUMBERS[name]] % 8:
        KNOWN[dtype] = _NUMBERS[name]
    return _NUMBERS[name]


def is_torch_dtype(dtype: object) -> bool:
    return type(dtype).__module__ == "torch"


def size_of(dtype: int, shape: Shape) -> int:
    return (math.prod(shape) * BITS[dtype] + 7) // 8


def text_of(dtype: int, shape: Shape) -> str:
    return f"{NAMES[dtype]}[{','.join(map(str, shape))}]"


def in_pairs(shape: Shape) -> tuple[int, Shape]:
    """The dtype and shape that PyTorch has for a FLOAT4 tensor, if its rows are whole bytes."""
    if not shape or shape[-1] % 2:
        return FLOAT4, shape
    return FLOAT4_PAIRS, (*shape[:-1], shape[-1] // 2)


def in_elements(dtype: int, sizes: Shape) -> Shape:
    """A shape or an offset, as the library counts it."""
    return (*sizes[:-1], 2 * sizes[-1]) if dtype == FLOAT4_PAIRS and sizes else sizes


@functools.cache
def has_pairs(framework: str) -> bool:
    return framework == "torch" and hasattr(importlib.import_module("torch"), NAMES[FLOAT4_PAIRS])


def numpy_dtype(dtype: int) -> np.dtype[Any] | None:
    if dtype in _NUMPY:
        return _NUMPY[dtype]
    try:
        kind: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), NAMES[dtype]))
    except (ImportError, AttributeError):
        return None
    return kind


def packed(padded: Any, dtype: int) -> Any:
    """The bytes of a narrow type, from an array that has one element in each byte."""
    bits = np.unpackbits(padded[..., None], axis=-1, count=BITS[dtype], bitorder="little")
    return np.packbits(bits, bitorder="little")


def _padded(data: Any, dtype: int, shape: Shape) -> Any:
    count = math.prod(shape) * BITS[dtype]
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little")
    return np.packbits(bits.reshape(-1, BITS[dtype]), axis=-1, bitorder="little").reshape(shape)


def carrier(dtype: int) -> np.dtype[Any]:
    """A type of the same width that both NumPy and every PyTorch have."""
    return np.dtype({8: "u1", 16: "i2", 32: "i4", 64: "i8", 128: "c16"}[BITS[dtype]])


def _raw_maker(dtype: int) -> Maker:
    def make(shape: Shape, buffer: Any, offset: int) -> RawTensor:
        data = memoryview(buffer)[offset : offset + size_of(dtype, shape)]
        return RawTensor(data, NAMES[dtype], shape)

    return make


def _numpy_maker(dtype: int) -> Maker:
    kind = numpy_dtype(dtype)
    if kind is None or BITS[dtype] % 8:
        return _raw_maker(dtype)
    return lambda shape, buffer, offset: np.ndarray(shape, kind, buffer, offset)


def torch_dtype_or_none(dtype: int) -> Any:
    """The type of a PyTorch tensor that would be just these bytes."""
    if not BITS[dtype] or BITS[dtype] % 8 or "qint" in NAMES[dtype] or "quint" in NAMES[dtype]:
        return None
    return getattr(importlib.import_module("torch"), NAMES[dtype], None)


def _torch_maker(dtype: int) -> Maker:
    if (wanted := torch_dtype_or_none(dtype)) is None:
        return _numpy_maker(dtype)
    # Going through NumPy is twice as fast as torch.frombuffer, and gives each its own storage.
    from_numpy = importlib.import_module("torch").from_numpy
    kind = _NUMPY[dtype] if dtype in _NUMPY else carrier(dtype)
    if dtype in _NUMPY:
        return lambda shape, buffer, offset: from_numpy(np.ndarray(shape, kind, buffer, offset))
    return lambda shape, buffer, at: from_numpy(np.ndarray(shape, kind, buffer, at)).view(wanted)


def _jax_maker(dtype: int) -> Maker:
    jax, kind, host_maker = importlib.import_module("jax"), numpy_dtype(dtype), _numpy_maker(dtype)
    if kind is None or not hasattr(jax.numpy, NAMES[dtype]):
        return host_maker

    def make(shape: Shape, buffer: Any, offset: int) -> Any:
        array = host_maker(shape, buffer, offset)
        if isinstance(array, RawTensor):
            array = _padded(array.data, dtype, shape).view(kind)
        # Without jax_enable_x64, JAX would cut 64-bit types down to 32 bits.
        return jax.device_put(array) if jax.dtypes.canonicalize_dtype(kind) == kind else array

    return make


_MAKERS = {"torch": _torch_maker, "numpy": _numpy_maker, "jax": _jax_maker}


@functools.cache
def _maker(framework: str, dtype: int) -> Maker:
    return _MAKERS[framework](dtype)


def choose(framework: str | None) -> str:
    if framework is None:
        return "torch" if "torch" in sys.modules else "numpy"
    if framework not in _MAKERS:
        raise InvalidArgumentError(f'the framework is "torch", "numpy" or "jax", not {framework!r}')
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


def wrap_result(framework: str, op: _native.Op, wrap: Callable[..., Any] = wrap) -> Any:
    """What a receive without a destination gave: a tensor, a dict or a tree, or None."""
    entry = op.entry()
    if entry is None:
        return None
    buffer, base = op.memory()
    if not op.is_group():
        return wrap(framework, entry, buffer, base)
    entries, trees = op.contents(), op.trees()
    if trees and has_pairs(framework):
        for name, (dtype, shape, size, offset) in entries.items():
            if dtype == FLOAT4:
                entries[name] = *in_pairs(shape), size, offset
    tensors = {name: wrap(framework, each, buffer, base) for name, each in entries.items()}
    return _tree.fill(_tree.of_group(trees, tensors), tensors) if trees else tensors
