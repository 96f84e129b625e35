"""Trees: how a group's tensors nest, and the plain values between them.

A tree travels as JSON in its group's manifest. None, booleans, integers, floats, strings and lists
are themselves, and all else is an object with one member:

    {"dict": [key, value, ...]}    {"tuple": [...]}    {"complex": [real, imag]}    {"tensor": name}

So decoding can make nothing but those types. A decoded tree has a `Leaf` in place of each tensor.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ._sources import printable
from .errors import DataLossError, Error, InvalidArgumentError

DEPTH_MAX = 64
VALUES_MAX = 1 << 22
BYTES_MAX = 64 << 20
INTEGER_BITS_MAX = 4096

Path: TypeAlias = tuple[str | int, ...]

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str})
_AS_JSON = PLAIN_TYPES - {int, complex}

_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Leaf(str):
    """The name of one of the group's tensors."""

    __slots__ = ()


def name_of(path: Path) -> str:
    return ".".join([key if isinstance(key, str) else str(key) for key in path])


def text_of(root: str, path: Path) -> str:
    """As Python would reach it: `value['layers'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def at_path(error: Exception, root: str, path: Path) -> Exception:
    """The same error, saying where in the tree it arose."""
    if not path:
        return error
    if isinstance(error, Error):
        return type(error)(f"{text_of(root, path)}: {error.message}")
    kind: type[Exception] = TypeError if isinstance(error, TypeError) else InvalidArgumentError
    return kind(f"{text_of(root, path)}: {error}")


def check_depth(root: str, path: Path) -> None:
    """For the container at `path`."""
    if len(path) >= DEPTH_MAX:
        raise InvalidArgumentError(
            f"{text_of(root, path[:8])}...: a tree is at most {DEPTH_MAX} containers deep, "
            "and cannot contain itself"
        )


def _are_as_json(items: Any) -> bool:
    """Spares a long list of tokens or texts a call for each."""
    kinds = set(map(type, items))
    return kinds <= _AS_JSON or (
        kinds == {int} and max(map(int.bit_length, items)) <= INTEGER_BITS_MAX
    )


class _Encoder:
    def __init__(self, is_tensor: Callable[[Any], bool]) -> None:
        self._is_tensor = is_tensor
        self._values_left = VALUES_MAX
        self.tensors: dict[str, tuple[Path, Any]] = {}

    def encode(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in _AS_JSON:
            return value
        if kind is int:
            return self._integer(value, path)
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is dict or isinstance(value, Mapping):
            return {"dict": self._pairs(value, path)}
        if kind not in (list, tuple) and self._is_tensor(value):
            return {"tensor": self._add_tensor(value, path)}
        if isinstance(value, list):
            return self._items(value, path)
        if isinstance(value, tuple):
            return {"tuple": self._items(value, path)}
        raise TypeError(
            f"{text_of('value', path)}: a {kind.__name__} is no tensor, dict, list, tuple, number, "
            "string or None"
        )

    def _integer(self, number: int, path: Path) -> int:
        if number.bit_length() > INTEGER_BITS_MAX:
            raise InvalidArgumentError(
                f"{text_of('value', path)}: an integer has at most {INTEGER_BITS_MAX} bits"
            )
        return number

    def _enter(self, container: Any, path: Path) -> None:
        check_depth("value", path)
        self._values_left -= len(container)
        if self._values_left < 0:
            raise InvalidArgumentError(
                f"{text_of('value', path)}: a tree has at most {VALUES_MAX} values: "
                "send long lists as arrays"
            )

    def _pairs(self, mapping: Mapping[Any, Any], path: Path) -> list[Any]:
        self._enter(mapping, path)
        pairs = []
        for key, value in mapping.items():
            if type(key) is int:
                self._integer(key, path)
            elif not isinstance(key, str):
                raise TypeError(
                    f"{text_of('value', path)}: keys are strings or integers, and not {key!r}"
                )
            pairs += [key, self.encode(value, (*path, key))]
        return pairs

    def _items(self, items: Any, path: Path) -> list[Any]:
        self._enter(items, path)
        if _are_as_json(items):
            return list(items)
        return [self.encode(item, (*path, position)) for position, item in enumerate(items)]

    def _add_tensor(self, tensor: Any, path: Path) -> str:
        name = printable(name_of(path))
        if name in self.tensors:  # as with the keys 0 and "0"
            name = printable(text_of("", path))
        while name in self.tensors:
            name += "'"
        self.tensors[name] = path, tensor
        return name


def flatten(
    value: Any, is_tensor: Callable[[Any], bool]
) -> tuple[dict[str, tuple[Path, Any]], bytes]:
    """Each tensor with its path, by a name such as "opt.state.0.exp_avg"; and the encoded tree."""
    encoder = _Encoder(is_tensor)
    encoded = _to_json(encoder.encode(value, ())).encode(errors="surrogatepass")
    if len(encoded) > BYTES_MAX:
        raise InvalidArgumentError(
            f"a tree's keys and plain values take at most {BYTES_MAX} bytes, and these take "
            f"{len(encoded)}: send long text as bytes"
        )
    return encoder.tensors, encoded


class _Decoder:
    def __init__(self) -> None:
        self._values_left = VALUES_MAX

    def decode(self, node: Any, depth: int) -> Any:
        if type(node) is list:
            return self._items(node, depth)
        if type(node) is int and node.bit_length() > INTEGER_BITS_MAX:
            raise ValueError("an integer is too long")
        if type(node) is not dict:
            return node
        if len(node) != 1:
            raise ValueError(f"an object has {len(node)} members")
        ((tag, content),) = node.items()
        if tag == "tensor" and type(content) is str:
            return Leaf(content)
        if type(content) is list:
            if tag == "dict":
                return self._dict(content, depth)
            if tag == "tuple":
                return tuple(self._items(content, depth))
            if tag == "complex" and list(map(type, content)) == [float, float]:
                return complex(*content)
        raise ValueError(f"{tag[:20]!r} is unknown, or has the wrong content")

    def _dict(self, pairs: list[Any], depth: int) -> dict[str | int, Any]:
        keys = pairs[::2]
        if len(pairs) % 2 or not set(map(type, keys)) <= {str, int}:
            raise ValueError("a dict has a key without a value, or one of the wrong type")
        keys = [self.decode(key, depth) for key in keys]
        decoded = dict(zip(keys, self._items(pairs[1::2], depth)))
        if len(decoded) < len(keys):
            raise ValueError("a dict has a key twice")
        return decoded

    def _items(self, items: list[Any], depth: int) -> list[Any]:
        self._values_left -= len(items)
        if depth >= DEPTH_MAX or self._values_left < 0:
            raise ValueError("it is too deep, or has too many values")
        if _are_as_json(items):
            return items
        return [self.decode(item, depth + 1) for item in items]


def decode(encoded: bytes) -> Any:
    try:
        if len(encoded) > BYTES_MAX:
            raise ValueError(f"it takes {len(encoded)} bytes")
        return _Decoder().decode(json.loads(encoded.decode(errors="surrogatepass")), 0)
    except (ValueError, RecursionError) as error:
        raise DataLossError(f"the group's tree cannot be decoded: {error}") from None


def leaves(tree: Any) -> Iterator[Leaf]:
    kind = type(tree)
    if kind is Leaf:
        yield tree
    elif kind not in PLAIN_TYPES:
        for item in tree.values() if kind is dict else tree:
            if type(item) is Leaf:
                yield item
            elif type(item) not in PLAIN_TYPES:
                yield from leaves(item)


def fill(tree: Any, tensors: Mapping[str, Any]) -> Any:
    """The tree with each leaf's tensor in its place."""
    kind = type(tree)
    if kind is Leaf:
        return tensors[tree]
    if kind is dict:
        return {k: tensors[v] if type(v) is Leaf else fill(v, tensors) for k, v in tree.items()}
    if kind in PLAIN_TYPES or set(map(type, tree)) <= PLAIN_TYPES:
        return tree
    return kind([fill(item, tensors) for item in tree])


