import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(TESTS), str(TESTS / "integration"), str(TESTS / "gpu")]
pytest.register_assert_rewrite("harness", "gpu_client")
pytest_plugins = ["harness.fixtures"]
