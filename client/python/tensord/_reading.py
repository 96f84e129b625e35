"""Receives that first open their sources: keys of a group, slices, shards and staged tensors."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes, _native
from ._futures import Deadline, Steps, Waitable, quieten
from ._places import Copy, Host, Place, wait_for
from ._plan import Plan, Shard, Wanted
from ._refs import Key, Received, by_reference, metadata_of
from .errors import AbortedError, Error, NotFoundError

if TYPE_CHECKING:
    from ._native import Part, Site

STARTED = _native.ASYNC | _native.NOTIFY
NOTHING = (_dtypes.UINT8, (0,), None)  # a selection that reads no bytes


class _All:
    """The first unfinished one of several receives. Cancelling it cancels them all."""

    def __init__(self, ops: list[_native.Op], current: _native.Op) -> None:
        self._ops = ops
        self.wait, self.done, self.id = current.wait, current.done, current.id

    def cancel(self) -> None:
        for op in self._ops:
            op.cancel()


def all_of(ops: list[_native.Op]) -> Steps[None]:
    """Raises the first failure, in the order of `ops`, once all of them are quiet."""
    for op in ops:
        awaited: Waitable = _All(ops, op)
        yield awaited
        try:
            op.check()
        except Error:
            yield from quieten(ops)
            raise


class Reader(NamedTuple):
    connection: _native.Connection
    site: Site
    flags: int
    deadline: Deadline
    peek: bool = False

    def start(self, key: Key, mode: int, *rest: Any, flags: int = 0) -> _native.Op:
        flags |= self.flags & ~_native.NEWEST
        return self.connection.receive(flags, self.site, *key, mode, self.deadline.left(), *rest)

    def read(self, keys: list[Key], wanted: Wanted) -> Steps[Received]:
        """With NEWEST, starts over if the step that it chose goes before it has been read."""
        tried: list[str | None] = []
        while True:
            shards = yield from self.open(keys)
            references = [shard.reference for shard in shards]
            plan = Plan(self.connection, shards, wanted)
            try:
                yield from self._transfer(shards)
            except (NotFoundError, AbortedError):
                if not self.flags & _native.NEWEST or references == tried:
                    raise
                tried = references
                continue
            plan.finish()
            first = shards[0]
            return Received(plan.value, first.step, first.metadata, metadata_of(first.group))

    def open(self, keys: list[Key]) -> Steps[list[Shard]]:
        """With NEWEST, those that lag behind are asked again until all agree on one step."""
        newest = self.flags & _native.NEWEST
        ops = [self.start(key, _native.OPEN, flags=newest) for key in keys]
        while True:
            yield from all_of(ops)
            steps = [op.details()[0] for op in ops]
            if not newest or min(steps) == (top := max(steps)):
                return [Shard(op) for op in ops]
            for i, (space, name, _, peer, reference) in enumerate(keys):
                if steps[i] < top:
                    ops[i] = self.start(
                        (space, name, top, peer, reference), _native.OPEN, flags=newest
                    )

    def _transfer(self, shards: list[Shard]) -> Steps[None]:
        """Each shard's last request takes its share, and none counts unless all have arrived."""
        wave_count = max(len(shard.waves) for shard in shards)
        later = _native.CONFIRM_LATER if len(shards) > 1 and not self.peek else 0
        claims: list[_native.Op] = []
        arrived: list[tuple[Place, Host]] = []
        for wave in range(wave_count):
            ops: list[_native.Op] = []
            staged: list[tuple[Place, Host]] = []
            try:
                for shard in shards:
                    if wave < len(shard.waves):
                        takes = wave == len(shard.waves) - 1 and not self.peek
                        ops.append(self._request(shard, wave, staged, takes, later))
                        claims += ops[-1:] if takes and later else []
                copies = _load(arrived)
            except Exception:
                yield from quieten(ops)
                raise
            try:
                yield from all_of(ops)
            finally:
                wait_for(copies)
            arrived = staged
        wait_for(_load(arrived))
        yield from self._confirm(claims)

    def _request(
        self, shard: Shard, wave: int, staged: list[tuple[Place, Host]], takes: bool, later: int
    ) -> _native.Op:
        parts: list[Part] = list(shard.direct) if wave == 0 else []
        for name, box, place in shard.waves[wave]:
            staging = place.staging(self.connection)
            staged.append((place, staging))
            parts.append((name, box, staging.contiguous_view()))
        mode, flags = (_native.READ, later) if takes else (_native.PEEK, 0)
        key = by_reference(shard.reference)
        if not parts:
            return self.start(key, mode, None, NOTHING, flags=flags)
        if shard.group:
            return self.start(
                by_reference(None), mode, None, None, (shard.group, parts), flags=flags
            )
        [(name, which, view)] = parts
        dtype, shape, _, _ = shard.entries[name]
        return self.start(
            key, mode, view, None if view[2] == shape else (dtype, shape, which), flags=flags
        )

    def _confirm(self, claims: list[_native.Op]) -> Steps[None]:
        # The bytes are here. A confirmation that is lost only leaves a share for another reader.
        with contextlib.suppress(Error):
            yield from [claim.finish(STARTED, self.site, None, None, 0, 0, "") for claim in claims]


def _load(arrived: list[tuple[Place, Host]]) -> list[Copy]:
    return [copy for place, staging in arrived for copy in place.load(staging)]
