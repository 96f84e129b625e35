"""One tensor on its way, and the words that blame the rank at the other end."""

from __future__ import annotations

import abc
import contextlib
import time
from typing import Any

from .. import DeadlineExceededError, Future, InvalidArgumentError, NotFoundError, UnavailableError
from ._peer import Peer, is_done_within, is_from_rank, where_are

POLL_INTERVAL = 0.05  # between looks at whether the other rank is still there

_LAST_MESSAGE_GRACE = 2.0  # the news that a rank has left can overtake its last message


class Message(abc.ABC):
    verb: str
    peer: Peer
    future: Future[Any]

    @abc.abstractmethod
    def stop(self) -> None:
        """Returns once nothing uses the tensor."""

    @abc.abstractmethod
    def fault(self) -> str | None:
        """Why it failed, once it is done."""

    def finish(self, deadline: float) -> str | None:
        """Waits, and returns why it failed."""
        while not is_done_within(self.future, POLL_INTERVAL):
            if end := self.peer.poll():
                if end.is_crash or not is_done_within(self.future, _LAST_MESSAGE_GRACE):
                    self.stop()
                    return self.fault() and end.text
            elif time.monotonic() > deadline:
                self.stop()
                return self.fault() and f"the wait timed out\n{where_are([self.peer])}"
        return self.fault()


class Send(Message):
    """A loan, whose release says that the tensor has been received."""

    verb = "send to"

    def __init__(self, peer: Peer, name: str, tensor: Any) -> None:
        self.peer, self._name, self._tensor = peer, name, tensor
        self.future = peer.td.publish(name, tensor, lend=True, ttl=peer.timeout).released

    def stop(self) -> None:
        with contextlib.suppress(NotFoundError, UnavailableError):
            self.peer.td.drop(self._name)
        self.future.exception()

    def fault(self) -> str | None:
        self._tensor = None
        if error := self.future.exception():
            return str(error)
        if (reason := self.future.result()) == "expired":
            return f"timed out after {self.peer.timeout:g} s\n{where_are([self.peer])}"
        return None if reason == "read" else f"the message was not read, but {reason}"


class Receive(Message):
    verb = "receive from"

    def __init__(self, peer: Peer, name: str, tensor: Any) -> None:
        self.peer = peer
        self.future = peer.td.receive_async(peer.address, name, out=tensor, timeout=peer.timeout)

    def finish(self, deadline: float) -> str | None:
        was_pending = not self.future.done()
        if not (fault := super().finish(deadline)) and was_pending:
            # A daemon holds the confirmation of a small read back for milliseconds, unless a
            # request goes the same way. The sender is waiting for it.
            self.peer.look()
        return fault

    def stop(self) -> None:
        self.future.cancel()
        self.future.exception()

    def fault(self) -> str | None:
        error = self.future.exception()
        is_late = isinstance(error, DeadlineExceededError) and not is_from_rank(error)
        # The mismatch of a large tensor is found in this process, so no daemon reports the send.
        if is_late or (isinstance(error, InvalidArgumentError) and not error.report):
            return f"{error}\n{where_are([self.peer])}"
        if isinstance(error, UnavailableError) and (end := self.peer.end):
            return end.text  # which its daemon is no longer there to say
        return None if error is None else str(error)
