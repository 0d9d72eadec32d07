"""verify and diff answer for all that they were given, and say what they could not look at."""

import fcntl
import json
import os
import shutil
import signal
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    Tensor,
    flip_bit,
    framed,
    names_in,
    normal,
    shards_of,
    small_model,
    tensor,
    writable_copy,
    write_hf,
    write_safetensors,
)
from harness import fixture, refused, report, shardkeep
from pickles import data_offset, mapping, plain, view, write_torch

STATE_FILES = [
    "optimizer.pt",
    "scheduler.bin",
    "rng_state_1.pth",
    "random_states_0.pkl",
    "latest-ema",
]
WEIGHT_FILES = ["adapter/adapter_model.safetensors", "model.ema.safetensors"]


def write_state(path, first=0.0):
    floats = struct.pack("<6f", first, 1, 2, 3, 4, 5)
    return write_torch(path, mapping(moment=view(), step=plain(3)), [floats])


def write_step(path):
    """Writes a model's directory with further checkpoints in it, as a trainer leaves them."""
    path = write_hf(path, small_model())
    (path / "adapter").mkdir()
    for name in STATE_FILES:
        write_state(path / name)
    for name in WEIGHT_FILES:
        write_safetensors(path / name, small_model(1))
    shardkeep("convert", path / "optimizer.pt", path / "native")
    return path


def cut_off(path):
    os.truncate(path, Path(path).stat().st_size - 9)


def test_sound_directory_passes_without_a_note_and_lists_what_was_checked():
    write_step("step")
    assert shardkeep("verify", "step").stderr == ""
    others = {each["path"] for each in report("verify", "step")["others"]}
    assert others == {f"step/{name}" for name in [*STATE_FILES, *WEIGHT_FILES, "native"]}


@pytest.mark.parametrize("name", STATE_FILES + WEIGHT_FILES)
def test_damage_in_any_checkpoint_file_is_found(name):
    cut_off(write_step("step") / name)
    assert "OK" not in shardkeep("verify", "step", status=1).stdout
    result = report("verify", "step", status=1)
    assert (result["ok"], [each["file"] for each in result["damage"]]) == (False, [f"step/{name}"])


@pytest.mark.parametrize("ranks", [None, 2])
def test_damage_in_several_places_is_all_reported(ranks):
    step = write_step("step")
    cut_off(step / "model.safetensors")
    flip_bit(step / "optimizer.pt", data_offset(step / "optimizer.pt", "data/0"))
    shards_of(step / "native")[0].unlink()
    assert len(report("verify", step, status=1, ranks=ranks)["damage"]) == 3


def test_deepspeed_tag_beside_a_model_is_checked():
    write_hf("step", small_model())
    tag = writable_copy(fixture("deepspeed_zero2") / "global_step3", "step/global_step3")
    assert shardkeep("verify", "step").stderr == ""
    lost = max(Path(tag).glob("*optim_states.pt"))
    lost.unlink()
    assert lost.name in shardkeep("verify", "step", status=1).stdout


def test_directory_that_only_holds_checkpoints_is_checked_file_by_file():
    Path("saves/old").mkdir(parents=True)
    write_state("saves/last.ckpt")
    write_state("saves/old/first.ckpt")
    Path("saves/old/again").symlink_to("..")
    assert "OK. Checked 2 checkpoints" in shardkeep("verify", "saves").stdout
    Path("saves/old/first.ckpt").write_bytes(bytes(1000))
    assert "first.ckpt" in shardkeep("verify", "saves", status=1).stdout


def test_training_state_without_its_weights_is_damage():
    write_hf("step", small_model())
    write_state("step/optimizer.pt")
    Path("step/model.safetensors").unlink()
    assert "no weights" in shardkeep("verify", "step", status=1).stdout


