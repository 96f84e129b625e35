"""The source text of the code that runs, which need not be what its file says now."""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import sys
import time
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

CHANGED = "# the file has changed since this code was loaded"


class Source(NamedTuple):
    text: str
    line: int  # of the text's first
    start: int  # the bytes to underline
    end: int


def printable(text: str) -> str:
    """`text` without what a C string in UTF-8 cannot hold."""
    return text.encode(errors="replace").decode().replace("\0", "\\0")


def _start_of_process() -> float:
    try:
        with open("/proc/self/stat") as file:
            ticks = int(file.read().rpartition(")")[2].split()[19])
    except OSError:
        return 0
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age - 0.1  # files' times are coarse


_STARTED = _start_of_process()


def _identity(code: CodeType) -> object:
    return code, tuple(code.co_lines())


def _all_in(code: CodeType) -> Iterator[object]:
    yield _identity(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_in(constant)


@functools.lru_cache(16)
def _compiled(file: str, text: str) -> frozenset[object]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return frozenset(_all_in(compile(text, file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()


def _has_changed(code: CodeType, lines: list[str]) -> bool:
    """Compiling is slow, so it is only for a file that was written since this process began."""
    try:
        if os.stat(code.co_filename).st_ctime < _STARTED:
            return False
    except (OSError, ValueError):
        return False
    return _identity(code) not in _compiled(code.co_filename, "".join(lines))


def _span(code: CodeType, position: int) -> tuple[int | None, int | None, int | None, int | None]:
    """The instruction's first and last line, and its columns, as far as they are known."""
    if sys.version_info >= (3, 11):
        spans = itertools.islice(code.co_positions(), max(position, 0) // 2, None)
    else:
        spans = ((line, line, None, None) for _, end, line in code.co_lines() if position < end)
    return next(spans, (None, None, None, None))


def source_of(frame: FrameType, position: int) -> Source:
    """The text of the instruction at `position`."""
    code = frame.f_code
    first, last, start, end = _span(code, position)
    first = first or code.co_firstlineno
    linecache.checkcache(code.co_filename)
    all_lines = linecache.getlines(code.co_filename, frame.f_globals)
    lines = [printable(line) for line in all_lines[first - 1 : last or first]]
    if all_lines and _has_changed(code, all_lines):
        text = f"{CHANGED}, and now has: {lines[0].strip()}" if lines else CHANGED
        return Source(text, first, 1, 1)
    text = "".join(lines).rstrip("\n")
    size = len(text.encode())
    stop = size if end is None else len("".join(lines[:-1]).encode()) + end
    return Source(text, first, min(start or 0, size), min(stop, size))
