"""What tests assert with."""

import contextlib
import re
import time

import pytest
from lab.machine import PATIENCE

KIB = 1 << 10
MIB = 1 << 20
WAIT = PATIENCE / 2  # for what should take a moment

FINDING = re.compile(r"\w+Sanitizer[: ]|runtime error:|Assertion .* failed|strict adapter: ")


class Failure(Exception):
    """An operation ended with a status other than OK."""

    def __init__(self, answer):
        self.status = answer["status"]
        self.message = answer.get("message", "")
        self.report = answer.get("report", "")
        self.json = answer.get("json")
        super().__init__(f"{self.status}: {self.message}\n{self.report}")


@contextlib.contextmanager
def fails(status, *phrases):
    """The block must raise a Failure with `status` (or one of "A|B") and these in its message."""
    with pytest.raises(Failure) as caught:
        yield caught
    assert caught.value.status in status.split("|"), caught.value
    for phrase in phrases:
        assert phrase in caught.value.message, caught.value


def eventually(condition, timeout=WAIT):
    """Calls `condition` until it is true, and returns that. An AssertionError counts as false."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while True:
        late = time.monotonic() > deadline
        try:
            result = condition()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if late:
                raise
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)


def assert_no_findings(who, stderr):
    text = stderr if isinstance(stderr, str) else stderr.decode(errors="replace")
    if found := FINDING.search(text):
        raise AssertionError(f"{who}:\n{text[max(found.start() - 1000, 0) :][:12000]}")


def pattern(seed, size):
    """The bytes that the driver makes from a seed."""
    words = (
        (position * 0x9E3779B97F4A7C15 + seed * 0xD1B54A32D192ED03) % (1 << 64)
        for position in range(1, size // 8 + 2)
    )
    return b"".join((word ^ word >> 32).to_bytes(8, "little") for word in words)[:size]
