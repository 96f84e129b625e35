"""`with td.producing(...)`."""

from __future__ import annotations

import contextlib
import functools
from types import TracebackType

from . import _native
from ._origins import origin_of
from ._sites import Sites
from ._sources import printable
from ._steps import complete
from .errors import Error, as_failure


class Promise:
    """Says that this process will publish under a prefix at a step. See `Client.producing`."""

    def __init__(
        self,
        connection: _native.Connection,
        sites: Sites,
        *,
        namespace: str | None,
        prefix: str,
        step: int,
    ) -> None:
        self._sites = sites
        self._start = functools.partial(
            connection.promise, namespace=namespace, name=prefix, step=step
        )
        self._op: _native.Op | None = None

    def __enter__(self) -> None:
        self._op = complete(self._start(site=self._sites.here()))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        op, self._op = self._op, None
        if op is None:
            return
        if error is None:
            complete(op.finish())
        else:
            fail_readers(op, self._sites, error)


def fail_readers(op: _native.Op, sites: Sites, error: BaseException) -> None:
    """Ends a promise or a stream with `error`, and the stack where that was raised."""
    code, message = as_failure(error)
    with contextlib.suppress(Error):  # the caller's own exception matters more
        site, origin = sites.of_exception(error), origin_of(error)
        complete(op.finish(site=site, code=code, message=printable(message), origin=origin))
