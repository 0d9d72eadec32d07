"""Tests the report and the log line of a save, and the progress of a blocking call."""

import logging
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import shardkeep
from jobs import on_ranks, script
from shardkeep._base import _progress
from shardkeep._state._description import ChangeWatch


def size_on_disk(path):
    return sum(each.stat().st_size for each in Path(path).iterdir())


class Slow:
    """An object whose state_dict() takes at least `SECONDS`, which a stall must include."""

    SECONDS = 0.05

    def state_dict(self):
        time.sleep(self.SECONDS)
        return {"w": torch.zeros(100)}

    def load_state_dict(self, state):
        pass


def save_in_every_way(rank):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    logging.getLogger("shardkeep").setLevel(logging.INFO)
    own = shardkeep.Sharded(torch.zeros(5), [10], [5 * rank])
    state = {"slow": Slow(), "own": own, "a": (tied := torch.zeros(2)), "b": tied}
    run = shardkeep.Run("run")
    if rank == 0:
        torch.save({}, "file")
    torch.distributed.barrier()
    reports = {
        "a": shardkeep.save(state, "a"),
        run.path(1): run.save(1, state),
        "file": shardkeep.async_save(state, "file", overwrite=True).wait(),
        "b": shardkeep.async_save(state, "b").wait(),
        run.path(2): run.async_save(2, state, background_copy=True).wait(),
    }
    for number, (path, report) in enumerate(reports.items()):
        assert report[:2] == (448, size_on_disk(path))
        assert Slow.SECONDS <= report.stall_seconds <= report.seconds
        assert (report.stall_seconds == report.seconds) == (number < 3)
    return [line.split()[2] for line in lines], [f"{os.path.abspath(p)}:" for p in reports]


def test_every_save_reports_on_all_ranks_and_logs_on_one():
    (logged, paths), (others, _) = on_ranks(2, save_in_every_way)
    assert logged == paths
    assert others == []


def test_a_wait_for_the_background_copy_counts_as_stall(monkeypatch):
    # The engine asks for changed tensors as the last part of the copy.
    may_end = threading.Event()
    monkeypatch.setattr(ChangeWatch, "__call__", lambda _: may_end.wait() and None)
    handle = shardkeep.async_save({"w": torch.zeros(1 << 15)}, "a", background_copy=True)
    threading.Timer(0.5, may_end.set).start()
    before = time.monotonic()
    handle.wait_until_copied()
    waited, report = time.monotonic() - before, handle.wait()
    # The call itself is far shorter than the wait, of which a busy host may hide a part.
    assert waited / 10 < report.stall_seconds < report.seconds


def test_a_save_that_nobody_waits_for_is_logged():
    result = script("""
        import logging, numpy, shardkeep
        logging.basicConfig(level=logging.INFO)
        shardkeep.async_save({"w": numpy.zeros(3)}, "alone")
    """)
    assert result.stderr.count("shardkeep: saved ") == 1


def test_blocking_calls_end_with_all_of_their_bytes_on_the_callers_thread():
    state = {"w": np.arange(1 << 20, dtype=np.int32)}
    run = shardkeep.Run("run")
    shardkeep.save({"w": state["w"] + 1}, "other")
    for call in [
        lambda **given: shardkeep.save(state, "a", **given),
        lambda **given: run.save(1, state, **given),
        lambda **given: run.resume(state, **given),
        lambda **given: shardkeep.load(state, "a", **given),
        lambda **given: shardkeep.load("a", **given),
        lambda **given: shardkeep.verify("a", **given),
        lambda **given: shardkeep.convert("a", "a.safetensors", **given),
        lambda **given: shardkeep.diff("a", "other", **given),
    ]:
        seen = []
        call(progress=lambda *figures, seen=seen: seen.append((*figures, threading.get_ident())))
        assert seen[-1][0] == seen[-1][1] >= state["w"].nbytes
        assert {thread for *_, thread in seen} == {threading.get_ident()}


def test_progress_ends_even_without_tensors():
    seen = []
    shardkeep.save({"step": 1}, "a", progress=lambda done, total: seen.append(done / total))
    assert seen[-1] == 1


def test_a_long_call_logs_its_progress_and_a_callback_can_end_it(monkeypatch, caplog):
    # The warning for a passed-over step holds the engine up until its first report is due.
    state = {"w": np.zeros(10)}
    run = shardkeep.Run("run")
    run.save(1, state)
    Path(run.path(2)).mkdir()
    monkeypatch.setattr(shardkeep._base._notes, "note", lambda *_: time.sleep(0.15))
    monkeypatch.setattr(_progress, "SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "shardkeep"):
        run.resume(state)
    assert f"resuming {os.path.abspath('run')}: 100% of 80 B" in caplog.text
    with pytest.raises(ZeroDivisionError):
        run.resume(state, progress=lambda done, total: 1 / 0)
    assert run.resume(state) == 1
