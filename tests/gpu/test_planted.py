"""Each planted fault fails one test of the suite, in its own way, and that test passes without it.

The lab's tests have one more, since only there is anything exported.
"""

import os
import subprocess

import planted
import pytest

CATCHES = {
    planted.NO_WAIT_FOR_A_SNAPSHOT: (
        "ordering a_snapshot_comes_after_the_stream_and_is_whole_at_return",
        "Assertion '*last == ",
    ),
    planted.NO_WAIT_FOR_A_RECEIVE: ("ordering a_receive_comes_after_the_stream", ":0: Assertion"),
    planted.NO_DRAIN: ("features a_copy_goes_between_any_two_memories", "has_pattern"),
    planted.NO_DRAIN_AFTER_A_FAILURE: (
        "failures a_failure_in_the_middle_leaves_nothing_queued_and_loses_nothing",
        '("queued") == 0',
    ),
    planted.WRONG_CONTEXT: ("memories no_context_is_made_on_another_gpu", "test driver: "),
    planted.EARLY_UNPIN: ("failures trimming_unpins_before_it_unmaps", "a queued copy uses"),
    planted.EARLY_CONFIRMATION: (
        "ordering a_receive_that_gives_up_on_its_stream_writes_and_loses_nothing",
        "count_keys",
    ),
    planted.EARLY_RELEASE: ("failures no_loan_is_released_while_a_copy_is_queued", "queued_at_end"),
}


def run(program, test):
    env = {**os.environ, "CK_RUN_CASE": test}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([program], env=env, text=True, **pipes)


@pytest.mark.parametrize("fault", CATCHES, ids=lambda fault: fault.name)
def test_the_suite_catches(fault):
    where, sign = CATCHES[fault]
    area, test = where.split()
    program = f"tests/gpu/test_library_{area}"
    sound = run(planted.CHECKOUT / os.environ["TENSORD_BUILD"] / program, test)
    assert sound.returncode == 0, sound.stdout
    faulty = run(planted.build(fault, program), test)
    assert faulty.returncode == 1 and sign in faulty.stdout, faulty.stdout
