"""This rank, as the others of its group see it.

It promises everything under its prefix, so its exception or death fails whoever waits for it.
Three names there are not messages:

  end    The stack at which the rank left the group in good order.
  bell   A lent byte. A peer's read releases the loan, which wakes a thread of this rank.
  where  That thread's answer, at the bell's step: the stack of this rank.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import secrets
import sys
import threading
import traceback
from types import FrameType

from .. import Client, Error, NotFoundError
from ._peer import ANSWER_TIMEOUT, Peer, is_done_within, where_are

_BELL_TTL = 600.0  # renewed while the rank lives


class Presence:
    def __init__(self, td: Client, is_private: bool, rank: int, timeout: float) -> None:
        self.rank, self.prefix = rank, f"torch.distributed/{secrets.token_hex(8)}/"
        self.partners: set[Peer] = set()
        self._td, self._is_private, self._timeout = td, is_private, timeout
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._has_left, self._leaving = False, threading.Lock()
        self._promise = td.producing(self.prefix)
        self._promise.__enter__()
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._at_exit)
        threading.Thread(target=self._answer_bells, name="tensord bell", daemon=True).start()

    def leave(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        with self._leaving:
            if self._has_left:
                return
            self._has_left = True
        atexit.unregister(self._at_exit)
        if isinstance(error, SystemExit) and not error.code:
            error = None
        with contextlib.suppress(Error):  # without a daemon there is nobody to tell
            if error is None:
                for peer in self.partners.copy():
                    peer.await_look()  # or the daemons would log that it was cut short
                self._tell("end", 0, sys._getframe(), self._timeout)
            self._promise.__exit__(None, error, None)
            with contextlib.suppress(NotFoundError):
                self._td.drop(self.prefix + "bell", None)
            if error is not None and self._is_private:
                # The news ends with the daemon. A rank whose bell is rung looks at its partners.
                where_are([peer for peer in self.partners.copy() if not peer.end])

    def _at_exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        self.leave(None if uncaught is self._earlier_error else uncaught)

    def _answer_bells(self) -> None:
        with contextlib.suppress(Error):
            byte = self._td.empty(1, "uint8").zero_()
            for step in itertools.count():
                with self._leaving:
                    if self._has_left:
                        return
                    name = self.prefix + "bell"
                    bell = self._td.publish(name, byte, step, lend=True, ttl=_BELL_TTL)
                while not is_done_within(bell.released, _BELL_TTL / 10):
                    self._td.renew(bell)
                if bell.released.result() == "read":
                    self._answer(step)

    def _answer(self, step: int) -> None:
        partners = self.partners.copy()
        for peer in partners:
            peer.look()
        for peer in partners:
            peer.await_look()
        frames = sys._current_frames()
        frame = frames.get(self._thread) or frames.get(threading.main_thread().ident or 0)
        self._tell("where", step, frame, ANSWER_TIMEOUT)

    def _tell(self, name: str, step: int, frame: FrameType | None, ttl: float) -> None:
        frames = traceback.extract_stack(frame) if frame else []
        theirs = [f for f in frames if os.path.dirname(f.filename) != os.path.dirname(__file__)]
        told = {"stack": "".join(traceback.format_list(theirs))}
        ref = self._td.publish(self.prefix + name, told, step, keep=True, ttl=ttl)
        self._td.receive(ref)  # or the daemon would log that it expired unread
