"""`with td.producing(...)`."""

from __future__ import annotations

import contextlib
from types import TracebackType

from . import _native
from ._futures import complete
from ._sites import NO_SITE, Sites, printable
from .errors import Error, as_failure


class Promise:
    """Says that this process will publish under a prefix at a step. See `Client.producing`."""

    def __init__(
        self, connection: _native.Connection, sites: Sites, key: tuple[str | None, str, int]
    ) -> None:
        self._connection, self._sites, self._key = connection, sites, key
        self._op: _native.Op | None = None

    def __enter__(self) -> None:
        self._op = complete(self._connection.promise(_native.ASYNC, self._sites.here(), *self._key))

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
            complete(op.finish(_native.ASYNC, NO_SITE, None, None, 0, 0, ""))
            return
        code, message = as_failure(error)
        with contextlib.suppress(Error):  # the caller's own exception matters more
            site = self._sites.of_exception(error)
            complete(op.finish(_native.ASYNC, site, None, None, 0, code, printable(message)))
