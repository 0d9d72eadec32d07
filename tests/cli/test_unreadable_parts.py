"""What cannot be carried fails a conversion, unless --exclude gives it up."""

import shutil
from pathlib import Path

import pytest

from checkpoints import inspected_hashes, names_in, normal, random_bits, write_safetensors
from harness import need_module, refused, shardkeep
from test_deepspeed import copy_of

UNIVERSAL = ["--to", "deepspeed-universal"]
AS_HF = ["--to", "hf", "--config", "config.json"]


@pytest.fixture
def state(torch):
    """Returns a model and its optimizer, as a training loop saves them."""
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    Path("config.json").write_text('{"model_type": "toy"}')
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.peer
@pytest.mark.parametrize("target", [[], ["--to", "torch"], ["--to", "dcp"], UNIVERSAL, AS_HF])
def test_weight_without_values_must_be_given_up(torch, state, target):
    state["model"]["gain"] = torch.ones(5, device="meta")
    torch.save(state, "in.pt")
    refused("convert", "in.pt", "out", *target, saying=["'model.gain'", "--exclude"])
    assert not Path("out").exists()
    done = shardkeep("convert", "in.pt", "out", *target, "--exclude", "model.gain")
    assert "warning" not in done.stderr


@pytest.mark.peer
def test_unreadable_optimizer_state_matters_only_where_training_resumes(torch, state):
    state["optimizer"]["state"][0]["exp_avg"] = torch.eye(4, 3).to_sparse()
    torch.save(state, "in.pt")
    for target in [[], ["--to", "dcp"], UNIVERSAL]:
        refused("convert", "in.pt", "out", *target, saying=["state.0.exp_avg", "resume"])
    assert "warning" not in shardkeep("convert", "in.pt", "hf", *AS_HF).stderr
    shardkeep("convert", "in.pt", "out", "--include", "model.*")
    assert len(inspected_hashes("hf")) == len(inspected_hashes("out")) == 4


@pytest.mark.peer
def test_state_that_a_universal_checkpoint_cannot_hold_is_refused(torch, state):
    state["optimizer"]["state"][0]["row_var"] = torch.ones(4, 1)
    torch.save(state, "in.pt")
    refused("convert", "in.pt", "out", *UNIVERSAL, saying=["state.0.row_var", "--exclude"])
    shardkeep("convert", "in.pt", "out", *UNIVERSAL, "--exclude", "optimizer.*")


@pytest.mark.peer
def test_step_count_is_never_assumed(torch, state):
    for entries in state["optimizer"]["state"].values():
        del entries["step"]
    torch.save(state | {"step": 7}, "in.pt")
    refused("convert", "in.pt", "out", *UNIVERSAL, saying=["--rename step=optimizer.step"])
    shardkeep("convert", "in.pt", "out", *UNIVERSAL, "--rename", "step=optimizer.step")
    assert torch.load("out/global_step7/zero/0.bias/step.pt") == 7


@pytest.mark.peer
@pytest.mark.parametrize("is_integer", [False, True])
def test_step_keeps_its_type_through_other_formats(torch, state, is_integer):
    del state["optimizer"]["param_groups"][0]["amsgrad"]
    for entries in state["optimizer"]["state"].values():
        entries["step"] = 1 if is_integer else entries["step"]
    torch.save(state, "in.pt")
    shardkeep("convert", "in.pt", "first", *UNIVERSAL)
    shardkeep("convert", "first", "native")
    shardkeep("convert", "native", "second", *UNIVERSAL)
    for run in ["first", "second"]:
        zero = Path(run, "global_step1/zero")
        common = torch.load(zero / "optimizer_state.pt")["optimizer_state_dict"]["state"][0]
        for step in [common["step"], torch.load(zero / "1.weight/step.pt")]:
            assert (type(step), step) == (int if is_integer else torch.Tensor, 1)


@pytest.mark.parametrize("target", ["torch", "dcp"])
def test_dtype_that_the_target_cannot_hold_must_be_given_up(target):
    write_safetensors("in.safetensors", {"w": normal(2), "narrow": random_bits("F6_E2M3", 4)})
    command = ["convert", "in.safetensors", "out", "--to", target]
    refused(*command, saying=["'narrow'", "--exclude"])
    assert names_in(".") == ["in.safetensors"]
    shardkeep(*command, "--exclude", "narrow")


def test_hdf5_dataset_must_be_given_up_but_an_attribute_need_not():
    with need_module("h5py").File("in.h5", "w") as file:
        file["w"], file["wide"] = [1.0], [1j]
        file["w"].attrs["scale"] = file["w"].ref
    refused("convert", "in.h5", "out", saying=["'wide'", "--exclude"])
    shardkeep("convert", "in.h5", "out", "--exclude", "wide")


def test_older_tag_never_stands_in_for_a_missing_latest_one():
    run = copy_of("deepspeed_zero1")
    shutil.rmtree(run / "global_step10")
    refused("convert", run, "out", saying=["global_step10", "missing", "give run/global_step9"])
    for options in [[], ["--all"]]:
        done = shardkeep("verify", run, *options, status=1)
        assert "global_step10" in done.stdout + done.stderr
