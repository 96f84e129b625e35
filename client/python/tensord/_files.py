"""Files, in place of a tensor to publish or of `out`."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from . import _dtypes, _native
from .errors import InvalidArgumentError

_FORMATS = (None, "npy", "safetensors", "shards", "raw", "files")  # in tensord_format's order


@dataclass(frozen=True)
class File:
    """A .npy or .safetensors file, a folder of shards, or raw bytes: to publish, or as `out`.

    A file that is read tells its own format, unless `dtype` says that it holds raw elements: of
    `shape`, or else one row. A file that is written has `format`, or else goes by its name.
    With `format="files"` any file or folder is published verbatim, and comes out so at any path.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    format: Literal["npy", "safetensors", "shards", "raw", "files"] | None = None
    dtype: Any = None
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.format not in _FORMATS:
            known = ", ".join(map(repr, _FORMATS[1:]))
            raise InvalidArgumentError(f"`format` is one of {known}, not {self.format!r}")
        if self.shape is not None and (self.dtype is None or min(self.shape, default=0) < 0):
            raise InvalidArgumentError("a raw file's `shape` needs a `dtype`, and no negative size")


def log_warning(text: bytes) -> None:
    """For the extension module. The text may quote file names, which may hold anything."""
    shown = (c if c.isprintable() else repr(c)[1:-1] for c in os.fsdecode(text))
    logging.getLogger("tensord").warning("%s", "".join(shown))


def input_of(file: File) -> _native.Input:
    dtype = 0 if file.dtype is None else _dtypes.number_of(file.dtype)
    shape = None if file.shape is None else (*map(int, file.shape),)
    return os.fsencode(file.path), dtype, shape, _FORMATS.index(file.format)


def open_output(file: File) -> _native.Output:
    """Raises now if the file cannot be written, so that this costs no transfer."""
    if file.dtype is not None:
        raise InvalidArgumentError("a file that is written takes its dtype from the tensor")
    return _native.open_output(path=os.fsencode(file.path), format=_FORMATS.index(file.format))


def store(file: File, output: _native.Output, name: str, read: _native.Op) -> File | None:
    """Writes what was read, or for a dead step nothing. A tensor in no group is called `name`."""
    if read.entry() is None:
        return None
    read.store(output=output, name=name)
    return file
