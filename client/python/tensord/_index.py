"""Which elements of a published tensor a reader wants."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _dtypes
from .errors import InvalidArgumentError, OutOfRangeError

if TYPE_CHECKING:
    from ._native import Box, Part, Shape, View

# The positions along each dimension.
Choice: TypeAlias = tuple[range | list[int], ...]


def whole(shape: Shape) -> Choice:
    return tuple(map(range, shape))


def of_box(box: Box) -> Choice:
    return tuple(range(*ends) for ends in box)


def part_of(name: str, dtype: int, choice: Choice | None, view: View | None) -> Part:
    if choice is None:
        return name, None, view
    if dtype == _dtypes.FLOAT4_PAIRS:
        choice = *choice[:-1], _in_elements(choice[-1])
    dims: list[Any] = [(d.start, d.stop) if isinstance(d, range) else d for d in choice]
    return name, tuple(dims), view


def _in_elements(pairs: range | list[int]) -> range | list[int]:
    if isinstance(pairs, range):
        return range(2 * pairs.start, 2 * pairs.stop)
    return [2 * pair + half for pair in pairs for half in (0, 1)]


def choice_of(index: Any, shape: Shape, label: str) -> tuple[Choice, Shape]:
    """Reads an index as PyTorch does, and gives the result's shape too.

    Unlike PyTorch, it refuses a slice that ends beyond the tensor instead of clipping it.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    if (gap := next((i for i, item in enumerate(items) if item is ...), None)) is not None:
        items[gap : gap + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if len(items) > len(shape):
        raise InvalidArgumentError(f"{label} has only {len(shape)} dimensions to slice")
    items += [slice(None)] * (len(shape) - len(items))
    choice: list[range | list[int]] = []
    result = []
    for dim, (item, size) in enumerate(zip(items, shape)):
        where = f"dimension {dim} of {label}, of {size}"
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, slice) and item.step in (None, 1):
            choice.append(_slice_of(item, size, where))
        elif isinstance(item, list | range):
            choice.append([_position_of(each, size, where) for each in item] or range(0))
        else:
            position = _position_of(item, size, where)
            choice.append(range(position, position + 1))
            continue
        result.append(len(choice[-1]))
    if sum(isinstance(each, list) for each in choice) > 1:
        raise InvalidArgumentError(f"the index of {label} has more than one list")
    return tuple(choice), tuple(result)


def _slice_of(item: slice, size: int, where: str) -> range:
    if any(abs(operator.index(end or 0)) > size for end in (item.start, item.stop)):
        raise OutOfRangeError(f"{item} is outside {where}")
    start, stop, _ = item.indices(size)
    return range(start, max(start, stop))


def _position_of(item: Any, size: int, where: str) -> int:
    item = item.tolist() if hasattr(item, "tolist") else item
    if type(item) is not int:
        raise InvalidArgumentError(
            f"an index holds slices without a step, integers and a list of integers, not {item!r}"
        )
    if not -size <= item < size:
        raise OutOfRangeError(f"{item} is outside {where}")
    return item % size
