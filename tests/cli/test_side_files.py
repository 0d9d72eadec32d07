"""Tests side files that are broken, stored inside a checkpoint or unattached."""

from pathlib import Path

import pytest

from checkpoints import files_under, small_model, write_hf, write_safetensors
from harness import refused, report, shardkeep

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 499723\n"


def write(directory, files):
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


def model(path, files=None, seed=0):
    write(write_hf(path, small_model(seed)), files or {})


@pytest.mark.parametrize(
    ("target", "to"), [("out", "shardkeep"), ("out", "hf"), ("o.pt", "torch"), ("o.h5", "hdf5")]
)
def test_overwrite_spares_the_tokenizer_inside_a_checkpoint(target, to):
    model("old", {"spiece.model": "pieces", "tokenizer_config.json": "{}"})
    model("new", seed=1)
    shardkeep("convert", "old", target)
    command = ["convert", "new", target, "--to", to, "--overwrite"]
    before = files_under(".")
    refused(*command, saying=["tokenizer", "--exclude files/spiece.model"])
    assert files_under(".") == before
    shardkeep(*command, "--config", "old")
    shardkeep("diff", "old", target, "--include", "files/*")


def test_tokenizer_inside_a_checkpoint_can_be_given_up():
    model("old", {"tokenizer.json": "{}"})
    model("new", seed=1)
    shardkeep("convert", "old", "out")
    shardkeep("convert", "new", "out", "--overwrite", "--exclude", "files/tokenizer.json")
    shardkeep("diff", "new", "out")


@pytest.mark.parametrize("name", ["tokenizer.model", "2_Dense/model.safetensors"])
def test_file_that_git_has_not_downloaded_is_refused(name):
    model("weights")
    write("clone", {"config.json": '{"model_type": "toy"}', name: POINTER})
    refused("convert", "weights", "out", "--config", "clone", saying=[name, "git lfs pull"])
    assert not Path("out").exists()


def test_picture_that_git_has_not_downloaded_is_no_obstacle():
    model("in", {"logo.png": POINTER})
    shardkeep("convert", "in", "out")
    shardkeep("verify", "in")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer.json", '{"model": {"vocab": {"a": 1, '),
        ("generation_config.json", ""),
        ("tokenizer.model", POINTER),
        ("1_Pooling/config.json", "{"),
    ],
)
def test_verify_finds_a_broken_file_of_the_model(name, text):
    model("in", {"tokenizer_config.json": '{"model_max_length": Infinity}\n'})
    shardkeep("verify", "in")
    write("in", {name: text})
    assert [each["file"] for each in report("verify", "in", status=1)["damage"]] == [f"in/{name}"]


def test_verify_finds_a_trainers_step_without_weights():
    Path("run").mkdir()
    model("run/checkpoint-9")
    model("run/checkpoint-10", {"trainer_state.json": "{}"})
    shardkeep("verify", "run")
    Path("run/checkpoint-10/model.safetensors").unlink()
    assert "checkpoint-10/model.safetensors" in shardkeep("verify", "run", status=1).stdout


@pytest.mark.parametrize(
    ("weights", "settings", "is_in_model"),
    [
        ("adapter_model.safetensors", "adapter_config.json", False),
        ("checkpoint-5/adapter_model.safetensors", "checkpoint-5/adapter_config.json", False),
        ("checkpoint-5/adapter_model.safetensors", "checkpoint-5/adapter_config.json", True),
        ("unet/diffusion_pytorch_model.safetensors", "scheduler/scheduler_config.json", False),
    ],
)
def test_diff_compares_the_settings_of_weights_that_are_no_model(weights, settings, is_in_model):
    for side in ("a", "b"):
        if is_in_model:
            model(side)
        write(side, {settings: '{"scale": 8}', weights: "", "train.log": side})
        write_safetensors(Path(side, weights), small_model())
    assert report("diff", "a", "b")["others_compared"] == 1
    write("b", {settings: '{"scale": 16}'})
    differences = report("diff", "a", "b", status=1)["differences"]
    assert [each["name"] for each in differences] == [settings]
    shardkeep("diff", "a", "b", "--exclude", settings)


def test_head_travels_although_its_name_starts_like_one_that_does_not():
    name = "pytorch_model_head.bin"
    model("in", {name: "a head"})
    shardkeep("convert", "in", "out", "--to", "hf")
    assert Path("out", name).read_text() == "a head"
