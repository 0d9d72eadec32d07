"""Saves and loads of tensors on a GPU pin little memory, reuse it, and give it back."""

import gc
import logging
import weakref

import pytest
import torch

import shardkeep
from devices import MIB, assert_same, random_bits


def model_like(layers=6):
    """Returns tensors of the mixed sizes of a model. None is near a power of two."""
    shapes = [(300, 1100), (1100,), (300,), ()] * layers
    return {f"t{number}": random_bits(shape) for number, shape in enumerate(shapes)}


def size_of(tensors):
    return sum(each.nbytes for each in tensors.values())


@pytest.mark.parametrize("background_copy", [False, True])
def test_asynchronous_saves_reuse_one_snapshot_of_the_stored_size(device, background_copy):
    for step in range(3):
        state = device.put_all(values := model_like())
        state["tied"] = state["t0"]
        shardkeep.async_save(state, f"{step}", background_copy=background_copy).wait()
        assert_same(shardkeep.load(f"{step}", exclude="tied"), values)
    assert device.pins.calls == 1
    assert size_of(values) <= device.pins.peak_bytes <= 1.02 * size_of(values)


def test_snapshot_follows_the_size_of_the_state(device):
    for step, layers in enumerate([6, 5, 7]):
        state = device.put_all(model_like(layers))
        shardkeep.async_save(state, f"{step}").wait()
        assert size_of(state) <= device.pins.bytes <= 1.02 * size_of(state)
    assert device.pins.peak_bytes == device.pins.bytes


def test_state_whose_size_varies_a_little_is_not_pinned_anew_each_time(device):
    state = device.put_all(model_like())
    for step, count in enumerate([100, 200, 100, 300, 50, 400, 500]):
        shardkeep.async_save(state | {"losses": torch.rand(count)}, f"{step}").wait()
    assert device.pins.calls == 2


def test_blocking_save_and_load_stream_through_256_mib(device):
    values = {"a": random_bits((45 * MIB,)), "b": random_bits((3 * MIB, 10))}
    state = device.put_all(values)
    shardkeep.save(state, "saved", threads=64)
    for tensor in state.values():
        tensor.zero_()
    shardkeep.load(state, "saved", threads=64)
    assert size_of(state) > 256 * MIB >= device.pins.peak_bytes > 0
    assert device.pins.bytes == 0
    assert_same(state, values)


@pytest.mark.parametrize("saver", ["function", "earlier run", "later run"])
def test_prepare_pins_for_the_first_save(device, tmp_path, saver):
    state = device.put_all(values := model_like())
    run = shardkeep.Run("run") if saver == "earlier run" else None
    shardkeep.prepare(state)
    assert (device.pins.calls, device.bytes_to_host) == (1, 0)
    assert size_of(state) <= device.pins.bytes <= 1.02 * size_of(state)
    assert not any(each.is_file() for each in tmp_path.rglob("*"))
    if saver == "function":
        handle = shardkeep.async_save(state, "saved")
    else:
        run = run or shardkeep.Run("run")
        handle = run.async_save(1, state)
    handle.wait()
    assert device.pins.calls == 1
    assert_same(shardkeep.load(handle.path), values)


def test_prepare_takes_the_patterns_and_frees_the_snapshot_for_an_empty_state(device):
    state = device.put_all(model_like())
    shardkeep.prepare(state, include="t0")
    assert state["t0"].nbytes <= device.pins.bytes <= 1.02 * state["t0"].nbytes
    shardkeep.prepare({})
    assert device.pins.bytes == 0


def test_prepare_refuses_what_a_save_would_and_tells_of_an_optimizer_without_state(caplog):
    with pytest.raises(shardkeep.InvalidArgumentError, match="'lock'"):
        shardkeep.prepare({"lock": object()})
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "adam": torch.optim.Adam(model.parameters())}
    with caplog.at_level(logging.WARNING):
        shardkeep.prepare(state)
        model(torch.ones(2)).sum().backward()
        state["adam"].step()
        shardkeep.prepare(state)
    assert [each.getMessage().count("'adam' has no state") for each in caplog.records] == [1]


@pytest.mark.parametrize("background_copy", [False, True])
def test_gpu_memory_is_let_go_once_it_is_copied(device, background_copy):
    state = device.put_all(model_like(1))
    storages = [weakref.ref(each.untyped_storage()) for each in state.values()]
    shardkeep.prepare(state)
    gc.disable()
    try:
        handle = shardkeep.async_save(state, "saved", background_copy=background_copy)
        del state
        handle.wait_until_copied()
        assert [each() for each in storages] == [None] * len(storages)
    finally:
        gc.enable()
    handle.wait()


@pytest.mark.parametrize("device_kind", ["stand-in"])
def test_snapshot_that_cannot_be_pinned_fails_the_save_and_a_blocking_one_works(device):
    state = device.put_all(values := model_like(9))
    device.machine.most_pinned_bytes = 8 * MIB
    with pytest.raises(shardkeep.DeviceError, match=r"11 MiB .* out of memory.* blocking"):
        shardkeep.async_save(state, "saved").wait()
    shardkeep.save(state, "saved")
    assert_same(shardkeep.load("saved"), values)
    device.machine.most_pinned_bytes = None
    with device.holding_copies(0.2):
        handle = shardkeep.async_save(state, "again", background_copy=True)
        assert device.bytes_to_host >= 2 * size_of(state), "the call waits, since it has to pin"
    handle.wait()
