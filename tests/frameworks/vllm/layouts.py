"""Every layout that vLLM's KV cache has had.

Axes: L layers, K keys or values, B blocks, N tokens, H heads, D width; C is K and D in one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

BLOCK = 16


class Layer(NamedTuple):
    cache: torch.Tensor  # as the connector gets it
    keys_and_values: Callable  # views of that, as (block, token, head, width)


def allocate(shown, stored, layers, blocks, heads, width, *, split=1, padding=0):
    """One buffer for all layers if `stored` has an L, and otherwise one for each."""
    sizes = {"L": layers, "K": 2, "B": blocks * split, "N": BLOCK // split, "H": heads}
    sizes |= {"D": width, "C": 2 * width}

    def buffer():
        tensor = torch.zeros([sizes[axis] + (padding if axis == "N" else 0) for axis in stored])
        tensor = tensor.narrow(stored.index("N"), 0, sizes["N"])
        return tensor.permute([stored.index(axis) for axis in "L" * ("L" in stored) + shown])

    caches = list(buffer()) if "L" in stored else [buffer() for _ in range(layers)]
    return [Layer(each, functools.partial(halves_of, each, shown, blocks)) for each in caches]


def halves_of(cache, shown, blocks):
    if "C" in shown:
        cache, shown = cache.unflatten(-1, (2, -1)), shown.replace("C", "KD")
    if "H" not in shown:
        cache, shown = cache[None], "H" + shown
    ordered = cache.permute([shown.index(axis) for axis in "KBNHD"])
    return ordered.view(2, blocks, BLOCK, *ordered.shape[3:]).unbind()


def paged(layers, blocks, heads, width):
    def halves(cache):
        return halves_of(cache.unflatten(2, (heads, width, BLOCK)), "KBHDN", blocks)

    caches = [torch.zeros(2, blocks, heads * width * BLOCK) for _ in range(layers)]
    return [Layer(each, functools.partial(halves, each)) for each in caches]


def layout(shown, stored=None, **options):
    return functools.partial(allocate, shown, stored or shown, **options)


LAYOUTS = {
    "paged": paged,
    "kv-first": layout("KBNHD"),
    "kv-first-HND": layout("KBNHD", "KBHND"),
    "cpu": layout("KBHND"),
    "kv-interleaved": layout("KBNHD", "BKNHD"),
    "blocks-first": layout("BKNHD"),
    "blocks-first-HND": layout("BKNHD", "BKHND"),
    "cross-layer": layout("KBNHD", "BLKNHD"),
    "cross-layer-HND": layout("KBNHD", "BHLKND"),
    "kernel-blocks": layout("KBNHD", split=2),
    "packed": layout("BHNC", "BNHC"),
    "packed-HND": layout("BHNC"),
    "padded": layout("BHNC", "LBNHC", padding=3),
    "LBNHC-kernel-blocks": layout("BHNC", "LBNHC", split=4),
    **{order: layout("BHNC", order) for order in "LBHNC LBNHC LHBNC BLHNC BLNHC BHLNC".split()},
}
MLA_LAYOUTS = {"mla": layout("BNC"), "mla-packed": layout("BHNC", "BLHNC")}
