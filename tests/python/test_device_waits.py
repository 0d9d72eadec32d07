"""Each wait for a GPU is needed: a scenario passes with it, and fails if it is taken out."""

import ast
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch

import devices
import shardkeep
from devices import assert_same, random_bits
from devices.stand_in import PACKAGE
from shardkeep import _writer
from shardkeep._devices import _ranges
from shardkeep._devices._tensors import DeviceTensors
from shardkeep._state import _copies

SHAPE = (300, 200)


def written_late(device, values):
    """Returns a tensor that gets `values` from work which is still on the current stream."""
    tensor, source = device.put(torch.zeros_like(values)), device.put(values)
    device.keep_busy()
    return tensor.copy_(source)


def save_follows_the_callers_stream(device):
    values = random_bits(SHAPE)
    shardkeep.async_save({"t": device.put(torch.zeros(SHAPE))}, "warm").wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = written_late(device, values)
        handle = shardkeep.async_save({"t": tensor}, "asynchronous")
        tensor.zero_()
        torch.cuda.synchronize()
        handle.wait()
        shardkeep.save({"t": written_late(device, values)}, "blocking")
        state = {"t": written_late(device, values)}
        shardkeep.async_save(state, "background", background_copy=True).wait()
    for path in ("asynchronous", "blocking", "background"):
        assert_same(shardkeep.load(path), {"t": values})


def load_follows_the_callers_stream_and_ends_before_it_returns(device):
    shardkeep.save(values := {"t": random_bits(SHAPE)}, "saved")
    with torch.cuda.stream(torch.cuda.Stream()):
        state = {"t": written_late(device, random_bits(SHAPE))}
        shardkeep.load(state, "saved")
    assert_same(state, values)
    torch.cuda.synchronize()
    assert_same(state, values)


def pinned_tensors_are_used_after_the_copies_that_the_caller_has_queued(device):
    values, other = random_bits(SHAPE), random_bits(SHAPE)
    state = {"on_gpu": device.put(values), "offloaded": device.pinned(torch.zeros(SHAPE))}
    shardkeep.prepare(state)
    state["offloaded"].copy_(written_late(device, values), non_blocking=True)
    shardkeep.async_save(state, "saved").wait()
    assert_same(shardkeep.load("saved"), dict.fromkeys(state, values))
    state["offloaded"].copy_(written_late(device, other), non_blocking=True)
    shardkeep.load(state, "saved")
    torch.cuda.synchronize()
    assert_same(state, dict.fromkeys(state, values))


def fingerprint_follows_the_callers_stream(device):
    values = random_bits(SHAPE)
    expected = _copies.summary("t", values, None)
    assert _copies.summary("t", written_late(device, values), None) == expected


def failed_copy_ends_before_its_buffer_is_freed(device):
    state = {
        name: device.put(random_bits(SHAPE), gpu)
        for name, gpu in zip("abc", (0, 1, 1), strict=True)
    }
    read = _ranges.read

    def failing(tensor, *args):
        if tensor.data_ptr() == state["c"].data_ptr():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return read(tensor, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ranges, "read", failing)
        with pytest.raises(shardkeep.DeviceError, match="CUDA out of memory"):
            shardkeep.save(state, "saved")
    assert not Path("saved/manifest").exists()


def optimizer_waits_for_the_background_copy(device):
    values = torch.randn(SHAPE)
    weight = torch.nn.Parameter(device.put(values))
    weight.grad = device.put(torch.ones(SHAPE))
    optimizer = torch.optim.SGD([weight], 1)
    shardkeep.prepare({"t": weight})
    with device.holding_copies(0.3):
        handle = shardkeep.async_save({"t": weight}, "saved", background_copy=True)
        optimizer.step()
        torch.cuda.synchronize()
    handle.wait()
    assert_same(shardkeep.load("saved"), {"t": values})


def load_waits_for_the_background_copy(device):
    shardkeep.save({"t": random_bits(SHAPE)}, "other")
    state = device.put_all(values := {"t": random_bits(SHAPE)})
    shardkeep.prepare(state)
    with device.holding_copies(0.3):
        handle = shardkeep.async_save(state, "saved", background_copy=True)
        shardkeep.load(state, "other")
    handle.wait()
    assert_same(shardkeep.load("saved"), values)


ON_STREAMS = [
    save_follows_the_callers_stream,
    load_follows_the_callers_stream_and_ends_before_it_returns,
    pinned_tensors_are_used_after_the_copies_that_the_caller_has_queued,
    fingerprint_follows_the_callers_stream,
    failed_copy_ends_before_its_buffer_is_freed,
]
ON_THE_HOST = [optimizer_waits_for_the_background_copy, load_waits_for_the_background_copy]


@pytest.mark.parametrize("scenario", ON_STREAMS + ON_THE_HOST)
def test_scenario(device, scenario):
    scenario(device)


def run_on_stand_in(scenario, skipped_wait=None):
    """Returns whether `scenario` passes without `skipped_wait`, and the waits that it reaches."""
    os.chdir(tempfile.mkdtemp(dir=Path.cwd()))
    try:
        with devices.opened("stand-in") as device:
            device.machine.skipped_wait = skipped_wait
            scenario(device)
    except (AssertionError, shardkeep.Error):
        return False, device.machine.waits
    return True, device.machine.waits


def waits_in_the_source():
    """Returns the file and the line of each call in shardkeep._devices that waits for a GPU."""
    names = {"synchronize", "wait_stream", "wait_event", "cpu", "item", "_await"}
    return {
        (f"_devices/{path.name}", node.lineno)
        for path in Path(PACKAGE, "_devices").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", getattr(node.func, "id", "")) in names
    }


def test_taking_out_any_wait_for_a_stream_fails_a_scenario():
    reached = {}
    for scenario in ON_STREAMS:
        has_passed, waits = run_on_stand_in(scenario)
        assert has_passed
        for wait in waits:
            reached.setdefault(wait, []).append(scenario)
    assert len(waits_in_the_source()) >= 8
    assert waits_in_the_source() <= {line for wait in reached for line in wait}
    for wait, scenarios in reached.items():
        assert not all(run_on_stand_in(each, wait)[0] for each in scenarios), wait


@pytest.mark.parametrize("scenario", ON_THE_HOST)
def test_taking_out_the_wait_for_the_background_copy_fails_the_scenario(scenario, monkeypatch):
    monkeypatch.setattr(_writer.SaveHandle, "wait_until_copied", lambda _: None)
    assert not run_on_stand_in(scenario)[0]


def test_ctrl_c_during_a_load_leaves_no_copy_under_way_and_nothing_pinned(
    device, monkeypatch, request
):
    # A job that a shell has started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    shardkeep.save({"t": random_bits(SHAPE)}, "saved")
    start_uploads, has_waited = DeviceTensors.start_uploads, []

    def interrupted(*args):
        wait = start_uploads(*args)
        os.kill(os.getpid(), signal.SIGINT)
        return lambda: has_waited.append(wait())

    monkeypatch.setattr(DeviceTensors, "start_uploads", interrupted)
    with pytest.raises(KeyboardInterrupt):
        shardkeep.load({"t": device.put(torch.zeros(SHAPE))}, "saved")
    assert has_waited
    assert device.pins.bytes == 0
