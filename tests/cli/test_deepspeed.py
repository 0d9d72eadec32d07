"""Tests DeepSpeed's checkpoints, as far as the fixtures alone can show."""

import shutil
from pathlib import Path

import pytest

from checkpoints import (
    expected_hashes,
    inspected_hashes,
    names_in,
    normal,
    write_hf,
    write_safetensors,
)
from harness import HF_CASES, fixture, fixture_file, refused, report, shardkeep

CASES = [
    "deepspeed_zero1",
    "deepspeed_zero2",
    "deepspeed_zero3",
    "deepspeed_zero1_bf16optimizer",
    "deepspeed_zero2_roundrobin",
    "deepspeed014_zero2",
    "deepspeed014_zero3",
]
MODEL_FILE = "mp_rank_00_model_states.pt"
UNIVERSAL = ["--to", "deepspeed-universal"]


def run_of(case):
    return fixture_file(case, "checkpoint")


def copy_of(case, name="run"):
    """Returns a writable copy of the run directory `case`, even if the fixtures are read-only."""
    shutil.copytree(run_of(case), name, copy_function=shutil.copyfile)
    for path in [Path(name), *Path(name).glob("*/")]:
        path.chmod(0o755)
    return Path(name)


def optimizer_file(rank):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def step_of(path):
    return report("inspect", path)["objects"]["global_steps"]


@pytest.mark.parametrize("case", CASES)
def test_fixture_is_healthy_and_survives_a_universal_checkpoint(case):
    assert shardkeep("verify", run_of(case)).stderr == ""
    shardkeep("convert", run_of(case), "universal", *UNIVERSAL)
    assert report("inspect", "universal")["format"] == "deepspeed-universal"
    assert inspected_hashes("universal") == expected_hashes(case)
    shardkeep("diff", run_of(case), "universal")
    shardkeep("verify", "universal")


def test_small_state_becomes_objects():
    listing = report("inspect", run_of("deepspeed_zero2"))
    objects = listing["objects"]
    assert listing["format"] == "deepspeed"
    assert (objects["global_steps"], objects["optimizer.step"], objects["epoch"]) == (3, 3, 1)
    assert objects["lr_scheduler"] == {"last_batch_iteration": 2}
    assert objects["ds_config"]["zero_optimization"]["stage"] == 2
    assert "DynamicLossScaler" in str(objects["optimizer.loss_scaler"])
    groups = objects["optimizer.param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.1, 0.0, 0.0]
    assert groups[2]["params"] == ["gain"]


def test_sub_groups_of_stage_3_are_joined_into_their_groups():
    groups = report("inspect", run_of("deepspeed_zero3"))["objects"]["optimizer.param_groups"]
    assert [len(group["params"]) for group in groups] == [6, 12]


def test_run_directory_means_the_tag_that_latest_names():
    run = copy_of("deepspeed_zero1")
    assert step_of(run) == 10
    assert step_of(run / "global_step9") == 9
    (run / "latest").write_text("global_step9\n")
    assert step_of(run) == 9
    assert "'global_step10'" in shardkeep("inspect", run).stderr


def test_without_latest_the_highest_number_counts_unless_names_differ():
    run = copy_of("deepspeed_zero1")
    (run / "latest").unlink()
    assert step_of(run) == 10
    (run / "global_step9").rename(run / "best")
    refused("inspect", run, saying=["no file 'latest'", "'best'", "'global_step10'"])


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:999])]
)
def test_incomplete_latest_tag_is_refused_and_an_older_one_is_named(damage):
    run = copy_of("deepspeed_zero1")
    damage(run / "global_step10" / optimizer_file(2))
    refused("convert", run, "out", saying=[optimizer_file(2), "give run/global_step9"])
    assert step_of(run / "global_step9") == 9
    (run / "global_step9" / MODEL_FILE).unlink()
    refused("inspect", run, saying=[f"global_step10/{optimizer_file(2)}"])


@pytest.mark.parametrize("text", ["", "../other/global_step10", "/tmp", "<html>"])
def test_latest_must_name_a_directory_inside(text):
    copy_of("deepspeed_zero1", "other")
    run = copy_of("deepspeed_zero1")
    (run / "latest").write_text(text)
    refused("inspect", run, saying=["run/latest", "directory of one save"])


@pytest.mark.parametrize("case", ["deepspeed_zero2", "deepspeed_zero3"])
def test_each_missing_file_is_named(case):
    run = copy_of(case)
    for file in sorted(run.glob("*/*.pt")):
        file.rename("aside")
        refused("inspect", run, saying=[file.name, "missing"])
        Path("aside").rename(file)
    file.unlink()
    shardkeep("verify", run, status=1)


@pytest.mark.parametrize("name", [optimizer_file(0), optimizer_file(2), MODEL_FILE])
def test_file_of_another_step_is_refused_and_nothing_stands_in(name):
    run = copy_of("deepspeed_zero1")
    shutil.copyfile(run / "global_step9" / name, run / "global_step10" / name)
    refused("inspect", run, saying=["different saves", "step"])


