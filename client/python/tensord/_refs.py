"""References, and what is known about a publication."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from . import _dtypes, _native
from ._futures import Future, Owner, Release, release_of
from ._steps import complete
from ._warnings import warn
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Entry

Priority: TypeAlias = Literal["normal", "low"]

_REASONS = (None, "read", "declined", "expired", "dropped", "stopped", "failed", "unknown")


class Ref:
    """Names one publication from any host. It pickles, and `Ref(str(ref))` equals `ref`."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    @property
    def address(self) -> str:
        return _native.parse_reference(self._text)[0]

    @property
    def namespace(self) -> str:
        return _native.parse_reference(self._text)[1]

    @property
    def name(self) -> str:
        return _native.parse_reference(self._text)[2]

    @property
    def step(self) -> int:
        return _native.parse_reference(self._text)[3]

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Ref({self._text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __reduce__(self) -> tuple[type[Ref], tuple[str]]:
        return Ref, (self._text,)

    @property
    def released(self) -> Future[str]:
        """For a lent publish, in the process that lent it: done once nothing reads the memory.

        The result says why: "read", "declined", "expired", "dropped" or "stopped". It is "unknown"
        if the client closed first, and the memory may then still be read.
        """
        raise InvalidArgumentError("only the result of publish(..., lend=True) has a release")


def ref_of(op: _native.Op) -> Ref:
    """Raises the operation's failure, if it had one."""
    return Ref(op.reference() or "")


def with_warning(value_of: Callable[[_native.Op], Ref], op: _native.Op) -> Ref:
    """For a publish that the library may have something to say about."""
    warn(op.warning())
    return value_of(op)


class Loan(Ref):
    """What a lent publish returns. It pickles as a plain Ref."""

    __slots__ = ("_released",)

    def __init__(self, client: Owner, op: _native.Op) -> None:
        super().__init__(op.reference() or "")
        self._released = release_of(client, op, _reason_of)

    @property
    def released(self) -> Future[str]:
        return self._released


def _reason_of(release: Release) -> str:
    return _REASONS[release.op.release()] or "unknown"


def peer_or_reference(source: Ref | str, name: str | None) -> tuple[str | None, str | None]:
    if isinstance(source, Ref):
        if name is not None:
            raise InvalidArgumentError("a reference already has a name")
        return None, source._text
    if name is None:
        raise InvalidArgumentError("give a peer and a name, or a Ref")
    return source, None


def hosts_of(hosts: Iterable[str] | str) -> list[str]:
    peers = [hosts] if isinstance(hosts, str) else list(hosts)
    if not peers or not all(isinstance(peer, str) for peer in peers):
        raise InvalidArgumentError("`hosts` is a list of one or more peers, as strings")
    return peers


def name_of(name: str | None, reference: str | None) -> str:
    return name or Ref(reference or "").name


def metadata_of(op: _native.Op) -> Any:
    """A group's: a JSON object, as Python and tensorctl publish it, or else a C caller's bytes."""
    data = op.group_metadata() if op.is_group() else b""
    try:
        return json.loads(data) if data else {}
    except (ValueError, RecursionError):
        return data


class Timing(NamedTuple):
    """Where a transfer's time went, in seconds."""

    snapshot: float = 0  # the publisher's copy, which may lie within the wait for it
    publish_wait: float = 0  # with the wait for a link, and one round trip
    buffer_wait: float = 0  # for a buffer, a registration or its turn to arrive
    wire: float = 0
    copy: float = 0  # out of shared memory

    @classmethod
    def of(cls, *ops: _native.Op, own_copy: float = 0) -> Timing:
        """Of operations that ran one after another."""
        snapshots, *others = zip(*(op.timing() for op in ops), strict=True)
        timing = cls(max(snapshots) / 1e9, *(sum(each) / 1e9 for each in others))
        return timing._replace(copy=timing.copy + own_copy)


class _Fields(NamedTuple):
    value: Any
    step: int
    metadata: bytes
    group_metadata: Any


class Received(_Fields):
    """What a receive returns with `details=True`. It unpacks into its first four attributes."""

    source: str | None = None  # the peer that had it; of shards, the one with the lowest rank
    run: str | None = None  # of shards
    missing: Sequence[str] = ()  # keys of `out` that were not published
    unexpected: Sequence[str] = ()  # published keys that `out` does not have
    timing = Timing()
    moved_bytes = 0
    saved_bytes = 0  # that did not have to move, thanks to a delta
    _unconfirmed: tuple[_native.Op, Owner] | None = None

    def confirm(self) -> None:
        """After `pull(confirm=False)`: takes the item off its queue. A repeat does nothing."""
        if held := self._unconfirmed:
            complete(held[0].finish())
            self._unconfirmed = None

    def give_back(self) -> None:
        """After `pull(confirm=False)`: leaves the item for another consumer, unless confirmed."""
        if held := vars(self).pop("_unconfirmed", None):
            held[0].give_back()

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_unconfirmed"}


def received_of(value: Any, opened: _native.Op, peer: str | None = None) -> Received:
    got = Received(value, *opened.details(), metadata_of(opened))
    source, got.run, _, _ = opened.origin()
    got.source, got.missing, got.unexpected = source or peer, [], []
    got.timing = Timing.of(opened)
    got.moved_bytes, _ = opened.traffic()
    return got


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, entry: Entry) -> TensorInfo:
        return cls(_dtypes.NAMES[entry[0]], entry[1], entry[2])


@dataclass(frozen=True)
class Info:
    """A publication. A group has `contents`, a tensor has `tensor`, and a dead one has neither."""

    ref: Ref
    step: int
    metadata: bytes
    tensor: TensorInfo | None
    contents: dict[str, TensorInfo] | None
    group_metadata: Any
    # Of shards: their run, how many ranks it has, and how many of them the hosts have now.
    run: str | None = None
    ranks: int = 0
    ranks_found: int = 0

    @classmethod
    def of(cls, opened: _native.Op) -> Info:
        ref, entry = ref_of(opened), opened.entry()
        if not opened.is_group():
            return cls(ref, *opened.details(), TensorInfo.of(entry) if entry else None, None, {})
        contents = {name: TensorInfo.of(each) for name, each in opened.contents().items()}
        (step, metadata), (_, run, ranks, found) = opened.details(), opened.origin()
        return cls(ref, step, metadata, None, contents, metadata_of(opened), run, ranks, found)


class MemoryInfo(NamedTuple):
    regions: int
    region_bytes: int
    used_bytes: int
    regions_made: int
