"""Each operation is written once, as a generator that yields what it waits for.

`run` drives one to its end in the calling thread. A `Future` drives one from whichever thread asks
for its result, and from the connection's background thread where nobody does.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar

from . import _native
from .errors import CancelledError, InvalidArgumentError

T = TypeVar("T")
P = ParamSpec("P")

_FOREVER = 1 << 62
_POLL_NS = 1_000_000_000


def nanoseconds(seconds: float | None) -> int:
    """For the library, to which 0 means its default."""
    if seconds is None:
        return 0
    if not seconds >= 0:
        raise InvalidArgumentError(f"a duration cannot be {seconds} seconds")
    return max(int(min(seconds * 1e9, _FOREVER)), 1)


class Deadline:
    """One timeout that several requests share. Without one, each has the daemon's default."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic_ns() + nanoseconds(timeout)

    def left(self) -> int:
        return 0 if self._end is None else max(self._end - time.monotonic_ns(), 1)


class Waitable(Protocol):
    def wait(self, timeout: int = ..., /) -> bool: ...
    def done(self) -> bool: ...
    def id(self) -> int: ...
    def cancel(self) -> None: ...


class Release:
    """The release of a lent publish, as something to wait for."""

    def __init__(self, op: _native.Op) -> None:
        self._op = op

    def wait(self, timeout: int = _FOREVER, /) -> bool:
        return self._op.wait_released(timeout)

    def done(self) -> bool:
        return self._op.release() != 0

    def id(self) -> int:
        return self._op.id()

    def cancel(self) -> None:
        """Only dropping the tensor hastens its release."""


class Unattended:
    """Yielded first by steps that can end without the client's help, which then need no thread."""


UNATTENDED = Unattended()

Steps: TypeAlias = Generator[Waitable | Unattended, None, T]


def quieten(ops: list[_native.Op]) -> Steps[None]:
    """Cancels receives, and ends once nothing writes to their destinations."""
    for op in ops:
        op.cancel()
    yield from ops


def run(steps: Steps[T]) -> T:
    """If a signal handler raises, the steps are cancelled and wound up before that is passed on."""
    try:
        while True:
            awaited = next(steps)
            if isinstance(awaited, Unattended):
                continue
            try:
                awaited.wait()
            except BaseException:
                _wind_up(steps, awaited)
                raise
    except StopIteration as stop:
        value: T = stop.value
        return value


def wait_or_cancel(op: _native.Op) -> None:
    """What `run` does, for one operation."""
    try:
        op.wait()
    except BaseException:
        op.cancel()
        op.wait()
        raise


def ended(op: _native.Op) -> Steps[_native.Op]:
    yield op
    op.check()
    return op


def complete(op: _native.Op) -> _native.Op:
    """Waits for `op`, and raises its failure."""
    return run(ended(op))


def _wind_up(steps: Steps[Any], awaited: Waitable | Unattended) -> None:
    with contextlib.suppress(Exception):
        while True:
            if not isinstance(awaited, Unattended):
                awaited.cancel()
                awaited.wait()
            awaited = next(steps)


class Dispatcher:
    """The background thread. It starts when first needed, and sleeps while nothing is watched."""

    def __init__(self, connection: _native.Connection) -> None:
        self._connection = connection
        self._watched: dict[int, Callable[[], None]] = {}
        self._wanted = threading.Event()
        self._started = threading.Lock()
        self._closed = False

    def watch(self, awaited: Waitable, callback: Callable[[], None]) -> None:
        """Calls back once `awaited` has news. The caller checks for news that came before."""
        self._watched[awaited.id()] = callback
        if not self._wanted.is_set():
            self._wanted.set()
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="tensord", daemon=True).start()

    def forget(self, awaited: Waitable) -> None:
        self._watched.pop(awaited.id(), None)

    def stop(self) -> None:
        self._closed = True
        self._wanted.set()

    def finish_watched(self) -> None:
        """After the connection has closed, when everything has ended."""
        for callback in list(self._watched.values()):
            callback()

    def _serve(self) -> None:
        while not self._closed:
            if self._watched:
                self._dispatch()
                continue
            self._wanted.clear()
            if not self._watched and not self._closed:
                self._wanted.wait()

    def _dispatch(self) -> None:
        for op_id in self._connection.poll(_POLL_NS):
            if callback := self._watched.get(op_id):
                callback()


