"""Tests optimizers and schedulers that are passed as objects, in one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler

import shardkeep
from jobs import on_ranks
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


def test_optimizer_without_its_model_follows_its_own_names_or_says_that_it_cannot(caplog):
    used, model = train(build(), 2), build(seed=1)["model"]
    shardkeep.save(used, "saved")
    first, second = (list(model[i].named_parameters(str(i)))[::-1] for i in (0, 1))
    groups = [first, [*second, ("unused", model.unused)]]
    named = torch.optim.AdamW([{"params": group} for group in groups])
    shardkeep.load({"optimizer": named}, "saved")
    expected = used["optimizer"].state[used["model"][0].bias]["exp_avg"]
    assert torch.equal(named.state[model[0].bias]["exp_avg"], expected)
    assert not caplog.text
    unnamed = torch.optim.AdamW([{"params": [each for _, each in group]} for group in groups])
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"exp_avg' is stored as"):
        shardkeep.load({"optimizer": unnamed}, "saved")
    assert "by their order" in caplog.text


def test_names_do_not_depend_on_the_order_of_the_state():
    used, fresh = train(build(), 2), build(seed=1)
    shardkeep.save({"head": used["model"][1]} | used, "saved")
    shardkeep.load(fresh | {"head": fresh["model"][1]}, "saved")
    assert exact(dicts(fresh)) == exact(dicts(used))


@pytest.mark.parametrize("is_shared", [True, False])
def test_groups_share_a_learning_rate_if_the_saved_ones_did(is_shared):
    def adam(is_shared):
        groups = [{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(2)]
        groups[1] |= {} if is_shared else {"lr": torch.tensor(0.1)}
        return torch.optim.Adam(groups, lr=torch.tensor(0.1), foreach=False)

    shardkeep.save({"optimizer": adam(is_shared)}, "saved")
    shardkeep.load({"optimizer": (fresh := adam(not is_shared))}, "saved")
    assert (fresh.param_groups[0]["lr"] is fresh.param_groups[1]["lr"]) == is_shared


def test_fresh_per_rank_optimizer_resumes():
    used, fresh = train(build(), 2), build(seed=1)
    shardkeep.save({"own": shardkeep.PerRank(used)}, "saved")
    shardkeep.load({"own": shardkeep.PerRank(fresh)}, "saved")
    assert exact(dicts(train(fresh, 3))) == exact(dicts(train(used, 3)))


def zero_redundancy(rank, saves):
    plain, cut = build(), build(seed=0 if saves else 1)
    train(plain, 2)
    groups = [{"params": group["params"]} for group in cut["optimizer"].param_groups]
    cut["optimizer"] = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=1e-3, amsgrad=True)
    phases = [
        lr_scheduler.LinearLR(cut["optimizer"]),
        lr_scheduler.MultiStepLR(cut["optimizer"], [1, 4]),
    ]
    cut["scheduler"] = lr_scheduler.SequentialLR(cut["optimizer"], phases, [2])
    if saves:
        shardkeep.save(train(cut, 2), "saved")
    else:
        shardkeep.load(cut, "saved")
    models = [train(each, 3)["model"].state_dict() for each in (cut, plain)]
    assert exact(models[0]) == exact(models[1])


def test_zero_redundancy_optimizer_needs_no_consolidation_and_changes_its_ranks():
    on_ranks(3, zero_redundancy, True)
    on_ranks(2, zero_redundancy, False)
