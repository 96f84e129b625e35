"""Calls that need more than their own stack: in a thread pool, or under torch.profiler.

A method that is handed to a pool runs on a stack with none of the user's code. All that Python can
know of the user's line is where the method was looked up, so that look-up records it.
"""

from __future__ import annotations

import functools
import inspect
import opcode
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ._sites import handed
from .errors import Error

if TYPE_CHECKING:
    from ._native import Site

Class = TypeVar("Class", bound=type)

_TRANSFERS = "publish receive gather push pull publish_stream receive_broadcast".split()
_HAS_OWN_OPCODE = sys.version_info < (3, 12)
_LOOK_UP = opcode.opmap["LOAD_METHOD" if _HAS_OWN_OPCODE else "LOAD_ATTR"]


class _Transfer:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._label, self._function, self._bind = f"tensord.{name}", function, function.__get__

    def __get__(self, client: Any, owner: type | None = None) -> Any:
        method = self._bind(client, owner)
        if client is None:
            return method
        is_profiling = getattr(sys.modules.get("torch.autograd"), "_profiler_enabled", bool)
        if is_profiling():
            method = _recorded(self._label, method)
        frame = sys._getframe(1)
        code, at = frame.f_code.co_code, frame.f_lasti
        if code[at] == _LOOK_UP and (_HAS_OWN_OPCODE or code[at + 1] & 1):  # it is called at once
            return method
        try:
            return _Handed(method, client._here())
        except Error:  # a closed or inherited client says so when it is called
            return method


class _Handed:
    # It stands for the method, which it equals.

    def __init__(self, method: Any, site: Site) -> None:
        self.__wrapped__, self._site = method, site

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, handed.site = handed.site, self._site
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            handed.site = before

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is _Handed else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    __doc__ = property(lambda self: self.__wrapped__.__doc__)  # type: ignore[assignment]


def _recorded(label: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with sys.modules["torch.autograd"].profiler.record_function(label):
            return method(*args, **kwargs)

    return call


def observed(client_class: Class) -> Class:
    for name in *_TRANSFERS, *(f"{each}_async" for each in _TRANSFERS):
        if function := inspect.getattr_static(client_class, name, None):
            setattr(client_class, name, _Transfer(name, function))
    return client_class
