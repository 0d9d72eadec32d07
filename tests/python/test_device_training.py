"""Training on a GPU goes on beside a save, and the save holds the state at its call."""

import pytest
import torch

import shardkeep
from devices import MIB, assert_same, bits, random_bits
from shardkeep._devices import _tensors

ADAMS = {
    "plain": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
    "capturable": {"capturable": True},
    "fused and capturable": {"fused": True, "capturable": True},
}


class Model(torch.nn.Module):
    """A model whose forward pass changes a large buffer and a small one."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(160, 130), torch.nn.Linear(130, 140)
        self.register_buffer("mean", torch.zeros(200, 130))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, batch):
        hidden = self.first(batch).tanh()
        self.mean.lerp_(hidden.detach(), 0.1)
        self.calls += 1
        return self.second(hidden)


class Job:
    def __init__(self, device, seed=0, **settings):
        torch.manual_seed(seed)
        self.model = device.put_module(Model())
        rate = device.put(torch.tensor(0.01)) if settings.get("capturable") else 0.01
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, **settings)
        self._counts_on = device if settings.keys() & {"fused", "capturable"} else None
        self.state = {"model": self.model, "optimizer": self.optimizer}
        torch.manual_seed(100)
        self._batches = [device.put(torch.randn(200, 160)) for _ in range(6)]

    def backward(self, step):
        self.optimizer.zero_grad()
        self.model(self._batches[step]).square().mean().backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
            # On a real GPU, torch puts the step counts of these optimizers there by itself.
            for state in self.optimizer.state.values() if self._counts_on else ():
                if not state["step"].is_cuda:
                    state["step"] = self._counts_on.put(state["step"])
        return self

    def values(self):
        """Returns a copy on the host of all tensors."""
        found = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            found |= {f"{name}/{k}": v for k, v in self.optimizer.state[parameter].items()}
        return {name: bits(each) for name, each in found.items()}


@pytest.mark.parametrize("background_copy", [False, True])
@pytest.mark.parametrize("settings", ADAMS.values(), ids=ADAMS)
def test_resume_continues_bit_for_bit(device, settings, background_copy):
    job = Job(device, **settings)
    with shardkeep.Run("run") as run:
        for step in range(6):
            device.keep_busy(0.02)
            job.train([step])
            if step in (1, 2):  # The first save pins, which waits for the GPU and hides faults.
                run.async_save(step, job.state, background_copy=background_copy)
    resumed = Job(device, seed=1, **settings)
    assert shardkeep.Run("run").resume(resumed.state) == 2
    assert_same(resumed.values(), Job(device, **settings).train(range(3)).values())
    assert_same(resumed.train(range(3, 6)).values(), job.values())


def test_load_fills_the_optimizers_own_tensors_on_which_a_cuda_graph_depends(device):
    job = Job(device, capturable=True).train(range(2))
    shardkeep.save(job.state, "saved")
    expected = job.values()

    def addresses():
        tensors = [t for each in job.optimizer.state.values() for t in each.values()]
        return [each.data_ptr() for each in (*tensors, job.optimizer.param_groups[0]["lr"])]

    before = addresses()
    job.optimizer.param_groups[0]["lr"].fill_(0.5)
    shardkeep.load(job.train([2]).state, "saved")
    assert addresses() == before
    assert job.optimizer.param_groups[0]["lr"].item() == pytest.approx(0.01)
    assert_same(job.values(), expected)


def test_background_copy_waits_for_nothing_until_the_optimizer_steps(device):
    job = Job(device, fused=True).train([0])
    shardkeep.async_save(job.state, "warm", background_copy=True).wait()
    job.train([1])
    with device.holding_copies():
        device.keep_busy(2)
        handle = shardkeep.async_save(job.state, "saved", background_copy=True)
        assert not torch.cuda.current_stream().query()
        job.backward(2)
        torch.cuda.synchronize()
        assert not handle.done()
    job.optimizer.step()
    handle.wait()
    loaded = Job(device, seed=1, fused=True)
    shardkeep.load(loaded.state, "saved")
    assert_same(loaded.values(), Job(device, fused=True).train(range(2)).values())


@pytest.mark.parametrize("change", ["counted", "through data", "undone after the copy"])
def test_change_before_the_background_copy_fails_the_save(device, monkeypatch, change):
    values = {"a": torch.randn(300, 200), "b": torch.randn(200, 300).T}
    shardkeep.prepare(state := device.put_all(values))
    if change == "undone after the copy":
        find_changed = _tensors.DeviceTensors.find_changed

        def undo_first(tensors):
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                state["b"].data.neg_()
            stream.synchronize()
            return find_changed(tensors)

        monkeypatch.setattr(_tensors.DeviceTensors, "find_changed", undo_first)
    with device.holding_copies():
        handle = shardkeep.async_save(state, "saved", background_copy=True)
        (state["b"] if change == "counted" else state["b"].data).neg_()
        torch.cuda.synchronize()
    with pytest.raises(shardkeep.InvalidArgumentError, match="'b' was changed"):
        handle.wait()
    with pytest.raises(shardkeep.NotFoundError):
        shardkeep.load("saved")


def test_background_copy_keeps_the_values_of_a_parameter_whose_data_is_replaced(device):
    values = random_bits((300, 200))
    parameter = torch.nn.Parameter(device.put(values))
    shardkeep.prepare({"p": parameter})
    with device.holding_copies():
        handle = shardkeep.async_save({"p": parameter}, "saved", background_copy=True)
        parameter.data = device.put(torch.zeros(300, 200))
    handle.wait()
    assert_same(shardkeep.load("saved"), {"p": values})


def test_background_copy_that_has_to_pin_ends_before_the_call_returns(device):
    for step, size in enumerate([300_000, 300_100, 400_000]):
        state = device.put_all(values := {"t": random_bits((size,))})
        with device.holding_copies(0.2):
            handle = shardkeep.async_save(state, f"{step}", background_copy=True)
            state["t"].zero_()
            torch.cuda.synchronize()
        handle.wait()
        assert_same(shardkeep.load(f"{step}"), values)


def test_load_gives_optimizers_that_share_a_rate_their_own_and_spares_the_callers(device):
    def optimizers(rates, **settings):
        weights = [torch.nn.Parameter(device.put(torch.ones(2))) for _ in rates]
        return [torch.optim.Adam([w], r, **settings) for w, r in zip(weights, rates, strict=True)]

    for capturable in (False, True):
        rates = [device.put(torch.tensor(each)) for each in (0.25, 0.5)]
        shardkeep.save({"o": optimizers(rates, capturable=capturable)}, "saved", overwrite=True)
        base = device.put(torch.tensor(1.0))
        loaded = optimizers([base, base], capturable=capturable)
        shardkeep.load({"o": loaded}, "saved")
        assert [each.param_groups[0]["lr"].item() for each in loaded] == [0.25, 0.5]
        assert base.item() == (0.25 if capturable else 1)

    loaded = optimizers([base, base], capturable=True)
    shardkeep.save({"o": loaded}, "shared")
    base.fill_(2)
    shardkeep.load({"o": loaded}, "shared")
    assert all(each.param_groups[0]["lr"] is base for each in loaded)
    assert base.item() == 0.25


def test_buffers_too_large_to_clone_are_copied_before_the_call_returns(device, monkeypatch):
    monkeypatch.setattr(_tensors, "_MOST_CLONED_BYTES", MIB // 16)
    job = Job(device).train([0])
    expected = bits(job.model.mean)
    shardkeep.prepare(job.state)
    with device.holding_copies(0.2):
        handle = shardkeep.async_save(job.state, "saved", background_copy=True)
        job.backward(1)
        torch.cuda.synchronize()
    handle.wait()
    assert torch.equal(bits(shardkeep.load("saved")["model"]["mean"]), expected)


@pytest.mark.parametrize(
    "device_kind", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_step_in_a_cuda_graph_is_right_after_a_wait_and_is_refused_without(device):
    job = Job(device, capturable=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        job.train(range(2))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        job.optimizer.step()
    expected = job.values()
    handle = shardkeep.async_save(job.state, "saved", background_copy=True)
    handle.wait_until_copied()
    graph.replay()
    handle.wait()
    stepped = job.values()
    shardkeep.load(job.state, "saved")
    assert_same(job.values(), expected)
    graph.replay()
    assert_same(job.values(), stepped)

    with device.holding_copies():
        handle = shardkeep.async_save(job.state, "early", background_copy=True)
        graph.replay()
        torch.cuda.synchronize()
    with pytest.raises(shardkeep.InvalidArgumentError, match="was changed"):
        handle.wait()
