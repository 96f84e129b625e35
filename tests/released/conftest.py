"""The last release is "old", and this tree is "new". docs/testing.md describes these tests."""

import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "integration")]
pytest.register_assert_rewrite("harness", "versions")
pytest_plugins = ["harness.fixtures"]

from versions import Version  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--release", required=True, help="the release's source tree, built")


@pytest.fixture(scope="session")
def versions(pytestconfig, build):
    release = Path(pytestconfig.option.release).resolve()
    return {"old": Version(release, release / "build"), "new": Version(TESTS.parent, build)}


@pytest.fixture(scope="session")
def old(versions):
    return versions["old"]


@pytest.fixture(scope="session")
def new(versions):
    return versions["new"]


@pytest.fixture
def daemons(local, versions):
    """A daemon of each version on this machine, by "old" and "new"."""
    return {name: version.daemon(local) for name, version in versions.items()}
