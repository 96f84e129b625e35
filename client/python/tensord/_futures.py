"""Futures: a call that is finished by whichever thread asks for its result or hears of an event."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from ._resizable import guarded
from ._standard_waits import StandardWaits, for_asyncio_wait
from ._steps import Awaited, Deadline, Started, Steps
from ._tensors import mark_written
from .errors import CancelledError, Error

if TYPE_CHECKING:
    from ._native import Connection, Op

T = TypeVar("T")
P = ParamSpec("P")


class Watchers(dict[int, Callable[[], None]]):
    """What to call for each operation's events, by its tag.

    The connection refers to this, so a future that is being watched lives until it has ended.
    """

    def __init__(self) -> None:
        self.lent: dict[int, tuple[Op | None, object]] = {}

    def lend(self, tensors: object, start: Callable[[], Op]) -> Op:
        """Keeps GPU memory allocated until its release, whatever becomes of the loan's object."""
        self.lent[id(tensors)] = None, tensors  # in case of an interrupt as it starts
        try:
            op = start()
        except Exception:
            del self.lent[id(tensors)]
            raise
        self.lent[op.tag] = op, self.lent.pop(id(tensors))[1]
        op.has_events = True
        return op

    def on_event(self, tag: int) -> None:
        """Runs on the library's progress thread."""
        if self.lent and (op := self.lent.get(tag, (None,))[0]) and op.release():
            self.lent.pop(tag, None)
        if watcher := self.get(tag):
            watcher()


class Owner(Protocol):
    """A client, as its futures see it."""

    _connection: Connection
    _watchers: Watchers


class Release:
    """The release of a lent publish, as something to wait for. It has no share to confirm."""

    confirmed = False

    def __init__(self, op: Op) -> None:
        self.op, self.tag = op, op.tag

    def _ask_for_events(self, wanted: bool) -> None:
        self.op.has_events = wanted

    has_events: Any = property(fset=_ask_for_events)

    def wait(self, *, timeout: float | None = None) -> bool:
        return self.op.wait_released(timeout=timeout)

    def done(self) -> bool:
        return self.op.release() != 0

    def cancel(self) -> None:
        """A release cannot be cancelled. `Client.drop` brings it about."""

    def hold(self) -> bool:
        return False

    def give_back(self) -> None:
        pass


