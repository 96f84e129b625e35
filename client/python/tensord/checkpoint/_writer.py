"""Saving: each rank publishes its shard, and copies of the shards of other hosts."""

from __future__ import annotations

import dataclasses
import io
import operator
import os
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import StorageWriter
from torch.distributed.checkpoint.storage import WriteResult

from .. import Client, FailedPreconditionError, InvalidArgumentError, UnimplementedError, connect
from ._commit import Commit
from ._names import Place, Save, held, shard


class Duty(NamedTuple):
    """What the coordinator asks of one rank."""

    save: Save
    rank: int
    hosts: list[str]
    copies: list[tuple[str, int]]  # the host and rank of each shard that it holds as a replica
    commits_for: int | None  # the place of its host in `hosts`, for one rank of each host


class Writer(StorageWriter):
    """Saves a checkpoint as `step` of `name`. Every rank passes the same arguments but `td`.

    `replicas` hosts hold each shard. Once the checkpoint is complete, all but the `keep_last` that
    were saved last are dropped. It does not expire until a later one is complete, and then stays
    for `ttl` seconds. `timeout` bounds each wait for another rank.
    """

    def __init__(
        self,
        td: Client,
        name: str,
        step: int = 0,
        *,
        replicas: int = 1,
        keep_last: int | None = None,
        ttl: float = 3600.0,
        timeout: float = 600.0,
    ) -> None:
        if operator.index(replicas) < 1 or operator.index(keep_last or 0) < 0:
            raise InvalidArgumentError(
                f"a checkpoint cannot have replicas={replicas} and keep_last={keep_last}"
            )
        if not (ttl > 0 and timeout > 0):
            raise InvalidArgumentError(f"a checkpoint cannot have ttl={ttl} and timeout={timeout}")
        self._td, self._name, self._step = td, name, operator.index(step)
        self._replicas, self._keep_last = replicas, keep_last or 0
        self._ttl, self._timeout = ttl, timeout

    def __getstate__(self) -> dict[str, Any]:
        """`async_save` can save from another process, which must connect for itself."""
        probe = self._td.publish(f"{self._name}/{os.urandom(8).hex()}", None)
        self._td.drop(probe.name)
        return vars(self) | {"_td": (self._td.socket, probe.namespace), "_commit": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        socket, namespace = state["_td"]
        vars(self).update(state, _td=connect(socket, namespace=namespace))

    def reset(self, checkpoint_id: object = None) -> None:
        if checkpoint_id is not None:
            raise InvalidArgumentError("give the Writer a name and a step, not a `checkpoint_id`")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise UnimplementedError("without collectives, no rank knows that a save is complete")

    def prepare_local_plan(self, plan: Any) -> Any:
        last = max((save.number for save in held(self._td, self._name)), default=0)
        # The clock orders it after the saves on hosts that have left the job.
        save = Save(max(last + 1, time.time_ns() // 1000), self._name, self._step)
        return dataclasses.replace(plan, storage_data=(self._td.address, save))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        addresses, saves = zip(*(plan.storage_data for plan in plans))
        for rank, save in enumerate(saves):
            if (save.name, save.step) != (self._name, self._step):
                raise InvalidArgumentError(
                    f"rank {rank} saves step {save.step} of {save.name!r}, "
                    f"but the coordinator step {self._step} of {self._name!r}"
                )
        duties = _duties(max(saves), addresses, self._td.address, self._replicas)
        self._commit = Commit(self._td, duties[0].save, duties[0].hosts, self._timeout)
        return [dataclasses.replace(plan, storage_data=duty) for plan, duty in zip(plans, duties)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        duty: Duty = plan.storage_data
        with self._td.producing(f"{duty.save.prefix}{duty.rank}/", self._step):
            tensors = [_as_tensor(planner.resolve_data(item)) for item in plan.items]
            self._publish(duty.save, duty.rank, {str(i): each for i, each in enumerate(tensors)})
        for host, rank in duty.copies:
            name = duty.save.prefix + shard(rank)
            copy = self._td.receive(
                host, name, self._step, timeout=self._timeout, framework="torch"
            )
            self._publish(duty.save, rank, copy, lend=True)
        if duty.commits_for is not None:
            commit = Commit(self._td, duty.save, duty.hosts, self._timeout)
            threading.Thread(target=commit.follow, args=[duty.commits_for], daemon=True).start()
        written = torch.futures.Future()
        written.set_result(
            [
                WriteResult(item.index, tensor.nbytes, Place(duty.rank, str(i)))
                for i, (item, tensor) in enumerate(zip(plan.items, tensors))
            ]
        )
        return written

    def _publish(self, save: Save, rank: int, tensors: Any, lend: bool = False) -> None:
        """It expires unless the save is committed."""
        name, ttl = save.prefix + shard(rank), 3 * self._timeout
        self._td.publish(name, tensors, save.step, keep=True, ttl=ttl, lend=lend)

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        metadata.storage_data = {each.index: each.storage_data for rank in results for each in rank}
        record = pickle.dumps((metadata, self._commit.hosts))
        self._commit.lead(record, len(results) * self._replicas, self._keep_last, self._ttl)


def _as_tensor(data: Any) -> Any:
    return np.frombuffer(data.getbuffer(), np.uint8) if isinstance(data, io.BytesIO) else data


def _duties(save: Save, addresses: Sequence[str], coordinator: str, replicas: int) -> list[Duty]:
    """A host's shards are copied to the hosts that follow it, spread over their ranks."""
    ranks_on: dict[str, list[int]] = {coordinator: []}
    for rank, address in enumerate(addresses):
        ranks_on.setdefault(address, []).append(rank)
    hosts = list(ranks_on)
    if replicas > len(hosts):
        raise FailedPreconditionError(
            f"replicas={replicas} needs that many hosts, but the ranks use only {', '.join(hosts)}"
        )
    duties = [Duty(save, rank, hosts, [], None) for rank in range(len(addresses))]
    for place, (host, ranks) in enumerate(ranks_on.items()):
        duties[ranks[0]] = duties[ranks[0]]._replace(commits_for=place)
        for distance in range(1, replicas):
            copiers = ranks_on[hosts[(place + distance) % len(hosts)]]
            for i, rank in enumerate(ranks):
                duties[copiers[i % len(copiers)]].copies.append((host, rank))
    return duties
