"""A save into a long run makes no more file system calls than one into a short run."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import shardkeep
from harness import BIN, call
from slow_storage import SlowStorage, fill_run
from training import train, write_run

pytestmark = pytest.mark.slow

SHORT, LONG = 50, 1200
JOB = """
import sys, numpy, shardkeep
run = shardkeep.Run("run", **eval(sys.argv[1]))
state = {"w": numpy.zeros(4)}
run.resume(state)
for step in range(1_000_001, 1_000_008):
    run.save(step, state, metric=step)
"""


@pytest.mark.parametrize("retention", [{}, {"keep": 2, "keep_every": 10, "keep_best": 1}])
def test_save_from_python(retention):
    shardkeep.save({"w": np.zeros(4)}, "step")
    counts = []
    for length in SHORT, LONG:
        shardkeep.Run("run").save(1_000_000, {"w": np.zeros(4)})
        fill_run(Path("run"), Path("step"), range(10, 10 * length + 1, 10))
        Path("run/best").symlink_to("step-00000010")
        storage = SlowStorage(BIN, "run")
        call(*storage.prefix(), sys.executable, "-c", JOB, repr(retention))
        calls = storage.take()
        counts.append([len(save) for save in calls.by_save()])
        # Reading a manifest takes five calls, the resume checks it twice, and one save does.
        assert len(calls.on("step-00000200")) <= 8 + (30 if "keep_best" in retention else 0)
        shutil.rmtree("run")
    short, long = counts
    if "keep_best" in retention:
        # The first save that would remove a step with a metric reads the metrics of all steps.
        del short[2], long[2]
    assert all(a <= b for a, b in zip(long, short, strict=True)), counts


def test_save_of_the_trainer():
    write_run()
    shardkeep.save({"w": np.zeros(4)}, "step")
    settings = ["checkpoint.keep_every=1", "train.global_batch=1"]
    train(*settings, "train.steps=201", "checkpoint.every=201")
    Path("run").rename("begun")
    counts = []
    for length in SHORT, 200:
        fill_run(Path(shutil.copytree("begun", "run")), Path("step"), range(1, length + 1))
        storage = SlowStorage(BIN, "run")
        train(*settings, "train.steps=205", "checkpoint.every=1", under=storage.prefix())
        # The logs are written beside a save, so their calls may fall to one save or the next.
        counts.append([len(save.on(r"/run(/step-.*)?$")) for save in storage.take().by_save()])
        shutil.rmtree("run")
    short, long = counts
    assert all(a <= b for a, b in zip(long, short, strict=True)), counts


def test_what_others_do_to_old_steps_is_noticed():
    state = {"w": np.zeros(4)}
    shardkeep.save(state, "step")
    fill_run(Path("run"), Path("step"), range(10, 401, 10))
    run = shardkeep.Run("run", keep=1, keep_every=10)
    run.save(401, state)
    # A step becomes a link to the one that is to go next, and the removal of another is killed.
    shutil.rmtree(run.path(200))
    Path(run.path(200)).symlink_to("step-00000401")
    Path(run.path(390), "manifest").rename(Path(run.path(390), "pending-0123456789abcdef"))
    for step in range(402, 408):
        run.save(step, state)
    assert Path(run.path(401), "manifest").exists()
    assert not Path(run.path(390)).exists()
    assert not Path(run.path(406)).exists()
