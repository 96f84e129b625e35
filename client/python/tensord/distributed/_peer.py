"""Another rank of the group: whether it is still there, and where in its code."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import Client, Error, Future, NotFoundError, UnavailableError

ANSWER_TIMEOUT = 10.0

_LOOK_INTERVAL = 0.25


class End(NamedTuple):
    text: str
    is_crash: bool  # not so if the rank left in good order, or if its daemon is simply gone


class Peer:
    """`rank` is its number in the whole job. _presence.py has the other side of these names."""

    def __init__(self, td: Client, timeout: float, rank: int, address: str, prefix: str) -> None:
        self.td, self.timeout = td, timeout
        self.rank, self.address, self.prefix = rank, address, prefix
        self.end: End | None = None
        self._look: Future[Any] | None = None
        self._looked_at = 0.0

    def poll(self) -> End | None:
        """What is known of its end. It never waits, and asks again now and then."""
        if not self.end and (self._look is None or self._look.done()):
            if time.monotonic() - self._looked_at > _LOOK_INTERVAL:
                self.look()
        return self.end

    def look(self) -> None:
        self._looked_at = time.monotonic()
        self._look = self.ask("end", wait=False, timeout=self.timeout)
        self._look.add_done_callback(self._learn)

    def await_look(self) -> None:
        if self._look:
            is_done_within(self._look, ANSWER_TIMEOUT / 10)

    def ask(self, name: str, step: int = 0, **options: Any) -> Future[Any]:
        return self.td.receive_async(self.address, self.prefix + name, step, **options)

    def _learn(self, look: Future[Any]) -> None:
        error = look.exception()
        if self.end or (isinstance(error, NotFoundError) and not is_from_rank(error)):
            return
        if isinstance(error, UnavailableError) and not is_from_rank(error):
            self.end = End(f"rank {self.rank} is gone, with its daemon: {error.message}", False)
        elif error:
            self.end = End(f"rank {self.rank} has failed: {error}", True)
        elif stack := look.result()["stack"]:
            self.end = End(f"rank {self.rank} has left the group at\n{stack}", False)
        else:
            self.end = End(f"rank {self.rank} has exited", False)


def is_from_rank(error: Error) -> bool:
    """The other rank's own exception comes in whatever class fits it."""
    return bool((error.details.get("producer") or {}).get("role") == "failed")


def where_are(peers: Sequence[Peer]) -> str:
    options: dict[str, Any] = {"timeout": ANSWER_TIMEOUT, "fail_fast": True}
    bells = [peer.ask("bell", newest=True, details=True, **options) for peer in peers]
    answers = [
        bell if bell.exception() else peer.ask("where", bell.result().step, **options)
        for peer, bell in zip(peers, bells)
    ]
    return "\n".join(map(_text_of, peers, answers))


def _text_of(peer: Peer, answer: Future[Any]) -> str:
    try:
        return f"rank {peer.rank} is now at\n{answer.result()['stack'].rstrip()}"
    except Error as error:
        return (
            f"rank {peer.rank} does not say where it is, so it may be stopped, cut off or holding "
            f"the GIL: {error.message}"
        )


def is_done_within(future: Future[Any], seconds: float) -> bool:
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True
