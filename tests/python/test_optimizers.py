"""Optimizers and schedulers that are passed as objects, in one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import lr_scheduler

import shardkeep
from states import exact

OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, amsgrad=True),
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.1),
    "momentum": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
    "NAdam": torch.optim.NAdam,
    "tensor rate": lambda groups: torch.optim.Adam(groups, lr=torch.tensor(0.1), foreach=False),
}


def build(kind="AdamW", seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model.unused = torch.nn.Parameter(torch.randn(2))
    groups = [{"params": model[0].parameters()}, {"params": [*model[1].parameters(), model.unused]}]
    optimizer = OPTIMIZERS[kind](groups)
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1 + seed, 4])]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return state


def dicts(state):
    return {key: value.state_dict() for key, value in state.items()}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("writer", ["shardkeep", "torch"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fresh_optimizer_resumes_exactly(kind, writer, steps):
    used, fresh = train(build(kind), steps), build(kind, seed=1)
    shardkeep.save(used, "saved") if writer == "shardkeep" else torch.save(dicts(used), "saved")
    shardkeep.load(fresh, "saved")
    assert exact(dicts(train(fresh, 3))) == exact(dicts(train(used, 3)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_scheduler_gets_back_the_integer_keys_that_dcp_made_strings():
    used, fresh = build()["scheduler"], build(seed=1)["scheduler"]
    dcp.save({"scheduler": used}, checkpoint_id="saved")
    shardkeep.load({"scheduler": fresh}, "saved")
    assert sorted(fresh._schedulers[1].milestones.elements()) == [1, 4]


def test_going_back_drops_state_that_did_not_exist_then():
    state = build()
    shardkeep.save(state, "saved")
    before = exact(dicts(state))
    shardkeep.load(train(state, 2), "saved")
    assert exact(dicts(state)) == before


def test_fresh_optimizers_dict_does_not_load_as_nothing():
    torch.save(dicts(train(build(), 1)), "saved.pt")
    with pytest.raises(shardkeep.Error, match=r"not requested: 'optimizer\.state\.0\.exp_avg'"):
        shardkeep.load(dicts(build()), "saved.pt")


def test_state_follows_names_when_parameters_are_in_another_order():
    used, fresh = train(build(), 2), build(seed=1)
    fresh["optimizer"].param_groups[0]["params"].reverse()
    shardkeep.save(used, "saved")
    shardkeep.load(fresh, "saved")
    moments = [each["optimizer"].state[each["model"][0].bias] for each in (fresh, used)]
    assert exact(dict(sorted(moments[0].items()))) == exact(dict(sorted(moments[1].items())))


def test_optimizer_loads_without_its_model_and_from_the_whole_state():
    used, alone, by_hand = train(build(), 2), build(seed=1), build(seed=1)
    shardkeep.save(used, "saved")
    shardkeep.load({"optimizer": alone["optimizer"]}, "saved")
    by_hand["optimizer"].load_state_dict(shardkeep.load("saved")["optimizer"])
    for each in (alone, by_hand):
        assert exact(each["optimizer"].state_dict()) == exact(used["optimizer"].state_dict())


def test_other_groups_are_refused_unless_excluded():
    used, fresh = train(build(), 2), build(seed=1)
    shardkeep.save(used, "saved")
    groups = fresh["optimizer"].param_groups
    groups[0]["params"].append(groups[1]["params"].pop(0))
    groups[0]["lr"] = 7.0
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'1\.weight' was in parameter group"):
        shardkeep.load(fresh, "saved")
    assert not fresh["optimizer"].state
    shardkeep.load(fresh, "saved", exclude="optimizer.param_groups.*")
    assert fresh["optimizer"].param_groups[0]["lr"] == 7.0
    moments = [
        each["optimizer"].state[each["model"][1].weight]["exp_avg"] for each in (fresh, used)
    ]
    assert torch.equal(*moments)


def test_new_parameter_is_missing():
    shardkeep.save(train(build(), 1), "saved")
    fresh = build()
    fresh["model"].added = torch.nn.Parameter(torch.ones(1))
    fresh["optimizer"].param_groups[0]["params"].append(fresh["model"].added)
    report = shardkeep.load(fresh, "saved", strict=False)
    assert report == (["model.added", "optimizer.state.added"], [])
