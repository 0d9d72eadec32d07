"""Tests the machine code that nvcc makes of the attention kernels. No GPU is needed."""

import importlib.metadata

import pytest

from harness import BIN, ROOT, unavailable

# The most instructions that a main loop may have for each tensor-core instruction.
BOUNDS = {"Attend": 5, "QueryGrad": 3.5, "KeyGrad": 3.5}


@pytest.mark.slow
def test_attention_loops_are_short_and_spill_nothing(monkeypatch):
    plugin = BIN / "libshardkeep_cuda.so"
    if not plugin.exists():
        unavailable(f"this build has no {plugin.name}")
    monkeypatch.syspath_prepend(ROOT / "bench")
    sass = importlib.import_module("sass")
    try:
        kernels = sass.kernels(plugin)
    except importlib.metadata.PackageNotFoundError as error:
        unavailable(f"the Python package {error.name} is not installed")

    assert {(kernel.name, kernel.head_size) for kernel in kernels} == {
        (name, head_size) for name in BOUNDS for head_size in [64, 128]
    }
    for kernel in kernels:
        which = f"{kernel.name} for heads of {kernel.head_size} on {kernel.architecture}"
        per_product, branches, spilled = (
            kernel.per_product,
            kernel.inner_branches,
            kernel.local_bytes,
        )
        assert per_product <= BOUNDS[kernel.name], which
        # With a branch or an inner loop, a warp would not execute what was counted.
        assert branches == 0, which
        assert spilled == 0, which
