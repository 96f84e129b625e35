"""Following a name from step to step."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _flows
from ._futures import Owner, in_background
from ._refs import Received
from ._steps import Steps, blocking
from ._wanted import Wanted

if TYPE_CHECKING:
    from . import _native
    from ._native import Site


class Subscription:
    """Made by `Client.subscribe`. Use it in a `for` or an `async for` loop, one step at a time.

    Nothing moves between steps, and `out` is written only while the loop waits for the next. After
    an exception it can be used again.
    """

    def __init__(
        self,
        client: Owner,
        handle: _native.Subscription,
        *,
        out: Any,
        wanted_of: Callable[..., Wanted],
        here: Callable[[], Site],
        **options: Any,
    ) -> None:
        self._client = client  # freeing it would end the subscription
        self._connection, self._watchers = client._connection, client._watchers
        self._handle, self._out, self._wanted_of = handle, out, wanted_of
        self._here, self._options = here, options

    def _next(self, *, out: Any) -> Steps[Received]:
        wanted = self._wanted_of(out=out)
        where = {"subscription": self._handle, "keys": wanted.names()}
        return _flows.gather(
            self._connection, where, wanted, site=self._here(), details=True, **self._options
        )

    _next_now = blocking(_next)
    _next_later = in_background(_next)

    def __iter__(self) -> Subscription:
        return self

    def __next__(self) -> Received:
        return self._next_now(out=self._out)

    def __aiter__(self) -> Subscription:
        return self

    async def __anext__(self) -> Received:
        return await self._next_later(out=self._out)
