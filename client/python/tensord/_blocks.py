"""Paged caches, as one range with an index list for each buffer."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ._places import PIECES_MAX, Host, Place
from ._tensors import place_of
from .errors import InvalidArgumentError, OutOfRangeError

if TYPE_CHECKING:
    from ._gpu import Gpu
    from ._native import Box, Range, View


class Blocks(Place):
    """Chosen blocks of many buffers, as in a paged KV cache: to publish, or as `out`.

    The buffers have the same dtype and block shape, and dimension 0 numbers their blocks. Together
    they are one tensor of shape `(len(buffers), len(numbers), *block_shape)`.
    """

    def __init__(self, buffers: Iterable[Any], numbers: Iterable[int]) -> None:
        self._tensors = list(buffers)
        chosen = numbers.tolist() if hasattr(numbers, "tolist") else list(numbers)
        self._numbers = np.array(list(map(operator.index, chosen)), np.int64)
        self._find_buffers(writable=False)

    def _find_buffers(self, writable: bool) -> None:
        self._buffers = [place_of(tensor, writable) for tensor in self._tensors]
        kinds = {(buffer.dtype, buffer.shape[1:], bool(buffer.shape)) for buffer in self._buffers}
        if len(kinds) != 1 or not self._buffers[0].shape:
            raise InvalidArgumentError("Blocks needs buffers of one dtype and block shape")
        self.dtype, block_shape, _ = kinds.pop()
        self.shape = len(self._buffers), len(self._numbers), *block_shape
        count = min(min(buffer.shape[0] for buffer in self._buffers), 1 << 32)
        outside = self._numbers[(self._numbers < 0) | (self._numbers >= count)]
        if outside.size:
            raise OutOfRangeError(f"block {outside[0]} is outside a buffer of {count} blocks")

    def refreshed(self, writable: bool) -> Blocks:
        if writable and len(set(self._numbers.tolist())) < len(self._numbers):
            raise InvalidArgumentError("`out` names a block twice")
        fresh = copy.copy(self)
        fresh._find_buffers(writable)
        return fresh

    def tensors(self) -> list[Any]:
        return self._tensors

    def on_gpus(self) -> Iterable[Gpu]:
        return [each for buffer in self._buffers for each in buffer.on_gpus()]

    def identity(self) -> object:
        return self._numbers.tobytes(), *(buffer.identity() for buffer in self._buffers)

    def bounds(self) -> list[tuple[int, int]] | None:
        bounds = [buffer.bounds() for buffer in self._buffers]
        return None if None in bounds else [span for each in bounds for span in each or ()]

    def footprint(self) -> list[Range]:
        inner = [(0, size) for size in self.shape[2:]]
        return [
            piece
            for buffer in self._buffers
            for number in self._numbers.tolist()
            for piece in buffer.narrow(((number, number + 1), *inner)).footprint()
        ]

    def view(self, shortest_run: int = 1) -> View | None:
        if 0 in self.shape:
            return 0, self.dtype, self.shape, self
        ranges: list[Range] = []
        by_strides: dict[tuple[int, ...], tuple[int, int, int, bytes] | None] = {}
        for buffer in self._buffers:
            if not isinstance(buffer, Host):
                return None
            strides = tuple(buffer.strides)
            if strides not in by_strides:
                by_strides[strides] = self._pieces_of(buffer, shortest_run)
            if not (pieces := by_strides[strides]):
                return None
            ranges.append((buffer.address, *pieces))
        return ranges, self.dtype, self.shape, self

    def _pieces_of(self, buffer: Host, shortest_run: int) -> tuple[int, int, int, bytes] | None:
        """A range but for its address. A permuted block is several pieces of the index list."""
        length, loops = buffer.row(0).runs()
        strides = [buffer.strides[0], *(stride for _, stride in loops)]
        total = self.shape[0] * self.shape[1] * math.prod(count for count, _ in loops)
        if min(strides) <= 0 or (loops and (length < shortest_run or total > PIECES_MAX)):
            return None
        unit = math.gcd(*strides)
        indexes = self._numbers * (strides[0] // unit)
        for count, stride in loops:
            indexes = indexes[..., None] + np.arange(count) * (stride // unit)
        if indexes.max() >= 1 << 32:
            return None
        return length, indexes.size, unit, indexes.astype(np.uint32).tobytes()

    def narrow(self, box: Box) -> Blocks:
        buffers, numbers, *inner = box
        narrowed = [
            buffer.narrow(((0, buffer.shape[0]), *inner))
            for buffer in self._buffers[slice(*buffers)]
        ]
        return Blocks(narrowed, self._numbers[slice(*numbers)])

    def store(self, staging: Host, rows: Any = None) -> None:
        for i, buffer in enumerate(self._buffers):
            buffer.store(staging.row(i), self._numbers)

    def load(self, staging: Host, rows: Any = None) -> None:
        for i, buffer in enumerate(self._buffers):
            buffer.load(staging.row(i), self._numbers)
