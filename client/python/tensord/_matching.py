"""Matches the tree of a reader's destinations with the tree that was published."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from . import _tree
from ._destinations import PLAIN, Destination, Loadable
from ._tree import Leaf, Path
from .errors import InvalidArgumentError, NotFoundError

_KEYS_SHOWN = 8


class Match:
    """`wanted` has each tensor to read, by name, with its destination if it has one."""

    def __init__(self, root: Any, published: Any, names: Collection[str], strict: bool) -> None:
        self._names, self._strict = names, strict
        self.wanted: dict[str, Destination | None] = {}
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._modules: list[tuple[Loadable, Any]] = []
        self._tree = self._match(root, published, ())
        self._root = root

    def value(self, tensors: Mapping[str, Any]) -> Any:
        """What the caller gets. `tensors` has all that is wanted."""
        for loadable, tree in self._modules:
            loadable.load(_tree.fill(tree, tensors))
        return _with_modules(self._root, _tree.fill(self._tree, tensors), bool(self._modules))

    def _match(self, out: Any, published: Any, path: Path) -> Any:
        """The part of `published` that `out` chooses."""
        is_tensor = type(published) is Leaf
        if type(out) is Destination and is_tensor:
            self._want(published, out)
            return published
        if out is None or (out is PLAIN and not is_tensor):
            for leaf in _tree.leaves(published):
                self._want(leaf, None)
            return published
        if type(out) is dict and type(published) is dict:
            return self._match_dict(out, published, path)
        if type(out) is Loadable and type(published) is dict:
            return self._match_module(out, published, path)
        if type(out) is list and type(published) in (list, tuple) and len(out) == len(published):
            pairs = enumerate(zip(out, published))
            return type(published)([self._match(*pair, (*path, i)) for i, pair in pairs])
        raise _misfit(out, published, path)

    def _want(self, name: str, destination: Destination | None) -> None:
        if name in self.wanted:
            raise InvalidArgumentError(f"{name!r} is asked for twice")
        self.wanted[name] = destination

    def _match_dict(self, out: dict[Any, Any], published: dict[Any, Any], path: Path) -> Any:
        chosen = {}
        for key, member in out.items():
            if type(member) is Destination and isinstance(leaf := published.get(key), Leaf):
                self._want(leaf, member)
                chosen[key] = leaf
            elif key in published:
                chosen[key] = self._match(member, published[key], (*path, key))
            elif not path and key in self._names:  # a nested tensor, by its name in the group
                chosen[key] = self._match(member, Leaf(key), (key,))
            elif self._strict:
                raise NotFoundError(f"the group has no key {_tree.name_of((*path, key))!r}")
            else:
                self.missing.append(_tree.name_of((*path, key)))
        self.unexpected += [_tree.name_of((*path, key)) for key in published if key not in out]
        return chosen

    def _match_module(self, out: Loadable, published: dict[Any, Any], path: Path) -> Any:
        present = {key: member for key, member in out.members.items() if key in published}
        absent = [key for key in out.members if key not in published]
        missing = [_tree.name_of((*path, key)) for key in _untied(absent, out.members, present)]
        unexpected = [_tree.name_of((*path, key)) for key in published if key not in out.state]
        if self._strict and (missing or unexpected):
            faults = [
                _listed("missing from it", missing),
                _listed("not in the module", unexpected),
            ]
            raise InvalidArgumentError(
                f"the group does not fit the {type(out.module).__name__}: "
                f"{'; '.join(filter(None, faults))}; strict=False allows that"
            )
        self.missing += missing
        self.unexpected += unexpected
        chosen = {key: self._match(m, published[key], (*path, key)) for key, m in present.items()}
        self._modules.append((out, chosen))
        return chosen


def _untied(absent: list[Any], members: dict[Any, Any], present: dict[Any, Any]) -> list[Any]:
    """A weight is not missing if one that is tied to it is there."""
    if not absent:
        return []
    filled = {each for member in present.values() if member for each in member.identities()}
    return [k for k in absent if not members[k] or filled.isdisjoint(members[k].identities())]


def _with_modules(out: Any, value: Any, has_modules: bool) -> Any:
    """Puts each module of `out` in the place of its state."""
    if not has_modules or type(out) not in (dict, list, Loadable):
        return value
    if type(out) is Loadable:
        return out.module
    if type(out) is dict:
        return {key: _with_modules(out[key], item, True) for key, item in value.items()}
    return type(value)([_with_modules(*pair, True) for pair in zip(out, value)])


def _listed(what: str, keys: list[str]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return f"{what}: {', '.join(map(repr, keys[:_KEYS_SHOWN]))}{more}" if keys else ""


def _kind_of(node: Any) -> str:
    if isinstance(node, Leaf | Destination):
        return "a tensor"
    if isinstance(node, list | tuple):
        return f"a sequence of {len(node)}"
    return {dict: "a dict", Loadable: "a module"}.get(type(node), "a plain value")


def _misfit(out: Any, published: Any, path: Path) -> InvalidArgumentError:
    if not path and type(published) is Leaf:
        return InvalidArgumentError("this is one tensor, not a group with keys")
    if not path and type(published) is dict:
        return InvalidArgumentError("this is a group: `out` and `index` must map its keys")
    return InvalidArgumentError(
        f"{_tree.text_of('out', path)} is {_kind_of(out)}, but {_kind_of(published)} was published"
    )
