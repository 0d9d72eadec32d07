"""Tests real Megatron-Core models and optimizers on CPU ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

import harness
import shardkeep


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    harness.need_module("megatron")
    directory = tmp_path_factory.mktemp("megatron")
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("megatron_adapter_job.py")],
        cwd=directory,
        env=harness.environment() | {"PYTHONPATH": ":".join(sys.path)},
        capture_output=True,
        text=True,
        timeout=harness.HANG_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    return directory


def differences(a, b, **options):
    report = shardkeep.diff(a, b, **options)
    assert report.tensors_compared > 0
    return report.differences


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_save_holds_what_megatrons_own_does(job, model):
    assert differences(job / model / "ours", job / model / "theirs") == []


@pytest.mark.parametrize("source", ["ours", "theirs"])
@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_tp2_pp2_loads_at_tp1_with_its_optimizer(job, model, source):
    # With a head that is tied across stages, the optimizer state that Megatron itself saves is not
    # what was in memory.
    saved = job / model / ("live" if model == "llama" else "theirs")
    loaded = job / model / f"live-from-{source}"
    names = shardkeep.open(saved).tensors
    assert any(name.startswith("optimizer.state.exp_avg.") for name in names)
    assert differences(saved, loaded, include=names) == []


def test_vocabulary_may_be_padded_differently(job):
    name = "embedding.word_embeddings.weight"
    saved = shardkeep.open(job / "llama/ours")[name][...]
    longer, shorter = (shardkeep.open(job / f"llama/{rows}")[name][...] for rows in (128, 40))
    assert (longer[:48] == saved).all()
    assert not longer[48:].any()
    assert (shorter == saved[:40]).all()
