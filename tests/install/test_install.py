"""Installs into temporary folders, never into this machine, and uses the result from there."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy
import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
FROM_MAKE = ("MAKEFLAGS", "MAKELEVEL", "MFLAGS", "BUILD", "VARIANT", "CC")


def run(*argv, cwd=None, **variables):
    env = {name: value for name, value in os.environ.items() if name not in FROM_MAKE}
    env.update({name: str(value) for name, value in variables.items()})
    env["PATH"] += ":/usr/sbin:/sbin"
    result = subprocess.run(
        argv, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert result.returncode == 0, f"{argv}:\n{result.stdout[-6000:]}"
    return result.stdout


def dpkg(root, *arguments):
    """With --root, maintainer scripts see DPKG_ROOT, and neither enable nor start anything here."""
    (root / "var/lib/dpkg").mkdir(parents=True, exist_ok=True)
    options = "--force-script-chrootless --force-depends --force-not-root --log=/dev/null".split()
    run("dpkg", f"--root={root}", *options, *arguments, SYSTEMD_OFFLINE=1)


@pytest.fixture(scope="module")
def package_root(debs, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    dpkg(root, "--install", *debs)
    return root


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree, as someone gets it from a git URL, built with clang."""
    folder = tmp_path_factory.mktemp("git")
    git = ["git", f"--git-dir={folder}/origin.git"]
    run(*git, "init", "--quiet", "--bare")
    git += [f"--work-tree={CHECKOUT}", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    run("git", "clone", "--quiet", f"file://{folder}/origin.git", folder / "tensord")
    run("make", "CC=clang", "WERROR=1", cwd=folder / "tensord")
    return folder / "tensord"


@pytest.fixture(scope="module")
def source_prefix(clone, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    run("make", "install", f"PREFIX={prefix}", cwd=clone)
    return prefix


@pytest.fixture(params=["package", "git"])
def prefix(request):
    if request.param == "package":
        return request.getfixturevalue("package_root") / "usr"
    return request.getfixturevalue("source_prefix")


def library_folder(prefix):
    return next(prefix.glob("lib/**/libtensord.so")).parent


@contextlib.contextmanager
def serving(prefix, home, name):
    """Yields its socket and address."""
    socket = f"{home}/{name}"
    settings = ["--set", f"daemon.socket={socket}", "--set", "daemon.listen=127.0.0.1:0"]
    argv = [prefix / "bin/tensord", *settings, "--set", "daemon.transport=tcp"]
    with subprocess.Popen(argv, env={"HOME": home}, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            ready = next(line for line in daemon.stderr if "ready" in line)
            yield socket, ready.split()[-1]
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_it_moves_a_tensor_and_builds_the_documented_example(prefix, tmp_path):
    array = numpy.arange(100_000, dtype="float32").reshape(100, -1)
    numpy.save(tmp_path / "in.npy", array)
    manual = prefix / "share/doc/tensord"
    assert (manual / "c-api.md").read_text() == (CHECKOUT / "docs/c-api.md").read_text()
    libraries = library_folder(prefix)
    for name in "transfer", "event_loop":
        shutil.copy(manual / f"examples/{name}.c", tmp_path)
        run(
            "sh",
            "-c",
            f"cc -Wall -Wextra -Werror {name}.c -o {name} $(pkg-config --cflags --libs tensord)",
            cwd=tmp_path,
            PKG_CONFIG_LIBDIR=libraries / "pkgconfig",
            PKG_CONFIG_SYSROOT_DIR=prefix.parent if prefix.name == "usr" else "",
        )
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        serving(prefix, home, "a") as (first, address),
        serving(prefix, home, "b") as (second, _),
    ):
        tensorctl = [prefix / "bin/tensorctl", "--socket"]
        run(*tensorctl, first, "put", "x", "in.npy", cwd=tmp_path)
        run(*tensorctl, second, "get", address, "x", "-o", "out.npy", cwd=tmp_path)
        example = tmp_path / "transfer"
        run(example, "put", TENSORD_SOCKET=first, LD_LIBRARY_PATH=libraries)
        printed = run(example, "get", address, TENSORD_SOCKET=second, LD_LIBRARY_PATH=libraries)
        steps = run(tmp_path / "event_loop", TENSORD_SOCKET=first, LD_LIBRARY_PATH=libraries)
    assert sorted(steps.splitlines()) == [f"step {n}: {n * n}" for n in range(4)]
    assert printed == "1 2 3\n4 5 6\n"
    assert numpy.array_equal(numpy.load(tmp_path / "out.npy"), array)


def test_the_files_library_builds_its_documented_example(prefix, tmp_path):
    page = (CHECKOUT / "docs/files.md").read_text()
    (tmp_path / "copy.c").write_text(re.search(r"^```c\n(.*?)^```", page, re.M | re.S)[1])
    numpy.save(tmp_path / "in.npy", numpy.arange(1000))
    libraries = library_folder(prefix)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        serving(prefix, home, "a") as (socket, _),
    ):
        run(
            "sh",
            "-ec",
            re.search(r"^```sh\n(cc .*)", page, re.M)[1] + "\n./copy in.npy out.npy",
            cwd=tmp_path,
            PKG_CONFIG_LIBDIR=libraries / "pkgconfig",
            PKG_CONFIG_SYSROOT_DIR=prefix.parent if prefix.name == "usr" else "",
            LD_LIBRARY_PATH=libraries,
            TENSORD_SOCKET=socket,
        )
    assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "in.npy").read_bytes()


