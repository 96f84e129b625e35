"""One layer's KV cache, whatever its layout, as buffers whose first axis numbers the blocks.

    (2, blocks, tokens, heads, width)     FlashAttention; on a CPU, heads before tokens
    (blocks, 2, tokens, heads, width)     FlashInfer, and later all backends
    (blocks, heads, tokens, 2 * width)    K and V packed; now a view of one buffer for all layers
    (2, blocks, heads * tokens * width)   PagedAttention
    (blocks, tokens, width)               MLA

The shape says which axis has the heads, and the strides say in which order the bytes lie.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

import tensord


class Pages(NamedTuple):
    buffers: list[Any]  # their other axes are in the order of memory
    head_axis: int | None  # None: the heads cannot be told apart
    split: int  # the kernel's blocks in one of the scheduler's

    @classmethod
    def of(cls, layer: str, cache: Any, heads: int | None, block_count: int | None) -> Pages:
        """`heads` is this rank's number, or None if their bytes are known to be mixed."""
        if not isinstance(cache, torch.Tensor) or cache.dim() not in (3, 4, 5):
            what = tuple(cache.shape) if isinstance(cache, torch.Tensor) else type(cache).__name__
            raise tensord.UnimplementedError(f"the cache of {layer} has no known layout: {what}")
        buffers = list(cache.unbind()) if cache.shape[0] == 2 and cache.dim() != 4 else [cache]
        if cache.dim() == 3:
            is_mla = len(buffers) == 1
            buffers = [
                each.unsqueeze(1) if is_mla else each.unflatten(1, (heads or 1, -1))
                for each in buffers
            ]
        first = buffers[0]
        candidates = [-2, -3] if cache.dim() == 5 else [1]
        axis = next((each % first.dim() for each in candidates if first.shape[each] == heads), None)
        # An axis of one element has the stride of the axis around it.
        inner = sorted(range(1, first.dim()), key=lambda i: (-first.stride(i), first.shape[i] == 1))
        return cls(
            [each.permute(0, *inner) for each in buffers],
            axis and 1 + inner.index(axis),
            first.shape[0] // block_count if block_count else 1,
        )


def move_to_shared_memory(td: tensord.Client, caches: Iterable[Any]) -> None:
    """Only that can be lent from a CPU. Views of one buffer stay views of one buffer."""
    views = defaultdict(list)
    for cache in caches:
        if isinstance(cache, torch.Tensor) and cache.is_cpu:
            views[cache.untyped_storage().data_ptr()].append(cache)
    for sharing in views.values():
        old = sharing[0].untyped_storage()
        new = td.empty(old.nbytes(), torch.uint8).untyped_storage().copy_(old)
        for cache in sharing:
            cache.set_(new, cache.storage_offset(), cache.shape, cache.stride())
