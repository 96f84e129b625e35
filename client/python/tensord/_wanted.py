"""What a reader asks for with `out`, `keys`, `index` and `dim`, as the library's parts."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes
from ._files import File, open_output
from ._places import Host, Place, check_apart, shape_of
from ._resizable import Resizable
from ._tensors import mark_written, place_of, plain
from .errors import InvalidArgumentError, NotFoundError, OutOfRangeError

if TYPE_CHECKING:
    from ._native import Box, Connection, Entry, Op, Part, Shape, View

ALONE = ""  # the key of a tensor that is in no group


class Staged(NamedTuple):
    """A destination without a view, and what goes there: one key's box, or those of tied keys."""

    place: Place
    boxes: list[tuple[str, Box]]


class Wanted:
    """The caller's request. It looks at `out` now, in the caller's thread, while nothing moves."""

    def __init__(
        self,
        connection: Connection,
        framework: str,
        *,
        out: Any,
        keys: Iterable[str] | None = None,
        index: Any = None,
        dim: int | Mapping[str, int] | None = None,
    ) -> None:
        if isinstance(keys, str):
            raise InvalidArgumentError("`keys` is a list of keys, not one string")
        self._resizable = out if isinstance(out, Resizable) else Resizable(out)
        out, must_stage = self._resizable.out, self._resizable.ids
        self.file = (out, open_output(out)) if isinstance(out, File) else None
        out = None if self.file else out
        self._framework, self._out, self._index, self._dim = framework, out, index, dim
        self._names_keys = keys is not None or isinstance(out, Mapping)
        self._tensors: dict[str, Any] = dict(out) if isinstance(out, Mapping) else {ALONE: out}
        if keys is not None:
            self._tensors = {name: self._tensors.get(name) for name in keys}
        self._views: dict[str, View] = {}
        self._staged: dict[str, Place] = {}
        for name, tensor in self._tensors.items():
            view = plain(tensor, connection)
            if id(tensor) in must_stage:
                self._staged[name] = Host.of(view) if view else place_of(tensor, writable=True)
            elif view:
                self._views[name] = view
            elif tensor is not None:
                place = place_of(tensor, writable=True)
                if view := place.destination():
                    self._views[name] = view
                else:
                    self._staged[name] = place
        if self._staged:  # the library checks only the destinations that it sees
            check_apart(
                [*self._staged.values(), *(place_of(self._tensors[n]) for n in self._views)]
            )

    def alone(self) -> tuple[Any, View | None, Place | None]:
        """If `out` is one tensor that is wanted whole: that, and its view or else its place."""
        if self._names_keys or self._index is not None:
            return None, None, None
        return self._out, self._views.get(ALONE), self._staged.get(ALONE)

    def check_in_place(self) -> None:
        """Call it before each copy into a staged destination."""
        self._resizable.check()

    def mark_written(self) -> None:
        mark_written(self._tensors)

    def joins(self) -> list[tuple[str | None, int]]:
        """Only for the keys that are asked for: the others need not fit together."""
        dim = self._dim
        if isinstance(dim, Mapping):
            asked = self._tensors if self._names_keys else dim
            return [
                (name, each) for name, each in dim.items() if name in asked and each is not None
            ]
        if dim is None:
            return []
        return [(name, dim) for name in self._tensors] if self._names_keys else [(None, dim)]

    def plan(
        self, entries: dict[str, Entry], is_group: bool, source_count: int = 1
    ) -> tuple[list[Part], list[Staged]]:
        """Checks the request against the sources. Parts without a view are new tensors."""
        indexes = self._check_group(entries) if is_group else self._check_tensor(source_count)
        parts: list[Part] = []
        staged: dict[object, Staged] = {}
        views = self._views
        for name in self._names(entries, is_group):
            dtype, shape, _, _ = entries[name]
            box = None
            if (index := indexes.get(name)) is not None:
                box = _box_of(index, shape, _label(name))
                shape = shape_of(box)
            if view := views.get(name):
                if view[1] != dtype or view[2] != shape:
                    raise _mismatch(name, (dtype, shape), view[1:3])
            elif place := self._staged.get(name):
                if (place.dtype, place.shape) != (dtype, shape):
                    raise _mismatch(name, (dtype, shape), (place.dtype, place.shape))
                boxes = staged.setdefault(place.identity(), Staged(place, [])).boxes
                boxes.append((name, box or whole(shape)))
                continue
            parts.append((name, box, view))
        return parts, list(staged.values())

    def value(self, entries: dict[str, Entry], is_group: bool, read: Op) -> Any:
        """What the caller gets, once `read` has brought the parts."""
        tensors = {name: self._tensors.get(name) for name in self._names(entries, is_group)}
        if len(tensors) > len(self._views) + len(self._staged):
            arrived, block = read.parts(), read.block()
            for name, tensor in tensors.items():
                if tensor is None:
                    tensors[name] = _dtypes.wrap(self._framework, arrived[name], block, 0)
        return tensors if is_group else tensors[ALONE]

    def _names(self, entries: dict[str, Entry], is_group: bool) -> Iterable[str]:
        return entries if is_group and not self._names_keys else self._tensors

    def _check_tensor(self, source_count: int) -> Mapping[str, Any]:
        if self._names_keys or isinstance(self._index, Mapping) or isinstance(self._dim, Mapping):
            raise InvalidArgumentError("this is one tensor, not a group with keys")
        if self._dim is None and source_count > 1:
            raise InvalidArgumentError("give the `dim` along which the shards join")
        return {ALONE: self._index}

    def _check_group(self, entries: dict[str, Entry]) -> Mapping[str, Any]:
        if not all(each is None or isinstance(each, Mapping) for each in (self._out, self._index)):
            raise InvalidArgumentError("this is a group: `out` and `index` must map its keys")
        indexes: Mapping[str, Any] = self._index or {}
        dims = self._dim if isinstance(self._dim, Mapping) else {}
        for name in *self._names(entries, True), *indexes, *dims:
            if name not in entries:
                raise NotFoundError(f"the group has no key {name!r}")
        return indexes


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def _label(name: str) -> str:
    return repr(name) if name else "the tensor"


def _mismatch(name: str, sent: tuple[int, Shape], out: tuple[int, Shape]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{_label(name)} comes as {_dtypes.text_of(*sent)}, but `out` is {_dtypes.text_of(*out)}"
    )


def _box_of(index: Any, shape: Shape, label: str) -> Box:
    """Reads slices as Python does, but refuses ends beyond the tensor instead of clipping them."""
    items = list(index) if isinstance(index, tuple) else [index]
    if (gap := next((i for i, item in enumerate(items) if item is ...), None)) is not None:
        items[gap : gap + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if len(items) > len(shape):
        raise InvalidArgumentError(f"{label} has only {len(shape)} dimensions to slice")
    box = list(whole(shape))
    for dim, item in enumerate(items):
        if not isinstance(item, slice) or item.step not in (None, 1):
            raise InvalidArgumentError(f"an index holds slices without a step, not {item!r}")
        if any(abs(operator.index(end or 0)) > shape[dim] for end in (item.start, item.stop)):
            raise OutOfRangeError(f"{item} is outside dimension {dim} of {label}, of {shape[dim]}")
        start, stop, _ = item.indices(shape[dim])
        box[dim] = start, max(start, stop)
    return tuple(box)