class Future(Generic[T]):
    """An operation in progress. Ask for its `result()` from any thread, or `await` it."""

    _cancelling = _watched = False
    _error: BaseException | None = None
    _value: T

    def __init__(
        self, dispatcher: Dispatcher, steps: Steps[T], unattended: Waitable | None = None
    ) -> None:
        """With `unattended`, the steps begin only once that has ended."""
        self._dispatcher = dispatcher
        self._steps = steps
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[Future[T]], object]] = []
        self._awaited = unattended
        if unattended:
            return
        # Outside _advance, so that a wrong argument raises in the caller.
        first = next(steps)
        self._watched = not isinstance(first, Unattended)
        self._awaited = self._next() if isinstance(first, Unattended) else first
        if self._watched:
            self._advance()

    def done(self) -> bool:
        return self._wait(0)

    def result(self, timeout: float | None = None) -> T:
        """Waits for the end. TimeoutError after `timeout` seconds leaves the operation running."""
        if error := self.exception(timeout):
            raise error
        return self._value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._wait(timeout):
            raise TimeoutError(f"the operation is still in progress after {timeout} s")
        return self._error

    def cancel(self) -> bool:
        """Asks a receive to end now, and says whether it was still in progress.

        It may yet succeed, and its `out` may be written until the future is done.
        """
        with self._lock:
            self._cancelling = True
            if self._awaited is not None:
                self._awaited.cancel()
            return self._awaited is not None

    def cancelled(self) -> bool:
        return self._cancelling and self.done() and isinstance(self._error, CancelledError)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback(future)` at the end, in whichever thread sees it. Keep it short."""
        with self._lock:
            self._callbacks.append(callback)
            self._watched = True
        self._advance()

    def __await__(self) -> Generator[Any, None, T]:
        return self._in_asyncio().__await__()

    async def _in_asyncio(self) -> T:
        import asyncio

        if not self.done():
            loop, over = asyncio.get_running_loop(), asyncio.Event()
            self.add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(over.set)
            )
            try:
                await over.wait()
            except asyncio.CancelledError:
                if not isinstance(self._awaited, Release) and self.cancel():
                    await over.wait()  # until the destination is quiet
                raise
        return self.result()

    def _wait(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else Deadline(timeout)
        while (awaited := self._awaited) is not None:
            if not (awaited.wait(deadline.left()) if deadline else awaited.wait()):
                return False
            self._advance(awaited)
        return True

    def _next(self) -> Waitable:
        while isinstance(awaited := next(self._steps), Unattended):
            pass
        return awaited

    def _advance(self, finished: Waitable | None = None) -> None:
        with self._lock:
            while (awaited := self._awaited) is not None:
                if self._watched:
                    self._dispatcher.watch(awaited, self._advance)
                if awaited is not finished and not awaited.done():
                    return
                if self._watched:
                    self._dispatcher.forget(awaited)
                self._step()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                logging.getLogger("tensord").exception("a future's callback failed")

    def _step(self) -> None:
        try:
            self._awaited = self._next()
            if self._cancelling:
                self._awaited.cancel()
        except StopIteration as stop:
            self._value = stop.value
            self._awaited = None
        except BaseException as error:
            self._error = error
            self._awaited = None


class HasDispatcher(Protocol):
    _dispatcher: Dispatcher


Owner = TypeVar("Owner", bound=HasDispatcher)


def blocking(steps: Callable[P, Steps[T]]) -> Callable[P, T]:
    """The blocking form of a method that is written as steps."""

    @functools.wraps(steps)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(steps(*args, **kwargs))

    return call


def in_background(
    steps: Callable[Concatenate[Owner, P], Steps[T]],
) -> Callable[Concatenate[Owner, P], Future[T]]:
    """The form that returns a future."""

    @functools.wraps(steps)
    def call(self: Owner, /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return Future(self._dispatcher, steps(self, *args, **kwargs))

    return call
