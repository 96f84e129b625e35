"""The part of a client that edits and asks about this host's table."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _native
from ._futures import complete, nanoseconds
from ._reading import STARTED
from ._session import Session
from ._sites import NO_SITE, printable
from .errors import as_failure

if TYPE_CHECKING:
    from ._native import Site


class Archive(NamedTuple):
    """A TorchScript archive that the daemon holds as a debug table."""

    table: int

    def site(self, handle: int) -> Site:
        """For the `site` argument of a call, in place of its Python stack."""
        return self.table, handle


class Table(Session):
    def fail(
        self,
        name: str,
        error: BaseException,
        step: int = 0,
        *,
        ttl: float | None = None,
        namespace: str | None = None,
        site: Site | None = None,
    ) -> None:
        """Answers present and future readers with `error`, and the stack where it was raised."""
        self._fail(0, (namespace, name, step), error, ttl, site)

    def abort(
        self,
        prefix: str,
        error: BaseException,
        step: int = 0,
        *,
        ttl: float | None = None,
        namespace: str | None = None,
        site: Site | None = None,
    ) -> None:
        """`fail` for every name under `prefix`, which also frees that step's tensors."""
        self._fail(_native.PREFIX, (namespace, prefix, step), error, ttl, site)

    def _fail(
        self,
        flags: int,
        key: tuple[str | None, str, int],
        error: BaseException,
        ttl: float | None,
        site: Site | None,
    ) -> None:
        if not isinstance(error, BaseException):
            raise TypeError(f"`error` must be an exception, not {type(error).__name__}")
        code, message = as_failure(error)
        site = site or self._sites.of_exception(error)
        rest = code, printable(message), nanoseconds(ttl)
        complete(self._connection.fail(flags | STARTED, site, *key, *rest))

    def drop(self, name: str, step: int | None = 0, *, namespace: str | None = None) -> int:
        """Removes one step of `name`, or with None every step, and says how many there were."""
        return self._remove(_native.ALL_STEPS if step is None else 0, namespace, name, step or 0)

    def clear(self, prefix: str, *, namespace: str | None = None) -> int:
        """Forgets every tensor and failure under `prefix`, at all steps, for a restarted job."""
        return self._remove(_native.PREFIX, namespace, prefix, 0)

    def _remove(self, flags: int, namespace: str | None, name: str, step: int) -> int:
        op = self._connection.remove(flags | STARTED, self._here(), namespace, name, step)
        return complete(op).count()

    def ls(self, prefix: str = "", *, namespace: str | None = None) -> list[dict[str, Any]]:
        """The keys under `prefix`, as `tensorctl ls --json` has them."""
        pages = [self._query("list", None, None, namespace, prefix)]
        while after := pages[-1].get("next"):
            pages.append(self._query("list", after, None, namespace, prefix))
        return [key for page in pages for key in page["tensors"]]

    def status(self) -> dict[str, Any]:
        """What `tensorctl status --json` prints. So it is with `failures`, `waits` and `ping`."""
        return self._query("status")

    def failures(self) -> dict[str, Any]:
        return self._query("failures")

    def waits(self) -> dict[str, Any]:
        return self._query("waits")

    def ping(self, peer: str, *, timeout: float | None = None) -> dict[str, Any]:
        return self._query("ping", peer, timeout)

    def _query(
        self,
        topic: str,
        argument: str | None = None,
        timeout: float | None = None,
        namespace: str | None = None,
        prefix: str | None = None,
    ) -> dict[str, Any]:
        key = namespace, prefix, 0
        op = self._connection.query(STARTED, NO_SITE, *key, topic, argument, nanoseconds(timeout))
        answer: dict[str, Any] = json.loads(complete(op).json())
        return answer

    def add_archive(self, archive: str | os.PathLike[str] | bytes) -> Archive:
        """Makes a TorchScript archive with a handle map, as a path or as bytes, a debug table."""
        data = archive if isinstance(archive, bytes) else Path(archive).read_bytes()
        return Archive(self._connection.add_archive(data))
