"""Tests distributed saves and loads with the oldest supported torch."""

import pytest
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

import shardkeep
from jobs import on_ranks
from test_training import build, whole


@pytest.fixture(autouse=True)
def _in_empty_directory_over_loopback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def step(state, seed):
    """Steps with random gradients, because this torch cannot run FSDP2's forward pass on CPUs."""
    torch.manual_seed(seed)
    for parameter in state["model"].parameters():
        gradient = torch.randn(parameter.shape)
        if isinstance(parameter, DTensor):
            gradient = distribute_tensor(gradient, parameter.device_mesh, parameter.placements)
        parameter.grad = gradient
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def save(_rank, layout):
    state = build(layout, seed=0)
    step(state, 1)
    at_save = whole(state)
    with shardkeep.Run("run") as run:
        run.async_save(1, state)
        step(state, 2)
    return at_save, whole(state)


def resume(_rank, layout):
    state = build(layout, seed=1)
    assert shardkeep.Run("run").resume(state) == 1
    loaded = whole(state)
    step(state, 2)
    return loaded, whole(state)


def test_this_is_the_oldest_supported_torch():
    from shardkeep._state._tensors import _LEAST_TORCH

    assert torch.__version__.startswith("{}.{}.".format(*_LEAST_TORCH))


@pytest.mark.parametrize(("size", "layout"), [(2, "fsdp"), (4, "hsdp"), (2, "ddp")])
def test_resumes_bit_for_bit_and_in_another_layout(size, layout):
    at_save, later = on_ranks(size, save, layout)[0]
    assert at_save != later
    assert on_ranks(size, resume, layout) == [(at_save, later)] * size
    assert [loaded for loaded, _ in on_ranks(3, resume, "fsdp")] == [at_save] * 3
