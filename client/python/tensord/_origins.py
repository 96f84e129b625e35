"""What led to an exception, as the `origin` of a failure: all that its message and stack omit."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from ._sites import raised_through
from ._sources import printable, source_of
from .errors import Error, as_failure

_MESSAGE_SHOWN = 1024  # a longer one may lose its middle in the report's first line
_FRAMES_SHOWN = 40  # at each end
_SOURCE = " " * 6  # this indentation marks source text, which a daemon may keep to its host


class _Link(NamedTuple):
    words: str
    error: BaseException


def origin_of(error: BaseException) -> str:
    """It never raises, since the readers must hear of the failure whatever the exception does."""
    lines: list[str] = []
    try:
        lines += _own_lines(error)
        seen = {id(error)}
        ahead = _links(error)[::-1]
        while ahead:
            words, link = ahead.pop()
            if id(link) not in seen:
                seen.add(id(link))
                lines += _linked_lines(words, link)
                ahead += _links(link)[::-1]
    except Exception as fault:
        lines.append(f"the rest is unknown: looking at it raised {type(fault).__name__}")
    return printable("\n".join(lines))


def _links(error: BaseException) -> list[_Link]:
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    members = error.exceptions if is_group else ()  # type: ignore[attr-defined]
    links = [_Link(f"with {n} of {len(members)}:", each) for n, each in enumerate(members, 1)]
    if error.__cause__ is not None:
        links.append(_Link("caused by", error.__cause__))
    elif error.__context__ is not None and not error.__suppress_context__:
        links.append(_Link("while handling", error.__context__))
    return links


def _own_lines(error: BaseException) -> Iterator[str]:
    message = as_failure(error)[1]
    if isinstance(error, Error) and error.report:
        yield from _hop_lines(error)
    elif "\n" in message or len(message.encode(errors="replace")) > _MESSAGE_SHOWN:
        yield from _text_lines("in full:", message)
    yield from _remarks(error)


def _linked_lines(words: str, error: BaseException) -> Iterator[str]:
    yield from _text_lines(words, as_failure(error)[1])
    yield from _frame_lines(error)
    yield from _remarks(error)
    if isinstance(error, Error) and error.report:
        yield from _hop_lines(error)


def _hop_lines(error: Error) -> Iterator[str]:
    """The report of the receive that failed, less the reader's stack, which was shown already."""
    rest = error.report.rstrip().split("\n")[1:]
    yield "passed on from a failed receive of"
    at = next((i for i, line in enumerate(rest) if line.startswith("  requested ")), len(rest))
    yield from rest[:at]
    yield from itertools.dropwhile(lambda line: line.startswith("    "), rest[at + 1 :])


def _text_lines(words: str, text: str) -> Iterator[str]:
    """A message may hold a traceback itself, as those of pools and of TorchScript do."""
    first, *rest = text.strip("\n").split("\n")
    yield f"{words} {first}"
    is_source = False
    for line in rest:
        is_place = bool(re.match(r'\s*File ".*", line \d+', line))
        is_source = not is_place and is_source and line[:1] in " \t~"
        yield _SOURCE + line.removeprefix("    ") if is_source else "    " + line.strip()
        is_source |= is_place


def _remarks(error: BaseException) -> Iterator[str]:
    if isinstance(error, SyntaxError) and error.text:
        yield f'    File "{error.filename}", line {error.lineno}'
        yield _SOURCE + error.text.strip()
    if isinstance(error, NameError | AttributeError | ImportError):
        said = traceback.format_exception_only(type(error), error)[0]
        if advice := re.search(r"Did you .*", said):
            yield f"note: {advice[0]}"
    notes = getattr(error, "__notes__", ())
    for note in notes if isinstance(notes, list | tuple) else [notes]:
        yield from _text_lines("note:", str(note))


def _frame_lines(error: BaseException) -> Iterator[str]:
    frames = list(raised_through(error))
    for number, (frame, position) in enumerate(frames):
        if _FRAMES_SHOWN <= number < len(frames) - _FRAMES_SHOWN:
            if number == _FRAMES_SHOWN:
                yield f"    ... {len(frames) - 2 * _FRAMES_SHOWN} frames left out ..."
            continue
        source, code = source_of(frame, position), frame.f_code
        yield f'    File "{code.co_filename}", line {source.line}, in {code.co_name}'
        indent = len(source.text) - len(source.text.lstrip(" \t"))
        for line in source.text.splitlines():
            yield _SOURCE + (line[indent:] if line[:indent].isspace() else line)
