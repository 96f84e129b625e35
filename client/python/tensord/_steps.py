"""Each call is written once, as a method that starts it and returns what is left to do.

That is a `Request` for one operation, or `Steps` for several with some Python in between.
`blocking` finishes either in the calling thread, and a `Future` does so in the background.

A read claims its share without using it up. Whoever finishes the call confirms its last operation
as the value is handed over, and gives the share back if anything is raised instead. Python may run
a signal handler after any function call, so start an operation only right before handing it on.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar

from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Op

T = TypeVar("T")
P = ParamSpec("P")


class Awaited(Protocol):
    """An `Op`, or a loan's release. _native.pyi describes the methods."""

    confirmed: bool
    has_events: bool
    tag: int

    def wait(self, *, timeout: float | None = None) -> bool: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def hold(self) -> bool: ...
    def give_back(self) -> None: ...


# An operation; what makes the value from it, which may be called again after an interrupt; and
# whether the call is attended: it is not over until Python has done that, even if nobody asks.
Request: TypeAlias = tuple[Awaited, Callable[[Any], T], bool]
# Yields each operation that it waits for, and at least one. Steps are always attended.
Steps: TypeAlias = Generator[Awaited, None, T]
Started: TypeAlias = Request[T] | Steps[T]


class Deadline:
    """One timeout that several requests share. Without one, each has the daemon's default."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise InvalidArgumentError(f"a duration cannot be {timeout} seconds")
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)


def blocking(start: Callable[P, Started[T]]) -> Callable[P, T]:
    """The blocking form of a call. What it raises, it raises once its destination is quiet."""

    @functools.wraps(start)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        started: Any = start(*args, **kwargs)
        op: Any = None
        try:
            if started.__class__ is tuple:
                op, value_of, _ = started
                op.wait()
                value: T = value_of(op)
            else:
                try:
                    while True:
                        op = next(started)
                        op.wait()
                except StopIteration as stop:
                    value = stop.value
        except BaseException:
            if op is not None:
                op.cancel()
                op.wait()
                op.give_back()
            if started.__class__ is not tuple:
                started.close()
            raise
        op.confirmed = True  # with no call from here on, nothing can be raised
        return value

    return call


def complete(op: Op) -> Op:
    """Waits for an operation that has no share and no destination, and raises its failure."""
    op.wait()
    op.check()
    return op
