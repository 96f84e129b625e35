"""The caller's `out`, as a tree of destinations.

In that tree a `Destination` stands for a tensor, a `Loadable` for an nn.Module, and dicts and lists
for containers that hold either. None and `PLAIN` both take whatever was published in their place.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _tree
from ._gpu import Order
from ._places import Host, Place, check_apart
from ._resizable import Resizable
from ._shards import box_of, shards_of
from ._tensors import is_module, is_tensor, place_of, plain
from .errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Box, Connection, Shape, View

PLAIN = object()  # a part of `out` that has no tensor, and so cannot receive one in its own place


class Target(NamedTuple):
    """Memory to fill: through its view, or if it has none by staging its place."""

    dtype: int
    shape: Shape
    view: View | None
    place: Place | None
    box: Box | None  # of a shard

    def as_place(self) -> Place:
        return self.place or Host.of(self.view)  # type: ignore[arg-type]


class Destination:
    """Most have just a `view`, which a state dict of thousands of tensors needs to be quick."""

    __slots__ = ("_targets", "tensor", "view", "whole_shape")

    def __init__(
        self,
        tensor: Any,
        view: View | None,
        targets: Sequence[Target] = (),
        whole_shape: Shape | None = None,  # if it is sharded
    ) -> None:
        self.tensor, self.view, self._targets, self.whole_shape = tensor, view, targets, whole_shape

    @property
    def targets(self) -> Sequence[Target]:
        view = self.view
        return [Target(view[1], view[2], view, None, None)] if view else self._targets

    def identities(self) -> list[object]:
        """Tied destinations have one of these in common."""
        places = [each.as_place().identity() for each in self.targets if 0 not in each.shape]
        return [id(self.tensor), *([tuple(places)] if places else [])]


class Loadable:
    """A module. Parameters and buffers are filled in place, and it loads all else itself."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.state = module.state_dict(keep_vars=True)
        self.members: dict[str | int, Any] = {}

    def takes_any_value(self, key: str) -> bool:
        return key.rpartition(".")[2] == "_extra_state" or not is_tensor(self.state[key])

    def load(self, received: Mapping[str, Any]) -> None:
        in_place = {id(each) for each in (*self.module.parameters(), *self.module.buffers())}
        rest: Any = collections.OrderedDict(
            (key, value) for key, value in received.items() if id(value) not in in_place
        )
        if rest:
            rest._metadata = getattr(self.state, "_metadata", None)  # its layers' versions
            self.module.load_state_dict(rest, strict=False)


class Destinations:
    """It looks at `out` now, in the caller's thread, while nothing moves."""

    def __init__(self, connection: Connection, out: Any, keys: Iterable[str | int] | None) -> None:
        self._connection = connection
        self.resizable = out if isinstance(out, Resizable) else None
        self.out = self.resizable.out if self.resizable else out
        self.found: dict[_tree.Path, Destination] = {}
        self._has_staging = False
        self.order = Order(connection)
        if is_module(self.out):
            self.root: Any = self._module(self.out, (), keys)
        elif isinstance(self.out, Mapping) or (self.out is None and keys is not None):
            self.root = self._members(self.out or {}, (), keys)
        else:
            self.root = self._look(self.out, ())
            if self.root is PLAIN:
                raise TypeError(f"a {type(self.out).__name__} is no tensor, and holds none")
        if self._has_staging:
            self.check_apart()
        self.fence = self.order.fence()

    def check_apart(self) -> None:
        """The library checks only the destinations that it sees, which staged ones are not."""
        check_apart(each.as_place() for found in self.found.values() for each in found.targets)

    def _look(self, out: Any, path: _tree.Path) -> Any:
        if out is None:
            return None
        if not self.resizable and (view := plain(out, self._connection)):
            self.found[path] = destination = Destination(out, view)
            return destination
        if is_tensor(out):
            try:
                self.found[path] = self._destination(out)
            except (Error, TypeError) as error:
                raise _tree.at_path(error, "out", path) from None
            return self.found[path]
        if is_module(out):
            return self._module(out, path, None)
        if type(out) in _tree.PLAIN_TYPES:
            return PLAIN
        _tree.check_depth("out", path)
        if isinstance(out, Mapping):
            members = self._members(out, path, None)
            return members if _hold_tensors(members.values()) else PLAIN
        if isinstance(out, list | tuple):
            items = [self._look(item, (*path, i)) for i, item in enumerate(out)]
            return items if _hold_tensors(items) else PLAIN
        raise TypeError(
            f"{_tree.text_of('out', path)}: a {type(out).__name__} is no tensor, module, dict, "
            "list or tuple"
        )

    def _members(
        self, out: Mapping[Any, Any], path: _tree.Path, keys: Iterable[str | int] | None
    ) -> dict[str | int, Any]:
        return {
            key: self._look(out.get(key), (*path, key)) for key in (out if keys is None else keys)
        }

    def _module(self, module: Any, path: _tree.Path, keys: Iterable[str | int] | None) -> Loadable:
        loadable = Loadable(module)
        tensors = {k: v for k, v in loadable.state.items() if not loadable.takes_any_value(k)}
        keys = list(loadable.state if keys is None else keys)
        if strangers := [key for key in keys if key not in loadable.state]:
            raise InvalidArgumentError(f"the module has no key {strangers[0]!r}")
        loadable.members = self._members(tensors, path, keys)
        return loadable

    def _destination(self, tensor: Any) -> Destination:
        if not (shards := shards_of(tensor)):
            return Destination(tensor, None, [self._target(tensor)])
        targets = []
        for shard in shards:
            target = self._target(shard.tensor)
            targets.append(target._replace(box=box_of(shard, target.shape)))
        return Destination(tensor, None, targets, shards[0].shape)

    def _target(self, tensor: Any) -> Target:
        view = plain(tensor, self._connection)
        must_stage = self.resizable is not None and self.resizable.watch(tensor)
        if view and not must_stage:
            return Target(view[1], view[2], view, None, None)
        place = Host.of(view) if view else place_of(tensor, writable=True)
        self.order.add(place)
        view = None if must_stage else place.destination()
        self._has_staging |= view is None
        return Target(place.dtype, place.shape, view, place, None)


def _hold_tensors(nodes: Iterable[Any]) -> bool:
    return any(node is not None and node is not PLAIN for node in nodes)
