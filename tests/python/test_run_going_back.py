"""Tests `Run.resume(step=)`, and the steps that a run follows after it."""

import numpy as np
import pytest

import shardkeep
from jobs import on_ranks


def state_of(value):
    return {"w": np.full(3, value)}


def roll_back_within_a_job(rank):
    with shardkeep.Run("run", keep=3) as run:
        for step in (7, 14, 21):
            run.async_save(step, state_of(step))
        with pytest.raises(FileExistsError, match="reached step 21"):
            run.save(8, state_of(0))
        with pytest.raises(shardkeep.InvalidArgumentError, match="different steps"):
            run.resume(state_of(0), step=7 + 7 * rank)
        state = state_of(0)
        assert run.resume(state, step=np.int64(7)) == 7
        assert state["w"][0] == 7
        for step in (8, 9, 10, 14):
            run.async_save(step, state_of(-step), background_copy=True)


def test_run_follows_a_job_that_rolls_back():
    on_ranks(2, roll_back_within_a_job)
    run, state = shardkeep.Run("run"), state_of(0)
    assert (run.latest(), run.resume(state), state["w"][0]) == (14, 14, -14)
    assert shardkeep.load("run")["w"][0] == -14
    with pytest.raises(FileNotFoundError, match="no such step"):
        run.resume(state, step=8)

    assert (run.resume(state, step=21), state["w"][0]) == (21, 21)
    for save in (run.save, run.async_save):
        with pytest.raises(shardkeep.InvalidArgumentError, match="new run"):
            save(22, state, overwrite=True)


def test_run_goes_back_to_step_0():
    with shardkeep.Run("run") as run:
        for step in (0, 5):
            run.save(step, state_of(step))
        assert run.resume(state_of(1), step=0) == 0
        run.save(1, state_of(1))
        assert run.latest() == 1