def test_the_library_is_versioned_and_exports_only_its_api(prefix):
    library = library_folder(prefix) / "libtensord.so.0"
    dynamic = run("readelf", "--dynamic", library, LC_ALL="C")
    assert "soname: [libtensord.so.0]" in dynamic
    needed = set(re.findall(r"Shared library: \[(lib[\w-]+)", dynamic))
    assert needed == {"libc", "libprotobuf-c", "libzstd"}
    symbols = run("nm", "--dynamic", "--defined-only", library)
    exported = set(re.findall(r" [^A] (\w+)", symbols))
    header = run("cc", "-E", "-P", prefix / "include/tensord.h")
    assert exported == set(re.findall(r"\b(tensord_\w+)\s*\((?!\*)", header))


def test_the_programs_are_hardened(prefix):
    for program in ("tensord", "tensorctl"):
        facts = run("readelf", "-W", "-dl", "--dyn-syms", prefix / "bin" / program, LC_ALL="C")
        for mark in ("GNU_RELRO", "BIND_NOW", "PIE", "__stack_chk_fail", "printf_chk"):
            assert mark in facts, f"{program} lacks {mark}"
        assert re.search(r"GNU_STACK.* RW ", facts)


def test_man_pages_and_completion(prefix):
    for page in ("tensord", "tensord.ini", "tensorctl"):
        text = run("man", "--warnings", page, MANPATH=prefix / "share/man")
        assert "NAME" in text and "troff:" not in text and "@VERSION@" not in text
    completion = prefix / "share/bash-completion/completions/tensorctl"
    assert "tensorctl" in run("bash", "-c", f". {completion}; complete -p")


def test_the_units_are_valid_and_locked_down(source_prefix):
    units = sorted((source_prefix / "lib/systemd/system").iterdir())
    assert run("systemd-analyze", "verify", *units, MANPATH=source_prefix / "share/man") == ""
    run("systemd-analyze", "security", "--offline=true", "--threshold=16", units[0])


def test_destdir_holds_everything_and_a_second_install_keeps_the_settings(clone, tmp_path):
    stage = tmp_path / "with space"
    install = ("make", "install", f"DESTDIR={stage}", "PREFIX=/opt/tensord")
    run(*install, cwd=clone)
    settings = stage / "opt/tensord/etc/tensord/tensord.ini"
    settings.write_text("[limits]\nmemory = 1G\n")
    run(*install, cwd=clone)
    assert settings.read_text() == "[limits]\nmemory = 1G\n"
    assert os.listdir(stage) == ["opt"]
    unit = (stage / "opt/tensord/lib/systemd/system/tensord.service").read_text()
    assert "ExecStart=/opt/tensord/bin/tensord --config /opt/tensord/etc/tensord/" in unit


def test_lintian_finds_no_error(debs):
    run("lintian", "--allow-root", "--fail-on", "error", *debs)


def test_the_package_has_the_programs_version(debs, package_root):
    version = run("dpkg-deb", "--field", debs[-1], "Version")
    assert run(package_root / "usr/bin/tensord", "--version") == f"tensord {version}"


def test_an_upgrade_keeps_the_settings_and_key_and_a_purge_does_not(debs, tmp_path):
    root, newer = tmp_path / "root", tmp_path / "newer"
    dpkg(root, "--install", debs[-1])
    settings, key = root / "etc/tensord/tensord.ini", root / "etc/tensord/cluster.key"
    settings.write_text("[limits]\nmemory = 1G\n")
    secret = key.read_text()
    assert key.stat().st_mode & 0o777 == 0o600

    run("dpkg-deb", "--raw-extract", debs[-1], newer)
    run("sed", "-i", "s/^Version: .*/&.1/", newer / "DEBIAN/control")
    run("dpkg-deb", "-Znone", "--build", newer, tmp_path / "newer.deb")
    dpkg(root, "--install", tmp_path / "newer.deb")
    assert (settings.read_text(), key.read_text()) == ("[limits]\nmemory = 1G\n", secret)

    dpkg(root, "--purge", "tensord")
    assert not key.exists() and not settings.exists()
