"""What a caller publishes, as the library's views."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _dtypes, _tree
from ._gpu import Order, staged_copy
from ._places import Place
from ._shards import Shard, box_of, is_sharded, shards_of
from ._tensors import is_tensor, place_of, plain
from .errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Connection, Item, View


class Content:
    """Either `view` is one tensor, or `items` and `tree` are a group, or the step has no value.

    A tensor that needs staging is copied once, however many keys it has. A cast is such a copy.
    """

    def __init__(
        self, connection: Connection, value: Any, *, lend: bool, dtype: Any, is_group: bool = False
    ) -> None:
        self._connection, self._lend = connection, lend
        self._dtype = None if dtype is None else _dtypes.number_of(dtype)
        if self._dtype is not None and self._dtype not in _dtypes.FLOATING:
            raise InvalidArgumentError(f"`dtype` is a floating type, not {dtype}")
        self._staged: dict[object, tuple[View, Place]] = {}  # the place keeps its address in use
        self._order = Order(connection)
        self.view: View | None = None
        self.items: list[Item] | None = None
        self.tree: bytes | None = None
        self.has_shards = False
        if isinstance(value, Mapping) and _is_flat(value):
            self.items = items = list[Any]()
            for key, tensor in value.items():
                if dtype is None and (view := plain(tensor)):
                    items.append((key, view, None))
                else:
                    self._add(items, key, (key,), tensor)
        elif is_group or not (value is None or _is_whole_tensor(value)):
            tensors, self.tree = _tree.flatten(value, is_tensor)
            self.items = []
            for name, (path, tensor) in tensors.items():
                self._add(self.items, name, path, tensor)
        elif value is not None:
            self.view = self._view_of(value)
        self.fence = self._order.fence()

    def _add(self, items: list[Item], name: str, path: _tree.Path, tensor: Any) -> None:
        try:
            if shards := shards_of(tensor):
                self.has_shards = True
                items += [self._item_of(name, shard) for shard in shards]
            else:
                items.append((name, self._view_of(tensor), None))
        except (Error, TypeError, ValueError) as error:
            raise _tree.at_path(error, "value", path) from None

    def _item_of(self, name: str, shard: Shard) -> Item:
        view = self._view_of(shard.tensor)
        _, dtype, own_shape, _ = view
        box_of(shard, own_shape)
        whole = _dtypes.in_elements(dtype, shard.shape), _dtypes.in_elements(dtype, shard.offset)
        return name, view, whole

    def _view_of(self, tensor: Any) -> View:
        view = plain(tensor)
        if view and self._cast(view[1]) == view[1]:
            return view
        place = place_of(tensor)
        dtype = self._cast(place.dtype)
        if dtype == place.dtype and (view := place.view() if self._lend else place.source()):
            self._order.add(place)
            return view
        if self._lend:
            raise InvalidArgumentError(
                "only shared or GPU memory in a regular layout can be lent: see Client.empty"
                if dtype == place.dtype
                else f"a cast from {_dtypes.NAMES[place.dtype]} is a copy, and cannot be lent"
            )
        identity = place.identity()
        if identity not in self._staged:
            self._staged[identity] = staged_copy(self._connection, place, dtype), place
        return self._staged[identity][0]

    def _cast(self, dtype: int) -> int:
        return self._dtype if self._dtype and dtype in _dtypes.FLOATING else dtype


def _is_flat(mapping: Mapping[Any, Any]) -> bool:
    """Such a group needs no tree, so every release can read it."""
    return all(isinstance(key, str) and is_tensor(value) for key, value in mapping.items())


def _is_whole_tensor(value: Any) -> bool:
    return not isinstance(value, Mapping) and is_tensor(value) and not is_sharded(value)
