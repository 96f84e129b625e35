"""Plans the waves that fill staged destinations: one moves while the one before is copied in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _dtypes
from ._places import Copy, Host, Place, shape_of
from ._wanted import ALONE, Staged, Wanted, whole

if TYPE_CHECKING:
    from ._native import Box, Connection, Part, View

WAVE_BYTES = 32 << 20


class Wave:
    """Staging memory for some destinations. Tied keys share it, so the library compares them."""

    def __init__(
        self, connection: Connection, wanted: Wanted, destinations: Iterable[Staged] = ()
    ) -> None:
        self._wanted = wanted
        self.parts: list[Part] = []
        self._staged: list[tuple[Place, Host]] = []
        for place, boxes in destinations:
            staging = place.staging(connection)
            self._staged.append((place, staging))
            self.parts += [(name, box, staging.contiguous_view()) for name, box in boxes]

    def load(self) -> list[Copy]:
        self._wanted.check_in_place()
        return [copy for place, staging in self._staged for copy in place.load(staging)]


def in_one_piece(connection: Connection, wanted: Wanted) -> tuple[Any, View | None, Wave | None]:
    """`out`, its view, and the wave that stages it if any. With no view, it takes a gather."""
    out, view, place = wanted.alone()
    if place is None or not 0 < _dtypes.size_of(place.dtype, place.shape) <= WAVE_BYTES:
        return out, view, None
    wave = Wave(connection, wanted, [Staged(place, [(ALONE, whole(place.shape))])])
    return out, wave.parts[0][2], wave


def in_waves(destinations: list[Staged]) -> list[list[Staged]]:
    """At least one wave, each of at most WAVE_BYTES."""
    waves: list[list[Staged]] = [[]]
    filled = 0
    for destination in destinations:
        for piece in _split(destination):
            size = _dtypes.size_of(piece.place.dtype, piece.place.shape)
            if waves[-1] and filled + size > WAVE_BYTES:
                waves.append([])
                filled = 0
            waves[-1].append(piece)
            filled += size
    return waves


def _split(destination: Staged) -> Iterator[Staged]:
    place, boxes = destination
    size = _dtypes.size_of(place.dtype, place.shape)
    if size <= WAVE_BYTES:
        yield destination
        return
    dim = next(i for i, count in enumerate(place.shape) if count > 1)
    rows = max(WAVE_BYTES * place.shape[dim] // size, 1)
    for start in range(0, place.shape[dim], rows):
        piece = place.narrow(_rows_of(whole(place.shape), dim, start, rows))
        yield from _split(Staged(piece, [(n, _rows_of(box, dim, start, rows)) for n, box in boxes]))


def _rows_of(box: Box, dim: int, start: int, rows: int) -> Box:
    first = box[dim][0]
    stop = min(start + rows, shape_of(box)[dim])
    return (*box[:dim], (first + start, first + stop), *box[dim + 1 :])
