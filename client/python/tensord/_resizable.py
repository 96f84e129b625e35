"""A future's destinations whose memory the caller can take away while the receive is pending.

Holding a PyTorch storage does not stop `resize_`, with which FSDP frees parameters. So the library
never gets such an address. The bytes are staged, and copied in if the storage is still in place.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._places import Place
from .errors import FailedPreconditionError

if TYPE_CHECKING:
    from ._native import Connection


class Resizable:
    """Stands in for `out`, of which the tensors in `ids` must be staged."""

    def __init__(self, out: Any) -> None:
        self.out = out
        self.ids: set[int] = set()
        self.storages: list[tuple[Any, int, int]] = []  # each with its address and size

    def check(self) -> None:
        for storage, address, size in self.storages:
            if storage.data_ptr() != address or storage.nbytes() < size:
                raise FailedPreconditionError(
                    "the storage of `out` was freed or resized during the receive"
                )


def guarded(connection: Connection, out: Any) -> Any:
    """`out` itself if none of it can be resized, as in NumPy and in shared memory."""
    torch = sys.modules.get("torch")
    if torch is None:
        return out
    storage_of = _torch().storage_of
    resizable = Resizable(out)
    for destination in out.values() if isinstance(out, Mapping) else [out]:
        is_place = not isinstance(destination, torch.Tensor) and isinstance(destination, Place)
        for tensor in destination.tensors() if is_place else [destination]:
            if not isinstance(tensor, torch.Tensor):
                continue
            try:
                storage = storage_of(tensor)
                address, size = storage.data_ptr(), storage.nbytes()
            except RuntimeError:
                continue  # it is sparse or the like, and will be refused
            if size and not connection.is_shared(address, size):
                resizable.ids.add(id(destination))
                resizable.storages.append((storage, address, size))
    return resizable if resizable.ids else out


@functools.cache
def _torch() -> Any:
    """An import statement would take longer than the rest of `guarded`."""
    return importlib.import_module("._torch", __package__)
