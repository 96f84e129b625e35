"""tensord as a tensor transport of Ray Direct Transport.

    tensord.ray.register()          # before the actor classes are defined

    @ray.method(tensor_transport="tensord")
    def weights(self): ...

Each actor uses its own host's daemon, found as `tensord.connect()` finds it.
"""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)

from ._futures import Future
from ._refs import Ref
from .client import Client, connect
from .errors import Error, UnimplementedError

NAME = "TENSORD"

# Ray says when an object is out of scope. This only bounds what a crashed actor leaves behind.
_TTL = 24 * 3600.0


@dataclass
class Metadata(TensorTransportMetadata):  # type: ignore[misc]
    ref: Ref | None = None


class Transport(TensorTransportManager):  # type: ignore[misc]
    """One-sided: the producer publishes a snapshot of its result, and consumers pull it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connected: Client | None = None
        self._receiving: dict[str, Future[Any]] = {}

    @property
    def _client(self) -> Client:
        """Made on first use, since the driver has a transport too and may have no daemon."""
        with self._lock:
            self._connected = self._connected or connect(framework="torch")
            return self._connected

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, gpu_object: list[Any]) -> Metadata:
        if not gpu_object:
            return Metadata([])
        name = f"ray/{obj_id}"
        self._client.clear(name)  # Ray runs a task again under the same id
        group = {str(position): tensor for position, tensor in enumerate(gpu_object)}
        ref = self._client.publish(name, group, keep=True, ttl=_TTL)
        kinds = [(tensor.shape, tensor.dtype) for tensor in gpu_object]
        return Metadata(kinds, gpu_object[0].device, ref)

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def recv_multiple_tensors(
        self, obj_id: str, tensor_transport_metadata: Metadata, communicator_metadata: object
    ) -> list[Any]:
        sent = tensor_transport_metadata
        if sent.ref is None:
            return []
        out = None
        if sent.tensor_device.type != "cpu":
            out = {
                str(position): torch.empty(shape, dtype=dtype, device=sent.tensor_device)
                for position, (shape, dtype) in enumerate(sent.tensor_meta)
            }
        future = self._receiving[obj_id] = self._client.receive_async(sent.ref, out=out)
        try:
            return list(future.result().values())
        finally:
            self._receiving.pop(obj_id, None)

    def send_multiple_tensors(self, *_: object) -> None:
        raise UnimplementedError("tensord is one-sided: the receiver pulls")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Metadata) -> None:
        if tensor_transport_meta.ref is not None:
            with contextlib.suppress(Error):  # a daemon that is gone holds nothing
                self._client.drop(tensor_transport_meta.ref.name)

    def abort_transport(self, obj_id: str, communicator_metadata: object) -> None:
        if future := self._receiving.get(obj_id):
            future.cancel()


def register() -> None:
    """Makes `tensor_transport="tensord"` available to this process and the actors it makes."""
    with contextlib.suppress(ValueError):  # it is there already: Ray registers it in actors
        register_tensor_transport(NAME, ["cpu", "cuda"], Transport)
