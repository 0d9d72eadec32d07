"""A state and its files are released with the last reference, without the cycle collector."""

import contextlib
import gc
import os
import weakref
from pathlib import Path

import pytest
import torch

import shardkeep


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.LayerNorm(5))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()
    return {"net": model, "adam": optimizer, "more": [torch.ones(4), {"epoch": 2}], "spare": None}


def open_files():
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(link.readlink())
    return [target for target in targets if target.is_relative_to(os.getcwd())]


def resume(state):
    assert shardkeep.Run("run").resume(state) == 4


def refused_load(state):
    with contextlib.suppress(shardkeep.Error):
        shardkeep.load(state | {"absent": torch.ones(1)}, "run")
        pytest.fail("the load was not refused")


def refused_save(state):
    with contextlib.suppress(shardkeep.Error):
        shardkeep.save(state | {"function": print}, "refused")
        pytest.fail("the save was not refused")


@pytest.fixture(autouse=True)
def _saved_run_and_no_collector(_in_empty_directory_with_the_package):
    shardkeep.Run("run").save(4, training_state())
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "call",
    [
        lambda state: shardkeep.save(state, "saved"),
        lambda state: shardkeep.async_save(state, "saved").wait(),
        lambda state: shardkeep.async_save(state, "saved", background_copy=True).wait(),
        lambda state: shardkeep.Run("other").async_save(1, state).wait(),
        lambda state: shardkeep.load(state, "run"),
        resume,
        refused_load,
        refused_save,
    ],
)
def test_call_keeps_neither_the_state_nor_a_file(call):
    state = training_state()
    call(state)
    weight = state["net"][0].weight
    held = [weight, state["adam"].state[weight]["exp_avg"], state["more"][0]]
    references = [weakref.ref(each.untyped_storage()) for each in held]
    del state, weight, held
    assert [reference() is None for reference in references] == [True] * 3
    assert open_files() == []


def test_whole_state_and_lazy_checkpoint_go_with_their_last_references():
    loaded = weakref.ref(shardkeep.load("run", include="more.*")["more"][0])
    assert shardkeep.open("run")["more.0"][1:].tolist() == [1, 1, 1]
    assert loaded() is None
    assert open_files() == []
