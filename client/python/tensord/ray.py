"""tensord as a tensor transport of Ray Direct Transport.

    tensord.ray.register()          # before the actor classes are defined

    @ray.method(tensor_transport="tensord")
    def weights(self): ...

Each actor uses its own host's daemon, found as `tensord.connect()` finds it.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)

from . import Client, Error, Future, InvalidArgumentError, Ref, UnimplementedError, connect

NAME = "TENSORD"

# Ray tells only a living actor that an object is out of scope. So an actor renews what it has
# published, and what a killed one leaves behind goes after this many seconds.
LEASE = 120.0

# Ray 2.54 names devices by torch.device, not by their type, and tells tensors apart by address.
_IS_2_54 = "data_type" not in inspect.signature(register_tensor_transport).parameters


@dataclass
class Metadata(TensorTransportMetadata):  # type: ignore[misc]
    ref: Ref | None = None


class Transport(TensorTransportManager):  # type: ignore[misc]
    """One-sided: the producer publishes a snapshot of its result, and consumers pull it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connected: Client | None = None
        self._published: dict[str, tuple[Ref, list[Any]]] = {}
        self._receiving: dict[str, Future[Any]] = {}

    @property
    def _client(self) -> Client:
        """Made on first use, since the driver has a transport too and may have no daemon."""
        with self._lock:
            if not self._connected:
                self._connected = connect(framework="torch")
                threading.Thread(target=self._renew, name="tensord leases", daemon=True).start()
            return self._connected

    def _renew(self) -> None:
        while True:
            time.sleep(LEASE / 8)
            for ref, _ in self._published.copy().values():
                with contextlib.suppress(Error):  # it was freed meanwhile, or its reader will say
                    self._client.renew(ref, ttl=LEASE)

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
        devices = {tensor.device for tensor in gpu_object}
        if len(types := sorted({device.type for device in devices})) > 1:
            raise InvalidArgumentError(
                f"one result cannot have tensors on {' and '.join(types)}: move them to one kind "
                "of device, or return them from two methods"
            )
        for device in devices if types == ["cuda"] else ():
            torch.cuda.synchronize(device)  # the method may have used any stream
        name = f"ray/{obj_id}"
        self._client.clear(name)  # Ray runs a task again under the same id
        ref = self._client.publish(name, _as_group(gpu_object), keep=True, ttl=LEASE)
        self._published[obj_id] = ref, gpu_object
        kinds = [(tensor.shape, tensor.dtype) for tensor in gpu_object]
        return Metadata(kinds, torch.device(types[0]) if _IS_2_54 else types[0], ref)

    def get_communicator_metadata(
        self, src_actor: object, dst_actor: object, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: object,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        sent, out = tensor_transport_metadata, target_buffers
        if sent.ref is None:
            return []
        device = torch.device(sent.tensor_device)  # without an index: this actor's current GPU
        if not out and device.type != "cpu":
            out = [
                torch.empty(shape, dtype=kind, device=device) for shape, kind in sent.tensor_meta
            ]
        future = self._client.receive_async(sent.ref, out=_as_group(out) if out else None)
        self._receiving[obj_id] = future
        try:
            tensors = list(future.result().values())
        finally:
            self._receiving.pop(obj_id, None)
        if _IS_2_54:
            for position in _repeats(tensors):
                tensors[position] = tensors[position].clone()
        return tensors

    def send_multiple_tensors(self, *_: object) -> None:
        raise UnimplementedError("tensord is one-sided: the receiver pulls")

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: Metadata, tensors: list[Any] | None = None
    ) -> None:
        _, rays_list = self._published.pop(obj_id, (None, []))
        if _IS_2_54:  # it forgets each tensor's address next, and fails if one comes twice
            for position in reversed(_repeats(rays_list)):
                del rays_list[position]
        if tensor_transport_meta.ref is not None:
            with contextlib.suppress(Error):  # a daemon that is gone holds nothing
                self._client.drop(tensor_transport_meta.ref.name)

    def abort_transport(self, obj_id: str, communicator_metadata: object) -> None:
        if future := self._receiving.get(obj_id):
            future.cancel()


def _as_group(tensors: list[Any]) -> dict[str, Any]:
    return {str(position): tensor for position, tensor in enumerate(tensors)}


def _repeats(tensors: list[Any]) -> list[int]:
    """The positions of the tensors that start where an earlier one does, as tied weights do."""
    firsts: dict[int, int] = {}
    return [i for i, each in enumerate(tensors) if firsts.setdefault(each.data_ptr(), i) != i]


def register() -> None:
    """Makes `tensor_transport="tensord"` available to this process and the actors it makes."""
    data_type = () if _IS_2_54 else (torch.Tensor,)
    with contextlib.suppress(ValueError):  # it is there already: Ray registers it in actors
        register_tensor_transport(NAME, ["cpu", "cuda"], Transport, *data_type)
