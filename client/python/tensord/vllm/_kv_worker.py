"""The connector in each worker: it lends and pulls blocks, and never waits for a peer."""

from __future__ import annotations

import contextlib
import json
import logging
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm.platforms import current_platform

import tensord

from . import _identity
from ._cache import Cache
from ._lease import LENDING_DELAY_MAX, RUN, prefix_of
from ._orders import REPORTS_LOAD_ERRORS, SUCCEEDED, Move, Orders, roster_name, seconds_of
from ._pages import move_to_shared_memory
from ._ranks import Ranks

_log = logging.getLogger("vllm.tensord")


class _Pull(NamedTuple):
    move: Move
    facts: tensord.Future[tensord.Info]  # what prefill says that the blocks hold
    arrival: tensord.Future[Any]


class Worker:
    def __init__(
        self, config: Any, caches: Mapping[str, Any], block_count: int | None, ranks: Ranks
    ) -> None:
        self._lease_duration = seconds_of(config, "kv_lease_duration")
        self._timeout = seconds_of(config, "kv_load_timeout")
        self._ranks = ranks
        self._can_lend = not current_platform.is_rocm()  # or else it publishes a copy
        self._td = td = tensord.connect(process=f"vllm rank {ranks.rank}")
        move_to_shared_memory(td, caches.values())
        self._cache = Cache(config, caches, block_count, ranks)
        self._facts = _identity.of_engine(config, self._cache.layout)
        self._loans: dict[str, tuple[Move, tensord.Future[tensord.Ref]]] = {}
        self._pulls: dict[str, _Pull] = {}
        self._sent: set[str] = set()
        self._received: set[str] = set()
        self._bad_blocks: set[int] = set()

        engines, hosts = zip(*ranks.gather((uuid.uuid4().hex, td.address)))
        # Never kept: if this process dies before it has lent, decode learns so at once.
        self._promise = td.producing(prefix_of(engines[0]))
        self._promise.__enter__()
        if ranks.rank == 0:
            with contextlib.suppress(tensord.NotFoundError):  # left by a start that failed
                td.drop(roster_name(config))
            td.publish(roster_name(config), {"engine": engines[0], "hosts": hosts})

    def close(self) -> None:
        self._td.close()

    def start(self, orders: Orders) -> None:
        for move in orders.lend:
            try:
                self._loans[move.tag] = move, self._lend(move)
            except tensord.Error as error:
                self._end_loan(move, error)
        for move in orders.pull:
            try:
                self._pulls[move.tag] = self._pull(move)
            except (tensord.Error, ValueError) as error:
                self._end_pull(move, error)
        for tag in orders.cancel:
            if pull := self._pulls.get(tag):
                pull.facts.cancel()
                pull.arrival.cancel()

    def take_finished(self) -> tuple[set[str], set[str]]:
        """The tags of the loans and of the pulls whose blocks tensord no longer touches."""
        for move, publishing in list(self._loans.values()):
            self._look_at_loan(move, publishing)
        for pull in list(self._pulls.values()):
            self._look_at_pull(pull)
        finished = self._sent, self._received
        self._sent, self._received = set(), set()
        return finished

    def take_bad_blocks(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def _lend(self, move: Move) -> tensord.Future[tensord.Ref]:
        return self._td.publish_async(
            move.lease.name,
            self._cache.shards(move.blocks, move.first, move.total),
            lend=self._can_lend,
            ttl=self._lease_duration,
            rank=self._ranks.rank,
            ranks=self._ranks.count,
            run=RUN,
            metadata=json.dumps(_identity.of_blocks(self._facts, move.prompt)).encode(),
        )

    def _look_at_loan(self, move: Move, publishing: tensord.Future[tensord.Ref]) -> None:
        try:
            if not publishing.done():
                return
            ref = publishing.result()
            if self._can_lend and not ref.released.done():
                return
            if self._can_lend and (reason := ref.released.result()) != "declined":
                raise tensord.AbortedError(f"the lease of the blocks has ended: {reason}")
        except tensord.Error as error:
            self._end_loan(move, error)
        else:
            self._end_loan(move, None)

    def _end_loan(self, move: Move, error: tensord.Error | None) -> None:
        self._loans.pop(move.tag, None)
        self._sent.add(move.tag)
        if error:
            _log.warning("request %r: decode did not get its KV: %s", move.tag, error)
            _, name = list(move.lease.parts())[self._ranks.rank]
            with contextlib.suppress(tensord.Error):  # so that a late decode does not wait
                self._td.fail(name, error, ttl=10 * self._lease_duration)

    def _pull(self, move: Move) -> _Pull:
        facts = self._td.stat_async(*next(move.lease.parts()), timeout=LENDING_DELAY_MAX)
        arrival = self._td.receive_async(
            sorted(set(move.lease.hosts)),
            move.lease.name,
            out=self._cache.shards(move.blocks, move.first, move.total),
            peek=True,
            fail_fast=True,
            timeout=self._timeout,
        )
        return _Pull(move, facts, arrival)

    def _look_at_pull(self, pull: _Pull) -> None:
        move, facts, arrival = pull
        error = None
        if facts.done():
            try:
                own = _identity.of_blocks(self._facts, move.prompt)
                _identity.check(own, facts.result().metadata)
            except (tensord.Error, ValueError) as misfit:
                error = misfit
                arrival.cancel()
        elif not (arrival.done() and isinstance(arrival.exception(), tensord.UnavailableError)):
            return  # the facts also explain a shape that does not fit
        if arrival.done():
            facts.cancel()
            self._end_pull(move, error or arrival.exception())

    def _end_pull(self, move: Move, error: BaseException | None) -> None:
        self._pulls.pop(move.tag, None)
        self._received.add(move.tag)
        if error is None:
            self._received.update([] if REPORTS_LOAD_ERRORS else [move.tag + SUCCEEDED])
            return
        self._bad_blocks.update(move.blocks if REPORTS_LOAD_ERRORS else [])
        if not isinstance(error, tensord.CancelledError):
            _log.error("request %r: no KV from %r: %s", move.tag, move.lease.hosts[0], error)
