"""Fixtures for the package's tests, which `make test-python` runs on build/python."""

import os
import subprocess
import sys
import textwrap

import pytest
import tensord

pytest.register_assert_rewrite("support")
from gpu_support import contexts, controls, export, gpu, other_gpu  # noqa: E402, F401

MARKERS = {
    "conda": "needs conda-forge's PyTorch, Ray or safetensors",
    "debian": "needs running only once, with the system's Python",
    "gpu": "needs CUDA's driver, or the test driver",
    "test_driver": "needs the test driver's controls",
    "jax": "needs conda-forge's JAX",
    "rdma": "boots the lab",
}


def pytest_configure(config):
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Daemons make their key there, and no client finds a daemon that the tests did not start."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        patch.setenv("TENSORD_SOCKET", str(home / "no-daemon"))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def start_daemon(private_home, tmp_path_factory):
    def start(**settings):
        log = tmp_path_factory.mktemp("daemon") / "log"
        with log.open("wb") as file:
            settings = {"daemon.transport": "tcp", "timeouts.peer": "60s", **settings}
            return tensord.private_daemon(settings=settings, log=file)

    return start


@pytest.fixture(scope="session")
def daemons(start_daemon):
    with start_daemon() as first, start_daemon() as second, start_daemon() as third:
        yield first, second, third


def client_of(daemon):
    with daemon.connect(framework="numpy") as td:
        yield td
    with daemon.connect() as td:
        td.clear("")


@pytest.fixture
def a(daemons):
    yield from client_of(daemons[0])


@pytest.fixture
def b(daemons):
    yield from client_of(daemons[1])


@pytest.fixture
def c(daemons):
    yield from client_of(daemons[2])


@pytest.fixture(scope="session")
def torch():
    import torch

    torch.set_num_threads(1)
    return torch


@pytest.fixture
def script(tmp_path):
    """Starts Python source as a process of its own, and kills it after the test."""
    started = []

    def start(source, *arguments):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text("import os, sys, time, numpy as np, tensord\n" + textwrap.dedent(source))
        command = [sys.executable, path, *map(os.fspath, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
