"""A load's cast rounds, but never makes a finite value infinite."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
import shardkeep.dcp


def load_directly(state):
    shardkeep.load(state, "saved", cast=True)


def load_through_dcp(state):
    try:
        dcp.load(state, storage_reader=shardkeep.dcp.StorageReader("saved"), no_dist=True)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", [load_directly, load_through_dcp])
def test_only_a_value_that_was_finite_must_stay_so(load):
    state = {"w": torch.zeros(2, dtype=torch.float16)}
    shardkeep.save({"w": torch.tensor([65519.0, -torch.inf])}, "saved")
    load(state)
    assert state["w"].tolist() == [65504, -torch.inf]

    shardkeep.save({"w": torch.tensor([1.0, 65520.0])}, "saved", overwrite=True)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"saved: .*'w' are too large"):
        load(state)


def test_a_resume_does_not_pass_over_a_step_that_overflows():
    with shardkeep.Run("run") as run:
        run.save(1, {"w": torch.tensor([1.0])})
        run.save(2, {"w": torch.tensor([1e6])})
    with pytest.raises(shardkeep.InvalidArgumentError, match="too large"):
        shardkeep.Run("run").resume({"w": torch.zeros(1, dtype=torch.float16)}, cast=True)


def with_adam(dtype):
    model = torch.nn.Linear(2, 2, bias=False, dtype=dtype)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def test_moments_that_follow_their_parameter_stay_finite():
    state = with_adam(torch.float32)
    state["model"].weight.grad = torch.full([2, 2], 1e4)  # The second moment becomes 1e5.
    state["optimizer"].step()
    shardkeep.save(state, "saved")
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"saved: .* Adam .*torch.float16"):
        load_directly(with_adam(torch.float16))

    load_directly(wide := with_adam(torch.bfloat16))
    (moments,) = wide["optimizer"].state.values()
    assert moments["exp_avg_sq"].equal(torch.full([2, 2], 1e5, dtype=torch.bfloat16))
