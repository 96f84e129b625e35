"""Call sites: Python stacks, with their nn.Module path, as handles in a debug table."""

from __future__ import annotations

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from . import _native
from ._sources import Source, printable, source_of

if TYPE_CHECKING:
    from ._native import Frame, Site

NO_SITE = (0, 0)

_PACKAGE = os.path.dirname(__file__) + os.sep
_KNOWN_MAX = 1 << 16
_FRAMES_KEPT = 2000  # at each end of a stack
_POOLS = tuple(
    os.path.join(os.path.dirname(threading.__file__), name)
    for name in ("threading.py", "concurrent/", "multiprocessing/pool.py")
)


class _Handed(threading.local):
    site: Site | None = None


# Where the method that this thread runs was handed to it, if it was.
handed = _Handed()


def _name_in(parents: list[Any], module: Any) -> str:
    for parent in reversed(parents):
        for name, child in parent.named_modules():
            if child is module and name:
                return printable(name)
    return "?" if parents else "top"


def _callers(frame: FrameType | None) -> list[tuple[FrameType, int]]:
    """Each frame and its position, outermost first."""
    if frame is None:
        return []
    return [(each, each.f_lasti) for each, _ in traceback.walk_stack(frame)][::-1]


def raised_through(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    link = error.__traceback__
    while link:
        yield link.tb_frame, link.tb_lasti
        link = link.tb_next


class Sites:
    """One connection's call sites. A stack that was seen before costs one walk and one lookup."""

    def __init__(self, connection: _native.Connection) -> None:
        self._connection = connection
        self._known: dict[bytes, tuple[Site | None, object]] = {}
        self._module_class: type | None = None
        self._module_call: CodeType | None = None

    def here(self) -> Site:
        key = _native.stack_key(self._module_call)
        known = self._known.get(key)
        return (known[0] if known else self._learn(key)) or handed.site or NO_SITE

    def of_exception(self, error: BaseException) -> Site:
        """Where `error` was raised, or the caller if it never was."""
        raised = list(raised_through(error))
        if not raised:
            return self.here()
        self._notice_torch()
        frames, _ = self._describe(_callers(raised[0][0].f_back) + raised, any_method=True)
        return self._connection.intern_stack(frames)

    def _learn(self, key: bytes) -> Site | None:
        """None for a stack that is only a thread pool's, and so says nothing."""
        key_lacks_modules = self._notice_torch()
        stack = _callers(sys._getframe(1))
        frames, modules = self._describe(stack, any_method=False)
        is_pool = all(frame[0].startswith(_POOLS) for frame in frames)
        site = None if is_pool else self._connection.intern_stack(frames)
        known = self._known
        if len(known) >= _KNOWN_MAX:
            known.clear()
        if not key_lacks_modules:
            # The key is made of the addresses of code objects and modules, which must not be
            # reused. So the entry keeps the code alive, and is removed when a module is freed.
            watches = [weakref.ref(module, lambda _: known.pop(key, None)) for module in modules]
            known[key] = site, (watches, [frame.f_code for frame, _ in stack])
        return site

    def _notice_torch(self) -> bool:
        """True the first time that PyTorch is found to be imported."""
        if self._module_class is not None:
            return False
        module_class = getattr(sys.modules.get("torch.nn"), "Module", None)
        if module_class is None:
            return False
        self._module_call = module_class._call_impl.__code__
        self._module_class = module_class
        return True

    def _module_of(self, frame: FrameType, any_method: bool) -> Any:
        if self._module_class and (any_method or frame.f_code is self._module_call):
            owner = frame.f_locals.get("self")
            # A module whose __init__ has not run cannot list its children.
            if isinstance(owner, self._module_class) and "_modules" in vars(owner):
                return owner
        return None

    def _describe(
        self, stack: list[tuple[FrameType, int]], any_method: bool
    ) -> tuple[list[Frame], list[Any]]:
        """The frames worth showing, which leaves out ours and nn.Module's, and their modules."""
        module_file = self._module_call.co_filename if self._module_call else None
        frames: list[Frame] = []
        modules: list[Any] = []
        entered: tuple[str | None, str | None] = None, None
        sources: dict[tuple[int, int], Source] = {}  # recursion repeats a few
        for frame, position in stack:
            module = self._module_of(frame, any_method)
            if module is not None and not (modules and module is modules[-1]):
                entered = type(module).__name__, _name_in(modules, module)
                modules.append(module)
            code = frame.f_code
            if code.co_filename != module_file and not code.co_filename.startswith(_PACKAGE):
                if not (source := sources.get((id(code), position))):
                    source = sources[id(code), position] = source_of(frame, position)
                file = printable(code.co_filename)
                frames.append((file, printable(code.co_name), *source, *entered))
                entered = None, None
        if (count := len(frames) - 2 * _FRAMES_KEPT) > 0:
            frames[_FRAMES_KEPT:-_FRAMES_KEPT] = [
                ("?", "<frames left out>", "", count, 0, 0, None, None)
            ]
        return frames, modules
