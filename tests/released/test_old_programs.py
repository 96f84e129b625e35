"""The release's own example and tests, as programs written against it, on mixtures of versions."""

import os
import shlex
import shutil
import sys

import pytest
from harness.checks import WAIT
from versions import BOTH_WAYS, run

C_TESTS = ["test_operations.py"]
COMMAND_TESTS = ["test_cli.py", "test_cli_files.py"]
PYTHON_TESTS = [
    f"test_{name}.py" for name in ("tensors", "groups", "streams", "waiting", "failures")
]

# Parts of the names of tests that are no fair sample of a released program, and why.
LEFT_OUT = {
    "test_readers_of_a_dead_relay_go_to_the_source": "patches a private class",
    "test_a_shard_that_goes_between_opening_and_reading": "patches a private module",
    "test_background_threads_end_with_their_clients": "counts the package's own threads",
    "(test_an_index_must_agree_with_its_shards and changes2)": "refuses what loaders take",
    "test_a_group_is_published_whole_or_not_at_all": "expects an integer key to be refused",
    "test_what_is_no_tensor_is_refused_by_name": "expects a list to be refused",
}


def run_old_tests(old, folder, files, *options, env=None):
    paths = [old.source / "tests" / folder / name for name in files]
    chosen = ["-m", "not lab and not conda and not rdma"]
    chosen += ["-k", " and ".join(f"not {name}" for name in LEFT_OUT)]
    pytest_command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--maxfail=3",
        "-p",
        "no:cacheprovider",
    ]
    env = {**os.environ, **(env or {})}
    run(*pytest_command, *paths, *chosen, *options, cwd=old.source, env=env, timeout=6 * WAIT)


@pytest.fixture(scope="module")
def drivers(versions, old, tmp_path_factory):
    """The release's test client, built on each version's header."""
    sources = sorted(old.source.glob("tests/integration/driver/*.c"))
    built = {}
    for name, version in versions.items():
        folder = tmp_path_factory.mktemp("driver")
        (folder / "client/lib").mkdir(parents=True)
        shutil.copy(version.header, folder / "client/lib")
        includes = [f"-I{folder}", f"-I{old.source}"]
        built[name] = version.compile(folder / "driver", *includes, *sources, "-ljansson")
    return built


def install(folder, **programs):
    for name, path in programs.items():
        (folder / name).symlink_to(path)
    return f"--build={folder}"


MIXTURES = [
    ("old", "new", "new"),
    ("old", "old", "new"),
    ("new", "new", "old"),
    ("new", "old", "old"),
]
each_mixture = pytest.mark.parametrize(
    "header, library, daemon",
    MIXTURES,
    ids=["{}-header-{}-library-{}-daemon".format(*m) for m in MIXTURES],
)


@each_mixture
def test_the_c_example(versions, old, local, tmp_path, header, library, daemon):
    program = versions[header].compile(tmp_path / "transfer", old.source / "examples/c/transfer.c")
    env = {"TENSORD_SOCKET": versions[daemon].daemon(local).socket, **versions[library].library}
    assert run(program, env=env) == "1 2 3\n4 5 6\n"


@each_mixture
def test_every_operation_from_c(versions, old, drivers, tmp_path, header, library, daemon):
    build = install(
        tmp_path,
        driver=drivers[header],
        tensord=versions[daemon].build / "tensord",
        tensorctl=versions[library].build / "tensorctl",
    )
    run_old_tests(old, "integration", C_TESTS, build, env=versions[library].library)


@pytest.mark.parametrize("source, destination", BOTH_WAYS)
def test_every_operation_between_versions(versions, old, tmp_path, source, destination):
    first, second = (shlex.quote(f"{versions[n].build}/tensord") for n in (source, destination))
    (tmp_path / "tensord").write_text(
        f'#!/bin/sh\ncase "$*" in *name=node1*) exec {first} "$@" ;; esac\nexec {second} "$@"\n'
    )
    (tmp_path / "tensord").chmod(0o755)
    build = install(tmp_path, driver=old.build / "driver", tensorctl=old.build / "tensorctl")
    run_old_tests(old, "integration", C_TESTS, build)


@pytest.mark.parametrize("daemon", ["new", "old"])
def test_scripts_keep_their_flags_and_json(versions, old, new, tmp_path, daemon):
    build = install(
        tmp_path,
        driver=old.build / "driver",
        tensord=versions[daemon].build / "tensord",
        tensorctl=new.build / "tensorctl",
    )
    run_old_tests(old, "integration", COMMAND_TESTS, build)


@pytest.mark.parametrize("package, daemon", [("new", "new"), ("new", "old"), ("old", "new")])
def test_python_programs(versions, old, tmp_path, package, daemon):
    shutil.copytree(versions[package].build / "python/tensord", tmp_path / "tensord")
    shutil.copy(versions[daemon].build / "tensord", tmp_path / "tensord/bin")
    # A package starts only its own daemon, so the module that does so goes with the daemon.
    shutil.copy(versions[daemon].build / "python/tensord/daemon.py", tmp_path / "tensord")
    run_old_tests(old, "python", PYTHON_TESTS, env={"PYTHONPATH": str(tmp_path)})
