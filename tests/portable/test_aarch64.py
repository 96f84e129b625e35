"""The aarch64 build under qemu-user, which has Arm's instructions but this machine's kernel."""

import contextlib
import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

NATIVE, ARM = Path(os.environ["TENSORD_BUILD"]), Path(os.environ["AARCH64_BUILD"])
LIBC = os.environ["AARCH64_LIBC"]
LIBRARIES = (
    f"{LIBC}/lib/aarch64-linux-gnu:{os.environ['AARCH64_LIBRARIES']}:/usr/aarch64-linux-gnu/lib"
)
QEMU = ["qemu-aarch64", "-L", LIBC, "-E", f"LD_LIBRARY_PATH={LIBRARIES}"]
UNIT = Path(__file__).resolve().parents[1] / "unit"
PROGRAMS = sorted(f"{path.parent.name}/{path.stem}" for path in UNIT.glob("*/test_*.c"))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", PROGRAMS)
def test_unit_program(name, tmp_path):
    """A program starts the daemon three folders above it, which here must go through qemu too."""
    program = tmp_path / "tests/unit" / name
    program.parent.mkdir(parents=True)
    program.write_bytes((ARM / "tests/unit" / name).read_bytes())
    daemon = tmp_path / "tensord"
    daemon.write_text(f'#!/bin/sh\nexec {shlex.join([*QEMU, str(ARM / "tensord")])} "$@"\n')
    for file in program, daemon:
        file.chmod(0o755)
    assert "100%: Checks" in run(*QEMU, program)


@contextlib.contextmanager
def host(wrapper, build, folder, key):
    """Runs a daemon, and gives a function that runs tensorctl on it."""
    command = [*wrapper, build / "tensord", "--private", folder, "--config", os.devnull]
    command += ["--set", "daemon.listen=127.0.0.1:0", "--set", f"daemon.key_file={key}"]
    command += ["--set", "timeouts.peer=120s"]
    tensorctl = [*wrapper, build / "tensorctl", "--socket", folder / "socket"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as daemon:
        deadline = time.monotonic() + 120
        while subprocess.run([*tensorctl, "status"], capture_output=True).returncode:
            assert daemon.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        yield lambda *arguments: run(*tensorctl, *arguments)


@pytest.mark.parametrize("page_size", [4096, 65536])
def test_tensors_cross_between_aarch64_and_x86_64(tmp_path, page_size):
    key, sent, got = tmp_path / "key", tmp_path / "sent", tmp_path / "got"
    run(NATIVE / "tensorctl", "keygen", key)
    with (
        host([*QEMU, "-p", str(page_size)], ARM, tmp_path / "arm", key) as arm,
        host([], NATIVE, tmp_path / "x86", key) as x86,
    ):
        for source, reader in (arm, x86), (x86, arm):
            sent.write_bytes(os.urandom((3 << 20) + 4100))
            source("put", "x", sent, "--dtype", "float32", "--checksum")
            address = json.loads(source("status", "--json"))["address"]
            reader("get", address, "x", "-o", got, "--format", "raw")
            assert got.read_bytes() == sent.read_bytes()
