"""CUDA tensors, staged through shared regions that are pinned once.

A copy is queued on the stream that was current when the tensor was handed in, so it is ordered
after the work that made the tensor, and it runs while the caller goes on to the next transfer.
"""

from __future__ import annotations

import importlib
import threading
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native
from ._casts import torch_dtype
from ._places import Copy, Host, Place
from ._torch import check_storage, strided
from .errors import InvalidArgumentError, ResourceExhaustedError

if TYPE_CHECKING:
    from ._native import Box, Range

torch: Any = importlib.import_module("torch")

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device

_lock = threading.Lock()
_pinned: dict[int, _native.Block] = {}  # holding a region keeps it mapped at its address


def _pin(block: _native.Block) -> None:
    region = block.region()
    address = _native.address(region)
    with _lock:
        if address in _pinned:
            return
        size = memoryview(region).nbytes  # type: ignore[arg-type]
        if failure := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
            raise ResourceExhaustedError(f"cannot pin {size} bytes: CUDA error {failure}")
        _pinned[address] = region


def unpin_all() -> None:
    """Unpins every region. A region that is still in use is pinned again when next needed."""
    with _lock:
        for address in _pinned:
            torch.cuda.cudart().cudaHostUnregister(address)
        _pinned.clear()


class Device(Place):
    def __init__(self, tensor: Any, stream: Any = None) -> None:
        if not tensor.is_cuda:
            raise InvalidArgumentError(f"tensors on {tensor.device} cannot move: use .cpu()")
        self.dtype, self.shape = _dtypes.number_of(tensor.dtype), tuple(tensor.shape)
        self._tensor = tensor.detach()
        self._stream = torch.cuda.current_stream(tensor.device) if stream is None else stream

    def _addresses(self) -> Host:
        """For overlap checks only. With unified addressing, no host memory has these addresses."""
        return strided(self._tensor, None)

    def identity(self) -> object:
        return self._addresses().identity()

    def bounds(self) -> list[tuple[int, int]] | None:
        return self._addresses().bounds()

    def footprint(self) -> list[Range]:
        return self._addresses().footprint()

    def view(self, shortest_run: int = 1) -> None:
        return None

    def narrow(self, box: Box) -> Device:
        return Device(self._tensor[tuple(slice(*ends) for ends in box)], self._stream)

    def store(self, staging: Host, rows: Any = None) -> list[Copy]:
        if 0 in staging.shape:
            return []
        with torch.cuda.stream(self._stream):
            host, device = self._both(staging)
            host.copy_(device if rows is None else device[self._index(rows)], non_blocking=True)
            return [self._stream.record_event()]

    def load(self, staging: Host, rows: Any = None) -> list[Copy]:
        if 0 in staging.shape:
            return []
        # Inference mode lets this write to tensors that were made in it, and to ordinary ones.
        with torch.cuda.stream(self._stream), torch.inference_mode():
            host, device = self._both(staging)
            if rows is None:
                device.copy_(host, non_blocking=True)
            else:
                device[self._index(rows)] = host.to(device.device, device.dtype, non_blocking=True)
            return [self._stream.record_event()]

    def _both(self, staging: Host) -> tuple[Any, Any]:
        """Both sides, as integers unless it is a cast, since not every kernel knows float8."""
        if isinstance(staging.owner, _native.Block):
            _pin(staging.owner)
        check_storage(self._tensor)  # which may have been resized during a receive
        host = torch.from_numpy(staging.array())
        if staging.dtype != self.dtype:
            return host.view(torch_dtype(staging.dtype)), self._tensor
        return host, self._tensor.view(host.dtype)

    def _index(self, rows: Any) -> Any:
        return torch.from_numpy(rows).to(self._tensor.device)
