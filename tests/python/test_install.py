"""pip installs the package from a wheel and from a git URL, and it works outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import CHECKOUT

OFFLINE = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir"]

MAIN_JOB = """
import sys, numpy as np, tensord
assert tensord.__file__.startswith(sys.prefix), tensord.__file__
x = np.arange(1 << 16, dtype="f4")
with tensord.connect() as td, tensord.private_daemon() as other, other.connect() as reader:
    td.publish("activations", x, step=7)
    assert (reader.receive(td.address, "activations", step=7) == x).all()
print("moved")
"""


def run(*command, cwd, **extra):
    # A sanitized or parallel make that runs these tests must not shape the builds inside them.
    dropped = {"PYTHONPATH", "MAKEFLAGS", "MAKELEVEL", "MFLAGS"}
    env = {key: value for key, value in os.environ.items() if key not in dropped} | extra
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_and_run(folder, source, **environment):
    run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", "env", cwd=folder)
    programs = folder / "env" / "bin"
    run(programs / "python", "-m", "pip", "install", *OFFLINE, source, cwd=folder, **environment)
    job = [programs / "tensord-run", programs / "python", "-c", MAIN_JOB]
    assert run(*job, cwd=folder) == "moved\n"
    assert "peers" in run(
        programs / "tensord-run", programs / "tensorctl", "status", "--json", cwd=folder
    )
    assert "listen" in run(programs / "tensord", "--check", "--config", os.devnull, cwd=folder)


def test_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, ".", cwd=CHECKOUT)
    [wheel] = tmp_path.glob("tensord-*-cp310-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as contents:
        assert {"tensord/py.typed", "tensord/_native.pyi"} <= set(contents.namelist())
    install_and_run(tmp_path, wheel)


@pytest.mark.debian
def test_from_a_git_url(tmp_path):
    """The repository is a copy of the working tree, which need not be a clone."""
    repository = tmp_path / "repository"
    shutil.copytree(CHECKOUT, repository, ignore=shutil.ignore_patterns(".git", "build"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=copy"]:
        run("git", *identity, *arguments, cwd=repository)
    install_and_run(tmp_path, f"git+{repository.as_uri()}", CFLAGS="-O0", TENSORD_BUILD="build")
