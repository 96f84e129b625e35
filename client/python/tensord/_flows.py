"""The steps of the library's flows: gathers, broadcasts and streams.

A gather, and a broadcast with `out`, first open their sources. Only then are the shapes known, by
which `out` is checked and `index` is read.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import _dtypes, _native
from ._files import File, open_output, store
from ._places import Serialised, wait_for
from ._plan import Wave, in_waves
from ._promise import fail_readers
from ._refs import Received, metadata_of, name_of
from ._sites import Sites
from ._steps import Deadline, Steps, complete
from ._tensors import place_of, source_view
from ._wanted import ALONE, Staged, Wanted
from .errors import AbortedError, InvalidArgumentError, NotFoundError

if TYPE_CHECKING:
    from ._native import Connection, Op, Part, Source


def gather(
    connection: Connection,
    sources: list[Source],
    wanted: Wanted,
    *,
    step: int,
    newest: bool,
    peek: bool,
    details: bool,
    timeout: float | None,
    **options: Any,
) -> Steps[Any]:
    """With `newest`, starts over if the step that it opened goes before it has been read."""
    deadline = Deadline(timeout)

    def start(**more: Any) -> Op:
        return connection.gather(timeout=deadline.left(), **options, **more)

    joins, tried = wanted.joins(), None
    wanted.mark_written()
    while True:
        opened = start(sources=sources, joins=joins, step=step, newest=newest, mode=_native.OPEN)
        yield opened
        is_dead, is_group, entries = opened.entry() is None, opened.is_group(), opened.parts()
        parts, staged = ([], []) if is_dead else wanted.plan(entries, is_group, len(sources))
        found, metadata = opened.details()
        start_read = functools.partial(start, opened=opened)
        try:
            read = yield from _read(connection, start_read, wanted, parts, staged, peek)
        except (NotFoundError, AbortedError):
            if not newest or found == tried:
                raise
            tried = found
            continue
        if is_dead:
            value = None
        elif wanted.file:
            value = store(*wanted.file, name_of(*sources[0][1:]), read)
        else:
            value = wanted.value(entries, is_group, read)
        return Received(value, found, metadata, metadata_of(opened)) if details else value


def _read(
    connection: Connection,
    start: Callable[..., Op],
    wanted: Wanted,
    parts: list[Part],
    staged: list[Staged],
    peek: bool,
) -> Steps[Op]:
    """Returns the last read, which brings `parts` and takes the shares. Earlier ones only peek."""
    waves = in_waves(staged)
    arrived = Wave(connection, wanted)
    for destinations in waves:
        wave, is_last = Wave(connection, wanted, destinations), destinations is waves[-1]
        read = start(
            parts=wave.parts + parts if is_last else wave.parts,
            mode=_native.READ if is_last and not peek else _native.PEEK,
        )
        try:
            copies = arrived.load()
        except BaseException:
            read.cancel()
            yield read
            raise
        try:
            yield read
        finally:
            wait_for(copies)
        read.check()
        arrived = wave
    wait_for(arrived.load())
    return read


def broadcast(
    connection: Connection,
    framework: str,
    out: Any,
    *,
    source: dict[str, Any],
    chain: dict[str, Any],
    timeout: float | None,
    **options: Any,
) -> Steps[Any]:
    """`source` has the arguments that name the publication, and `chain` those about its readers."""
    deadline = Deadline(timeout)
    parts = None
    output = open_output(out) if isinstance(out, File) else None
    if out is not None and not output:
        wanted = Wanted(connection, framework, out=out)
        opened = connection.receive(mode=_native.OPEN, timeout=timeout, **source, **options)
        yield opened
        source = {"source": opened.reference()}
        if entry := opened.entry():
            entries = opened.contents() if opened.is_group() else {ALONE: entry}
            parts, staged = wanted.plan(entries, opened.is_group())
            wave = Wave(connection, wanted, staged)  # just one, since a broadcast is read once
            parts += [(name, None, view) for name, _, view in wave.parts]
            wanted.mark_written()
    read = connection.receive_broadcast(
        parts=parts, timeout=deadline.left(), **source, **chain, **options
    )
    yield read
    if warning := read.warning():
        logging.getLogger("tensord").warning("broadcast: %s", warning)
    if output:
        return store(out, output, name_of(source["name"], source["source"]), read)
    if parts is None:
        return _dtypes.wrap_result(framework, read)
    wait_for(wave.load())
    return wanted.value(entries, opened.is_group(), read)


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
    place = place_of(tensor)
    if isinstance(place, Serialised):
        raise InvalidArgumentError(f"{key!r} is serialised, and cannot be streamed")
    stream.wait_ready(size=_dtypes.size_of(place.dtype, place.shape))
    view = source_view(place)
    if view is None:
        staging = place.staging(connection)
        wait_for(place.store(staging))
        view = staging.contiguous_view()
    stream.write(key=key, view=view)


def read_stream(start: Callable[[], Op], framework: str) -> Iterator[tuple[str, Any]]:
    """Starts at the first `next`. Closing or dropping the iterator leaves the stream."""
    stream = start()
    try:
        while stream.wait_ready() and (piece := stream.read()):
            tensors = _dtypes.wrap_result(framework, piece)
            del piece  # so that its memory goes with its tensors
            for key in list(tensors):
                yield key, tensors.pop(key)
    finally:
        stream.cancel()
