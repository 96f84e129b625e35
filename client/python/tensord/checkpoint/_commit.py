"""Makes a save whose shards are all in place a checkpoint, and retires older ones.

PyTorch tells only the coordinator that every rank has written, and a daemon takes publications only
from its own host. So one rank on each host runs a thread that follows the coordinator's orders.
Each order is given once all hosts have answered the one before:

  hold      Keep this save's shards for good, say how many you have, and take the record.
  show      Publish the record, and say which checkpoints you have.
  retire    Drop all earlier saves but these.

So wherever the job dies, a record stands for shards that do not expire, and an older checkpoint
goes only once every host has the new one.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import Client, DataLossError, Error
from ._names import RECORD, Save, held

_YEAR = 365 * 24 * 3600.0

_log = logging.getLogger("tensord")


@dataclass
class Commit:
    td: Client
    save: Save
    hosts: Sequence[str]  # the coordinator's is the first
    timeout: float

    def lead(self, record: bytes, shards: int, keep_last: int, ttl: float) -> None:
        with self.td.producing(self.save.prefix + "order/", self.save.step):
            if (found := sum(self._order("hold", np.frombuffer(record, np.uint8)))) != shards:
                raise DataLossError(f"only {found} of {shards} shards and replicas are still there")
            shown = {tuple(each) for answer in self._order("show") for each in answer}
            # A step that was saved again counts once, as its later save.
            latest = {step: number for number, step in sorted(shown) if number <= self.save.number}
            self._order("retire", (sorted(latest.values())[-keep_last:], ttl))

    def _order(self, order: str, value: Any = None) -> list[Any]:
        self._say(f"order/{order}", value, readers=len(self.hosts))
        answers = [self._hear(h, f"answer-{i}/{order}") for i, h in enumerate(self.hosts)]
        return [answer.result()[0] for answer in answers]

    def follow(self, host: int) -> None:
        def order(name: str) -> Any:
            return self._hear(self.hosts[0], f"order/{name}").result()[0]

        td, save, answers = self.td, self.save, f"answer-{host}/"
        try:
            with td.producing(save.prefix + answers, save.step):
                record = order("hold")
                shards = held(td, save.name).get(save, {})
                self._renew(save, shards, math.inf)
                self._say(answers + "hold", len(shards))
                order("show")
                self._show(record)
                saves = held(td, save.name).items()
                self._say(answers + "show", [(s.number, s.step) for s, p in saves if RECORD in p])
                self._retire(*order("retire"))
                self._say(answers + "retire")
        except Error as error:  # the save itself raises, unless it has failed before
            _log.info("step %d of %r was not committed: %s", save.step, save.name, error.message)

    def _show(self, record: Any) -> None:
        save = self.save
        ref = self.td.publish(save.prefix + RECORD, record, save.step, keep=True, ttl=math.inf)
        self.td.receive(ref)  # or the daemon would log it as a failure if it expires unread
        if (left := held(self.td, save.name)[save][RECORD]) < _YEAR:
            _log.warning("timeouts.max_ttl ends the checkpoint %r in %.0f s", save.name, left)

    def _retire(self, kept: list[int], ttl: float) -> None:
        for save, parts in held(self.td, self.save.name).items():
            if save.number >= self.save.number:
                continue
            if save.number not in kept:
                self.td.clear(save.prefix)
            elif min(parts.values()) > ttl:
                self._renew(save, parts, ttl)

    def _renew(self, save: Save, parts: Iterable[str], ttl: float) -> None:
        for part in parts:
            self.td.renew("local", save.prefix + part, save.step, ttl=ttl)

    def _say(self, name: str, value: Any = None, readers: int = 1) -> None:
        name = self.save.prefix + name
        self.td.publish(name, [value], self.save.step, readers=readers, ttl=self.timeout)

    def _hear(self, host: str, name: str) -> Any:
        name = self.save.prefix + name
        return self.td.receive_async(host, name, self.save.step, timeout=self.timeout)
