"""What a reader asks for with `out`, `keys`, `index` and `dim`, as the library's parts."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes, _index, _tree
from ._destinations import Destination, Destinations, Loadable, Target
from ._devices import Device
from ._files import File, open_output
from ._gpu import Order
from ._index import Choice, part_of
from ._matching import Match
from ._places import Place
from ._sources import printable
from ._steps import Deadline, Steps
from ._tensors import mark_written, place_of
from .errors import InvalidArgumentError, NotFoundError

if TYPE_CHECKING:
    from ._native import Connection, Entry, Fence, Op, Part, Shape, View

ALONE = ""  # the key of a tensor that is in no group


class Staged(NamedTuple):
    """A destination without a view, and what goes there: part of one key, or of tied keys."""

    place: Place
    dtype: int  # in which it arrives
    sources: list[tuple[str, Choice]]


class Plan:
    """How one publication reaches the reader. Parts without a view are new tensors."""

    def __init__(self, match: Match, opened: Op, order: Order) -> None:
        self.match, self._opened = match, opened
        self.parts: list[Part] = []
        self.staged: dict[object, Staged] = {}
        self.new: dict[str, tuple[int, Shape]] = {}
        self.on_device: dict[str, Any] = {}  # new tensors that the framework has allocated,
        self.order = order  # and the work that may still use their memory
        self.fence: Fence | None = None  # for its reads
        self.tied: dict[Entry, tuple[Any, View | None]] = {}

    @functools.cached_property
    def is_tree_or_shards(self) -> bool:
        opened = self._opened
        return opened.origin()[2] > 0 or (opened.is_group() and any(opened.trees()))


class Wanted:
    def __init__(
        self,
        connection: Connection,
        framework: str,
        *,
        out: Any,
        keys: Iterable[str | int] | None = None,
        index: Any = None,
        dim: int | Mapping[str, int] | None = None,
        strict: bool = True,
        cast: bool = False,
        device: Device | None = None,
    ) -> None:
        if device and isinstance(out, File):
            raise InvalidArgumentError("a file is on no `device`")
        if isinstance(keys, str):
            raise InvalidArgumentError("`keys` is a list of keys, not one string")
        self.file = (out, open_output(out)) if isinstance(out, File) else None
        self._destinations = Destinations(connection, None if self.file else out, keys)
        self._root = self._destinations.root
        if keys is not None and type(self._root) not in (dict, Loadable):
            raise InvalidArgumentError("with `keys`, `out` must map its keys, or be a module")
        self._framework = device.framework if device else framework
        self._connection, self._device, self._index, self._dim = connection, device, index, dim
        self.fence = self._destinations.fence
        self._strict, self._cast = strict, cast

    def alone(self) -> tuple[Any, Target | None]:
        """If `out` is one tensor that is wanted whole and as it is: that, and its memory."""
        root = self._root
        if type(root) is not Destination or root.whole_shape is not None:
            return None, None
        if self._index is not None or self._cast:
            return None, None
        return root.tensor, root.targets[0]

    def has_shards(self) -> bool:
        return any(each.whole_shape is not None for each in self._destinations.found.values())

    def has_dim(self) -> bool:
        return self._dim not in (None, {})

    def check_in_place(self) -> None:
        """Call it before each copy into a staged destination, and at the end."""
        if resizable := self._destinations.resizable:
            resizable.check()

    def mark_written(self) -> None:
        for each in self._destinations.found.values():
            mark_written(each.tensor)

    def names(self) -> list[str] | None:
        """What is asked for, as far as that is known before the group is. None is all of it."""
        root = self._root.members if type(self._root) is Loadable else self._root
        if root is None:
            return None
        paths = list(self._destinations.found)
        if type(root) is dict:
            paths += [(key,) for key, member in root.items() if member is None]
        return [printable(_tree.name_of(path)) for path in paths]

    def joins(self, probed: Op | None = None) -> list[tuple[str | None, int]] | None:
        """Only for the tensors that are asked for: the others need not fit together.

        None means that only the group can tell which those are: `probed` is it, opened unjoined.
        """
        dim, root = self._dim, self._root
        names: Collection[str] | None
        if dim is None:
            return []
        if root is None or type(root) is Destination:
            names = None
        elif probed:
            names = self._match(probed, probed.parts())[1].wanted if probed.entry() else ()
        elif self._strict and type(root) is dict and {*map(type, root.values())} <= {Destination}:
            names = dict.fromkeys(self.names() or ())
        else:
            return None
        if not isinstance(dim, Mapping):
            return [(None, dim)] if names is None else [(name, dim) for name in names]
        asked = dim if names is None else names
        return [(name, each) for name, each in dim.items() if name in asked and each is not None]

    def _match(self, opened: Op, entries: dict[str, Entry]) -> tuple[Any, Match]:
        tree = _tree.of_group(opened.trees(), entries) if opened.is_group() else _tree.Leaf(ALONE)
        return tree, Match(self._root, tree, entries, self._strict)

    def plan(self, opened: Op, entries: dict[str, Entry], source_count: int = 1) -> Plan:
        """Checks the request against the sources."""
        tree, match = self._match(opened, entries)
        plan = Plan(match, opened, Order(self._connection))
        if type(tree) is _tree.Leaf:
            indexes = self._index_of_tensor(tree, source_count)
        else:
            indexes = self._indexes_of_group(entries)
        for name, destination in plan.match.wanted.items():
            entry, view = entries[name], destination.view if destination else None
            if view and view[1] == entry[0] and view[2] == entry[1] and name not in indexes:
                plan.parts.append((name, None, view))
            else:
                self._add(plan, name, entry, indexes.get(name), destination)
        if self._cast and plan.staged:
            self._destinations.check_apart()
        plan.fence = plan.order.fence() or self.fence
        return plan

    def await_gpu(self, plan: Plan, deadline: Deadline) -> Steps[None]:
        """Waits for the GPU work before this call, where the plan's reads would not."""
        if self.fence and (plan.staged or plan.fence is not self.fence):
            passing = self._destinations.order.passing(deadline.left())
            yield passing
            passing.check()

    def value(self, plan: Plan, read: Op) -> Any:
        """What the caller gets, once `read` has brought the parts."""
        tensors = {name: each.tensor for name, each in plan.match.wanted.items() if each}
        tensors |= plan.on_device
        if plan.new:
            arrived, block = read.parts(), read.block()
            for name, (dtype, shape) in plan.new.items():
                entry = dtype, shape, *arrived[name][2:]
                if self._device:
                    tensors[name] = self._device.wrap(entry, block, 0)
                else:
                    tensors[name] = _dtypes.wrap(self._framework, entry, block, 0)
        return plan.match.value(tensors)

    def _index_of_tensor(self, name: str, source_count: int) -> Mapping[str, Any]:
        if isinstance(self._index, Mapping) or isinstance(self._dim, Mapping):
            raise InvalidArgumentError("this is one tensor, not a group with keys")
        if self._dim is None and source_count > 1:
            raise InvalidArgumentError("give the `dim` along which the shards join")
        return {name: self._index}

    def _indexes_of_group(self, entries: dict[str, Entry]) -> Mapping[str, Any]:
        indexes = {} if self._index is None else self._index
        if not isinstance(indexes, Mapping):
            raise InvalidArgumentError("this is a group: `out` and `index` must map its keys")
        for name in *indexes, *(self._dim if isinstance(self._dim, Mapping) else ()):
            if name not in entries and self._strict:
                raise NotFoundError(f"the group has no key {name!r}")
        return indexes

    def _add(
        self, plan: Plan, name: str, entry: Entry, index: Any, destination: Destination | None
    ) -> None:
        dtype, shape, _, _ = entry
        if dtype == _dtypes.FLOAT4 and self._wants_pairs(plan, destination):
            dtype, shape = _dtypes.in_pairs(shape)
        if destination and destination.whole_shape is not None:
            if index is not None:
                raise InvalidArgumentError(
                    f"{_label(name)} has both an `index` and a sharded `out`"
                )
            self._check(name, dtype, shape, destination.targets[0].dtype, destination.whole_shape)
            for target in destination.targets:
                _route(plan, name, dtype, _index.of_box(target.box or ()), target)
            return
        choice, result = None, shape
        if index is not None:
            choice, result = _index.choice_of(index, shape, _label(name))
        if not destination:
            self._add_new(plan, name, (dtype, result, *entry[2:]), choice)
            return
        target = destination.targets[0]
        if target.dtype != dtype or target.shape != result:
            self._check(name, dtype, result, target.dtype, target.shape)
        _route(plan, name, dtype, choice, target)

    def _add_new(self, plan: Plan, name: str, entry: Entry, choice: Choice | None) -> None:
        dtype, shape, size, _ = entry
        tied = plan.tied if choice is None and size else {}
        if (
            entry not in tied
            and self._device
            and (tensor := self._device.empty(dtype, shape)) is not None
        ):
            place = place_of(tensor, writable=True)
            plan.order.add(place)
            tied[entry] = tensor, place.destination()
        if entry in tied:
            plan.on_device[name], view = tied[entry]
        else:
            plan.new[name], view = (dtype, shape), None
        plan.parts.append(part_of(name, dtype, choice, view))

    def _wants_pairs(self, plan: Plan, destination: Destination | None) -> bool:
        if destination:
            return destination.targets[0].dtype == _dtypes.FLOAT4_PAIRS
        # Release 0.1.0 gives a RawTensor for whatever it can read, and so do we.
        return plan.is_tree_or_shards and _dtypes.has_pairs(self._framework)

    def _check(self, name: str, dtype: int, shape: Shape, out_dtype: int, out_shape: Shape) -> None:
        can_cast = shape == out_shape and {dtype, out_dtype} <= _dtypes.FLOATING
        if (dtype, shape) != (out_dtype, out_shape) and not (can_cast and self._cast):
            raise InvalidArgumentError(
                f"{_label(name)} comes as {_dtypes.text_of(dtype, shape)}, but `out` is "
                f"{_dtypes.text_of(out_dtype, out_shape)}{': pass cast=True' if can_cast else ''}"
            )


def _route(plan: Plan, name: str, dtype: int, choice: Choice | None, target: Target) -> None:
    if target.view and target.dtype == dtype:
        plan.parts.append(part_of(name, dtype, choice, target.view))
        return
    place = target.as_place()
    identity = place.identity() if 0 not in place.shape else object()
    staged = plan.staged.setdefault(identity, Staged(place, dtype, []))
    if staged.dtype != dtype:
        raise InvalidArgumentError(
            f"{staged.sources[0][0]!r} and {name!r} are tied in `out`, but come in different types"
        )
    staged.sources.append((name, _index.whole(place.shape) if choice is None else choice))


def _label(name: str) -> str:
    return repr(name) if name else "the tensor"
