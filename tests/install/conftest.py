"""Tests of what users install. `make test-install` and `make test-systemd` run them."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))


@pytest.fixture(scope="session")
def debs():
    """The library's two packages, and last the daemon's."""
    found = sorted(Path(os.environ["TENSORD_DEBS"]).glob("*.deb"))
    found = [path for path in found if "dbgsym" not in path.name]
    assert len(found) == 3
    return found
