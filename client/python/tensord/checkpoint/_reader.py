"""Loading: each rank reads the boxes that it needs from whichever host has their shard."""

from __future__ import annotations

import dataclasses
import io
import random
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import StorageReader
from torch.distributed.checkpoint.planner import LoadItemType

from .. import Client, FailedPreconditionError, InvalidArgumentError
from ._finding import Survey, from_any
from ._names import shard

_BATCH_BYTES = 64 << 20  # of one request, which bounds the memory that a load needs beside `state`


class Reader(StorageReader):
    """Loads `step` of `name`, or with None the whole checkpoint that was saved last.

    It asks `hosts` at once, and `step` is then the one that it found. It raises NotFoundError if
    there is none, and DataLossError if there are only some that have lost shards. `timeout` bounds
    each request.
    """

    def __init__(
        self,
        td: Client,
        hosts: Iterable[str] | str,
        name: str,
        step: int | None = None,
        *,
        timeout: float = 600.0,
    ) -> None:
        peers = [hosts] if isinstance(hosts, str) else list(hosts)
        if not peers:
            raise InvalidArgumentError("`hosts` is a list of one or more peers")
        self._td, self._timeout = td, timeout
        self._save, self._metadata, self._holders = Survey(td, name, timeout).find(peers, step)
        self.step = self._save.step

    def reset(self, checkpoint_id: object = None) -> None:
        if checkpoint_id is not None:
            raise InvalidArgumentError("give the Reader a name and a step, not a `checkpoint_id`")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False

    def read_metadata(self) -> Any:
        return self._metadata

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=self._save)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        for rank, plan in enumerate(plans):
            if plan.storage_data != self._save:
                raise FailedPreconditionError(
                    f"rank {rank} found {plan.storage_data.prefix} at step {plan.storage_data.step}"
                    f", but the coordinator {self._save.prefix} at step {self.step}"
                )
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        by_rank: dict[int, list[tuple[str, Any]]] = {}
        for item in plan.items:
            rank, key = self._metadata.storage_data[item.storage_index]
            by_rank.setdefault(rank, []).append((key, item))
        chance = random.Random()  # so that the ranks do not all ask the same host first
        for rank, items in chance.sample(list(by_rank.items()), len(by_rank)):
            holders = chance.sample(self._holders[rank], len(self._holders[rank]))
            if self._td.ls(self._save.prefix + shard(rank)):
                holders.insert(0, "local")
            for batch in _batches(items, planner):
                self._read_batch(holders, rank, batch, planner)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _read_batch(
        self, holders: list[str], rank: int, batch: dict[str, tuple[Any, Any]], planner: Any
    ) -> None:
        out, storages = dict.fromkeys(batch), set()
        for key, (item, target) in batch.items():
            if target is None or not target.numel():
                continue
            # A target of another type, or one that might overlap another, is filled by a copy.
            saved = self._metadata.state_dict_metadata[item.storage_index.fqn].properties
            storage = target.untyped_storage().data_ptr()
            if target.dtype == saved.dtype and storage not in storages:
                out[key] = target
            storages.add(storage)
        index = {key: box for key, (item, _) in batch.items() if (box := _box_of(item))}
        options = {"out": out, "index": index, "framework": "torch", "timeout": self._timeout}
        arrived = from_any(self._td, holders, self._save, shard(rank), **options)
        for key, (item, target) in batch.items():
            _store(planner, item, target, arrived[key])


def _batches(items: list[tuple[str, Any]], planner: Any) -> Iterator[dict[str, tuple[Any, Any]]]:
    """A request can take only one box of each key."""
    batch: dict[str, tuple[Any, Any]] = {}
    size = 0
    for key, item in items:
        if key in batch or size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        target = _target_of(planner, item)
        batch[key] = item, target
        size += 0 if target is None else target.nbytes
    yield batch


def _target_of(planner: Any, item: Any) -> Any:
    return None if item.type == LoadItemType.BYTE_IO else planner.resolve_tensor(item).detach()


def _box_of(item: Any) -> tuple[slice, ...]:
    if item.type == LoadItemType.BYTE_IO:
        return ()
    return tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths))


def _store(planner: Any, item: Any, target: Any, value: Any) -> None:
    if target is None:
        planner.load_bytes(item, io.BytesIO(value.numpy()))
        return
    if target.shape != value.shape:  # which copy_ might broadcast
        raise InvalidArgumentError(
            f"{item.storage_index.fqn!r} comes as {list(value.shape)}, "
            f"but its place is {list(target.shape)}"
        )
    if value is not target:
        target.copy_(value)
    planner.commit_tensor(item, target)
