"""Fixtures for tests on a GPU: the test driver's, or a real one. See tests/gpu/README.md."""

import gc
import sys

import numpy as np
import pytest
from support import CHECKOUT

sys.path.append(str(CHECKOUT / "tests/gpu"))
import cuda_support as cuda

MIB = 1 << 20


@pytest.fixture(scope="session")
def contexts():
    """They outlast every client, as a program's do."""
    gpus = [cuda.Gpu(n) for n in range(min(cuda.device_count(), 2))]
    yield
    gc.collect()
    for each in gpus:
        each.close()


@pytest.fixture
def gpu(contexts):
    if cuda.controls():
        cuda.controls().reset()
    with cuda.Gpu(0) as first:
        yield first


@pytest.fixture
def other_gpu(gpu):
    with cuda.Gpu(cuda.device_count() > 1) as second:
        yield second


@pytest.fixture
def controls(gpu):
    """For tests that are marked `test_driver`."""
    return cuda.controls()


@pytest.fixture(params=["dlpack", "array_interface"])
def export(request):
    return lambda array, **options: getattr(array, request.param)(**options)


def noise(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(1, 120, shape).astype(dtype)


def zeros_like(gpu, x):
    return gpu.array(np.zeros_like(x))
