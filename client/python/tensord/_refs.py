"""References, and what is known about a publication."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes, _native
from ._futures import Future, Owner, Release, release_of
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._native import Entry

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


def name_of(name: str | None, reference: str | None) -> str:
    return name or Ref(reference or "").name


def metadata_of(op: _native.Op) -> Any:
    """A group's: a JSON object, as Python and tensorctl publish it, or else a C caller's bytes."""
    data = op.group_metadata() if op.is_group() else b""
    try:
        return json.loads(data) if data else {}
    except (ValueError, RecursionError):
        return data


class Received(NamedTuple):
    """What a receive returns with `details=True`."""

    value: Any
    step: int
    metadata: bytes
    group_metadata: Any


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

    @classmethod
    def of(cls, opened: _native.Op) -> Info:
        ref, entry = ref_of(opened), opened.entry()
        if not opened.is_group():
            return cls(ref, *opened.details(), TensorInfo.of(entry) if entry else None, None, {})
        contents = {name: TensorInfo.of(each) for name, each in opened.contents().items()}
        return cls(ref, *opened.details(), None, contents, metadata_of(opened))


class MemoryInfo(NamedTuple):
    regions: int
    region_bytes: int
    used_bytes: int
    regions_made: int
