"""What `asyncio.wait` and `concurrent.futures.wait` expect of a future, beyond its methods."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

Callback: TypeAlias = Callable[[Any], object]


class _WaitState:
    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.state: str = concurrent.futures._base.RUNNING
        self.waiters: list[Any] = []

    def finish(self, future: Any) -> None:
        with self.condition:
            self.state = concurrent.futures._base.FINISHED
            for waiter in self.waiters:
                if future.cancelled():
                    waiter.add_cancelled(future)
                elif future.exception():
                    waiter.add_exception(future)
                else:
                    waiter.add_result(future)


class StandardWaits:
    """The three attributes that `concurrent.futures.wait` and `as_completed` use."""

    add_done_callback: Callable[..., None]

    @property
    def _condition(self) -> threading.Condition:
        return self._wait_state().condition

    @property
    def _state(self) -> str:
        return self._wait_state().state

    @property
    def _waiters(self) -> list[Any]:
        return self._wait_state().waiters

    def _wait_state(self) -> _WaitState:
        """Made on demand, since it costs as much as a small publish."""
        state: _WaitState | None = vars(self).get("_made_wait_state")
        if state is None:
            state = vars(self).setdefault("_made_wait_state", new := _WaitState())
            if state is new:
                self.add_done_callback(state.finish)
        return state


class _InLoop:
    """A callback that is passed on to the event loop in which it was added."""

    def __init__(self, callback: Callback) -> None:
        import asyncio

        self._callback, self._loop = callback, asyncio.get_running_loop()

    def __call__(self, future: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._callback, future)

    def __eq__(self, other: object) -> bool:
        return self._callback == other


def for_asyncio_wait(callback: Callback) -> Callback:
    """`asyncio.wait` takes any future for one of its own, whose callbacks run in the loop."""
    if getattr(callback, "__module__", None) == "asyncio.tasks":
        return _InLoop(callback)
    return callback
