"""`device=`: new tensors in a GPU's memory, which the caller's framework allocates."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native
from ._gpu import Order
from ._steps import Steps
from ._tensors import place_of
from ._warnings import warn
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Connection, Entry, Op, Range, Shape


class Device:
    """Made in the caller's thread, whose current GPU and stream count. Any thread may use it."""

    framework = "numpy"  # of what it cannot hold, such as strings

    def empty(self, dtype: int, shape: Shape) -> Any:
        """None if the tensor has to arrive in the host's memory."""
        return None

    def wrap(self, entry: Entry, buffer: Any, base: int) -> Any:
        """For one that has arrived there."""
        return _dtypes.wrap(self.framework, entry, buffer, base)

    def upload(self, connection: Connection, read: Op, timeout: float | None) -> Steps[Any]:
        """What a receive without a destination has brought, once it is on the device."""
        order, made = Order(connection), dict[object, Any]()
        to: list[Range] = []
        source: list[Range] = []

        def wrap(_: str, entry: Entry, buffer: Any, base: int) -> Any:
            dtype, shape, size, offset = entry
            if size and entry in made:  # it is tied
                return made[entry]
            if (tensor := self.empty(dtype, shape)) is None:
                return self.wrap(entry, buffer, base)
            if size:
                place: Any = place_of(tensor, writable=True)
                order.add(place)
                to.append((place.address, size, 1, 0, None))
                source.append((_native.address(buffer) + base + offset, size, 1, 0, None))
            made[entry] = tensor
            return tensor

        value = _dtypes.wrap_result(self.framework, read, wrap)
        if to:
            copy = connection.copy(to=to, source=source, fence=order.fence(), timeout=timeout)
            try:
                yield copy
                warn(copy.warning())
            except BaseException:
                read.give_back()
                raise
        yield read  # the last operation is the one that is confirmed
        return value


class _Torch(Device):
    framework = "torch"

    def __init__(self, device: Any) -> None:
        self._torch = torch = importlib.import_module("torch")
        if torch.version.hip:
            raise InvalidArgumentError("`device` takes only NVIDIA's GPUs: pass `out`")
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.current_stream(self._device)

    def empty(self, dtype: int, shape: Shape) -> Any:
        if (kind := _dtypes.torch_dtype_or_none(dtype)) is None:
            return None
        tensor = self._torch.empty(shape, dtype=kind, device=self._device)
        # Another thread allocates for its own stream, and would reuse the memory too early.
        if self._torch.cuda.current_stream(self._device) != self._stream:
            tensor.record_stream(self._stream)
        return tensor


class _CuPy(Device):
    def __init__(self, index: int | None) -> None:
        self._cupy = cupy = importlib.import_module("cupy")
        self._index = cupy.cuda.Device(index).id
        with cupy.cuda.Device(self._index):
            self._stream = cupy.cuda.get_current_stream()

    def empty(self, dtype: int, shape: Shape) -> Any:
        kind = _dtypes.numpy_dtype(dtype)
        if kind is None or kind.kind not in "biufc":
            return None
        with self._cupy.cuda.Device(self._index), self._stream:
            array = self._cupy.empty(shape, kind)
        if self._cupy.cuda.get_current_stream(self._index) != self._stream:
            self._stream.synchronize()  # for whatever used this memory before
        return array


class _Jax(Device):
    """Its arrays cannot be written, so JAX copies them from the host itself."""

    framework = "jax"

    def __init__(self, device: Any) -> None:
        self._jax = jax = importlib.import_module("jax")
        if isinstance(device, str):
            platform, index = _parse(device)
            device = jax.local_devices(backend=platform)[index or 0]
        self._device = device

    def wrap(self, entry: Entry, buffer: Any, base: int) -> Any:
        with self._jax.default_device(self._device):
            return self._jax.block_until_ready(super().wrap(entry, buffer, base))


@functools.cache
def _parse(device: str) -> tuple[str, int | None]:
    kind, colon, index = device.partition(":")
    if colon and not index.isdecimal():
        raise InvalidArgumentError(f'a device is spelled like "cuda:0", not {device!r}')
    return kind, int(index) if colon else None


def device_of(device: Any, framework: str) -> Device | None:
    """None stands for the host's memory. A framework's own device object chooses that framework."""
    package = type(device).__module__.partition(".")[0]
    if isinstance(device, int):
        device = f"cuda:{device}"
    if package == "cupy":
        return _CuPy(device.id)
    if package in ("jax", "jaxlib") or (framework == "jax" and isinstance(device, str)):
        return _Jax(device)
    if package != "torch" and not isinstance(device, str):
        raise TypeError(f"a {type(device).__name__} is no device of PyTorch, JAX or CuPy")
    kind, index = _parse(str(device))
    if kind == "cpu":
        return None
    if kind != "cuda":
        raise InvalidArgumentError(f'the device is "cuda" or "cpu", not {str(device)!r}')
    if "torch" in (package, framework):
        return _Torch(importlib.import_module("torch").device(device))
    if "cupy" not in sys.modules:
        raise InvalidArgumentError("NumPy has no GPU arrays: import PyTorch or CuPy first")
    return _CuPy(index)
