"""Connecting, publishing and receiving."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _dtypes, _flows, _native
from ._content import Content
from ._dtypes import Framework
from ._files import File, input_of, open_output, store
from ._futures import Watchers, in_background
from ._observing import observed
from ._plan import Wave, in_one_piece
from ._promise import Promise
from ._queues import Queues
from ._refs import (
    Info,
    Loan,
    Priority,
    Received,
    Ref,
    Timing,
    hosts_of,
    name_of,
    peer_or_reference,
    received_of,
    ref_of,
    with_warning,
)
from ._runs import membership
from ._sources import printable
from ._steps import Request, Started, Steps, blocking, complete
from ._subscription import Subscription
from ._tensors import mark_written, plain
from ._wanted import Wanted
from ._warnings import warn
from .errors import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Group, Op, Site, Source

_ONE_SOURCE = str, Ref, type(None)  # None is this host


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
    watchers = Watchers()
    connection = _native.connect(
        socket=None if socket is None else os.fspath(socket),
        process=process or _script_name(),
        namespace=namespace,
        timeout=timeout,
        idle_bytes=idle_bytes,
        on_event=watchers.on_event,
    )
    return Client(connection, watchers, framework, call_sites)


def _script_name() -> str | None:
    script = Path(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.name == "__main__.py" else script.name
    return printable(name) if name and not name.startswith("-") else None


@observed
class Client(Queues):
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
        delta: bool = False,
        dtype: Any = None,
        group: Any = None,
        rank: int | None = None,
        ranks: int | None = None,
        run: str | None = None,
        metadata: bytes | None = None,
        group_metadata: Mapping[str, str] | None = None,
        checksum: bool = False,
        namespace: str | None = None,
        site: Site | None = None,
        more: bool = False,
    ) -> Request[Ref]:
        """Publishes a tensor, a mapping or a tree of them as one group, a `File`, or None.

        It takes a snapshot before it returns, in both forms. With `lend`, the tensors must be in
        shared or GPU memory, and stay unchanged until the result's `released` is done. The tensor
        waits for `readers`, or with `keep` for any number. `keep_last` drops all but that many
        steps of the name. `dtype` casts the floating tensors. `more` lets the request share one
        write with the next call. With `delta`, subscribers read only what has changed since this
        client's earlier steps of the name that are still kept.

        With DTensors or `Shard`s, every rank of `group` publishes its own under the same name and
        step. `group` is by default all of torch.distributed; or give `rank`, `ranks` and `run`.
        """
        is_rank = not (group is None and rank is None and ranks is None and run is None)
        file = input_of(value) if type(value) is File else None
        if file and (lend or group_metadata):
            raise InvalidArgumentError("a file cannot be lent, and has its own `group_metadata`")
        if file and (is_rank or dtype is not None):
            raise InvalidArgumentError("a file is published as it is: not cast, nor as a rank's")
        if delta and lend:
            raise InvalidArgumentError("a delta is made from snapshots, so it cannot be lent")
        view = None if is_rank or dtype is not None else plain(value)
        members: Group | None = None
        publish, may_warn = self._connection.publish, bool(keep_last)
        if not (view or file):
            content = Content(self._connection, value, lend=lend, dtype=dtype, is_group=is_rank)
            if content.fence:
                publish, may_warn = self._with_gpu(publish, content, lend), True
            view = content.view
            if content.items is not None:
                members = (
                    content.items,
                    json.dumps(dict(group_metadata)) if group_metadata else None,
                    content.tree,
                    membership(group, rank, ranks, run) if is_rank or content.has_shards else None,
                )
        if group_metadata and not members:
            raise InvalidArgumentError("only a mapping of tensors has `group_metadata`")
        value_of: Any = functools.partial(Loan, self) if lend else ref_of
        if may_warn:
            value_of = functools.partial(with_warning, value_of)
        if delta:  # with a sixteenth named argument, Python would build a dict for every call
            publish = functools.partial(publish, delta=True)
        op = publish(
            site=site or self._here(),
            namespace=namespace,
            name=name,
            step=step,
            content=view,
            group=members,
            ttl=ttl,
            lend=lend,
            metadata=metadata,
            checksum=checksum,
            file=file,
            readers=readers,
            keep=keep,
            keep_last=keep_last,
            more=more,
        )
        return op, value_of, False

    publish = blocking(_publish)
    publish_async = in_background(_publish)

    def producing(self, prefix: str, step: int = 0, *, namespace: str | None = None) -> Promise:
        """A `with` block that promises to publish under `prefix` at `step`.

        An exception inside it reaches every reader with its traceback and nn.Module path. If the
        process dies inside it, readers fail at once instead of at their deadline.
        """
        return Promise(self._connection, self._sites, namespace=namespace, prefix=prefix, step=step)

    def publish_stream(
        self,
        name: str,
        items: Iterable[tuple[str, Any]] | Mapping[str, Any] | File,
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
        if window <= 0:
            raise InvalidArgumentError(f"a window cannot be {window} bytes")
        options: dict[str, Any] = {
            "site": self._here(),
            "namespace": namespace,
            "name": name,
            "step": step,
            "window": int(min(window, sys.maxsize)),
            "readers": readers,
            "timeout": timeout,
            "checksum": checksum,
        }
        if isinstance(items, File):
            path, _, _, format = input_of(items)
            return self._connection.publish_file_stream(path=path, format=format, **options)
        pairs = items.items() if isinstance(items, Mapping) else items
        stream = self._connection.publish_stream(**options)
        _flows.write_stream(self._connection, self._sites, stream, pairs)

    # Receiving

    def _receive(
        self,
        source: Ref | str | Sequence[str],
        name: str | None = None,
        step: int = 0,
        *,
        out: Any = None,
        keys: Iterable[str | int] | None = None,
        index: Any = None,
        strict: bool = True,
        cast: bool = False,
        timeout: float | None = None,
        newest: bool = False,
        wait: bool = True,
        peek: bool = False,
        mapped: bool = False,
        fail_fast: bool = False,
        checksum: bool = False,
        priority: Priority = "normal",
        wait_for_peer: bool = False,
        details: bool = False,
        framework: Framework | None = None,
        device: Any = None,
        namespace: str | None = None,
        site: Site | None = None,
        more: bool = False,
    ) -> Started[Any]:
        """Receives from a `Ref`, or by name and step from a peer or a list of hosts, and waits.

        Hosts, in any order, hold shards or replicas. It returns what was published; with
        `details`, a `Received` around that. `out` receives in place: a tensor, a `Shard`, a
        DTensor, a module, or a dict or tree of those. `strict=False` allows missing and unexpected
        keys, and `cast` an `out` of another floating type. `keys` chooses from a group. `index`
        takes slices, integers or a list, as `numpy.s_[:, 4:8]`, and for a group maps keys to them.
        `newest` takes the highest step at or after `step`. `peek` does not count as a reader.
        `mapped` gives the publisher's own memory, read-only, on the same host. `device` puts new
        tensors on a GPU.
        """
        hosts = None
        if isinstance(source, _ONE_SOURCE):
            peer, reference = peer_or_reference(source, name)
        elif mapped or name is None:
            raise InvalidArgumentError(
                "a list of hosts needs a name, and cannot be mapped; `gather` takes references"
            )
        else:
            peer, reference, hosts = None, None, hosts_of(source)
        target = None if device is None else self._device(device, framework)
        is_whole = keys is None and index is None and not hosts and not target
        if mapped and (peek or out is not None or not is_whole):
            raise InvalidArgumentError("a mapped receive takes the whole publication, as it lies")
        value_of: Callable[[Op], Any]
        view, is_attended, receive = None, False, self._connection.receive
        if is_whole and out is None:
            value_of = functools.partial(_dtypes.wrap_result, self._choose(framework))
        elif is_whole and not cast and (view := plain(out, self._connection)):
            value_of = functools.partial(_filled, out, None)
        elif is_whole and isinstance(out, File):
            is_attended = True
            value_of = functools.partial(store, out, open_output(out), name_of(name, reference))
        else:
            wanted = Wanted(
                self._connection,
                self._choose(framework),
                out=out,
                keys=keys,
                index=index,
                strict=strict,
                cast=cast,
                device=target,
            )
            out, view, wave = (
                (None, None, None) if hosts else in_one_piece(self._connection, wanted)
            )
            if view is None:
                where: dict[str, Any] = {"step": step, "newest": newest and reference is None}
                if hosts:
                    where |= {"hosts": hosts, "name": name, "keys": wanted.names()}
                else:
                    where["sources"] = [(peer, name, reference)]
                return _flows.gather(
                    self._connection,
                    where,
                    wanted,
                    site=site or self._here(),
                    namespace=namespace,
                    peek=peek,
                    no_wait=not wait,
                    fail_fast=fail_fast,
                    timeout=timeout,
                    checksum=checksum,
                    priority=priority,
                    wait_for_peer=wait_for_peer,
                    details=details,
                )
            is_attended = bool(wave or wanted.fence)
            value_of = functools.partial(_filled, out, wave)
            if wanted.fence:
                receive = functools.partial(receive, fence=wanted.fence)
                value_of = functools.partial(_filled_on_gpu, out, wanted)
        if view:
            mark_written(out)
        if details:
            value_of = functools.partial(_with_details, value_of, source)
        read = _native.READ if is_attended else _native.QUICK_READ
        mode = _native.PEEK if peek else _native.MAP if mapped else read
        # With a sixteenth named argument, Python would build a dict for the call.
        op = receive(
            site=site or self._here(),
            namespace=namespace,
            name=name,
            step=step,
            source=reference or peer,
            out=view,
            mode=mode + _native.TIMED if details else mode,
            newest=newest,
            no_wait=not wait,
            fail_fast=fail_fast,
            timeout=timeout,
            checksum=checksum,
            priority=priority,
            wait_for_peer=wait_for_peer,
            more=more,
        )
        return op, value_of, is_attended

    receive = blocking(_receive)
    receive_async = in_background(_receive)

    def _gather(
        self,
        sources: Sequence[Ref | str | tuple[str, str]],
        name: str | None = None,
        step: int = 0,
        *,
        dim: int | Mapping[str, int] | None = None,
        out: Any = None,
        keys: Iterable[str | int] | None = None,
        index: Any = None,
        strict: bool = True,
        cast: bool = False,
        timeout: float | None = None,
        newest: bool = False,
        wait: bool = True,
        peek: bool = False,
        fail_fast: bool = False,
        checksum: bool = False,
        priority: Priority = "normal",
        wait_for_peer: bool = False,
        details: bool = False,
        framework: Framework | None = None,
        device: Any = None,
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
        shards = [
            _source(*each) if isinstance(each, tuple) else _source(each, name) for each in sources
        ]
        if newest and any(reference for _, _, reference in shards):
            raise InvalidArgumentError("a reference names one step, so `newest` cannot apply")
        wanted = Wanted(
            self._connection,
            self._choose(framework),
            out=out,
            keys=keys,
            index=index,
            dim=dim,
            strict=strict,
            cast=cast,
            device=self._device(device, framework),
        )
        return _flows.gather(
            self._connection,
            {"sources": shards, "step": step, "newest": newest},
            wanted,
            site=site or self._here(),
            namespace=namespace,
            peek=peek,
            no_wait=not wait,
            fail_fast=fail_fast,
            timeout=timeout,
            checksum=checksum,
            priority=priority,
            wait_for_peer=wait_for_peer,
            details=details,
        )

    gather = blocking(_gather)
    gather_async = in_background(_gather)

    def subscribe(
        self,
        hosts: Iterable[str] | str,
        name: str,
        *,
        out: Any = None,
        keys: Iterable[str | int] | None = None,
        index: Any = None,
        strict: bool = True,
        cast: bool = False,
        timeout: float | None = None,
        checksum: bool = False,
        priority: Priority = "normal",
        framework: Framework | None = None,
        device: Any = None,
        namespace: str | None = None,
    ) -> Subscription:
        """Yields a `Received` for the complete step that was published last, again and again.

        Steps come in the order of publication, so their numbers go back after a rollback. It skips
        those that it is too slow for. It waits for each step, and for hosts that are down, until
        `timeout` or else for ever. The other options are those of `receive`.
        """
        wanted_of = functools.partial(
            Wanted,
            self._connection,
            self._choose(framework),
            keys=keys if keys is None or isinstance(keys, str) else list(keys),
            index=index,
            strict=strict,
            cast=cast,
            device=self._device(device, framework),
        )
        return Subscription(
            self,
            self._connection.subscribe(namespace=namespace, name=name, hosts=hosts_of(hosts)),
            out=out,
            wanted_of=wanted_of,
            here=self._here,
            timeout=timeout,
            checksum=checksum,
            priority=priority,
        )

    def receive_stream(
        self,
        peer: str,
        name: str,
        step: int = 0,
        *,
        timeout: float | None = None,
        priority: Priority = "normal",
        wait_for_peer: bool = False,
        framework: Framework | None = None,
        device: Any = None,
        namespace: str | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """The pairs that `publish_stream` sends. `timeout` bounds the wait for each piece."""
        target = self._device(device, framework)
        start = functools.partial(
            self._connection.receive_stream,
            for_gpu=target is not None,
            site=self._here(),
            namespace=namespace,
            name=name,
            step=step,
            peer=peer,
            timeout=timeout,
            priority=priority,
            wait_for_peer=wait_for_peer,
        )
        return _flows.read_stream(self._connection, start, self._choose(framework), target)

    def receive_file_stream(
        self,
        peer: str,
        name: str,
        step: int = 0,
        *,
        out: File,
        timeout: float | None = None,
        priority: Priority = "normal",
        wait_for_peer: bool = False,
        namespace: str | None = None,
    ) -> None:
        """Writes a stream to a .safetensors file or to shards, without holding it in memory."""
        if not isinstance(out, File):
            raise TypeError(f"`out` must be a tensord.File, not a {type(out).__name__}")
        self._connection.receive_file_stream(
            site=self._here(),
            namespace=namespace,
            name=name,
            step=step,
            peer=peer,
            timeout=timeout,
            priority=priority,
            wait_for_peer=wait_for_peer,
            output=open_output(out),
        )

    def _receive_broadcast(
        self,
        source: Ref | str,
        name: str | None = None,
        step: int = 0,
        *,
        hosts: Sequence[str],
        rank: int | None = None,
        out: Any = None,
        timeout: float | None = None,
        patience: float = 10.0,
        checksum: bool = False,
        priority: Priority = "normal",
        wait_for_peer: bool = False,
        framework: Framework | None = None,
        device: Any = None,
        namespace: str | None = None,
    ) -> Steps[Any]:
        """Receives what all of `hosts` want, relaying it so that the source sends it only once.

        Each reader passes the same list of peers; `rank` is its own place there, by default that
        of its `address` or `host`. A reader goes to the source if the one before it dies, or has
        not joined within `patience`. The source needs only `publish`, for that many `readers`.
        `out` receives in place, as in `receive`.
        """
        if isinstance(hosts, str):
            raise InvalidArgumentError("`hosts` is a list of peers, not one string")
        if rank is not None and not 0 <= rank < len(hosts):
            raise InvalidArgumentError(f"`rank` cannot be {rank} among {len(hosts)} hosts")
        position = 0 if rank is None else rank + 1
        return _flows.broadcast(
            self._connection,
            self._choose(framework),
            out,
            device=self._device(device, framework),
            source=_key(source, name, step, namespace),
            chain={"hosts": list(hosts), "position": position, "patience": patience},
            site=self._here(),
            timeout=timeout,
            checksum=checksum,
            priority=priority,
            wait_for_peer=wait_for_peer,
        )

    receive_broadcast = blocking(_receive_broadcast)

    def _stat(
        self,
        source: Ref | str | Sequence[str],
        name: str | None = None,
        step: int = 0,
        *,
        timeout: float | None = None,
        newest: bool = False,
        wait: bool = True,
        wait_for_peer: bool = False,
        namespace: str | None = None,
    ) -> Steps[Info]:
        """Describes a publication without consuming it, or the shards that the hosts have."""
        options: dict[str, Any] = {
            "site": self._here(),
            "newest": newest,
            "no_wait": not wait,
            "timeout": timeout,
            "wait_for_peer": wait_for_peer,
        }
        if isinstance(source, _ONE_SOURCE):
            key = _key(source, name, step, namespace)
            opened = self._connection.receive(mode=_native.OPEN, **key, **options)
            yield opened
            try:
                return Info.of(opened)
            except FailedPreconditionError as error:
                if isinstance(source, Ref) or "is published in shards" not in error.message:
                    raise
        elif name is None:
            raise InvalidArgumentError("a list of hosts needs a name")
        opened = self._connection.gather(
            mode=_native.STAT,
            hosts=hosts_of(source),
            namespace=namespace,
            name=name,
            step=step,
            **options,
        )
        yield opened
        return Info.of(opened)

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
        wait_for_peer: bool = False,
        namespace: str | None = None,
    ) -> Request[None]:
        """Gives up this reader's share unread."""
        op = self._connection.receive(
            site=self._here(),
            **_key(source, name, step, namespace),
            mode=_native.DECLINE,
            no_wait=not wait,
            timeout=timeout,
            wait_for_peer=wait_for_peer,
        )
        return op, _native.Op.check, True  # attended, so that it outlives a dropped future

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
        op = self._connection.receive(
            site=self._here(),
            **_key(source, name, step, namespace),
            mode=_native.RENEW,
            no_wait=True,
            timeout=timeout,
            ttl=ttl,
        )
        complete(op)


def _filled(out: Any, wave: Wave | None, read: Op) -> Any:
    if read.entry() is None:
        return None
    if wave:
        wave.load()
    return out


def _filled_on_gpu(out: Any, wanted: Wanted, read: Op) -> Any:
    warn(read.warning())
    wanted.check_in_place()
    return _filled(out, None, read)


def _with_details(value_of: Callable[[Op], Any], source: Any, read: Op) -> Received:
    start, value = time.perf_counter(), value_of(read)
    copy = time.perf_counter() - start
    got = received_of(value, read, source.address if isinstance(source, Ref) else source)
    got.timing = Timing.of(read, own_copy=copy)
    return got


def _key(source: Ref | str, name: str | None, step: int, namespace: str | None) -> dict[str, Any]:
    peer, reference = peer_or_reference(source, name)
    return {"namespace": namespace, "name": name, "step": step, "source": reference or peer}


def _source(source: Ref | str, name: str | None) -> Source:
    peer, reference = peer_or_reference(source, name)
    return peer, name, reference
