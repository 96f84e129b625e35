"""tensord for vLLM: a KV connector, a model loader, and weight updates. See docs/guides/vllm.md.

vLLM imports this in each of its processes, so a class is imported only when it is asked for.
"""

from __future__ import annotations

import importlib
from typing import Any

_MODULES = {
    "TensordConnector": "._connector",
    "TrainerInfo": "._transfer_engine",
    "Weights": "._extension",
    "register": "._plugin",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
