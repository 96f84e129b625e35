"""A job's own daemon."""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensord
from support import PATIENCE, eventually


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_two_jobs_do_not_collide_and_leave_nothing():
    with ThreadPoolExecutor() as pool:  # whose threads end before the daemons do
        first, second = pool.map(lambda _: tensord.private_daemon(), range(2))
    with first, second, first.connect() as one, second.connect() as other:
        assert first.address != second.address
        one.publish("x", b"1")
        other.publish("x", b"2")
        assert bytes(one.receive(second.address, "x", framework="numpy")) == b"2"
        one.drop("x")
    assert not is_running(first.pid) and not Path(first.socket).parent.exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_it_goes_with_a_killed_job_whose_fork_lives_on(script, number):
    job = script(
        """
        daemon = tensord.private_daemon()
        if os.fork():
            print(daemon.pid, daemon.socket, flush=True)
        sys.stdin.read()
        """
    )
    pid, socket = job.stdout.readline().split()
    assert is_running(pid)
    job.send_signal(number)
    eventually(lambda: not is_running(pid))
    assert not Path(socket).parent.exists()


def test_a_daemon_that_is_killed_or_fails_to_start_leaves_nothing(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with tensord.private_daemon() as daemon:
            assert len(os.listdir(folder)) == 1
            with pytest.raises(tensord.UnavailableError):
                tensord.private_daemon(daemon.address, log=subprocess.DEVNULL)
            os.kill(daemon.pid, signal.SIGKILL)
        assert os.listdir(folder) == []


def test_it_needs_no_home(monkeypatch):
    monkeypatch.setenv("HOME", "/proc/no-home")
    with tensord.private_daemon() as daemon, daemon.connect(framework="numpy") as td:
        assert bytes(td.receive(td.publish("x", b"1"))) == b"1"


def test_a_bad_setting_is_named(capfd):
    with pytest.raises(tensord.UnavailableError, match="status 2"):
        tensord.private_daemon(settings={"limits.memroy": "1G"})
    assert "memroy" in capfd.readouterr().err


def run(*arguments):
    command = [sys.executable, "-m", "tensord", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


def test_the_command_passes_on_the_jobs_status():
    tensorctl = tensord.daemon.program("tensorctl")
    done = run("--", "sh", "-c", '"$0" ping "$TENSORD_ADDRESS" && exit 7', tensorctl)
    assert done.returncode == 7, done.stderr
    assert run("sh", "-c", "kill -TERM $$").returncode == 128 + signal.SIGTERM
    missing = run("no-such-program")
    assert missing.returncode == 127 and missing.stderr.count("\n") == 1
    assert run().returncode == 2