def _merge(first: Any, second: Any, path: Path) -> Any:
    """Ranks may have different keys. Where their plain values differ, the first stands."""
    kind = type(first)
    if first is None:
        return second
    if kind is type(second) is dict:
        for key, item in second.items():
            first[key] = _merge(first.get(key), item, (*path, key))
    elif kind is type(second) and kind in (list, tuple) and len(first) == len(second):
        return kind([_merge(*pair, (*path, i)) for i, pair in enumerate(zip(first, second))])
    elif (kind, first) != (type(second), second) and next(leaves(second), None) is not None:
        raise InvalidArgumentError(f"the publishers' trees differ at {text_of('value', path)}")
    return first


def of_group(encoded_trees: Iterable[bytes], names: Iterable[str]) -> Any:
    """The one tree of all publishers. Tensors that none of theirs mentions are keys at its top."""
    trees = [decode(each) for each in encoded_trees]
    if not trees:
        return {name: Leaf(name) for name in names}
    tree = trees[0]
    for other in trees[1:]:
        tree = _merge(tree, other, ())
    unplaced = dict.fromkeys(names, True)
    for leaf in leaves(tree):
        if not unplaced.pop(leaf, False):
            raise DataLossError(f"the group's tree names {leaf!r} twice, or the group lacks it")
    return _merge(tree, {name: Leaf(name) for name in unplaced}, ()) if unplaced else tree
