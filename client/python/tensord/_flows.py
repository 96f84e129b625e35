"""The steps of the library's flows: gathers, subscriptions, broadcasts and streams.

A gather, and a broadcast with `out`, first open their sources. Only then are the shapes known, by
which `out` is checked and `index` is read.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native, _tree
from ._devices import Device
from ._files import File, open_output, store
from ._gpu import Gpu, staged_copy
from ._places import Serialised
from ._plan import Wave, in_waves
from ._promise import fail_readers
from ._refs import Ref, Timing, name_of, received_of
from ._sites import Sites
from ._steps import Deadline, Steps, blocking, complete
from ._tensors import place_of
from ._wanted import ALONE, Plan, Wanted
from ._warnings import warn
from .errors import AbortedError, Error, InvalidArgumentError, NotFoundError, UnavailableError

if TYPE_CHECKING:
    from ._native import Connection, Op


def gather(
    connection: Connection,
    where: dict[str, Any],
    wanted: Wanted,
    *,
    details: bool,
    timeout: float | None,
    peek: bool = False,
    **options: Any,
) -> Steps[Any]:
    """`where` has the arguments that find the sources: `sources`, `hosts` or a `subscription`.

    With `newest` or a subscription, it starts over if the step that it opened goes before it has
    been read.
    """
    deadline = Deadline(timeout)

    def start(**more: Any) -> Op:
        return connection.gather(timeout=deadline.left(), timed=details, **options, **more)

    is_subscription, tried = "subscription" in where, None
    sources = where.get("sources") or [(None, where.get("name"), None)]
    wanted.mark_written()
    if (joins := wanted.joins()) is None:
        probed = start(mode=_native.OPEN, **where)
        yield probed
        joins = wanted.joins(probed)
    while True:
        opened = start(mode=_native.OPEN, joins=joins or None, **where)
        yield opened
        plan = opened.entry() and wanted.plan(opened, opened.parts(), len(sources))
        if joins or not wanted.has_dim():  # or else the keys that it joins were not asked for
            warn(opened.warning())
        if plan:
            yield from wanted.await_gpu(plan, deadline)
        start_read = functools.partial(start, opened=opened, fence=plan.fence if plan else None)
        began = time.perf_counter()
        try:
            reads = yield from _read(connection, start_read, wanted, plan, peek)
            break
        except (NotFoundError, AbortedError, UnavailableError) as error:
            found = opened.details()[0], opened.origin()[1]
            has_gone = where.get("newest") and not isinstance(error, UnavailableError)
            if not (is_subscription or (has_gone and found != tried)):
                raise
            tried = found
    (peer, name, reference), read = sources[0], reads[-1]
    if plan and plan.fence and read.warning() != opened.warning():
        warn(read.warning())
    if not plan:
        value = None
    elif wanted.file:
        value = store(*wanted.file, name_of(name, reference), read)
    else:
        value = wanted.value(plan, read)
    if not details:
        return value
    got = received_of(value, opened, Ref(reference).address if reference else peer)
    beside_reads = time.perf_counter() - began - sum(Timing.of(*reads)[1:])
    got.timing = Timing.of(opened, *reads, own_copy=max(beside_reads, 0))
    got.moved_bytes, got.saved_bytes = map(sum, zip(*(each.traffic() for each in reads)))
    got.source = read.origin()[0] or got.source  # a replica may have stood in
    if plan:
        got.missing, got.unexpected = plan.match.missing, plan.match.unexpected
    return got


def _read(
    connection: Connection, start: Callable[..., Op], wanted: Wanted, plan: Plan | None, peek: bool
) -> Steps[list[Op]]:
    """The last read brings the parts and takes the shares. Earlier ones peek."""
    parts, waves = plan.parts if plan else [], in_waves(plan.staged.values() if plan else ())
    arrived, reads = Wave(connection, wanted), []
    for destinations in waves:
        wave, is_last = Wave(connection, wanted, destinations), destinations is waves[-1]
        read = start(
            parts=wave.parts + parts if is_last else wave.parts,
            mode=_native.READ if is_last and not peek else _native.PEEK,
        )
        try:
            arrived.load()
        except BaseException:
            read.cancel()
            yield read
            raise
        yield read
        read.check()
        arrived = wave
        reads.append(read)
    arrived.load()
    return reads


def broadcast(
    connection: Connection,
    framework: str,
    out: Any,
    *,
    device: Device | None,
    source: dict[str, Any],
    chain: dict[str, Any],
    timeout: float | None,
    **options: Any,
) -> Steps[Any]:
    """`source` has the arguments that name the publication, and `chain` those about its readers."""
    deadline = Deadline(timeout)
    plan = parts = None
    output = open_output(out) if isinstance(out, File) else None
    if device or (out is not None and not output):
        wanted = Wanted(connection, framework, out=out, device=device)
        if wanted.has_shards():
            raise InvalidArgumentError(
                "a broadcast brings whole tensors, so `out` cannot be sharded"
            )
        opened = connection.receive(mode=_native.OPEN, timeout=timeout, **source, **options)
        yield opened
        source = {"source": opened.reference()}
        if entry := opened.entry():
            entries = opened.contents() if opened.is_group() else {ALONE: entry}
            plan = wanted.plan(opened, entries)
            wave = Wave(connection, wanted, plan.staged.values())  # one, as it is read only once
            parts = plan.parts + [(name, None, view) for name, _, view in wave.parts]
            wanted.mark_written()
            yield from wanted.await_gpu(plan, deadline)
    read = connection.receive_broadcast(
        parts=parts,
        fence=plan.fence if plan else None,
        timeout=deadline.left(),
        **source,
        **chain,
        **options,
    )
    yield read
    if warning := read.warning():
        logging.getLogger("tensord").warning("broadcast: %s", warning)
    if output:
        return store(out, output, name_of(source["name"], source["source"]), read)
    if plan is None:
        return _dtypes.wrap_result(framework, read)
    wave.load()
    return wanted.value(plan, read)


def write_stream(
    connection: Connection, sites: Sites, stream: Op, items: Iterable[tuple[str, Any]]
) -> None:
    try:
        for key, tensor in items:
            _write(connection, stream, key, tensor)
            del tensor  # before the generator makes the next
        complete(stream.finish())
        complete(stream)
    except BaseException as error:
        fail_readers(stream, sites, error)
        stream.cancel()
        raise


def _write(connection: Connection, stream: Op, key: str, tensor: Any) -> None:
    if not isinstance(key, str):
        raise TypeError("the keys of a stream must be strings")
    try:
        place = place_of(tensor)
    except (Error, TypeError) as error:
        raise _tree.at_path(error, "items", (key,)) from None
    if isinstance(place, Serialised):
        raise InvalidArgumentError(f"{key!r} is serialised, and cannot be streamed")
    stream.wait_ready(size=_dtypes.size_of(place.dtype, place.shape))
    view = place.source()
    if view and isinstance(place, Gpu):
        stream.write(key=key, view=view, stream=place.stream)
        return
    if view is None or place.on_gpus():
        view = staged_copy(connection, place, place.dtype)
    stream.write(key=key, view=view)


def read_stream(
    connection: Connection, start: Callable[[], Op], framework: str, device: Device | None
) -> Iterator[tuple[str, Any]]:
    """Starts at the first `next`. Closing or dropping the iterator leaves the stream."""
    stream = start()
    try:
        while stream.wait_ready() and (piece := stream.read()):
            if device:
                tensors = blocking(device.upload)(connection, piece, None)
            else:
                tensors = _dtypes.wrap_result(framework, piece)
            del piece  # so that its memory goes with its tensors
            for key in list(tensors):
                yield key, tensors.pop(key)
    finally:
        stream.cancel()
