"""Moves tensors between processes on different hosts, through each host's tensord.

with tensord.connect() as td:
    ref = td.publish("activations", x, step=7)      # on one host
    y = td.receive("node1", "activations", step=7)  # on another; or td.receive(ref)
"""

from importlib import import_module
from types import ModuleType

from . import _native
from ._blocks import Blocks
from ._dtypes import RawTensor
from ._files import File
from ._futures import Future
from ._promise import Promise
from ._refs import Info, MemoryInfo, Received, Ref, TensorInfo, Timing
from ._shards import Shard
from ._subscription import Subscription
from ._table import Archive
from .client import Client, connect
from .daemon import Daemon, private_daemon
from .errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)

__version__ = _native.VERSION


def __getattr__(name: str) -> ModuleType:
    """A plug-in imports its framework, so it is loaded only when it is named."""
    if name not in ("checkpoint", "distributed", "ray", "vllm"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f".{name}", __name__)


__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "Archive",
    "Blocks",
    "CancelledError",
    "Client",
    "Daemon",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "File",
    "Future",
    "Info",
    "InternalError",
    "InvalidArgumentError",
    "MemoryInfo",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "Promise",
    "RawTensor",
    "Received",
    "Ref",
    "ResourceExhaustedError",
    "Shard",
    "Subscription",
    "TensorInfo",
    "Timing",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "connect",
    "private_daemon",
]
