"""Tests a run's best steps, watching a run, and stopping it by a signal."""

import math
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import shardkeep
from checkpoints import flip_bit, shards_of
from harness import HANG_SECONDS, refused, report
from harness import shardkeep as command
from interrupts import interrupted_soon
from jobs import on_ranks, script

STATE = {"w": np.arange(1 << 14)}


def test_the_best_steps_outlive_a_restart_and_the_prune_command():
    with shardkeep.Run("run", keep=2, keep_best=2, best="max") as run:
        assert (run.steps(), run.best()) == ([], None)
        learned = torch.tensor([0.75], requires_grad=True)
        for step, metric in enumerate([np.float32(0.5), learned, math.nan, 0.1, None, 0.5]):
            run.async_save(step, STATE, metric=metric)
        assert (run.steps(), run.best()) == ([0, 1, 4, 5], 1)
    run = shardkeep.Run("run", keep=2)
    run.save(6, STATE, metric=math.nan)
    command("prune", "run", "--keep", "1")
    listed = report("list", "run")
    assert {each["step"]: each["metric"] for each in listed["steps"]} == {0: 0.5, 1: 0.75, 6: "NaN"}
    assert listed["best"] == 1
    assert "0.75 (best)" in command("list", "run").stdout

    with pytest.raises(shardkeep.InvalidArgumentError, match="saved with best = 'max'"):
        shardkeep.Run("run", keep=1, best="min")
    refused("prune", "run", "--keep", "1", "--best", "min", saying=["best = 'max'"])
    shard = shards_of(run.path(1))[0]
    flip_bit(shard, os.path.getsize(shard) // 2)
    assert "damaged, but" in command("prune", "run", "--keep", "1", "--keep-best", "1").stdout
    assert run.steps() == [0, 1, 6]
    command("prune", "run", "--keep", "1", "--keep-best", "0")
    assert run.steps() == [6]


def test_a_conversion_keeps_a_steps_metric_its_rule_and_its_mark():
    run = shardkeep.Run("run", keep=1, keep_best=1, best="max")
    run.save(1, STATE, metric=0.9)
    run.save(2, STATE | {"more": 1}, metric=0.5)
    run.save(3, STATE | {"more": 1}, exclude="more")
    for step in run.steps():
        command("reshard", run.path(step), f"copy/step-{step:08}", "--layout", "dp=2")
        shardkeep.convert(run.path(step), run.path(step), overwrite=True)
    for directory in "run", "copy":
        later = shardkeep.Run(directory, keep=1)
        later.save(4, STATE | {"more": 1}, exclude="more", metric=0.1)
        assert (later.steps(), later.best()) == ([1, 2, 4], 1)
    shardkeep.convert(run.path(1), "other/step-00000007")
    other = shardkeep.Run("other", keep=1)
    assert (other.resume({"w": np.arange(1 << 14)}), other.best()) == (7, None)
    shardkeep.convert(run.path(2), other.path(8), include="w")
    command("prune", "other", "--keep", "1")
    assert other.steps() == [7, 8]


def test_prune_refuses_a_direction_that_would_keep_no_step():
    run = shardkeep.Run("run")
    run.save(1, STATE, metric=1)
    run.save(2, STATE, metric=0)
    refused("prune", "run", "--keep", "1", "--best", "max", saying=["--keep-best"])
    command("prune", "run", "--keep", "1", "--best", "max", "--keep-best", "1")
    assert run.steps() == [1, 2]


def test_bad_options_and_metrics_are_refused():
    for options in [{"keep_best": 1}, {"keep": 1, "keep_best": -1}, {"best": "lowest"}]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="best"):
            shardkeep.Run("run", **options)
    for metric in ["0.5", torch.zeros(2), np.zeros(2), [1], 1j]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="one number"):
            shardkeep.Run("run").save(1, STATE, metric=metric)
    with pytest.raises(shardkeep.InvalidArgumentError, match="timeout"):
        shardkeep.watch("run", timeout=-1)
    assert not os.path.exists("run")


def rank_and_stop(rank):
    for own in {"keep": 2}, {"keep_every": 2}, {"keep_best": 0}, {"best": "max"}:
        with pytest.raises(shardkeep.InvalidArgumentError, match="the same options"):
            shardkeep.Run("run", **{"keep": 1} | (own if rank == 1 else {}))
    with shardkeep.Run("run", keep=1, keep_best=1) as run:
        run.save(1, STATE, metric=0.25 if rank == 1 else None)
        with pytest.raises(shardkeep.InvalidArgumentError, match="different metrics"):
            run.save(2, STATE, metric=rank)
        with pytest.raises(shardkeep.InvalidArgumentError, match="cannot be called"):
            run.save(2, STATE, progress=True if rank == 1 else None)
        with pytest.raises(shardkeep.InvalidArgumentError, match="cannot be called"):
            run.resume(STATE, progress=True if rank == 1 else None)
        for step in range(2, 10):
            run.async_save(step, STATE, metric=step)
            if (rank, step) == (1, 4):
                signal.raise_signal(signal.SIGTERM)
            if run.should_stop():
                break
        return run.steps(), run.best(), run.should_stop()


