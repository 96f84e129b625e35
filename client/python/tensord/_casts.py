"""Copies between floating types."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from . import _dtypes
from .errors import InvalidArgumentError


def torch_dtype(dtype: int) -> Any:
    try:
        return getattr(importlib.import_module("torch"), _dtypes.NAMES[dtype])
    except (ImportError, AttributeError):
        raise InvalidArgumentError(
            f"a cast to or from {_dtypes.NAMES[dtype]} needs ml_dtypes or a PyTorch that has it"
        ) from None


def cast(to: Any, to_dtype: int, source: Any, source_dtype: int, prefer_torch: bool) -> None:
    """The arrays have their types' carriers. Frameworks round differently, so each does its own."""
    kinds = [] if prefer_torch else [_dtypes.numpy_dtype(each) for each in (to_dtype, source_dtype)]
    if kinds and all(kind is not None for kind in kinds):
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(to.view(kinds[0]), source.view(kinds[1]), casting="unsafe")
        return
    to_kind, source_kind = torch_dtype(to_dtype), torch_dtype(source_dtype)
    from_numpy = importlib.import_module("torch").from_numpy
    filled = np.empty(to.shape, to.dtype) if _runs_backwards(to) else to
    source = source.copy() if _runs_backwards(source) else source
    from_numpy(filled).view(to_kind).copy_(from_numpy(source).view(source_kind))
    if filled is not to:
        to[...] = filled


def _runs_backwards(array: Any) -> bool:
    """PyTorch has no negative strides."""
    return bool(min(array.strides, default=0) < 0)