def test_numbered_files_must_all_be_there_unless_they_are_leftovers():
    write_hf("model", small_model())
    write_safetensors("model/model-00003-of-00004.safetensors", small_model())
    assert len(report("verify", "model")["others"]) == 1
    Path("model/unet").mkdir()
    write_safetensors("model/unet/diffusion-00001-of-00002.safetensors", small_model())
    assert "of these 2 files" in shardkeep("verify", "model", status=1).stdout


def test_result_names_what_could_not_be_checked():
    write_hf("model", small_model())
    Path("model/small.gguf").write_bytes(b"GGUF" + bytes(99))
    printed = shardkeep("verify", "model").stdout
    first_line = printed.splitlines()[0]
    assert first_line.startswith("Not checked: model/small.gguf: this is a GGUF file")
    assert printed.count("small.gguf") == 1
    reasons = {each["reason"]: each["file"] for each in report("verify", "model")["not_checked"]}
    assert reasons == {
        "the hf format has no checksums": "model",
        "the weights' names were not checked": "model",
        first_line.removeprefix("Not checked: "): "model/small.gguf",
    }


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))


def write_new_dtype(path):
    header = {"w": {"dtype": "F8_E3M4", "shape": [1], "data_offsets": [0, 1]}}
    Path(path).write_bytes(framed(header) + b"\0")


def write_clashing_names(path):
    write_torch(path, mapping(**{"a.b": view(), "a": mapping(b=view(shape=(1, 3)))}))


@pytest.mark.parametrize(
    ("name", "write"),
    [("old.pth", write_tar), ("new.safetensors", write_new_dtype), ("a.pt", write_clashing_names)],
)
def test_sound_file_that_cannot_be_read_is_not_called_damaged(name, write):
    write(name)
    refused("verify", name, saying=[name])


@pytest.mark.peer
@pytest.mark.parametrize("zipped", [True, False])
def test_early_pickle_protocol_is_unsupported(torch, zipped):
    state = {"w": torch.ones(2), "done": True}
    torch.save(state, "old.pt", pickle_protocol=0, _use_new_zipfile_serialization=zipped)
    refused("verify", "old.pt", saying=["protocol 0"])


def test_finite_searches_every_file_but_not_packed_integers():
    settings = json.dumps({"quant_type": "fp4"}).encode()
    packed = {
        "fc.weight": Tensor("F16", (32, 1), b"\xff" * 64),
        "fc.weight.absmax": normal(2),
        "fc.weight.quant_map": normal(16),
        "fc.weight.quant_state.bitsandbytes__fp4": Tensor("U8", (len(settings),), settings),
    }
    write_hf("model", packed)
    write_state("model/optimizer.pt")
    unsearched = {each["name"] for each in report("verify", "model", "--finite")["not_checked"]}
    assert unsearched >= {"fc.weight", "step"}

    write_safetensors("model/model.safetensors", packed | {"fc.weight.absmax": tensor([1, np.nan])})
    write_state("model/optimizer.pt", first=np.inf)
    found = report("verify", "model", "--finite", status=1)["non_finite"]
    assert [(each.get("file"), each["name"]) for each in found] == [
        (None, "fc.weight.absmax"),
        ("model/optimizer.pt", "moment"),
    ]


def test_diff_compares_the_other_checkpoints_by_their_values():
    shutil.copytree(write_step("a"), "b")
    write_torch("b/scheduler.bin", mapping(step=plain(3), moment=view()))
    assert shardkeep("diff", "a", "b").stderr == ""

    write_state("b/optimizer.pt", first=0.5)
    Path("b/rng_state_1.pth").unlink()
    cut_off("b/model.ema.safetensors")
    found = {
        each["name"]: each["kind"] for each in report("diff", "a", "b", status=1)["differences"]
    }
    assert found == {
        "optimizer.pt:moment": "values",
        "rng_state_1.pth": "only_in_a",
        "model.ema.safetensors": "unreadable",
    }
    shardkeep("diff", "a", "b", "--include", "head.*")
    shardkeep("diff", "a", "b", "--include", "optimizer.pt", status=1)
    shardkeep("diff", "a", "b", "--include", "optimizer.pt", "--atol", "1")


