"""A model too large for memory, as a run of small groups: NAME/0, NAME/1, then a dead one."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _dtypes
from ._futures import Future
from ._places import Serialised, place_of, wait_for
from ._refs import Ref
from .errors import AbortedError, DeadlineExceededError, Error, InvalidArgumentError

if TYPE_CHECKING:
    from .client import Client

_PIECES_PER_WINDOW = 4
_PIECE_KEYS_MAX = 4096


class StreamWriter:
    """Copies each tensor as it is yielded, and lends the copies, so their release frees room."""

    def __init__(
        self, client: Client, name: str, window: int, timeout: float | None, options: dict[str, Any]
    ) -> None:
        if window <= 0:
            raise InvalidArgumentError(f"a window cannot be {window} bytes")
        self._client, self._name, self._options = client, name, options
        self._window, self._timeout = window, timeout
        self._sent = self._read = 0
        self._piece: dict[str, Any] = {}
        self._piece_bytes = 0
        self._unread: deque[tuple[Future[str], int]] = deque()
        self._held = 0

    def write(self, items: Iterable[tuple[str, Any]]) -> None:
        for key, tensor in items:
            self._add(key, tensor)
            del tensor  # before the generator makes the next
        self._flush()
        self._publish(None)
        while self._unread:
            self._await_oldest()

    def abandon(self) -> None:
        """Frees the pieces that nobody has read."""
        step, namespace = self._options["step"], self._options["namespace"]
        for number in range(self._read, self._sent):
            with contextlib.suppress(Error):
                self._client.drop(f"{self._name}/{number}", step, namespace=namespace)

    def _add(self, key: str, tensor: Any) -> None:
        place = place_of(tensor)
        if isinstance(place, Serialised):
            raise InvalidArgumentError(f"{key!r} is serialised, and cannot be streamed")
        size = _dtypes.size_of(place.dtype, place.shape)
        if key in self._piece or self._held + size > self._window:
            self._flush()
        while self._unread and self._held + size > self._window:
            self._await_oldest()
        staging = place.staging(self._client._connection)
        wait_for(place.store(staging))
        self._piece[key] = staging
        self._piece_bytes += size
        self._held += size
        full = self._piece_bytes * _PIECES_PER_WINDOW >= self._window
        if full or len(self._piece) >= _PIECE_KEYS_MAX:
            self._flush()

    def _flush(self) -> None:
        if self._piece:
            self._unread.append((self._publish(self._piece).released, self._piece_bytes))
            self._piece, self._piece_bytes = {}, 0

    def _publish(self, piece: dict[str, Any] | None) -> Ref:
        name = f"{self._name}/{self._sent}"
        ref = self._client.publish(name, piece, lend=bool(piece), **self._options)
        self._sent += 1
        return ref

    def _await_oldest(self) -> None:
        released, size = self._unread[0]
        try:
            reason = released.result(self._timeout)
        except TimeoutError:
            message = f"nobody read more of the stream {self._name!r} for {self._timeout} s"
            raise DeadlineExceededError(message) from None
        if reason != "read":
            raise AbortedError(f"a piece of the stream {self._name!r} was {reason}, not read")
        self._unread.popleft()
        self._read += 1
        self._held -= size


def read_stream(
    client: Client, peer: str, name: str, options: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Fetches one piece ahead of the caller."""
    coming = client.receive_async(peer, f"{name}/0", **options)
    number = 0
    try:
        while (piece := coming.result()) is not None:
            number += 1
            coming = client.receive_async(peer, f"{name}/{number}", **options)
            for key in list(piece):
                yield key, piece.pop(key)
    except GeneratorExit:
        _leave(client, peer, name, number, coming, options)
        raise
    finally:
        coming.cancel()


def _leave(
    client: Client, peer: str, name: str, number: int, coming: Future[Any], options: dict[str, Any]
) -> None:
    """Declines the next piece, which tells the producer to stop."""
    coming.cancel()
    with contextlib.suppress(Error):
        if coming.exception() is None:
            if coming.result() is None:
                return
            number += 1
        step, timeout, namespace = options["step"], options["timeout"], options["namespace"]
        client.decline_async(peer, f"{name}/{number}", step, timeout=timeout, namespace=namespace)
