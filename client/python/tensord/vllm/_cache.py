"""A rank's KV cache, as shards of the whole engine's.

Layers with equal pages form one tensor, of shape (buffers, blocks, *page). A rank has a box of it:
its stage's buffers, and its own heads. The library then finds which bytes each reader needs.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vllm.platforms import current_platform

import tensord

from ._pages import Pages
from ._ranks import Ranks

# Other types keep scales beside the heads.
_PLAIN_CACHE_TYPES = {"auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"}


class _Box(NamedTuple):
    buffers: list[Any]
    split: int
    buffer_count: int  # of all stages
    first_buffer: int
    page: tuple[int, ...]  # with all heads
    offset: tuple[int, ...]  # in that


class Cache:
    """`layout` is equal for two engines only if they can read each other's blocks."""

    def __init__(
        self, config: Any, caches: Mapping[str, Any], block_count: int | None, ranks: Ranks
    ) -> None:
        self._tp_size = config.parallel_config.tensor_parallel_size
        model, modules = config.model_config, config.compilation_config.static_forward_context
        self._heads = model.get_num_kv_heads(config.parallel_config)
        self._all_heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        self._first_head = ranks.rank % self._tp_size * self._all_heads // self._tp_size
        # ROCm's kernels arrange a block in their own way, whatever its shape says.
        is_plain = config.cache_config.cache_dtype in _PLAIN_CACHE_TYPES
        heads = self._heads if is_plain and not current_platform.is_rocm() else None

        kinds: dict[str, dict[str, Pages]] = {}
        for layer in _own_layers(caches):
            own_heads = getattr(modules[layer], "num_kv_heads", self._heads)
            pages = Pages.of(
                layer, caches[layer], heads if own_heads == self._heads else None, block_count
            )
            backend = modules[layer].get_attn_backend().get_name()
            kinds.setdefault(f"{backend} {self._text_of(pages)}", {})[layer] = pages

        stages = ranks.gather({kind: list(layers) for kind, layers in kinds.items()})
        everywhere: dict[str, list[str]] = {}
        for stage in stages[:: self._tp_size]:
            for kind, layers in stage.items():
                everywhere.setdefault(kind, []).extend(layers)
        self.layout = "; ".join(
            f"{kind} in {len(layers)} layers ({_digest(layers)})"
            for kind, layers in sorted(everywhere.items())
        )
        self._boxes: dict[str, _Box] = {}
        for kind, own in kinds.items():
            self._add(kind, own, everywhere[kind], ranks.rank % self._tp_size)

    def shards(self, blocks: Sequence[int], first: int, count: int) -> dict[str, tensord.Shard]:
        """Local `blocks`, as those from `first` on among a request's `count`."""
        return {
            key: tensord.Shard(
                tensord.Blocks(
                    box.buffers, [n * box.split + i for n in blocks for i in range(box.split)]
                ),
                shape=(box.buffer_count, count * box.split, *box.page),
                offset=(box.first_buffer, first * box.split, *box.offset),
            )
            for key, box in self._boxes.items()
        }

    def _text_of(self, pages: Pages) -> str:
        first, *others = pages.buffers
        sizes = [
            f"{self._all_heads} heads" if axis == pages.head_axis else str(size)
            for axis, size in enumerate(first.shape)
        ]
        text = f"{1 + len(others)} x {pages.split} x ({', '.join(sizes[1:])}) {first.dtype}"
        return text if pages.head_axis else f"{text} at tensor-parallel size {self._tp_size}"

    def _add(self, kind: str, own: dict[str, Pages], layers: list[str], tp_rank: int) -> None:
        first_layer, pages = next(iter(own.items()))
        page = list(pages.buffers[0].shape[1:])
        offset = [0] * len(page)
        if pages.head_axis:
            page[pages.head_axis - 1] = self._all_heads
            offset[pages.head_axis - 1] = self._first_head
        self._boxes[kind if pages.head_axis else f"{kind}, rank {tp_rank}"] = _Box(
            [buffer for each in own.values() for buffer in each.buffers],
            pages.split,
            len(pages.buffers) * len(layers),
            len(pages.buffers) * layers.index(first_layer),
            tuple(page),
            tuple(offset),
        )


def _own_layers(caches: Mapping[str, Any]) -> list[str]:
    """In the model's order, without those that use an earlier layer's cache."""
    first_users: dict[int, str] = {}
    for layer in sorted(caches, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
        first_users.setdefault(id(caches[layer]), layer)
    return list(first_users.values())


def _digest(layers: list[str]) -> str:
    return hashlib.sha256(" ".join(layers).encode()).hexdigest()[:8]
