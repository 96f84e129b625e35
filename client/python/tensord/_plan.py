"""Works out which parts of which shards a reader needs, and where each goes. It does no I/O."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from . import _dtypes, _native
from ._places import Host, Place, place_of, plain, shape_of, wait_for
from .errors import InvalidArgumentError, NotFoundError, OutOfRangeError

if TYPE_CHECKING:
    from ._native import Box, Entry, Part, Shape, View

WAVE_BYTES = 32 << 20  # staged bytes in one request; the next moves while these are copied

_ALONE = ""  # the key of a tensor that is in no group


class Wanted:
    """The caller's request. It looks at `out` now, in the caller's thread, while nothing moves."""

    def __init__(
        self,
        out: Any,
        keys: Iterable[str] | None,
        index: Any,
        dim: int | Mapping[str, int] | None,
        framework: str,
    ) -> None:
        if isinstance(keys, str):
            raise InvalidArgumentError("`keys` is a list of keys, not one string")
        self.out, self.index, self.dim, self.framework = out, index, dim, framework
        self.keys = None if keys is None else list(keys)
        self.tensors: Mapping[str, Any] = out if isinstance(out, Mapping) else {_ALONE: out}
        if self.keys is not None:
            self.tensors = {name: self.tensors.get(name) for name in self.keys}
        self.targets: dict[str, View | Place] = {
            name: plain(tensor, True) or place_of(tensor, writable=True)
            for name, tensor in self.tensors.items()
            if tensor is not None
        }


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
        self._tensors: dict[str, Any] = dict(wanted.tensors)
        self._targets = dict(wanted.targets)
        self._first_of: dict[object, str] = {}
        self._twins: list[tuple[str, str]] = []
        self.value: Any = None
        if len({(shard.dead, shard.group is None) for shard in shards}) > 1:
            raise InvalidArgumentError("the shards must all be groups, all tensors, or all dead")
        if shards[0].group:
            self.value = {name: self._tensors[name] for name in self._plan_group()}
        elif not shards[0].dead:
            self._plan_tensor()
            self.value = self._tensors[_ALONE]

    def finish(self) -> None:
        """Fills destinations that are apart here, though tied at the publisher."""
        for first, second in self._twins:
            source, target = self._place(first), self._place(second)
            if source.identity() != target.identity():
                staging = source.staging(self._connection)
                wait_for(source.store(staging))
                wait_for(target.load(staging))

    def _place(self, name: str) -> Place:
        target = self._targets[name]
        if isinstance(target, Place):
            return target
        address, dtype, shape, owner = target
        return Host(cast(int, address), dtype, shape, None, owner)

    def _plan_tensor(self) -> None:
        wanted = self._wanted
        by_key = (isinstance(each, Mapping) for each in (wanted.out, wanted.index, wanted.dim))
        if wanted.keys is not None or any(by_key):
            raise InvalidArgumentError("this is one tensor, not a group with keys")
        if wanted.dim is None and len(self._shards) > 1:
            raise InvalidArgumentError("give the `dim` along which the shards join")
        self._plan(_ALONE, wanted.index, cast("int | None", wanted.dim))

    def _plan_group(self) -> list[str]:
        wanted, dim = self._wanted, self._wanted.dim
        if not all(
            each is None or isinstance(each, Mapping) for each in (wanted.out, wanted.index)
        ):
            raise InvalidArgumentError("this is a group: `out` and `index` must map its keys")
        known: dict[str, Entry] = {}
        for shard in self._shards:
            known.update(shard.entries)
        names = list(known if wanted.keys is None and wanted.out is None else wanted.tensors)
        index = wanted.index or {}
        dims = dim if isinstance(dim, Mapping) else {} if dim is None else dict.fromkeys(names, dim)
        if missing := [name for name in (*names, *index, *dims) if name not in known]:
            raise NotFoundError(f"the group has no key {missing[0]!r}")
        is_whole = not (index or dims) and len(self._shards) == 1
        for name in self._plan_whole(names) if is_whole else names:
            self._plan(name, index.get(name), dims.get(name))
        return names

    def _plan_whole(self, names: list[str]) -> Iterator[str]:
        """The common case, kept short for a state dict's thousands of keys. Yields the others."""
        entries, parts = self._shards[0].entries, self._shards[0].direct
        targets, first_of = self._targets, self._first_of
        for name in names:
            entry, view = entries[name], targets.get(name)
            if not isinstance(view, tuple) or view[1] != entry[0] or view[2] != entry[1]:
                yield name
            elif (first := first_of.setdefault(entry, name)) is not name:
                self._twins.append((first, name))
            elif entry[2]:
                parts.append((name, None, view))

    def _plan(self, name: str, index: Any, dim: int | None) -> None:
        holders = [shard for shard in self._shards if name in shard.entries]
        entries = [shard.entries[name] for shard in (holders[:1] if dim is None else holders)]
        dtype, shape = entries[0][:2]
        if not _dtypes.BITS[dtype]:
            raise InvalidArgumentError(f"{_label(name)} is serialised: use a plain receive")
        if dim is not None:
            if not -len(shape) <= dim < len(shape):
                raise InvalidArgumentError(f"{_label(name)} has no dimension {dim}")
            dim %= len(shape)
            shape = _joined_shape(entries, dim, _label(name))
        box = _box_of(index, shape, _label(name))
        first = self._first_of.setdefault((tuple(zip(holders, entries)), dim, box), name)
        if first != name and name not in self._targets:
            self._tensors[name] = self._tensors[first]
            return
        place = self._destination(name, dtype, shape_of(box))
        if first != name:
            self._twins.append((first, name))
        elif 0 not in place.shape:
            self._assign(name, holders, dim, box, place)

    def _destination(self, name: str, dtype: int, shape: Shape) -> Place:
        if name not in self._targets:
            size = _dtypes.size_of(dtype, shape)
            block = self._connection.alloc(size)
            entry = dtype, shape, size, 0
            self._tensors[name] = _dtypes.wrap(self._wanted.framework, entry, block, 0)
            self._targets[name] = _native.address(block), dtype, shape, block
        place = self._place(name)
        if (place.dtype, place.shape) != (dtype, shape):
            raise InvalidArgumentError(
                f"{_label(name)} comes as {_dtypes.text_of(dtype, shape)}, "
                f"but `out` is {_dtypes.text_of(place.dtype, place.shape)}"
            )
        return place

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
