"""The part of a client that edits and asks about this host's table."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _cluster, _native
from ._origins import origin_of
from ._session import Session
from ._sources import printable
from ._steps import complete
from .errors import Error, as_failure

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
        self._fail(error, site, namespace=namespace, name=name, step=step, ttl=ttl)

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
        self._fail(
            error, site, namespace=namespace, name=prefix, step=step, ttl=ttl, is_prefix=True
        )

    def _fail(self, error: BaseException, site: Site | None, **options: Any) -> None:
        if not isinstance(error, BaseException):
            raise TypeError(f"`error` must be an exception, not {type(error).__name__}")
        code, message = as_failure(error)
        site = site or self._sites.of_exception(error)
        options |= {"code": code, "message": printable(message), "origin": origin_of(error)}
        complete(self._connection.fail(site=site, **options))

    def drop(self, name: str, step: int | None = 0, *, namespace: str | None = None) -> int:
        """Removes one step of `name`, or with None every step, and says how many there were."""
        return self._remove(namespace=namespace, name=name, step=step or 0, all_steps=step is None)

    def clear(self, prefix: str, *, namespace: str | None = None) -> int:
        """Forgets every tensor and failure under `prefix`, at all steps, for a restarted job."""
        return self._remove(namespace=namespace, name=prefix, is_prefix=True)

    def _remove(self, **options: Any) -> int:
        return complete(self._connection.remove(site=self._here(), **options)).count()

    def ls(
        self,
        prefix: str = "",
        *,
        peer: str | None = None,
        timeout: float | None = None,
        namespace: str | None = None,
    ) -> list[dict[str, Any]]:
        """The keys under `prefix`, here or at `peer`, as `tensorctl ls --json` has them."""
        return self._all_pages(
            "list", "tensors", namespace=namespace, name=prefix, peer=peer, timeout=timeout
        )

    def namespaces(self) -> list[dict[str, Any]]:
        """The namespaces in which this user has tensors, each with their number and size."""
        return self._all_pages("namespaces", "namespaces")

    def _all_pages(self, topic: str, field: str, **options: Any) -> list[dict[str, Any]]:
        pages = [self._query(topic, **options)]
        while after := pages[-1].get("next"):
            pages.append(self._query(topic, argument=after, **options))
        return [row for page in pages for row in page[field]]

    @contextlib.contextmanager
    def trace(
        self, file: str | os.PathLike[str], *, peers: Iterable[str] | bool = False
    ) -> Iterator[None]:
        """Records this user's transfers during a `with` block, as a timeline that Perfetto opens.

        It covers this host, and `peers`: a list, or True for those that the daemon has links to.
        """
        if isinstance(peers, bool):
            known = self.status()["peers"] if peers else []
            peers = [peer["address"] for peer in known if peer["state"] == "up" and peer["address"]]
        hosts = [peers] if isinstance(peers, str) else list(peers)
        recording = self._connection.trace(path=os.fsencode(file), peers=hosts)
        try:
            yield
        except BaseException:
            with contextlib.suppress(Error):  # the caller's own exception matters more
                _native.finish_trace(recording)
            raise
        _native.finish_trace(recording)

    def status(self) -> dict[str, Any]:
        """What `tensorctl status --json` prints. So it is with `failures`, `waits` and `ping`."""
        return self._query("status")

    def addresses(
        self, source: Any = None, *, rank: int | None = None, ranks: int | None = None
    ) -> list[str]:
        """Every rank's `address`, in the order of the ranks. All of them must call it.

        `source` is a process group of torch.distributed, by default the whole job's. Or it is a
        store, with this process's `rank` and the number of `ranks`.
        """
        status = self.status()
        key = status["key"] if status["key_count"] == 1 else ""
        own = _cluster.Member(self.address, os.uname().nodename, key)
        return _cluster.addresses(own, source, rank, ranks)

    def failures(self) -> dict[str, Any]:
        return self._query("failures")

    def waits(self) -> dict[str, Any]:
        return self._query("waits")

    def ping(self, peer: str, *, timeout: float | None = None) -> dict[str, Any]:
        return self._query("ping", argument=peer, timeout=timeout)

    def _query(self, topic: str, **options: Any) -> dict[str, Any]:
        op = self._connection.query(topic=topic, **options)
        answer: dict[str, Any] = json.loads(complete(op).json())
        return answer

    def add_archive(self, archive: str | os.PathLike[str] | bytes) -> Archive:
        """Makes a TorchScript archive with a handle map, as a path or as bytes, a debug table."""
        data = archive if isinstance(archive, bytes) else Path(archive).read_bytes()
        return Archive(self._connection.add_archive(data))
