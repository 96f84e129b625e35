import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[2]
PATIENCE = 120
ROUNDS = int(os.environ.get("TENSORD_TEST_ROUNDS", 1))  # multiplies the cases of seeded tests


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def await_parked(td, count=1):
    eventually(lambda: len(td.waits()["parked"]) >= count)


def numbers(*shape, dtype="float32"):
    return np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)


def same(got, expected):
    if isinstance(expected, dict):
        return list(got) == list(expected) and all(same(got[key], expected[key]) for key in got)
    return got.dtype == expected.dtype and np.array_equal(got, expected)


def same_tree(got, expected):
    """Of the same types throughout, and with floats compared by their text."""
    if isinstance(expected, np.ndarray):
        return same(got, expected)
    if type(got) is not type(expected):
        return False
    if isinstance(expected, dict):
        return same_tree(list(got.items()), list(expected.items()))
    if isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(same_tree, got, expected))
    return repr(got) == repr(expected)


def sent_bytes(td):
    return td.status()["counters"]["tcp_sent_bytes"]


@contextlib.contextmanager
def sending(td, at_least, at_most):
    def settled_count():
        # A sender counts bytes when it hears of their arrival, a moment after the reader has them.
        eventually(lambda: td.status()["counters"]["parked_requests"] == 0)
        return sent_bytes(td)

    before = settled_count()
    yield
    assert at_least <= settled_count() - before <= at_most


def published(td, prefix=""):
    return [(key["name"], key["step"]) for key in td.ls(prefix) if key["state"] == "published"]


@contextlib.contextmanager
def frozen(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def free_storage(tensor):
    """As FSDP does with a parameter that it does not need for now."""
    getattr(tensor, "untyped_storage", tensor.storage)().resize_(0)
    return tensor