def test_file_of_another_model_is_refused():
    run = copy_of("deepspeed_zero2_roundrobin")
    other = run_of("deepspeed_zero1") / "global_step9" / MODEL_FILE
    shutil.copyfile(other, run / "global_step3" / MODEL_FILE)
    refused("inspect", run, saying=["different saves", "does not fit"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("layer_01-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "MoE"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "MoE"),
        ("offloaded_tensors", "NVMe"),
        (optimizer_file(0), "different saves"),
    ],
)
def test_other_layouts_are_refused_by_name(name, cause):
    run = copy_of("deepspeed_zero2")
    (run / "global_step3" / name).touch()
    refused("inspect", run, saying=[cause])


def test_lightning_directory_is_a_run():
    run = copy_of("deepspeed_zero3", "last.ckpt")
    (run / "global_step3").rename(run / "checkpoint")
    (run / "latest").write_text("checkpoint")
    assert inspected_hashes(run) == expected_hashes("deepspeed_zero3")


def test_trainers_configuration_beside_the_tag_travels_along():
    run = copy_of("deepspeed_zero3", "checkpoint-3")
    (run / "config.json").write_text('{"model_type": "toy"}')
    shardkeep("convert", run / "global_step3", "universal", *UNIVERSAL)
    assert names_in("universal") == ["config.json", "global_step3", "latest_universal"]
    shardkeep("diff", run / "global_step3", "universal")


def test_missing_part_of_a_universal_checkpoint_is_named():
    shardkeep("convert", run_of("deepspeed_zero2"), "universal", *UNIVERSAL)
    zero = Path("universal/global_step3/zero")
    refused("inspect", zero, saying=["directory above", "global_step3"])
    refused("inspect", zero / "gain", saying=["directory above", "global_step3"])
    (zero / "norm.bias/exp_avg.pt").unlink()
    refused("inspect", "universal", saying=["norm.bias/exp_avg.pt", "missing"])


@pytest.mark.parametrize("case", HF_CASES)
def test_plain_model_survives_a_universal_checkpoint(case):
    assert "afresh" in shardkeep("convert", fixture(case), "universal", *UNIVERSAL).stderr
    shardkeep("convert", "universal", "back", "--to", "hf")
    shardkeep("diff", fixture(case), "back")


def test_bare_model_keeps_its_own_prefix_and_its_dtype():
    write_hf("f32", {"model.embed.weight": normal(5, 3), "model.norm.weight": normal(3)})
    shardkeep("convert", "f32", "bf16", "--to", "hf", "--dtype", "bf16")
    shardkeep("convert", "bf16", "universal", *UNIVERSAL)
    found = inspected_hashes("universal")
    assert found["model.model.embed.weight"] == inspected_hashes("bf16")["model.embed.weight"]
    assert found["optimizer.master.model.embed.weight"][0] == "F32"


@pytest.mark.parametrize("name", ["..", ".", "../up", "/root", "a/b", "x" * 256, "a\x1b[2J", "a\0"])
def test_names_that_cannot_be_folders_are_refused(name):
    write_safetensors("source.safetensors", {name: normal(2), "fine": normal(2)})
    refused("convert", "source.safetensors", "universal", *UNIVERSAL, saying=["--rename"])
    assert names_in(".") == ["source.safetensors"]


def test_state_without_weights_is_refused():
    write_safetensors(
        "source.safetensors", {"model.a": normal(2), "optimizer.exp_avg.b": normal(2)}
    )
    refused("convert", "source.safetensors", "out", *UNIVERSAL, saying=["no such weights"])


def test_every_saved_tag_is_verified():
    run = copy_of("deepspeed_zero1")
    shutil.copytree(run / "global_step10", run / "global_step11")
    (run / "global_step11" / optimizer_file(1)).unlink()
    assert "passed over run/global_step11" in shardkeep("verify", run, "--all").stderr
    (run / "global_step9" / optimizer_file(1)).unlink()
    steps = report("verify", run, "--all", status=1)["steps"]
    assert [step["ok"] for step in steps] == [False, True]


@pytest.mark.parametrize(
    ("target", "saying"), [("run", "read in place of"), ("run/global_step3", "one step of a run")]
)
def test_universal_checkpoint_is_not_hidden_in_a_zero_run(target, saying):
    copy_of("deepspeed_zero2")
    refused(
        "convert", run_of("deepspeed_zero3"), target, *UNIVERSAL, "--overwrite", saying=[saying]
    )


def test_renaming_the_weights_without_their_state_is_refused():
    arguments = [run_of("deepspeed_zero2"), "out", *UNIVERSAL, "--rename", "model.=model.new."]
    refused("convert", *arguments, saying=["no such weights"])
