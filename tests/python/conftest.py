import os
import sys

import pytest

pytest.register_assert_rewrite("devices", "harness", "jobs", "states")

from harness import BIN  # noqa: E402

PACKAGE = BIN.parent / "python"
sys.path.insert(0, str(PACKAGE))
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def _in_empty_directory_with_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE))


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_kind(request):
    """The kind of device for `devices.opened`. A test that takes it runs once for each."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return request.param


@pytest.fixture
def device(device_kind):
    import devices

    with devices.opened(device_kind) as opened:
        yield opened
