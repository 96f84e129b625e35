"""Sets up vLLM to run on a CPU without its kernels, here and in the servers that tests start."""

import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest
import tensord
import tomllib

HERE = Path(__file__).parent

pytest.register_assert_rewrite("simulated", "servers")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: left out of `make test-vllm-quick`")
    folder = tempfile.TemporaryDirectory(prefix="vllm-")
    config.add_cleanup(folder.cleanup)
    home = Path(folder.name)
    install_entry_points(home)
    # conda-forge lacks this, which adds only the metrics of HTTP.
    stub = "from unittest.mock import MagicMock as Instrumentator\n"
    (home / "prometheus_fastapi_instrumentator.py").write_text(stub)
    sys.path += [str(home), str(HERE.parents[1] / "python")]  # for its `support`
    os.environ.pop("XDG_CONFIG_HOME", None)
    os.environ.update(
        HOME=str(home),
        PYTHONPATH=os.pathsep.join([os.environ["PYTHONPATH"], str(HERE), str(home)]),
        TENSORD_SOCKET=str(home / "no-daemon"),
        DO_NOT_TRACK="1",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TORCH_COMPILE_DISABLE="1",
        VLLM_CPU_OMP_THREADS_BIND="all|all",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        VLLM_RPC_BASE_PATH=str(home),
    )


def install_entry_points(folder):
    """What pip would install for tensord, and the platform of these tests."""
    project = tomllib.loads((HERE.parents[2] / "pyproject.toml").read_text())["project"]
    plugins = project["entry-points"]["vllm.general_plugins"] | {"cpu": "cpu_plugin:prepare"}
    lines = ["[vllm.general_plugins]", *(f"{name} = {target}" for name, target in plugins.items())]
    lines += ["[vllm.platform_plugins]", "cpu = cpu_plugin:platform"]
    info = folder / "tensord_tests-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tensord-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(lines))


@pytest.fixture(scope="session")
def start_daemon(tmp_path_factory):
    def start():
        with (tmp_path_factory.mktemp("daemon") / "log").open("wb") as log:
            settings = {"daemon.transport": "tcp", "timeouts.peer": "60s"}
            return tensord.private_daemon(settings=settings, log=log)

    return start


@pytest.fixture(scope="session")
def hosts(start_daemon):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start_daemon()) for _ in range(3)]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tiny_llama import TinyLlama

    return TinyLlama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def simulate(llama):
    """Makes simulated engines, each on the daemons that it is given."""
    from simulated import Engine

    engines = []

    def make(*daemons, **options):
        engines.append(Engine(llama.folder, daemons, **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def log(caplog):
    """vLLM keeps its loggers from pytest's."""
    logger = logging.getLogger("vllm.tensord")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture
def serve(llama, tmp_path):
    """Starts servers, without waiting for them."""
    from servers import Server

    servers = []

    def start(daemon, *flags, folder=llama.folder, **options):
        log = tmp_path / f"server-{len(servers)}.log"
        servers.append(Server(folder, daemon, log, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
