"""PyTorch's own installed suite, `distributed_test`, on four ranks.

The suite is told that the backend is Gloo, so that it expects all that Gloo can do, but every case
runs in a new group of tensord. A case must pass on all ranks, or be in not_applicable.txt. One that
is marked for another backend runs all the same, and one that skips itself has not passed.
"""

import fnmatch
import os
import sys
import traceback
import types
import unittest
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from torch_jobs import PATIENCE, eventually

NOT_APPLICABLE = [
    line.strip()
    for line in Path(__file__).with_name("not_applicable.txt").read_text().splitlines()
    if line.strip() and not line.startswith("#")
]
RANKS = 4
MESSAGING = "*send*", "*broadcast*"


def import_suite(folder):
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), TEMP_DIR=str(folder))
    stand_in = types.ModuleType("expecttest")  # which conda-forge lacks, and no case here uses
    stand_in.TestCase = unittest.TestCase
    sys.modules.setdefault("expecttest", stand_in)
    from torch.testing._internal import common_distributed

    # It wants eight ranks for the cases of subgroups, which use three.
    common_distributed.skip_if_small_worldsize = lambda case: case
    from torch.testing._internal.distributed import distributed_test

    return distributed_test


def failure_of(case, name):
    try:
        getattr(case, name)()
    except (SystemExit, unittest.SkipTest) as skip:
        return f"skipped: {skip}"
    except Exception:
        return traceback.format_exc()
    return None


def meet(case, key, ranks):
    """Waits for so many ranks, or until one has failed."""
    case.store.add(key, 1)
    eventually(lambda: case.store.add(key, 0) >= ranks or case.store.check(["failed"]))


def run_cases(rank, folder, patterns, sabotage):
    suite, failures = import_suite(folder), {}

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def _barrier(self, wait_for=None, timeout=None):
            """The suite's own polls files, and gives a busy machine only ten seconds."""
            self.barriers += 1
            meet(self, str(self.barriers), wait_for or RANKS)

    if sabotage:
        sabotage()
    for name in filter(lambda name: is_wanted(name, patterns), dir(Case)):
        case = Case(name)
        case.rank, case.file_name, case.barriers = rank, str(folder / name), 0
        case.store = dist.FileStore(f"{case.file_name}-barriers", -1)
        place = {"init_method": case.init_method, "rank": rank, "world_size": RANKS}
        dist.init_process_group("tensord", timeout=timedelta(seconds=PATIENCE), **place)
        failures[name] = failure_of(case, name)
        if failures[name]:
            case.store.set("failed", "")
        meet(case, "end", RANKS)
        dist.destroy_process_group()
    return failures


def is_wanted(name, patterns):
    matches = any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
    return name.startswith("test_") and matches and name not in NOT_APPLICABLE


@pytest.fixture
def run_suite(start_job, hosts, tmp_path):
    def run(patterns, sabotage=None):
        """The failures of each case, as one text."""
        for folder in "barrier", "test_dir":
            (tmp_path / folder).mkdir()
        job = start_job(run_cases, [*hosts, hosts[0]], tmp_path, patterns, sabotage, backend=None)
        job.ranks[0].join(10 * PATIENCE)
        ranks = job.results()
        return {name: "".join(rank[name] or "" for rank in ranks) for name in ranks[0]}

    return run


@pytest.mark.parametrize(
    "patterns, at_least",
    [(MESSAGING, 15), pytest.param(["*"], 100, marks=pytest.mark.slow)],
    ids=["messaging", "all"],
)
def test_the_cases_that_apply_pass(run_suite, patterns, at_least, capsys):
    cases = run_suite(patterns)
    if failures := [f"{name}: {failure}" for name, failure in cases.items() if failure]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert len(cases) >= at_least
    with capsys.disabled():
        print(f" [{len(cases)} of PyTorch's cases passed] ", end="")


def send_wrong_values():
    from tensord.distributed._group import Group

    loanable = Group._loanable
    Group._loanable = lambda group, tensor: loanable(group, tensor + 1)


def test_the_suite_notices_a_backend_that_sends_wrong_values(run_suite):
    assert "AssertionError" in run_suite(["test_send_recv"], send_wrong_values)["test_send_recv"]
