"""Works out which parts of which shards a reader needs, and where each goes. It does no I/O."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from . import _dtypes, _native
from ._places import Host, Place, place_of, plain, shape_of, wait_for
from .errors import InvalidArgumentError, NotFoundError, OutOfRangeError

if TYPE_CHECKING:
    from ._native import Box, Entry, Part, Shape

WAVE_BYTES = 32 << 20  # staged bytes in one request; the next moves while these are copied

_ALONE = ""  # the key of a tensor that is in no group


class Wanted(NamedTuple):
    out: Any
    keys: Iterable[str] | None
    index: Any
    dim: int | Mapping[str, int] | None
    framework: str


class Staged(NamedTuple):
    name: str
    box: Box
    place: Place


class Shard:
    """One opened publication, and what is to be read from it."""

    def __init__(self, opened: _native.Op) -> None:
        self.reference = opened.reference()
        self.step, self.metadata = opened.details()
        self.group = opened.group()
        entry = opened.entry()
        self.dead = entry is None
        self.entries = self.group.entries() if self.group else {_ALONE: entry} if entry else {}
        self.direct: list[Part] = []
        self.waves: list[list[Staged]] = [[]]  # `direct` travels with the first
        self._wave_bytes = 0

    def add(self, name: str, box: Box, place: Place) -> None:
        if view := place.destination():
            self.direct.append((name, box, view))
            return
        for piece in _split(Staged(name, box, place)):
            size = _dtypes.size_of(place.dtype, piece.place.shape)
            if self.waves[-1] and (self.group is None or self._wave_bytes + size > WAVE_BYTES):
                self.waves.append([])
                self._wave_bytes = 0
            self.waves[-1].append(piece)
            self._wave_bytes += size


def _whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def _along(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], (start, stop), *box[dim + 1 :])


def _split(staged: Staged) -> Iterator[Staged]:
    name, box, place = staged
    size = _dtypes.size_of(place.dtype, place.shape)
    if size <= WAVE_BYTES:
        yield staged
        return
    dim = next(i for i, count in enumerate(place.shape) if count > 1)
    count, first = place.shape[dim], box[dim][0]
    rows = max(WAVE_BYTES * count // size, 1)
    for start in range(0, count, rows):
        stop = min(start + rows, count)
        piece = place.narrow(_along(_whole(place.shape), dim, start, stop))
        yield from _split(Staged(name, _along(box, dim, first + start, first + stop), piece))


def _box_of(index: Any, shape: Shape, label: str) -> Box:
    """Reads slices as Python does, but refuses ends beyond the tensor instead of clipping them."""
    items = [] if index is None else list(index) if isinstance(index, tuple) else [index]
    if (gap := next((i for i, item in enumerate(items) if item is ...), None)) is not None:
        items[gap : gap + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if len(items) > len(shape):
        raise InvalidArgumentError(f"{label} has only {len(shape)} dimensions to slice")
    box = list(_whole(shape))
    for dim, item in enumerate(items):
        if not isinstance(item, slice) or item.step not in (None, 1):
            raise InvalidArgumentError(f"an index holds slices without a step, not {item!r}")
        if any(abs(operator.index(end or 0)) > shape[dim] for end in (item.start, item.stop)):
            raise OutOfRangeError(f"{item} is outside dimension {dim} of {label}, of {shape[dim]}")
        start, stop, _ = item.indices(shape[dim])
        box[dim] = start, max(start, stop)
    return tuple(box)


def _joined_shape(entries: list[Entry], dim: int, label: str) -> Shape:
    shape = entries[0][1]
    others = {(each[0], len(each[1]), each[1][:dim], each[1][dim + 1 :]) for each in entries}
    if len(others) > 1:
        found = ", ".join(_dtypes.text_of(each[0], each[1]) for each in entries)
        raise InvalidArgumentError(f"the shards of {label} do not join along {dim}: {found}")
    return (*shape[:dim], sum(each[1][dim] for each in entries), *shape[dim + 1 :])


def _label(name: str) -> str:
    return repr(name) if name else "the tensor"


class Plan:
    """Fills in the shards' parts. Once they have been read and `finish` called, `value` holds."""

    def __init__(self, connection: _native.Connection, shards: list[Shard], wanted: Wanted) -> None:
        self._connection, self._shards, self._wanted = connection, shards, wanted
        self._first_of: dict[object, Any] = {}
        self._twins: list[tuple[Any, Any]] = []
        self.value: Any = None
        if len({(shard.dead, shard.group is None) for shard in shards}) > 1:
            raise InvalidArgumentError("the shards must all be groups, all tensors, or all dead")
        if shards[0].group:
            self.value = self._plan_group()
        elif not shards[0].dead:
            self.value = self._plan_tensor()

    def finish(self) -> None:
        """Fills destinations that are apart here, though tied at the publisher."""
        for first, second in self._twins:
            source, target = place_of(first), place_of(second, writable=True)
            if source.identity() != target.identity():
                staging = source.staging(self._connection)
                wait_for(source.store(staging))
                wait_for(target.load(staging))

    def _plan_tensor(self) -> Any:
        out, keys, index, dim, _ = self._wanted
        if keys is not None or any(isinstance(each, Mapping) for each in (out, index, dim)):
            raise InvalidArgumentError("this is one tensor, not a group with keys")
        if dim is None and len(self._shards) > 1:
            raise InvalidArgumentError("give the `dim` along which the shards join")
        return self._plan(_ALONE, out, index, cast("int | None", dim))

    def _plan_group(self) -> dict[str, Any]:
        out, keys, index, dim, _ = self._wanted
        if not all(each is None or isinstance(each, Mapping) for each in (out, index)):
            raise InvalidArgumentError("this is a group: `out` and `index` must map its keys")
        if isinstance(keys, str):
            raise InvalidArgumentError("`keys` is a list of keys, not one string")
        known = {name: None for shard in self._shards for name in shard.entries}
        names = list(keys if keys is not None else out if out is not None else known)
        out, index = out or {}, index or {}
        dims = dim if isinstance(dim, Mapping) else dict.fromkeys(() if dim is None else names, dim)
        if missing := [name for name in (*names, *index, *dims) if name not in known]:
            raise NotFoundError(f"the group has no key {missing[0]!r}")
        if index or dims or len(self._shards) > 1:
            return {n: self._plan(n, out.get(n), index.get(n), dims.get(n)) for n in names}
        return {name: self._plan_whole(name, out.get(name)) for name in names}

    def _plan_whole(self, name: str, out: Any) -> Any:
        """The common case, kept short: a state dict has thousands of these."""
        shard = self._shards[0]
        entry, view = shard.entries[name], plain(out, True)
        if view is None or view[1] != entry[0] or view[2] != entry[1]:
            return self._plan(name, out, None, None)
        first = self._first_of.setdefault(entry, out)
        if first is not out:
            self._twins.append((first, out))
        elif entry[2]:
            shard.direct.append((name, None, view))
        return out

    def _plan(self, name: str, out: Any, index: Any, dim: int | None) -> Any:
        holders = [shard for shard in self._shards if name in shard.entries]
        entries = [shard.entries[name] for shard in (holders[:1] if dim is None else holders)]
        dtype, shape = entries[0][:2]
        if dim is not None:
            if not -len(shape) <= dim < len(shape):
                raise InvalidArgumentError(f"{_label(name)} has no dimension {dim}")
            dim %= len(shape)
            shape = _joined_shape(entries, dim, _label(name))
        if not _dtypes.BITS[dtype] and out is None and index is None and dim is None:
            raise InvalidArgumentError(f"{_label(name)} is serialised: receive its group whole")
        box = _box_of(index, shape, _label(name))
        tie = tuple(zip(holders, entries, strict=False)), dim, box
        if out is None and tie in self._first_of:
            return self._first_of[tie]
        out, place = self._destination(name, out, dtype, shape_of(box))
        if tie in self._first_of:
            self._twins.append((self._first_of[tie], out))
        elif 0 not in place.shape:
            self._first_of[tie] = out
            self._assign(name, holders, dim, box, place)
        return out

    def _destination(self, name: str, out: Any, dtype: int, shape: Shape) -> tuple[Any, Place]:
        if out is None:
            size = _dtypes.size_of(dtype, shape)
            block = self._connection.alloc(size)
            out = _dtypes.wrap(self._wanted.framework, (dtype, shape, size, 0), block, 0)
            return out, Host(_native.address(block), dtype, shape, None, block)
        place = place_of(out, writable=True)
        if (place.dtype, place.shape) != (dtype, shape):
            raise InvalidArgumentError(
                f"{_label(name)} comes as {_dtypes.text_of(dtype, shape)}, "
                f"but `out` is {_dtypes.text_of(place.dtype, place.shape)}"
            )
        return out, place

    @staticmethod
    def _assign(name: str, holders: list[Shard], dim: int | None, box: Box, place: Place) -> None:
        if dim is None:
            holders[0].add(name, box, place)
            return
        (first, last), begin = box[dim], 0
        for shard in holders:
            end = begin + shard.entries[name][1][dim]
            start, stop = max(first, begin), min(last, end)
            if start < stop:
                target = place.narrow(_along(_whole(place.shape), dim, start - first, stop - first))
                shard.add(name, _along(box, dim, start - begin, stop - begin), target)
            begin = end
