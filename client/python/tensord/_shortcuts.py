"""The commonest calls, on a plain tensor with no rare option, without the general machinery.

That machinery takes a quarter of a small tensor's round trip. Each shortcut wraps the general
method, and passes on whatever it does not handle.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._futures import Future, Steps, nanoseconds, wait_or_cancel
from ._native import MORE, READ, Op
from ._places import plain
from ._reading import STARTED
from ._refs import Ref, ref_of
from ._session import Session

Method = TypeVar("Method", bound=Callable[..., Any])


def _reference_of(op: Op) -> Steps[Ref]:
    yield op
    return ref_of(op)


def publishing(general: Method, *, blocks: bool) -> Method:
    @functools.wraps(general)
    def publish(
        self: Session, name: str, value: Any, step: int = 0, *, more: bool = False, **rest: Any
    ) -> Any:
        view = None if rest else plain(value)
        if view is None:
            return general(self, name, value, step, more=more, **rest)
        flags = STARTED | MORE if more else STARTED
        op = self._connection.publish(
            flags, self._here(), None, name, step, view, 0, 0, 0, None, None
        )
        if not blocks:
            return Future(self._dispatcher, _reference_of(op), op)
        wait_or_cancel(op)
        return ref_of(op)

    return cast(Method, publish)


def receiving(general: Method) -> Method:
    @functools.wraps(general)
    def receive(
        self: Session,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        **rest: Any,
    ) -> Any:
        if rest or name is None or not isinstance(source, str) or not (view := plain(out, True)):
            return general(self, source, name, step, out=out, timeout=timeout, **rest)
        op = self._connection.receive(
            STARTED, self._here(), None, name, step, source, None, READ, nanoseconds(timeout), view
        )
        wait_or_cancel(op)
        return out if op.entry() else None

    return cast(Method, receive)
