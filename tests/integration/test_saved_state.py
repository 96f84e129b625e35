"""A program refuses a saved state that it cannot take over, and says why."""

import subprocess

import pytest
from harness.raw import framed, memfd, messages


def record(**fields):
    return framed(messages("saved")["pb.SavedRecord"](**fields).SerializeToString())


@pytest.mark.parametrize(
    "state, complaint",
    [
        (lambda: b"", "cut short"),
        (lambda: record(process={"version": 1})[:-1], "cut short"),
        (lambda: framed(b"\xff\xff"), "damaged"),
        (lambda: record(end={}), "has no version"),
        (
            lambda: record(process={"version": 99, "release": "9.0"}),
            "9.0 saves its state in version 99",
        ),
    ],
)
def test_the_check_refuses_what_it_cannot_read(build, state, complaint):
    with memfd(0) as file:
        file.write(state())
        command = [build / "tensord", f"--check-upgrade={file.fileno()}"]
        check = subprocess.run(command, pass_fds=[file.fileno()], capture_output=True, text=True)
    assert check.returncode > 0 and complaint in check.stderr