def test_trainers_record_is_checked_and_compared():
    for path, step in [("a", 10), ("b", 20)]:
        (write_hf(path, small_model()) / "trainer_state.json").write_text(
            json.dumps({"step": step})
        )
    shardkeep("verify", "b")
    assert "trainer_state.json" in shardkeep("diff", "a", "b", status=1).stdout
    cut_off("b/trainer_state.json")
    assert "trainer_state.json" in shardkeep("verify", "b", status=1).stdout


def test_diff_names_what_a_single_file_cannot_hold():
    write_hf("step", small_model())
    write_state("step/optimizer.pt")
    arguments = ["diff", "step", "step/model.safetensors"]
    assert "Not compared: " in shardkeep(*arguments).stdout
    names = {each["name"] for each in report(*arguments)["not_compared"]}
    assert names == {"files/config.json", "step/optimizer.pt"}


def native_run():
    write_safetensors("in.safetensors", small_model())
    Path("run").mkdir()
    steps = [Path(f"run/step-0000000{number}") for number in (1, 2, 3)]
    for step in steps[:2]:
        shardkeep("convert", "in.safetensors", step)
    steps[2].mkdir()
    return steps, shards_of(steps[1])[0]


def megatron_run():
    Path("run").mkdir()
    steps = [Path(f"run/iter_000000{number}") for number in (1, 2, 3)]
    for step in steps:
        writable_copy(fixture("megatron_tp2_pp2") / "iter_0000003", step)
    (steps[2] / "metadata.json").unlink()
    Path("run/latest_checkpointed_iteration.txt").write_text("2")
    return steps, steps[1] / ".metadata"


def deepspeed_run():
    Path("run").mkdir()
    steps = [Path(f"run/global_step{number}") for number in (1, 2, 3)]
    for step in steps:
        writable_copy(fixture("deepspeed_zero2") / "global_step3", step)
    max(steps[2].glob("*optim_states.pt")).unlink()
    Path("run/latest").write_text("global_step2")
    return steps, max(steps[1].glob("*optim_states.pt"))


@pytest.mark.parametrize("make_run", [native_run, megatron_run, deepspeed_run])
def test_run_stands_for_its_newest_finished_step_even_when_that_is_damaged(make_run):
    (older, newest, unfinished), needed = make_run()
    result = report("verify", "run")
    assert result["path"] == str(newest)
    assert str(unfinished) in [each["file"] for each in result["not_checked"]]
    assert f"A is '{newest}'" in shardkeep("diff", "run", older).stdout

    needed.unlink()
    assert report("verify", "run", status=1)["path"] == str(newest)
    refused("diff", "run", older, saying=[newest.name])
    refused("convert", "run", "out", saying=[newest.name])
    assert "out" not in names_in(".")


@pytest.mark.parametrize("make_run", [megatron_run, deepspeed_run])
def test_step_that_the_run_names_must_be_there(make_run):
    (_, newest, _), _ = make_run()
    shutil.rmtree(newest)
    assert str(newest) in shardkeep("verify", "run", status=1).stdout
    refused("convert", "run", "out", saying=[newest.name, "missing"])


def test_checkpoints_beside_the_steps_are_checked_and_older_steps_are_not():
    (older, _, _), _ = native_run()
    shards_of(older)[0].unlink()
    write_state("run/best.ckpt")
    shardkeep("verify", "run")
    cut_off("run/best.ckpt")
    assert "best.ckpt" in shardkeep("verify", "run", status=1).stdout


def test_conversion_waits_until_a_lease_is_given_up():
    write_state("leased.pt")
    with open("leased.pt", "r+b") as file:
        previous = signal.signal(
            signal.SIGIO, lambda *_: fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        )
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            shardkeep("convert", "leased.pt", "out")
        finally:
            signal.signal(signal.SIGIO, previous)
