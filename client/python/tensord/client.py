"""Connecting, publishing and receiving."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native, _shortcuts
from ._broadcast import Relay
from ._dtypes import Framework
from ._futures import (
    UNATTENDED,
    Deadline,
    Steps,
    blocking,
    complete,
    ended,
    in_background,
    nanoseconds,
    run,
)
from ._places import Snapshots, place_of, plain, wait_for
from ._plan import Wanted
from ._promise import Promise
from ._reading import STARTED, Reader
from ._refs import Info, Loan, Received, Ref, key_of, metadata_of, ref_of
from ._sites import printable
from ._streams import StreamWriter, read_stream
from ._table import Table
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Site, View


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    namespace: str | None = None,
    framework: Framework | None = None,
    process: str | None = None,
    call_sites: bool = True,
    timeout: float | None = None,
    idle_bytes: int = 0,
) -> Client:
    """Connects to `socket`, else to $TENSORD_SOCKET, else to the user's or the system's daemon.

    New tensors are those of `framework`: by default PyTorch's if it has been imported, and
    otherwise NumPy's. `process` is the name in reports. `idle_bytes` bounds the unused shared
    memory that is kept for reuse.
    """
    _dtypes.choose(framework)
    name = process or _script_name()
    path = None if socket is None else os.fspath(socket)
    connection = _native.connect(path, name, namespace, nanoseconds(timeout), idle_bytes)
    return Client(connection, framework, call_sites)


def _script_name() -> str | None:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.name == "__main__.py" else script.name
    return printable(name) if name and not name.startswith("-") else None


def _count(name: str, value: int, least: int) -> int:
    if not least <= value < 1 << 32:
        raise InvalidArgumentError(f"`{name}` cannot be {value}")
    return value


def _receive_flags(newest: bool, wait: bool, fail_fast: bool, checksum: bool) -> int:
    return (
        STARTED
        | newest * _native.NEWEST
        | (not wait) * _native.NO_WAIT
        | fail_fast * _native.FAIL_FAST
        | checksum * _native.CHECKSUM
    )


class Client(Table):
    """Made by `connect`. Any thread may use it; a forked child must connect again.

    Durations are seconds, and None means the daemon's default. Each `*_async` method takes the
    arguments of its blocking twin, and returns a `Future`.
    """

    # Publishing

    def _publish(
        self,
        name: str,
        value: Any,
        step: int = 0,
        *,
        readers: int = 1,
        keep: bool = False,
        keep_last: int = 0,
        ttl: float | None = None,
        lend: bool = False,
        metadata: bytes | None = None,
        group_metadata: Mapping[str, str] | None = None,
        checksum: bool = False,
        namespace: str | None = None,
        site: Site | None = None,
        more: bool = False,
    ) -> Steps[Ref]:
        """Publishes a tensor, a mapping of tensors as one group, or None for a step with no value.

        It takes a snapshot before it returns, in both forms. With `lend`, the tensors must be in
        shared memory and stay unchanged until the result's `released` future is done. The tensor
        waits for `readers`, or with `keep` for any number. `keep_last` drops all but that many
        steps of the name. `more` lets the request share one write with the next call.
        """
        flags = STARTED | keep * _native.KEEP | checksum * _native.CHECKSUM | more * _native.MORE
        content: View | dict[str, View] | None = plain(value)
        if content is None:
            content, kind = self._content(value, lend)
            flags |= kind
        if group_metadata and not flags & _native.GROUP:
            raise InvalidArgumentError("only a mapping of tensors has `group_metadata`")
        op = self._connection.publish(
            flags | lend * _native.LEND,
            site or self._here(),
            namespace,
            name,
            step,
            content,
            0 if readers == 1 else _count("readers", readers, 1),
            keep_last and _count("keep_last", keep_last, 0),
            nanoseconds(ttl),
            metadata,
            json.dumps(dict(group_metadata)).encode() if group_metadata else None,
        )
        del value, content
        yield UNATTENDED
        yield op
        return Loan(op, self) if lend else ref_of(op)

    publish = _shortcuts.publishing(blocking(_publish), blocks=True)
    publish_async = _shortcuts.publishing(in_background(_publish), blocks=False)

    def _content(self, value: Any, lend: bool) -> tuple[View | dict[str, View] | None, int]:
        if value is None:
            return None, _native.DEAD
        snapshots = Snapshots(self._connection, lend)
        content: View | dict[str, View]
        try:
            if isinstance(value, Mapping):
                content = {key: plain(each) or snapshots.view(each) for key, each in value.items()}
            else:
                content = snapshots.view(value)
        finally:
            wait_for(snapshots.copies)
        kind = _native.GROUP if isinstance(content, dict) else 0
        return content, kind | (_native.HAND_OVER if snapshots.staged else 0)

    def producing(self, prefix: str, step: int = 0, *, namespace: str | None = None) -> Promise:
        """A `with` block that promises to publish under `prefix` at `step`.

        An exception inside it reaches every reader with its traceback and nn.Module path. If the
        process dies inside it, readers fail at once instead of at their deadline.
        """
        return Promise(self._connection, self._sites, (namespace, prefix, step))

    def publish_stream(
        self,
        name: str,
        items: Iterable[tuple[str, Any]],
        step: int = 0,
        *,
        window: int = 1 << 30,
        readers: int = 1,
        timeout: float | None = None,
        checksum: bool = False,
        namespace: str | None = None,
    ) -> None:
        """Sends (key, tensor) pairs to `receive_stream`, and returns once all have been read.

        It holds at most `window` bytes, or one tensor if that is larger. `timeout` bounds each
        wait for the readers.
        """
        options = {"step": step, "readers": readers, "checksum": checksum, "namespace": namespace}
        writer = StreamWriter(self, name, window, timeout, options)
        try:
            with self.producing(f"{name}/", step, namespace=namespace):
                writer.write(items.items() if isinstance(items, Mapping) else items)
        except BaseException:
            writer.abandon()
            raise

    # Receiving

    def _receive(
        self,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        out: Any = None,
        keys: Iterable[str] | None = None,
        index: Any = None,
        timeout: float | None = None,
        newest: bool = False,
        wait: bool = True,
        peek: bool = False,
        mapped: bool = False,
        fail_fast: bool = False,
        checksum: bool = False,
        details: bool = False,
        framework: Framework | None = None,
        namespace: str | None = None,
        site: Site | None = None,
        more: bool = False,
    ) -> Steps[Any]:
        """Receives from a `Ref`, or from a peer by name and step, waiting for the publish.

        It returns a tensor, a dict for a group, or None for a step with no value; with `details`,
        a `Received` around that. `out` receives in place, `keys` chooses from a group, and `index`
        takes slices, as `numpy.s_[:, 4:8]`; for a group, `out` and `index` are mappings by key.
        `newest` takes the highest step at or after `step`. `peek` does not count as a reader.
        `mapped` gives the publisher's own memory, read-only, on the same host.
        """
        key = key_of(source, name, step, namespace)
        flags = _receive_flags(newest, wait, fail_fast, checksum)
        site = site or self._here()
        view = None if out is None else plain(out, True) or _destination(out)
        if mapped and (peek or any(each is not None for each in (out, keys, index))):
            raise InvalidArgumentError("a mapped receive takes the whole publication, as it lies")
        if keys is not None or index is not None or (view is None and out is not None):
            reader = Reader(self._connection, site, flags, Deadline(timeout), peek)
            wanted = Wanted(out, keys, index, None, self._choose(framework))
            received = yield from reader.read([key], wanted)
            return received if details else received.value
        mode = _native.PEEK if peek else _native.MAP if mapped else _native.READ
        chosen = None if view else self._choose(framework)
        flags |= more * _native.MORE
        op = self._connection.receive(flags, site, *key, mode, nanoseconds(timeout), view)
        if view:
            yield UNATTENDED
        yield op
        entry = op.entry()
        group = op.group() if chosen and entry else None
        if entry is None:
            out = None
        elif chosen and group:
            out = _dtypes.wrap_all(chosen, group.entries(), *op.memory())
        elif chosen:
            out = _dtypes.wrap(chosen, entry, *op.memory())
        return Received(out, *op.details(), metadata_of(group)) if details else out

    receive = _shortcuts.receiving(blocking(_receive))
    receive_async = in_background(_receive)

    def _gather(
        self,
        sources: Sequence[Ref | str | tuple[str, str]],
        name: str | None = None,
        step: int = 0,
        *,
        dim: int | Mapping[str, int] | None = None,
        out: Any = None,
        keys: Iterable[str] | None = None,
        index: Any = None,
        timeout: float | None = None,
        newest: bool = False,
        wait: bool = True,
        peek: bool = False,
        fail_fast: bool = False,
        checksum: bool = False,
        details: bool = False,
        framework: Framework | None = None,
        namespace: str | None = None,
        site: Site | None = None,
    ) -> Steps[Any]:
        """`receive`, from shards that join along `dim` in the order of `sources`.

        A source is a `Ref`, a peer, or a peer and its own name. `index` is in the joined tensor,
        and only those bytes move. For groups `dim` may be a mapping; a key that is not in it comes
        from the first source that has it. It counts as one reader of every source, or of none.
        """
        if isinstance(sources, str) or not sources:
            raise InvalidArgumentError("`sources` is a list of one or more peers or references")
        pairs = [each if isinstance(each, tuple) else (each, name) for each in sources]
        if newest and any(isinstance(source, Ref) for source, _ in pairs):
            raise InvalidArgumentError("a reference names one step, so `newest` cannot apply")
        asked = [key_of(source, own, step, namespace) for source, own in pairs]
        flags = _receive_flags(newest, wait, fail_fast, checksum)
        reader = Reader(self._connection, site or self._here(), flags, Deadline(timeout), peek)
        received = yield from reader.read(
            asked, Wanted(out, keys, index, dim, self._choose(framework))
        )
        return received if details else received.value

    gather = blocking(_gather)
    gather_async = in_background(_gather)

    def receive_stream(
        self,
        peer: str,
        name: str,
        step: int = 0,
        *,
        timeout: float | None = None,
        framework: Framework | None = None,
        namespace: str | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """The pairs that `publish_stream` sends. `timeout` bounds the wait for each piece."""
        options = {"step": step, "timeout": timeout, "framework": framework, "namespace": namespace}
        return read_stream(self, peer, name, options)

    def receive_broadcast(
        self,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        hosts: Sequence[str],
        rank: int | None = None,
        timeout: float | None = None,
        patience: float = 10.0,
        checksum: bool = False,
        framework: Framework | None = None,
        namespace: str | None = None,
    ) -> Any:
        """Receives what all of `hosts` want, relaying it so that the source sends it only once.

        Each reader passes the same list of peers; `rank` is its own place there, by default that
        of its `address` or `host`. A reader goes to the source if the one before it dies, or has
        not joined within `patience`. The source needs only `publish`, for that many `readers`.
        """
        if rank is None:
            rank = next((i for i, h in enumerate(hosts) if h in (self.address, self.host)), -1)
        if not 0 <= rank < len(hosts):
            raise InvalidArgumentError(f"{self.address} is not among `hosts`: give its `rank`")
        flags = _receive_flags(False, True, False, checksum)
        reader = Reader(self._connection, self._here(), flags, Deadline(timeout))
        chosen = self._choose(framework)
        opened = complete(reader.start(key_of(source, name, step, namespace), _native.OPEN))
        relay = Relay(reader, opened, rank, relays=rank < len(hosts) - 1)
        with self.producing(relay.prefix(rank), relay.step, namespace=relay.namespace):
            return run(relay.run(hosts[rank - 1] if rank else None, patience, chosen))

    def _stat(
        self,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        timeout: float | None = None,
        newest: bool = False,
        wait: bool = True,
        namespace: str | None = None,
    ) -> Steps[Info]:
        """Describes a publication without consuming it."""
        key, flags = (
            key_of(source, name, step, namespace),
            _receive_flags(newest, wait, False, False),
        )
        op = self._connection.receive(flags, self._here(), *key, _native.OPEN, nanoseconds(timeout))
        yield op
        return Info.of(op)

    stat = blocking(_stat)
    stat_async = in_background(_stat)

    def _decline(
        self,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        timeout: float | None = None,
        wait: bool = True,
        namespace: str | None = None,
    ) -> Steps[None]:
        """Gives up this reader's share unread."""
        key, flags = (
            key_of(source, name, step, namespace),
            _receive_flags(False, wait, False, False),
        )
        site, timeout_ns = self._here(), nanoseconds(timeout)
        yield from ended(self._connection.receive(flags, site, *key, _native.DECLINE, timeout_ns))

    decline = blocking(_decline)
    decline_async = in_background(_decline)

    def renew(
        self,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        ttl: float | None = None,
        timeout: float | None = None,
        namespace: str | None = None,
    ) -> None:
        """Lets a publication live for `ttl` from now."""
        key, flags = key_of(source, name, step, namespace), STARTED | _native.NO_WAIT
        rest = nanoseconds(timeout), None, None, None, nanoseconds(ttl)
        complete(self._connection.receive(flags, self._here(), *key, _native.RENEW, *rest))


def _destination(out: Any) -> View | None:
    return None if isinstance(out, Mapping) else place_of(out, writable=True).destination()
