"""Moving an nn.Module into shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from ._shards import is_dtensor
from ._torch import PLAIN_TYPES, elements_spanned, place_of, storage_of, strided, torch
from .errors import InvalidArgumentError

_ALIGNMENT = 64


def share(module: Any, empty: Callable[..., Any]) -> None:
    """`empty` is `Client.empty`, which allocates the shared tensors."""
    sharded_by_fsdp = list(_fsdp_parameters(module))
    registered = [*module.parameters(), *module.buffers()]
    # to_local() can give a view, and moving that would leave the DTensor where it is.
    registered = [each._local_tensor if is_dtensor(each) else each for each in registered]
    registered += [each._sharded_param_data for each in sharded_by_fsdp]
    if not all(tensor.is_cpu for tensor in registered):
        raise InvalidArgumentError("only a module on the CPU can move into shared memory")
    by_storage: dict[int, dict[int, Any]] = defaultdict(dict)
    for tensor in registered:
        place_of(tensor, writable=False)  # refuses what cannot move, before anything has moved
        if 0 not in tensor.shape:
            by_storage[storage_of(tensor).data_ptr()][id(tensor)] = tensor
    for tensor in _attributes(module):
        by_storage.get(storage_of(tensor).data_ptr(), {})[id(tensor)] = tensor
    for tensors in by_storage.values():
        for overlapping in _overlapping(list(tensors.values())):
            _move(overlapping, empty)


def _fsdp_parameters(module: Any) -> Iterator[Any]:
    """FSDP2 gathers from a padded buffer of its own, of which a parameter's shard is a view.

    This first makes the modules show their sharded parameters, as `state_dict` does.
    """
    for each in module.modules():
        if hasattr(each, "_get_fsdp_state"):
            each.reshard()
            state = each._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            yield from (parameter for group in groups if group for parameter in group.fsdp_params)


def _attributes(module: Any) -> Iterator[Any]:
    """Tensors that are neither parameters nor buffers, but might be views of them."""
    for each in module.modules():
        for name, value in vars(each).items():
            if isinstance(value, dict) and name not in ("_parameters", "_buffers"):
                value = list(value.values())
            for item in value if isinstance(value, list | tuple) else [value]:
                is_dense = type(item) in PLAIN_TYPES and item.layout == torch.strided
                if is_dense and item.is_cpu and not item.is_nested and 0 not in item.shape:
                    yield item


def _end_of(tensor: Any) -> int:
    return int(tensor.data_ptr() + elements_spanned(tensor) * tensor.element_size())


def _overlapping(tensors: list[Any]) -> list[list[Any]]:
    """The tensors of one storage, in sets that have to move together."""
    sets: list[list[Any]] = []
    end = 0
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        if tensor.data_ptr() >= end:
            sets.append([])
        sets[-1].append(tensor)
        end = max(end, _end_of(tensor))
    return sets


def _move(tensors: list[Any], empty: Callable[..., Any]) -> None:
    """Ties become contiguous, so that they can be lent. Different views keep their layout."""
    first = tensors[0]
    layouts = {(strided(each, None).identity(), each.is_conj(), each.is_neg()) for each in tensors}
    if len(layouts) == 1:
        moved = empty(first.shape, first.dtype).copy_(first.detach())
        for tensor in tensors:
            tensor.data = moved
        return
    storage = storage_of(first)
    base = storage.data_ptr()
    start = (first.data_ptr() - base) // _ALIGNMENT * _ALIGNMENT
    size = max(map(_end_of, tensors)) - base - start
    old = torch.empty(0, dtype=torch.uint8).set_(storage, start, (size,), (1,))
    new = storage_of(empty(size, torch.uint8).copy_(old))
    for tensor in tensors:
        offset = (tensor.data_ptr() - base - start) // tensor.element_size()
        view = torch.empty(0, dtype=tensor.dtype).set_(new, offset, tensor.shape, tensor.stride())
        view = torch._neg_view(view) if tensor.is_neg() else view
        tensor.data = view.conj() if tensor.is_conj() else view
