"""Broadcast: the readers form a chain, and each passes on every piece as soon as it has it.

So every host, the source included, sends the size once. A reader whose relay fails takes the rest
from the source, and the chain behind it carries on.
"""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native
from ._futures import Deadline, Steps, quieten
from ._plan import Shard
from ._reading import NOTHING, STARTED, Reader
from ._refs import by_reference
from .errors import AlreadyExistsError, Error

if TYPE_CHECKING:
    from ._native import View

_PIECES = 32
_PIECE_MIN, _PIECE_MAX = 256 << 10, 16 << 20
_IN_FLIGHT = 4


class Relay:
    """One reader's part in the broadcast of an opened publication."""

    def __init__(self, reader: Reader, opened: _native.Op, rank: int, relays: bool) -> None:
        self._reader, self._opened, self._rank, self._relays = reader, opened, rank, relays
        self._source = Shard(opened)
        _, self.namespace, _, self.step, boot, number = _native.parse_reference(
            self._source.reference or ""
        )
        # Named after the publication, so that no earlier broadcast can leave stale pieces.
        self._stem = f"tensord/relay/{boot:x}.{number}"
        self._entry = opened.entry()
        self._size = self._entry[2] if self._entry else 0
        self._piece = min(max(_dtypes.aligned(self._size // _PIECES), _PIECE_MIN), _PIECE_MAX)
        self._block = reader.connection.alloc(self._size)
        self._parent: str | None = None

    def prefix(self, rank: int) -> str:
        return f"{self._stem}/{rank}/"

    def run(self, parent: str | None, patience: float, framework: str) -> Steps[Any]:
        yield from self._offer("joined", None)
        if parent is not None:
            yield from self._follow(parent, patience)
        yield from self._move_pieces(patience)
        done = self._reader.start(by_reference(self._source.reference), _native.READ, None, NOTHING)
        yield done  # only to count as a reader: the bytes are here, whatever it says
        if self._source.group:
            return _dtypes.wrap_all(framework, self._source.entries, self._block, 0)
        return _dtypes.wrap(framework, self._entry, self._block, 0) if self._entry else None

    def _follow(self, parent: str, patience: float) -> Steps[None]:
        self._parent = parent
        try:
            joined = self._ask_parent("joined", None, patience)
            yield joined
            joined.check()
        except Error as error:
            self._leave_parent(error)

    def _leave_parent(self, error: Error) -> None:
        message = "broadcast: reading from the source, as the relay %s failed: %s: %s"
        logging.getLogger("tensord").warning(message, self._parent, error.status, error.message)
        self._parent = None

    def _move_pieces(self, patience: float) -> Steps[None]:
        waiting = deque(range(0, self._size, self._piece))
        moving: deque[tuple[int, _native.Op]] = deque()
        try:
            while waiting or moving:
                while waiting and len(moving) < _IN_FLIGHT:
                    moving.append((waiting[0], self._ask(waiting[0], patience)))
                    waiting.popleft()
                start, op = moving[0]
                yield op
                try:
                    op.check()
                except Error as error:
                    if self._parent is None:
                        raise
                    self._leave_parent(error)
                    yield from quieten([op for _, op in moving])
                    waiting.extendleft(start for start, _ in reversed(moving))
                    moving.clear()
                    continue
                moving.popleft()
                yield from self._offer(str(start), self._view(start))
        finally:
            for _, op in moving:
                op.cancel()

    def _view(self, start: int) -> View:
        size = min(self._piece, self._size - start)
        return _native.address(self._block) + start, _dtypes.UINT8, (size,), self

    def _ask(self, start: int, patience: float) -> _native.Op:
        view = self._view(start)
        if self._parent is not None:
            # Each waits longer than the one before it, so one stall sends one reader to the source.
            return self._ask_parent(str(start), view, patience * (self._rank + 1))
        selection = _dtypes.UINT8, (self._size,), ((start, start + view[2][0]),)
        return self._reader.start(
            by_reference(self._source.reference), _native.PEEK, view, selection
        )

    def _ask_parent(self, name: str, view: View | None, patience: float) -> _native.Op:
        if left := self._reader.deadline.left():
            patience = min(patience, left / 2e9)  # the source must have time too
        reader = self._reader._replace(deadline=Deadline(patience))
        key = self.namespace, self.prefix(self._rank - 1) + name, self.step, self._parent, None
        return reader.start(key, _native.READ, view, flags=_native.FAIL_FAST)

    def _offer(self, name: str, view: View | None) -> Steps[None]:
        """A snapshot, so that the caller may change its result while the next reader lags."""
        if not self._relays:
            return
        flags = STARTED | (self._reader.flags & _native.CHECKSUM) | (0 if view else _native.DEAD)
        key = self.namespace, self.prefix(self._rank) + name, self.step
        op = self._reader.connection.publish(
            flags, self._reader.site, *key, view, 1, 0, 0, None, None
        )
        yield op
        with contextlib.suppress(AlreadyExistsError):  # left by an earlier try of this rank
            op.check()
