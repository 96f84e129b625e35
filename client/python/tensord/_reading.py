"""Receives that first open their sources: keys of a group, slices, shards and staged tensors."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes, _native
from ._futures import Deadline, Steps, Waitable, quieten
from ._places import Copy, Host, Place, wait_for
from ._plan import Plan, Shard, Wanted
from ._refs import Key, Received, by_reference, metadata_of
from ._sites import printable
from .errors import AbortedError, Error, NotFoundError, as_failure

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
        claims: list[_native.Op] | None = [] if len(shards) > 1 else None
        try:
            yield from self._move_waves(shards, claims)
        except Exception as error:
            yield from self._settle(claims or [], *as_failure(error))
            raise
        yield from self._settle(claims or [], 0, "")

    def _move_waves(self, shards: list[Shard], claims: list[_native.Op] | None) -> Steps[None]:
        """One wave is copied to where it belongs while the next moves."""
        arrived: list[tuple[Place, Host]] = []
        for wave in range(max(len(shard.waves) for shard in shards)):
            ops: list[_native.Op] = []
            staged: list[tuple[Place, Host]] = []
            try:
                for shard in shards:
                    if wave < len(shard.waves):
                        ops.append(self._request(shard, wave, staged, claims))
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

    def _request(
        self,
        shard: Shard,
        wave: int,
        staged: list[tuple[Place, Host]],
        claims: list[_native.Op] | None,
    ) -> _native.Op:
        parts: list[Part] = list(shard.direct) if wave == 0 else []
        for name, box, place in shard.waves[wave]:
            staging = place.staging(self.connection)
            staged.append((place, staging))
            parts.append((name, box, staging.contiguous_view()))
        request = _request_for(shard, parts)
        key, what = request[0], request[1:]
        if self.peek or wave < len(shard.waves) - 1:
            return self.start(key, _native.PEEK, *what)
        if claims is None:
            return self.start(key, _native.READ, *what)
        claims.append(self.start(key, _native.READ, *what, flags=_native.CONFIRM_LATER))
        return claims[-1]

    def _settle(self, claims: list[_native.Op], code: int, message: str) -> Steps[None]:
        """A claim that failed holds nothing, and one whose end is lost lapses by itself."""
        ends = []
        for claim in claims:
            with contextlib.suppress(Error):
                claim.check()
                ends.append(
                    claim.finish(STARTED, self.site, None, None, 0, code, printable(message))
                )
        yield from ends


def _request_for(shard: Shard, parts: list[Part]) -> tuple[Key, Any, Any, Any]:
    """The key, destination, selection and parts of one receive."""
    key = by_reference(shard.reference)
    if not parts:
        return key, None, NOTHING, None
    if shard.group:
        return by_reference(None), None, None, (shard.group, parts)
    [(name, box, view)] = parts
    dtype, shape, _, _ = shard.entries[name]
    return key, view, None if view[2] == shape else (dtype, shape, box), None


def _load(arrived: list[tuple[Place, Host]]) -> list[Copy]:
    return [copy for place, staging in arrived for copy in place.load(staging)]
