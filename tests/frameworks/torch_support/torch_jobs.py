"""A pytest plug-in that runs functions as the ranks of a job, with a daemon for each host."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import tensord

PATIENCE = 300

# Ranks are forks of one process that has paid for the imports.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"]
    + ["tensord.checkpoint", "tensord.distributed"]
)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the quick targets")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """No client finds a daemon that the tests did not start, and Gloo stays on loopback."""
    home = str(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        patch.setenv("HOME", home)
        patch.setenv("TENSORD_SOCKET", f"{home}/no-daemon")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture
def new_host(tmp_path):
    """Starts a daemon, whose `log` is a file."""
    with contextlib.ExitStack() as daemons:

        def start(settings=None):
            log = tmp_path / f"daemon-{time.monotonic_ns()}.log"
            with log.open("w") as file:
                settings = {"daemon.transport": "tcp", **(settings or {})}
                daemon = daemons.enter_context(tensord.private_daemon(settings=settings, log=file))
            daemon.log = log
            return daemon

        yield start


@pytest.fixture
def hosts(new_host):
    return [new_host() for _ in range(3)]


class Job:
    """Rank i uses the daemon `hosts[i]`, and calls `function(i, *arguments)`."""

    def __init__(self, folder, function, hosts, arguments, backend, timeout):
        folder.mkdir()
        self._folder = folder
        self.ranks = []
        for rank, host in enumerate(hosts):
            place = folder, host.socket, rank, len(hosts), backend, timeout
            self.ranks.append(FORKS.Process(target=_run_rank, args=(function, arguments, *place)))
            self.ranks[-1].start()

    def results(self, *ranks):
        """Of those ranks, or of all."""
        outcomes = {rank: self._outcome(rank) for rank in ranks or range(len(self.ranks))}
        if failures := [f"rank {rank}: {text}" for rank, (_, text) in outcomes.items() if text]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [value for value, _ in outcomes.values()]

    def result(self, rank):
        return self.results(rank)[0]

    def _outcome(self, rank):
        self.ranks[rank].join(PATIENCE)
        if (status := self.ranks[rank].exitcode) != 0:
            return None, "it hangs" if status is None else f"it ended with status {status}"
        return pickle.loads((self._folder / str(rank)).read_bytes())

    def kill(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


def _run_rank(function, arguments, folder, socket, rank, ranks, backend, timeout):
    import torch.distributed as dist

    os.environ["TENSORD_SOCKET"] = socket
    faulthandler.dump_traceback_later(PATIENCE - 1)  # for a rank that hangs
    outcome = None, None
    try:
        if backend:
            store = dist.FileStore(str(folder / "store"), ranks)
            place = {"store": store, "rank": rank, "world_size": ranks}
            dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **place)
        try:
            outcome = function(rank, *arguments), None
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    except BaseException:
        outcome = None, traceback.format_exc()
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


@pytest.fixture
def start_job(tmp_path):
    jobs = []

    def start(function, hosts, *arguments, backend="tensord", timeout=PATIENCE):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", function, hosts, arguments, backend, timeout))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def run_job(start_job):
    return lambda *arguments, **options: start_job(*arguments, **options).results()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def kill(daemon):
    os.kill(daemon.pid, signal.SIGKILL)
    daemon.stop()


def marked_line(mark, file=None):
    """How a stack names the line that ends in the comment `mark`, in `file` or the caller's."""
    path = Path(file or sys._getframe(1).f_code.co_filename)
    lines = path.read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
    return f'{path.name}", line {number},'
