"""The strict adapter catches mistakes that Soft-RoCE forgives, and objects to nothing else."""

import pytest
from harness.strict import PROFILES, strict_adapter

pytestmark = [pytest.mark.strict, pytest.mark.guests]

# The profile that catches each mistake of tests/lab/planted_faults.c, and how that shows.
PLANTED = {
    "never-signalled": ("connectx-ib", "a send queue of 16 is full"),
    "small-completion-queue": ("connectx-ib", "could overrun"),
    "source-reused-early": ("connectx-ib", "the source of a write changed"),
    "order-across-pairs": ("connectx-ib", "failed: announced_bytes_are_there"),
    "order-in-relaxed-memory": ("connectx-ib", "failed: later_write_won"),
    "opcode-of-a-failure": ("connectx-ib", "failed: failure_is_of_a_write"),
    "route-without-lid": ("connectx-ib", "has no LID"),
    "deepest-queue": ("connectx-roce", "cannot make a queue pair"),
    "large-inline": ("broadcom", "cannot make a queue pair"),
    "no-poll-after-arming": ("broadcom", "failed: was_woken"),
}


def run_planted(hosts, fault, profile=None):
    env = strict_adapter(hosts, profile, one_to_one=True) if profile else {}
    return hosts[0].run([hosts[0].program("planted-faults"), "rxe0", fault], env=env, check=False)


@pytest.mark.parametrize("profile", PROFILES)
def test_right_use_of_verbs_passes(rdma_hosts, profile):
    result = run_planted(rdma_hosts, "none", profile)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_that_soft_roce_lets_through_is_caught(rdma_hosts, fault):
    plain = run_planted(rdma_hosts, fault)
    assert (plain.returncode, plain.stdout) == (0, f"planted {fault}\n"), plain.stderr
    profile, symptom = PLANTED[fault]
    strict = run_planted(rdma_hosts, fault, profile)
    assert strict.returncode == 1 and symptom in strict.stderr, strict.stderr