def test_ranks_agree_on_the_metric_and_stop_at_the_same_step():
    assert on_ranks(3, rank_and_stop) == [([1, 4], 1, True)] * 3


def test_watch_follows_another_process_from_before_the_run_exists():
    job = """if True:
        import numpy, shardkeep
        state, run = {"w": numpy.zeros(1)}, shardkeep.Run("run")
        for step in (1, 2, 3, None, 2, 2):
            run.resume(state, step=1) if step is None else (input(), run.save(step, state))
    """
    steps, seen = shardkeep.watch("run", timeout=HANG_SECONDS), []
    with subprocess.Popen([sys.executable, "-c", job], stdin=subprocess.PIPE, bufsize=0) as process:
        for _ in range(5):
            process.stdin.write(b"\n")
            seen.append(next(steps))
    assert seen == [1, 2, 3, 2, 2]
    assert list(shardkeep.watch("run", timeout=0)) == [1, 2]
    assert list(shardkeep.watch("run", timeout=0.01, after=1)) == [2]
    with pytest.raises(shardkeep.InvalidArgumentError, match="not a run"):
        shardkeep.watch("run/step-00000001")
    with interrupted_soon(0.1):
        next(shardkeep.watch("run", after=2))


@pytest.mark.parametrize(
    "text",
    [
        "run.steps(); stop()",
        "with run: run.should_stop()\nstop()",
        "run.should_stop(); del run; stop()",
        "run.should_stop(); run.async_save(1, {'a': 1}); del run; stop()",
        "with run: run.should_stop(); stop(); print('inside', flush=True)",
    ],
)
def test_a_signal_that_nobody_will_ask_about_ends_the_process(text):
    start = "import shardkeep, signal\nrun = shardkeep.Run('run')\n"
    start += "stop = lambda: signal.raise_signal(signal.SIGTERM)\n"
    result = script(f"{start}{text}\nprint('survived')", status=-signal.SIGTERM)
    assert result.stdout == "inside\n" * ("inside" in text)


@pytest.mark.parametrize(
    "text",
    [
        "with run: work(); raise RuntimeError('a worker died')",
        "work(); del run; threading.Event().wait()",
    ],
)
def test_such_a_signal_waits_for_the_save_and_the_traceback(text):
    start = """if True:
        import numpy, shardkeep, signal, threading
        run = shardkeep.Run("run")
        def work():
            run.should_stop()
            signal.raise_signal(signal.SIGTERM)
            run.async_save(1, {"w": numpy.ones(1 << 22)})
    """
    result = script(f"{start.rstrip()}\n{text}", status=-signal.SIGTERM)
    assert ("RuntimeError: a worker died" in result.stderr) == ("raise" in text)
    assert shardkeep.Run("run").steps() == [1]


def stop_with_other_handlers(_rank):
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("earlier"))
    with shardkeep.Run("run") as run:
        thread = threading.Thread(target=run.should_stop)
        thread.start()
        thread.join()
        signal.raise_signal(signal.SIGUSR1)
        assert run.should_stop()
    signal.raise_signal(signal.SIGUSR1)
    with shardkeep.Run("run") as run:
        assert not run.should_stop()
        signal.signal(signal.SIGTERM, lambda *_: heard.append("later"))
        assert not run.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert run.should_stop()
    return heard


def test_the_programs_own_handlers_still_run():
    assert on_ranks(1, stop_with_other_handlers) == [["earlier", "earlier", "later"]]


def stop_with_workers(_rank):
    os.setsid()  # The signals below reach this process and its workers, and nothing else.
    with shardkeep.Run("run") as run:
        loader = torch.utils.data.DataLoader(
            range(9), num_workers=1, multiprocessing_context="fork"
        )
        stops = []
        for number, _ in enumerate(loader):
            stops.append(run.should_stop())
            if number == 1:
                # A launcher's signal comes from outside the rank.
                kill = f"kill -s USR1 -- -{os.getpid()}; kill -s TERM -- -{os.getpid()}"
                subprocess.run(["sh", "-c", kill], check=True, start_new_session=True)
        if (child := os.fork()) == 0:
            threading.Event().wait(HANG_SECONDS)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        return stops, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_workers_outlive_a_launchers_signal_but_not_their_parents():
    assert on_ranks(1, stop_with_workers) == [([False] * 2 + [True] * 7, -signal.SIGTERM)]
