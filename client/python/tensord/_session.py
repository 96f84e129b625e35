"""The part of a client that is its connection and its shared memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from . import _dtypes, _native
from ._content import Content
from ._devices import Device, device_of
from ._dtypes import Framework
from ._futures import Watchers
from ._native import Op
from ._refs import MemoryInfo
from ._sites import NO_SITE, Sites
from .errors import InvalidArgumentError

Same = TypeVar("Same")


class Session:
    def __init__(
        self,
        connection: _native.Connection,
        watchers: Watchers,
        framework: Framework | None,
        call_sites: bool,
    ) -> None:
        self._connection = connection
        self._framework = framework
        self._sites = Sites(connection)
        self._here = self._sites.here if call_sites else lambda: NO_SITE
        self._watchers = watchers

    def __enter__(self: Same) -> Same:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what is in progress. Published tensors stay, and received ones stay valid."""
        self._connection.close()
        for watcher in list(self._watchers.values()):  # the progress thread has ended
            watcher()
        self._watchers.lent.clear()

    @property
    def host(self) -> str:
        return self._connection.daemon()[0]

    @property
    def address(self) -> str:
        """What readers on other hosts give as the peer."""
        return self._connection.daemon()[1]

    @property
    def socket(self) -> str:
        return self._connection.daemon()[3]

    def flush(self) -> None:
        """Sends the requests that `more` has held back."""
        self._connection.flush()

    def _choose(self, framework: Framework | None) -> str:
        return _dtypes.choose(framework or self._framework)

    def _device(self, device: Any, framework: Framework | None) -> Device | None:
        return None if device is None else device_of(device, self._choose(framework))

    def _with_gpu(
        self, start: Callable[..., Op], content: Content, lend: bool
    ) -> Callable[..., Op]:
        """The way to start a publish or a push whose content has a fence."""

        def call(**arguments: Any) -> Op:
            fenced = functools.partial(start, fence=content.fence, **arguments)
            return self._watchers.lend(content, fenced) if lend else fenced()

        return call

    def empty(
        self,
        shape: int | Iterable[int],
        dtype: Any = "float32",
        *,
        framework: Framework | None = None,
    ) -> Any:
        """A tensor in shared memory, which can be lent, and received into without a copy.

        A dtype of PyTorch or NumPy gives that framework's tensor; a name gives the default one's.
        JAX's arrays are immutable, so there it is NumPy's.
        """
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        number = _dtypes.number_of(dtype)
        if min(sizes, default=0) < 0 or not _dtypes.BITS[number]:
            raise InvalidArgumentError(f"cannot allocate a {_dtypes.text_of(number, sizes)}")
        if framework is None and not isinstance(dtype, str):
            framework = "torch" if _dtypes.is_torch_dtype(dtype) else "numpy"
        chosen, size = self._choose(framework), _dtypes.size_of(number, sizes)
        block = self._connection.alloc(size)
        entry = number, sizes, size, 0
        return _dtypes.wrap("numpy" if chosen == "jax" else chosen, entry, block, 0)

    def share(self, module: Any) -> None:
        """Moves an nn.Module's parameters and buffers into shared memory, with ties and views.

        Of a DTensor, it moves this rank's shard. A module on a GPU can be lent as it is.
        """
        from ._sharing import share

        share(module, self.empty)

    def memory(self) -> MemoryInfo:
        return MemoryInfo(*self._connection.memory())

    def trim(self) -> None:
        """Gives unused shared memory back to the system."""
        self._connection.trim()
