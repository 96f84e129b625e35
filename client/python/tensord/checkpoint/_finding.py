"""Finds the checkpoint to load: one with a record, and with every shard on a host that answers."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from .. import Client, DataLossError, Error, NotFoundError, UnavailableError
from ._names import RECORD, Save, held, shard

_HOSTS_AT_ONCE = 32


class Checkpoint(NamedTuple):
    save: Save
    metadata: Any
    holders: dict[int, list[str]]  # of each rank's shard


class Survey:
    """What hosts have of a name."""

    def __init__(self, td: Client, name: str, timeout: float) -> None:
        self._td, self._name, self._timeout = td, name, timeout
        self._asked: set[str] = set()
        self._holders: dict[Save, dict[str, list[str]]] = {}
        self._silent: dict[str, Error] = {}

    def find(self, hosts: list[str], step: int | None) -> Checkpoint:
        self._ask(hosts)
        saves = sorted((s for s, p in self._holders.items() if RECORD in p), reverse=True)
        losses: list[str] = []
        for save in saves:
            if step in (None, save.step):
                found = self._open(save)
                if lost := [str(rank) for rank, holders in found.holders.items() if not holders]:
                    losses.append(f"step {save.step} has lost the shard of rank {', '.join(lost)}")
                    continue
                if losses:
                    logging.getLogger("tensord").warning(
                        "loading step %d of %r, since %s", save.step, self._name, "; ".join(losses)
                    )
                return found
        silence = "".join(f"; {host}: {error.message}" for host, error in self._silent.items())
        if losses:
            raise DataLossError(f"no whole checkpoint {self._name!r}: {'; '.join(losses)}{silence}")
        if self._silent and not saves:  # which must not pass for a job that has never saved
            raise UnavailableError(f"no host that answers has a checkpoint {self._name!r}{silence}")
        which = "" if step is None else f" at step {step}"
        others = f"; there are steps {sorted({save.step for save in saves})}" if saves else ""
        raise NotFoundError(f"no complete checkpoint {self._name!r}{which}{others}{silence}")

    def _ask(self, hosts: Iterable[str]) -> None:
        new = [host for host in dict.fromkeys(hosts) if host not in self._asked]
        self._asked.update(new)
        with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
            answers = [pool.submit(held, self._td, self._name, h, self._timeout) for h in new]
        for host, answer in zip(new, answers):
            try:
                for save, parts in answer.result().items():
                    for part in parts:
                        self._holders.setdefault(save, {}).setdefault(part, []).append(host)
            except (UnavailableError, TimeoutError) as error:
                assert isinstance(error, Error)
                self._silent[host] = error

    def _open(self, save: Save) -> Checkpoint:
        parts = self._holders[save]
        record = from_any(
            self._td, parts[RECORD], save, RECORD, timeout=self._timeout, framework="numpy"
        )
        metadata, writers = pickle.loads(record)
        ranks = sorted({place.rank for place in metadata.storage_data.values()})
        if any(shard(rank) not in parts for rank in ranks):
            self._ask(writers)  # a host that has left the job may still have its daemon
        return Checkpoint(save, metadata, {rank: parts.get(shard(rank), []) for rank in ranks})


def from_any(td: Client, holders: list[str], save: Save, part: str, **options: Any) -> Any:
    """Receives from the first of `holders` that can deliver, and takes those that cannot off it."""
    while True:
        is_last = len(holders) == 1
        try:
            return td.receive(
                holders[0],
                save.prefix + part,
                save.step,
                wait=False,
                fail_fast=not is_last,
                **options,
            )
        except Error:
            if is_last:
                raise
            del holders[0]
