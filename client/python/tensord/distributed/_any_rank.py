"""A receive without a source: a thread looks for every rank's next message, and takes the first."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from .. import Error
from ._messages import POLL_INTERVAL, Receive
from ._peer import Peer, where_are
from ._work import Work

_RANKS_ASKED = 4  # where they are, after a timeout


class FromAnyRank(Work):
    """`next_from` names a rank's next message. `take` receives it, unless another receive has."""

    def __init__(
        self,
        rank: int,
        tensors: list[Any],
        peers: Mapping[int, Peer],
        next_from: Callable[[int], str],
        take: Callable[[int, str], Receive | None],
        timeout: float,
    ) -> None:
        super().__init__(rank, [], tensors)
        self._peers, self._next_from, self._take = peers, next_from, take
        self._deadline, self._unmatched = time.monotonic() + timeout, ""
        self._looks: dict[int, tuple[str, Any]] = {}
        self._matcher = threading.Thread(target=self._match, daemon=True)
        self._matcher.start()

    def _match(self) -> None:
        try:
            while not (self._messages or self._unmatched):
                self._unmatched = "" if self._take_one() else self._reason_to_give_up()
        except (Error, TypeError, ValueError) as error:
            self._unmatched = str(error)
        finally:
            for _, look in self._looks.values():
                look.cancel()

    def _take_one(self) -> bool:
        for rank, peer in self._peers.items():
            name, (old_name, old_look) = self._next_from(rank), self._looks.get(rank, ("", None))
            if name != old_name:
                if old_look:
                    old_look.cancel()
                # Given a list of hosts, it logs no failure when it is cancelled.
                self._looks[rank] = name, peer.td.stat_async([peer.address], name, timeout=math.inf)
        looks = [look for _, look in self._looks.values() if not (look.done() and look.exception())]
        if not looks:
            time.sleep(POLL_INTERVAL)
        concurrent.futures.wait(looks, POLL_INTERVAL, concurrent.futures.FIRST_COMPLETED)
        for rank, (name, look) in self._looks.items():
            if look.done() and not look.exception() and (receive := self._take(rank, name)):
                self._messages, self._source = [receive], rank
                return True
        return False

    def _reason_to_give_up(self) -> str:
        ends = {peer: peer.poll() for peer in self._peers.values()}
        if crash := next((end for end in ends.values() if end and end.is_crash), None):
            return crash.text
        present = [peer for peer, end in ends.items() if not end]
        if not present:
            return "all others have left the group"
        is_late = time.monotonic() > self._deadline
        return f"timed out\n{where_are(present[:_RANKS_ASKED])}" if is_late else ""

    def _finish(self, deadline: float) -> str | None:
        self._deadline = min(self._deadline, deadline)
        self._matcher.join()
        if self._messages:
            return super()._finish(deadline)
        return f"receive from any rank: {self._unmatched}"

    def is_completed(self) -> bool:
        return not self._matcher.is_alive() and super().is_completed()
