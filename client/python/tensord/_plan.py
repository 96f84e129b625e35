"""Plans the waves that fill staged destinations: one moves while the one before is copied in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _dtypes
from ._index import Choice, part_of, whole
from ._places import Host, Place
from ._wanted import ALONE, Staged, Wanted

if TYPE_CHECKING:
    from ._native import Connection, Part, View

WAVE_BYTES = 32 << 20


class Wave:
    """Staging memory for some destinations. Tied keys share it, so the library compares them."""

    def __init__(
        self, connection: Connection, wanted: Wanted, destinations: Iterable[Staged] = ()
    ) -> None:
        self._wanted = wanted
        self.parts: list[Part] = []
        self._staged: list[tuple[Place, Host]] = []
        for place, dtype, sources in destinations:
            staging = place.staging(connection, dtype)
            self._staged.append((place, staging))
            view = staging.contiguous_view()
            self.parts += [part_of(name, dtype, choice, view) for name, choice in sources]

    def load(self) -> None:
        self._wanted.check_in_place()
        for place, staging in self._staged:
            place.load(staging)


def in_one_piece(connection: Connection, wanted: Wanted) -> tuple[Any, View | None, Wave | None]:
    """`out`, its view, and the wave that stages it if any. With no view, it takes a gather."""
    out, target = wanted.alone()
    if target is None or target.view:
        return out, target and target.view, None
    if wanted.fence or not 0 < _dtypes.size_of(target.dtype, target.shape) <= WAVE_BYTES:
        return out, None, None
    staged = Staged(target.as_place(), target.dtype, [(ALONE, whole(target.shape))])
    wave = Wave(connection, wanted, [staged])
    return out, wave.parts[0][2], wave


def in_waves(destinations: Iterable[Staged]) -> list[list[Staged]]:
    """At least one wave, each of at most WAVE_BYTES."""
    waves: list[list[Staged]] = [[]]
    filled = 0
    for destination in destinations:
        for piece in _split(destination):
            size = _dtypes.size_of(piece.dtype, piece.place.shape)
            if waves[-1] and filled + size > WAVE_BYTES:
                waves.append([])
                filled = 0
            waves[-1].append(piece)
            filled += size
    return waves


def _split(destination: Staged) -> Iterator[Staged]:
    place, dtype, sources = destination
    size = _dtypes.size_of(dtype, place.shape)
    if size <= WAVE_BYTES:
        yield destination
        return
    dim = next(i for i, count in enumerate(place.shape) if count > 1)
    count = max(WAVE_BYTES * place.shape[dim] // size, 1)
    for start in range(0, place.shape[dim], count):
        rows = slice(start, start + count)
        box = tuple((each[0], each[-1] + 1) for each in _rows_of(whole(place.shape), rows))
        narrowed = [(name, _rows_of(choice, rows)) for name, choice in sources]
        yield from _split(Staged(place.narrow(box), dtype, narrowed))


def _rows_of(choice: Choice, rows: slice) -> Choice:
    """Along the first dimension that has several. One that an integer chose has only one."""
    dim = next(i for i, positions in enumerate(choice) if len(positions) > 1)
    return *choice[:dim], choice[dim][rows], *choice[dim + 1 :]
