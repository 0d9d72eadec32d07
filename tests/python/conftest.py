import os
import sys

import pytest

pytest.register_assert_rewrite("harness", "jobs", "states")

from harness import BIN  # noqa: E402

PACKAGE = BIN.parent / "python"
sys.path.insert(0, str(PACKAGE))
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def _in_empty_directory_with_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE))
