"""Tensors on AMD's GPUs. The library has no driver for those, so PyTorch copies them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._casts import torch_dtype
from ._places import Host, Place
from ._torch import check_storage, strided, torch

if TYPE_CHECKING:
    from ._native import Box, Range


class Rocm(Place):
    def __init__(self, tensor: Any, stream: Any = None) -> None:
        self._tensor, self._addresses = tensor.detach(), strided(tensor, None)
        self._stream = stream or torch.cuda.current_stream(tensor.device)
        self.dtype, self.shape = self._addresses.dtype, self._addresses.shape

    def view(self, shortest_run: int = 1) -> None:
        return None

    def identity(self) -> object:
        return self._addresses.identity()

    def bounds(self) -> list[tuple[int, int]] | None:
        return self._addresses.bounds()

    def footprint(self) -> list[Range]:
        return self._addresses.footprint()

    def narrow(self, box: Box) -> Rocm:
        return Rocm(self._tensor[tuple(slice(*ends) for ends in box)], self._stream)

    def store(self, staging: Host, rows: Any = None) -> None:
        with torch.cuda.stream(self._stream):
            _tensor_of(staging).copy_(self._tensor if rows is None else self._tensor[rows.tolist()])

    def load(self, staging: Host, rows: Any = None) -> None:
        check_storage(self._tensor)
        with torch.cuda.stream(self._stream), torch.inference_mode():
            arrived = _tensor_of(staging).to(self._tensor)
            self._tensor[... if rows is None else rows.tolist()] = arrived
            self._stream.synchronize()


def _tensor_of(staging: Host) -> Any:
    return torch.from_numpy(staging.array()).view(torch_dtype(staging.dtype))
