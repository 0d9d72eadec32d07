"""Tests modules that are passed as objects or as their state_dict(), in one process."""

import os
from pathlib import Path

import pytest
import torch

import shardkeep
from states import exact


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_parameters_are_stored_once():
    model, fresh = tied_model(), tied_model()
    shardkeep.save(model, "saved")
    assert shardkeep.open("saved")["1.weight"].alias_of == "0.weight"
    whole = shardkeep.load("saved")
    assert whole["0.weight"] is whole["1.weight"]
    # The tied weight loads whichever of its names an export keeps.
    shardkeep.convert("saved", "head.safetensors", include="1.*")
    shardkeep.load(fresh, "head.safetensors")
    assert exact(fresh.state_dict()) == exact(model.state_dict())


def test_wrappers_do_not_show_in_names():
    model = tied_model()
    wrapped = tied_model()
    wrapped[1] = torch.compile(wrapped[1])
    shardkeep.save({"model": model}, "saved")
    shardkeep.load({"model": torch.compile(torch.nn.DataParallel(wrapped))}, "saved")
    assert torch.equal(wrapped[0].weight, model[0].weight)


def test_wrapper_inside_a_module_does_not_show_either():
    wrapped = torch.nn.ModuleDict({"module": torch.nn.DataParallel(tied_model())})
    shardkeep.save(torch.nn.DataParallel(wrapped), "saved")
    assert list(shardkeep.load("saved")) == ["module.0.weight", "module.1.weight"]


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_old_file_of_a_wrapped_model_loads_into_such_a_model(wrap):
    old, fresh = wrap(tied_model()), wrap(tied_model())
    torch.save({"model": old.state_dict()}, "old.pt")
    shardkeep.load({"model": fresh}, "old.pt")
    assert exact(fresh.state_dict()) == exact(old.state_dict())


class Scale(torch.nn.Linear):
    """A module whose first version stored half of the bias."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "bias"] = state[prefix + "bias"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("nested", [False, True])
def test_modules_versions_and_order_survive_every_way(nested, version):
    def new():
        return torch.nn.ModuleDict({"z": Scale(2, 2), "a": Scale(2, 2)})

    def outer(inner):
        return {"models": [inner]} if nested else inner

    model, expected = new(), new()
    model["a"]._version = version
    expected.load_state_dict(model.state_dict())
    torch.save(outer(model.state_dict()), "theirs.pt")
    shardkeep.save(outer(model), "object")
    shardkeep.save(outer(model.state_dict()), "dict")
    shardkeep.convert("theirs.pt", "dcp", to="dcp")
    for path in ["theirs.pt", "object", "dict", "dcp"]:
        shardkeep.convert(path, "back.pt", overwrite=True)
        for whole in [shardkeep.load(path), torch.load("back.pt")]:
            fresh, state = new(), whole["models"][0] if nested else whole
            fresh.load_state_dict(state)
            assert list(state) == list(model.state_dict())
            assert exact(fresh.state_dict()) == exact(expected.state_dict())
        fresh = new()
        shardkeep.load(outer(fresh), path)
        shardkeep.load(outer(fresh), path, include="*z.*")
        assert exact(fresh.state_dict()) == exact(expected.state_dict())


class Tuned(torch.nn.Linear):
    def state_dict(self):
        return {"bias": self.bias}


def test_module_may_leave_its_frozen_weights_out():
    model, fresh = Tuned(2, 2), Tuned(2, 2)
    shardkeep.save(model, "saved")
    shardkeep.load(fresh, "saved")
    assert torch.equal(fresh.bias, model.bias)


def test_lazy_module_is_refused_by_name():
    shardkeep.save(torch.nn.Linear(2, 2), "saved")
    with pytest.raises(shardkeep.InvalidArgumentError, match="'weight': it is lazy"):
        shardkeep.load(torch.nn.LazyLinear(2), "saved")


def test_forward_pass_beside_a_background_copy_does_not_reach_the_checkpoint():
    norm = torch.nn.BatchNorm1d(4)
    state = {"first": torch.ones(2**25), "norm": norm.state_dict()}
    before = exact(state["norm"])
    handle = shardkeep.async_save(state, "saved", background_copy=True)
    norm(torch.rand(3, 4))
    handle.wait()
    assert exact(shardkeep.load("saved", include="norm.*")["norm"]) == before


@pytest.mark.parametrize("save", [shardkeep.save, shardkeep.async_save])
def test_overwrite_replaces_an_old_file_once_the_new_state_is_whole(save):
    old, new = tied_model(), tied_model()
    torch.save(old.state_dict(), "model.pt")
    with pytest.raises(FileExistsError):
        shardkeep.save(new, "model.pt")
    with pytest.raises(shardkeep.Error, match="gap"):
        save({"w": shardkeep.Sharded(torch.ones(2), (4,), (0,))}, "model.pt", overwrite=True)
    assert exact(torch.load("model.pt")) == exact(old.state_dict())
    save(new, "model.pt", overwrite=True)
    assert exact(shardkeep.load("model.pt")) == exact(new.state_dict())
    assert os.listdir() == ["model.pt"]
    Path("notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="only a checkpoint is overwritten"):
        save(new, "notes.txt", overwrite=True)
