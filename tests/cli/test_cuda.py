"""Tests the command with the real CUDA plug-in without a GPU, and with the emulated one."""

from pathlib import Path

import pytest

from harness import BIN, fixture, fixture_file, refused, shardkeep, unavailable
from training import SMALL_GPT2, metrics, train, train_arguments, write_run


def plugin(name):
    path = BIN / f"libshardkeep_{name}.so"
    return path if path.exists() else unavailable(f"this build has no {path.name}")


@pytest.fixture
def _emulated(monkeypatch):
    monkeypatch.setenv("SHARDKEEP_CUDA_PLUGIN", str(plugin("cuda_emulated")))


@pytest.fixture(autouse=True)
def _small_run(_in_empty_directory, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_run(SMALL_GPT2 | {"n_layer": 1})


def test_without_a_gpu_auto_takes_the_cpu_and_cuda_says_what_is_missing():
    message = refused(*train_arguments("train.device=cuda"), saying=["'cuda'", "'cpu'"])
    assert any(lack in message for lack in ["no NVIDIA driver", "no GPU", "plug-in is missing"])
    assert not Path("run").exists()
    assert " on cpu" in train("train.steps=1").stdout


@pytest.mark.slow
def test_real_plugin_loads_and_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("SHARDKEEP_CUDA_PLUGIN", str(plugin("cuda")))
    message = refused(*train_arguments("train.device=cuda"), saying=[])
    assert "no NVIDIA driver for CUDA" in message or "finds no GPU" in message
    result = train("train.steps=1")
    assert " on cpu" in result.stdout
    assert "the device 'auto' is the CPU" in result.stderr


@pytest.mark.parametrize(
    ("path", "phrase"), [("./run.toml", "cannot be loaded"), ("libm.so.6", "not the CUDA plug-in")]
)
def test_file_that_is_not_the_plugin_is_named(monkeypatch, path, phrase):
    monkeypatch.setenv("SHARDKEEP_CUDA_PLUGIN", path)
    refused(*train_arguments("train.device=cuda"), saying=[path, phrase])


@pytest.mark.usefixtures("_emulated")
def test_auto_takes_the_gpu_and_the_cpu_resumes_its_checkpoint():
    train("train.device=cpu", "train.steps=3", "checkpoint.dir=cpu")
    assert " on cuda:0, emulated GPU" in train("train.steps=3", "train.stop_after=2").stdout
    shardkeep("verify", "run")
    train("train.device=cpu", "train.steps=3")
    losses = [line["loss"] for line in metrics("cpu")]
    assert [line["loss"] for line in metrics()] == pytest.approx(losses, abs=1e-4)


@pytest.mark.usefixtures("_emulated")
def test_failure_of_one_ranks_gpu_ends_the_job_with_its_message():
    """The stand-in for NCCL knows only its own process, so rank 1 alone fails, as it joins."""
    result = train(ranks=2, status=2)
    start = "shardkeep: error: NCCL failed in its start on GPU 1"
    lines = result.stderr.splitlines()
    assert any(start in line and "(reported by rank 1)" in line for line in lines), result.stderr


@pytest.mark.usefixtures("_emulated")
def test_model_too_large_for_the_gpu_says_so():
    write_run(SMALL_GPT2 | {"n_embd": 16384, "n_layer": 1})
    refused(*train_arguments(), saying=["GiB more on the GPU", "use more ranks"])


@pytest.mark.usefixtures("_emulated")
def test_eval_says_which_device_it_took():
    command = [
        "eval",
        fixture("hf_gpt2"),
        "--batch",
        fixture_file("hf_gpt2", "reference.safetensors"),
    ]
    assert "on cuda:0" in shardkeep(*command).stdout
    assert "on cpu" in shardkeep(*command, "--device", "cpu").stdout
    refused(*command, "--device", "gpu", saying=["'gpu'", "'cuda'"])
