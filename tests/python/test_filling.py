"""A load fills the program's own objects, and gives what torch would from torch's files."""

import dataclasses
import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import lr_scheduler

import shardkeep
from states import exact

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@dataclasses.dataclass
class Log:
    losses: list
    best: torch.Tensor | None = None


def parts(number):
    return {"n": number}, [number], {number}, Log([number]), [number] * 2, random.Random(number)


def nested(meter, history, seen, log, losses, generator):
    return {
        "meters": [meter, (history, {"generator": generator})],
        "by_pair": {(1, 2): seen},
        "pair": (log, 1),
        "log": Log(losses, torch.ones(1)),
    }


def test_containers_are_filled_in_place_at_any_depth():
    shardkeep.save(nested(*parts(3)), "saved")
    *mine, generator = parts(0)
    shardkeep.load(nested(*mine, generator), "saved")
    assert mine == list(parts(3)[:-1])
    assert generator.random() == random.Random(3).random()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("values", [(1, 2, 3), (1, 1, 1)])
def test_container_in_several_places_gets_the_value_of_each(order, values):
    def state(a, b, c):
        return dict([("a", a), ("inside", ([b], [c]))][::order])

    saved = state(*({"n": [value]} for value in values))
    shardkeep.save(saved, "saved")
    loaded = state(*[{"n": [0]}] * 3)
    shardkeep.load(loaded, "saved")
    assert loaded == saved


def test_arrays_that_share_memory_are_refused_values_that_differ_in_a_torch_file():
    zeros = np.zeros(2)
    torch.save({"a": zeros + 1, "b": zeros + 2}, "differ.pt")
    torch.save({"a": zeros + 1, "b": zeros + 1}, "equal.pt")
    with pytest.raises(shardkeep.InvalidArgumentError, match="shares its memory"):
        shardkeep.load({"a": zeros, "b": zeros}, "differ.pt")
    shardkeep.load({"a": zeros, "b": zeros}, "equal.pt")
    assert zeros.tolist() == [1, 1]


def test_optimizer_state_that_cannot_be_read_fails_a_strict_load():
    model = nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "old.pt")
    fresh = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with pytest.raises(shardkeep.UnsupportedError, match="momentum_buffer"):
        shardkeep.load({"model": model, "optimizer": fresh}, "old.pt")
    shardkeep.load({"model": model}, "old.pt")


def test_function_among_the_settings_of_a_torch_file_stays_a_function():
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)], "decay": math.cos}])
    torch.save({"optimizer": optimizer.state_dict()}, "old.pt")
    shardkeep.load({"optimizer": optimizer}, "old.pt")
    assert optimizer.param_groups[0]["decay"] is math.cos


def scheduled(is_sequential):
    model = nn.Linear(2, 2)
    groups = [{"params": [each]} for each in model.parameters()]
    optimizer = torch.optim.SGD(groups, torch.tensor(0.5))
    scheduler = lr_scheduler.LambdaLR(optimizer, functools.partial(math.pow, 0.9))
    if is_sequential:
        later = lr_scheduler.StepLR(optimizer, 2)
        scheduler = lr_scheduler.SequentialLR(optimizer, [scheduler, later], [4])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.parametrize("is_sequential", [False, True])
def test_scheduler_over_a_partial_function_and_a_shared_rate_load_from_dcp(is_sequential):
    def rates(state):
        state["optimizer"].step()
        state["scheduler"].step()
        first, second = (group["lr"] for group in state["optimizer"].param_groups)
        return first.item(), second.item(), first is second

    saved, loaded = scheduled(is_sequential), scheduled(is_sequential)
    rates(saved)
    dcp.save(saved, checkpoint_id="old")
    shardkeep.load(loaded, "old")
    assert [rates(loaded) for _ in range(6)] == [rates(saved) for _ in range(6)]


class Growing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.table = nn.Parameter(torch.ones(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table.data = torch.empty_like(state[prefix + "table"])
        super()._load_from_state_dict(state, prefix, *rest)


class Wrapping(torch.optim.SGD):
    """An optimizer whose state_dict() also has the state of the optimizer inside it."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1, 0.9)
        self.inner = torch.optim.Adam(self.param_groups[0]["params"])

    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict()["state"]}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.load_state_dict(self.inner.state_dict() | {"state": state["inner"]})


def test_optimizer_follows_a_parameter_that_a_hook_resizes_and_restores_one_inside_it():
    def build(size):
        model = Growing(size)
        return {"model": model, "optimizer": Wrapping(model.parameters())}

    saved, loaded = build(4), build(2)
    saved["model"].table.square().sum().backward()
    saved["optimizer"].step()
    saved["optimizer"].inner.step()
    shardkeep.save(saved, "saved")
    shardkeep.load(loaded, "saved")
    assert exact(loaded["optimizer"].state_dict()) == exact(saved["optimizer"].state_dict())
