"""A future's destinations whose memory the caller can take away while the receive is pending.

Holding a PyTorch storage does not stop `resize_`, with which FSDP frees parameters. So the library
never gets such an address in the host's memory. The bytes are staged, and copied in if the storage
is still in place. On a GPU that would cost the direct path, so there it is only noticed afterwards.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from ._files import File
from ._places import Place
from .errors import FailedPreconditionError

if TYPE_CHECKING:
    from ._native import Connection


class Resizable:
    """Stands in for an `out` that may have such tensors."""

    def __init__(self, connection: Connection, out: Any) -> None:
        self.out = out
        self._connection = connection
        self._storages: list[tuple[Any, int, int]] = []  # each with its address and size

    def watch(self, destination: Any) -> bool:
        """Whether this part of `out` must be staged. `check` looks at it from now on."""
        tensor_type, must_stage = _torch().torch.Tensor, False
        is_place = not isinstance(destination, tensor_type) and isinstance(destination, Place)
        for tensor in destination.tensors() if is_place else [destination]:
            if not isinstance(tensor, tensor_type):
                continue
            try:
                storage = _torch().storage_of(tensor)
                address, size = storage.data_ptr(), storage.nbytes()
            except RuntimeError:
                continue  # it is sparse or the like, and will be refused
            if size and not self._connection.is_shared(address, size):
                self._storages.append((storage, address, size))
                must_stage |= tensor.is_cpu
        return must_stage

    def check(self) -> None:
        for storage, address, size in self._storages:
            if storage.data_ptr() != address or storage.nbytes() < size:
                raise FailedPreconditionError(
                    "the storage of `out` was freed or resized during the receive"
                )


def guarded(connection: Connection, out: Any) -> Any:
    """`out` itself where a glance shows that it cannot be resized, as in NumPy or shared memory."""
    if out is None or "torch" not in sys.modules or isinstance(out, np.ndarray | File):
        return out
    if (
        type(out) in _torch().PLAIN_TYPES
        and out.is_cpu
        and not Resizable(connection, out).watch(out)
    ):
        return out
    return Resizable(connection, out)


@functools.cache
def _torch() -> Any:
    """An import statement would take longer than the rest of `guarded`."""
    return importlib.import_module("._torch", __package__)