class Future(StandardWaits, Generic[T]):
    """An operation in progress. Ask for its `result()` from any thread, or `await` it.

    It also works in `asyncio.wait`, and in `concurrent.futures.wait` and `as_completed`.
    """

    # A future ends in two stages. First it gets its outcome: a value or an error. Then it settles:
    # it confirms its share or gives it back, and is done. While a caller waits in `await` or
    # `result`, and so might still be cancelled, settling is left to that caller.

    _awaited: Awaited | None = None  # None once it has settled
    _value_of: Callable[[Any], T] | None = None  # it has this or `_steps`
    _steps: Steps[T] | None = None
    _attended = False  # the share is confirmed only once there is a value
    _watched = False  # the progress thread moves it on
    _tag = 0  # its entry in the watchers, if it has one
    _cancelling = False
    _has_outcome = False
    _error: BaseException | None = None
    _value: T
    _out: Any = None
    _holders: tuple[Callable[[], None], ...] = ()  # for each waiting caller, what wakes it
    _callbacks: tuple[Callable[[Future[T]], object], ...] = ()

    def __init__(self, owner: Owner) -> None:
        self._owner = owner  # freeing the client would cancel the operation
        self._lock = threading.Lock()

    def done(self) -> bool:
        while (awaited := self._awaited) is not None and awaited.wait(timeout=0):
            self._advance(awaited)
        return self._awaited is None

    def result(self, timeout: float | None = None) -> T:
        """Waits for the end. TimeoutError after `timeout` seconds leaves the operation running."""
        if error := self.exception(timeout):
            raise error
        return self._value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (awaited := self._awaited) is not None and awaited.done():
            self._advance(awaited)
        if self._awaited is not None:
            self._wait(Deadline(timeout))
        if self._awaited is not None:
            raise TimeoutError(f"the operation is still in progress after {timeout} s")
        return self._error

    def cancel(self) -> bool:
        """Asks a receive to end now, and leave its share. False means that it is too late.

        Its `out` may be written until the future is done.
        """
        with self._lock:
            if self._awaited is None:
                return False
            self._cancelling = True
            self._watched |= self._awaited.hold()  # so that a share is given back unasked
            self._awaited.cancel()
        self._advance()
        return self._awaited is not None or isinstance(self._error, CancelledError)

    def cancelled(self) -> bool:
        return self._cancelling and self.done() and isinstance(self._error, CancelledError)

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback(future)` at the end, in whichever thread sees it. Keep it short."""
        callback = for_asyncio_wait(callback)
        with self._lock:
            self._callbacks += (callback,)
            self._watched = True
        self._advance()

    def remove_done_callback(self, callback: Callable[[Future[T]], object]) -> int:
        """Returns how often `callback` was still waiting to be called."""
        with self._lock:
            before = self._callbacks
            self._callbacks = tuple(each for each in before if each != callback)
            return len(before) - len(self._callbacks)

    def __await__(self) -> Generator[Any, None, T]:
        return self._in_asyncio().__await__()

    async def _in_asyncio(self) -> T:
        import asyncio

        if self.done():
            return self.result()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(ended.set)
            except RuntimeError:  # the loop is closed, so this task waits no more
                self._unhold(wake)

        self._watched = True
        try:
            self._hold(wake)
            self._advance()
            if not self._has_outcome:
                await ended.wait()
            return self.result()
        except asyncio.CancelledError:
            if not isinstance(self._awaited, Release) and self.cancel():
                await ended.wait()  # until the destination is quiet
            raise
        finally:
            self._unhold(wake)

    def _wait(self, deadline: Deadline) -> None:
        def wake() -> None:
            """The library wakes this thread."""

        interrupted_at_the_end = False
        try:
            self._hold(wake)
            while (awaited := self._awaited) and awaited.wait(timeout=deadline.left()):
                self._advance(awaited)
        except BaseException:
            interrupted_at_the_end = (awaited := self._awaited) is not None and awaited.done()
            raise
        finally:
            # The interrupt may take the only reference to this future with it. Then the share goes
            # back, and otherwise the next look at the future confirms it.
            self._unhold(wake, stay_unconfirmed=interrupted_at_the_end and not self._watched)

    def _hold(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._holders += (wake,)
            if self._awaited is not None:
                self._awaited.hold()

    def _unhold(self, wake: Callable[[], None], stay_unconfirmed: bool = False) -> None:
        with self._lock:
            self._holders = tuple(each for each in self._holders if each is not wake)
            if self._awaited is None or stay_unconfirmed:
                return
            if not (self._holders or self._attended or self._cancelling):
                self._awaited.confirmed = True
        self._advance()

    def _advance(self, finished: Awaited | None = None) -> None:
        """Goes as far as it can without waiting. A caller that wants the result has `finished`."""
        callbacks: tuple[Callable[[Future[T]], object], ...] = ()
        with self._lock:
            had_outcome = self._has_outcome
            while not self._has_outcome and (awaited := self._awaited):
                if self._watched:
                    self._watch(awaited)
                if awaited is not finished and not awaited.done():
                    return
                if self._steps:
                    self._take_step(self._steps)
                elif self._value_of:
                    self._make_value(self._value_of)
            holders = self._holders
            if finished or not holders or self._error or self._cancelling:
                self._settle()
                callbacks, self._callbacks = self._callbacks, ()
        for wake in () if had_outcome and finished else holders:
            wake()
        if callbacks:
            self._call_back(callbacks)
        if self._error and not had_outcome and _is_interrupt(self._error):
            raise self._error  # since it is not meant for this future alone

    def _watch(self, awaited: Awaited | None) -> None:
        """In place of what it watched before. It makes no call, so no interrupt can split it."""
        watchers = self._owner._watchers
        if self._tag in watchers and (awaited is None or self._tag != awaited.tag):
            del watchers[self._tag]
        if awaited is not None:
            self._tag = awaited.tag
            watchers[awaited.tag] = self._advance
            awaited.has_events = True

    def _take_step(self, steps: Steps[T]) -> None:
        previous = self._awaited  # no other operation can get its tag while it lives
        try:
            self._awaited = next(steps)
            self._watch(self._awaited)
            if self._cancelling:
                self._awaited.cancel()
        except StopIteration as stop:
            self._value, self._has_outcome = stop.value, True
        except BaseException as error:
            self._error, self._has_outcome = error, True
            if self._awaited and self._awaited is not previous:  # an interrupt came as it began
                self._awaited.cancel()
                self._awaited.wait()
            steps.close()

    def _make_value(self, value_of: Callable[[Any], T]) -> None:
        try:
            self._value, self._has_outcome = value_of(self._awaited), True
        except Error as error:
            self._error, self._has_outcome = error, True
        except BaseException:
            # The share may be used up already. If a second try works, this came from a signal
            # handler: the caller gets it, and the future keeps its value.
            try:
                self._value, self._has_outcome = value_of(self._awaited), True
            except BaseException as error:
                self._error, self._has_outcome = error, True
                return
            raise

    def _settle(self) -> None:
        if (last := self._awaited) is None:
            return
        mark_written(self._out)  # again, for what autograd has saved since the start
        if self._cancelling and self._error is None and last.hold():
            self._error = CancelledError("the reader cancelled it")
            del self._value
        if self._error is None:
            last.confirmed = True
        else:
            last.give_back()
        if self._tag:
            self._watch(None)
        self._awaited = self._value_of = self._steps = self._out = None

    def _call_back(self, callbacks: tuple[Callable[[Future[T]], object], ...]) -> None:
        interrupt = None
        for callback in callbacks:
            try:
                callback(self)
            except BaseException as error:
                if _is_interrupt(error):
                    interrupt = error
                else:
                    logging.getLogger("tensord").exception("a future's callback failed")
        if interrupt:
            raise interrupt


def _is_interrupt(error: BaseException) -> bool:
    """Whether it may come from a signal handler. Those run only in the main thread."""
    is_main_thread = threading.get_ident() == threading.main_thread().ident
    return is_main_thread and isinstance(error, KeyboardInterrupt | SystemExit)


def release_of(owner: Owner, op: Op, reason_of: Callable[[Release], str]) -> Future[str]:
    future: Future[str] = Future(owner)
    future._awaited, future._value_of = Release(op), reason_of
    return future


AnOwner = TypeVar("AnOwner", bound=Owner)


def in_background(
    start: Callable[Concatenate[AnOwner, P], Started[T]],
) -> Callable[Concatenate[AnOwner, P], Future[T]]:
    """The form of a method that returns a future."""

    @functools.wraps(start)
    def call(self: AnOwner, /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future(self)
        if "out" in kwargs:
            future._out = kwargs["out"]
            kwargs["out"] = guarded(self._connection, future._out)
        started: Any = start(self, *args, **kwargs)
        if started.__class__ is not tuple:
            future._steps, future._attended = started, True
        else:
            future._awaited, future._value_of, future._attended = started
            if not future._attended:
                started[0].confirmed = True  # until somebody waits
                return future
        future._watched = True
        try:
            if future._steps:
                future._awaited = next(started)  # here, so that a wrong argument raises here
            future._watch(future._awaited)
        except BaseException:
            if future.cancel():
                future.exception()
            elif started.__class__ is not tuple:
                started.close()
            raise
        return future

    return call
