"""One exception class for each status."""

from __future__ import annotations

import json
from typing import Any, ClassVar

_BY_CODE: dict[int, type[Error]] = {}


class Error(Exception):
    """A failed operation. It prints as the daemon's report, with the stacks of both sides.

    `message` is the cause alone, `report` is the daemon's text or "", and `details` is the same
    report as parsed JSON.
    """

    code: ClassVar[int] = 2
    status: ClassVar[str] = "UNKNOWN"

    def __init_subclass__(cls, code: int = 0, status: str = "") -> None:
        if code:
            cls.code, cls.status = code, status
            _BY_CODE[code] = cls

    def __init__(self, message: str = "", report: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.report = report
        self._json = ""

    @property
    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = json.loads(self._json or "{}")
        return details

    def __str__(self) -> str:
        return self.report.rstrip() or f"{self.status}: {self.message}"


class CancelledError(Error, code=1, status="CANCELLED"):
    """The caller cancelled it, or the producer was interrupted."""


class UnknownError(Error, code=2, status="UNKNOWN"):
    """The producer raised an exception that fits no other status."""


class InvalidArgumentError(Error, ValueError, code=3, status="INVALID_ARGUMENT"):
    """The request is wrong in itself, or does not fit the tensor."""


class DeadlineExceededError(Error, TimeoutError, code=4, status="DEADLINE_EXCEEDED"):
    """The timeout passed. The report says what the other side knows about the key."""


class NotFoundError(Error, code=5, status="NOT_FOUND"):
    """There is no such tensor, key of a group, or publication."""


class AlreadyExistsError(Error, code=6, status="ALREADY_EXISTS"):
    """That name and step is still published."""


class PermissionDeniedError(Error, code=7, status="PERMISSION_DENIED"):
    """The namespace is not granted to this user."""


class ResourceExhaustedError(Error, code=8, status="RESOURCE_EXHAUSTED"):
    """A limit was reached, which the message names, or the producer ran out of memory."""


class FailedPreconditionError(Error, code=9, status="FAILED_PRECONDITION"):
    """The call cannot work now, as on a client that is closed or was inherited by a fork."""


class AbortedError(Error, code=10, status="ABORTED"):
    """The tensor was dropped, or its producer gave up or died."""


class OutOfRangeError(Error, code=11, status="OUT_OF_RANGE"):
    """A slice or range lies outside the tensor."""


class UnimplementedError(Error, code=12, status="UNIMPLEMENTED"):
    """The daemon, the peer or the producer does not support this."""


class InternalError(Error, code=13, status="INTERNAL"):
    """tensord or the producer found a fault in itself."""


class UnavailableError(Error, code=14, status="UNAVAILABLE"):
    """The daemon or the peer cannot be reached."""


class DataLossError(Error, code=15, status="DATA_LOSS"):
    """The bytes do not match their checksum, or cannot be decoded."""


class UnauthenticatedError(Error, code=16, status="UNAUTHENTICATED"):
    """The peer has another cluster key."""


def from_library(code: int, message: str, report: bytes, report_json: bytes) -> Error:
    """The extension module raises what this returns."""
    kind = _BY_CODE.get(code, UnknownError)
    error = kind(message, report.decode(errors="replace"))
    error._json = report_json.decode(errors="replace")
    return error


def as_failure(error: BaseException) -> tuple[int, str]:
    """The status code and message with which `error` reaches readers."""
    if isinstance(error, Error):
        return error.code, error.message
    name = type(error).__name__
    kind: type[Error] = UnknownError
    if isinstance(error, MemoryError) or name == "OutOfMemoryError":
        kind = ResourceExhaustedError
    elif isinstance(error, ValueError):
        kind = InvalidArgumentError
    elif isinstance(error, NotImplementedError):
        kind = UnimplementedError
    elif not isinstance(error, Exception):
        kind = CancelledError
    try:
        text = str(error)
    except Exception:  # a broken __str__ must not keep readers waiting
        text = ""
    return kind.code, f"{name}: {text}" if text else name
