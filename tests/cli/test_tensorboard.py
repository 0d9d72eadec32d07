"""Tests the trainer's scalars as TensorBoard reads them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from checkpoints import files_under, names_in
from harness import report, shardkeep, ulimit
from training import SMALL_GPT2, train, write_run

pytestmark = pytest.mark.peer

LOST = "checkpoint/lost_seconds"
AS_IN_THE_LOG = {
    "training/loss": "loss",
    "training/grad_norm": "grad_norm",
    "training/lr": "lr",
    "training/skipped": "skipped",
    "validation/loss": "validation_loss",
    "data/consumed_samples": "consumed_samples",
    "data/tokens": "tokens",
    "data/cropped": "cropped",
}
VALIDATED = ["data.validation_fraction=0.1", "checkpoint.keep=0"]


@pytest.fixture(autouse=True)
def _run(_in_empty_directory):
    write_run()


class Board:
    """A view of what `tensorboard --logdir run` shows, if it has run since this object was made."""

    def __init__(self, **options):
        from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

        self._runs = EventMultiplexer(tensor_size_guidance={"scalars": 0}, **options)

    def points(self):
        self._runs.AddRunsFromDirectory("run").Reload()
        assert list(self._runs.Runs()) == ["tensorboard"]
        return {
            tag: [
                (event.step, event.tensor_proto.float_val[0])
                for event in self._runs.Tensors("tensorboard", tag)
            ]
            for tag in self._runs.PluginRunToTagToContent("scalars")["tensorboard"]
        }


def assert_shows_the_log(running, last):
    """Asserts that TensorBoard shows the log.

    A board that starts now must not need the restart records, since some loaders ignore them.
    """
    points = Board(purge_orphaned_data=False).points()
    assert {tag: each for tag, each in running.points().items() if each} == points
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    for tag, key in AS_IN_THE_LOG.items():
        logged = [(line["step"], np.float32(line[key])) for line in lines if key in line]
        assert points.get(tag, []) == logged, tag
    # The log has six digits of the time.
    seconds = np.array([line["seconds"] for line in lines])
    tokens = np.array([line["tokens"] for line in lines])
    for tag, values in ("speed/seconds", seconds), ("speed/tokens_per_second", tokens / seconds):
        assert [value for _, value in points[tag]] == pytest.approx(values, rel=1e-5)
    assert [step for step, _ in points["training/loss"]] == list(range(1, last + 1))
    return points


def test_scalars_are_those_of_the_log_with_the_time_lost_to_saves():
    # A step's number takes two bytes from 128 on.
    changes = [*VALIDATED, "train.steps=130", "checkpoint.every=129", "checkpoint.async=false"]
    train(*changes, "train.global_batch=2", ranks=2)
    board = Board()
    steps, lost = zip(*assert_shows_the_log(board, 130)[LOST], strict=True)
    assert steps == tuple(range(1, 131))
    assert 0 == lost[127] < lost[128] < lost[129]
    shutil.rmtree("run/step-00000130")
    train(*changes)
    assert_shows_the_log(board, 130)


@pytest.mark.parametrize("tail", [b"", bytes(1000)], ids=["kill", "power_cut"])
def test_resume_drops_later_points_and_a_record_that_is_cut_short(tail):
    train(*VALIDATED, "train.stop_after=5", "train.validate_every=5")
    shutil.rmtree("run/step-00000005")
    (events,) = Path("run/tensorboard").iterdir()
    events.write_bytes(events.read_bytes()[:-7] + tail)
    # This pretends that the earlier job's host had a clock that was far ahead.
    events.rename(events.with_name("events.out.tfevents.9000000000.shardkeep"))
    board = Board()
    assert [step for step, _ in board.points()["validation/loss"]] == [5]
    train(*VALIDATED, "optimizer.lr=1e-2")
    points = assert_shows_the_log(board, 6)
    assert [step for step, _ in points[LOST]] == [1, 2, 3, 4, 5, 6]


def test_going_back_drops_the_points_of_abandoned_steps_from_all_jobs():
    train(*VALIDATED, "train.stop_after=4", "train.validate_every=1")
    train(*VALIDATED)
    board = Board()
    assert_shows_the_log(board, 6)
    train(*VALIDATED, "checkpoint.resume_step=2", "train.stop_after=3", "optimizer.lr=1e-2")
    assert [step for step, _ in assert_shows_the_log(board, 3)[LOST]] == [1, 2, 3]


def test_event_files_are_no_part_of_the_checkpoints():
    train("checkpoint.keep=0")
    events = files_under("run/tensorboard")
    assert [step["step"] for step in report("list", "run")["steps"]] == [2, 4, 6]
    shardkeep("prune", "run", "--keep", "1")
    shardkeep("verify", "run", "--all")
    shardkeep("convert", "run", "hf", "--to", "hf")
    assert names_in("hf") == ["config.json", "model.safetensors"]
    assert files_under("run/tensorboard") == events
    # A job that was killed before its first save leaves only its logs.
    shutil.rmtree("run/step-00000006")
    train("train.steps=2")
    assert_shows_the_log(Board(), 2)


def test_training_goes_on_with_one_note_if_the_scalars_cannot_be_written():
    Path("run").mkdir()
    Path("run/tensorboard").write_text("mine")
    assert train().stderr.count("run/tensorboard: cannot write TensorBoard's scalars") == 1
    assert report("inspect", "run")["objects"]["step"] == 6
    assert Path("run/tensorboard").read_text() == "mine"


def test_file_that_cannot_grow_ends_neither_this_job_nor_the_next_ones_scalars():
    write_run(SMALL_GPT2 | {"n_embd": 4, "n_layer": 1})
    changes = ["train.global_batch=1", "checkpoint.every=0"]
    # The checkpoint and the log fit into this many KiB, and the events do not.
    limited = train(*changes, "train.steps=400", under=ulimit("-f", 100))
    assert limited.stderr.count("cannot write TensorBoard's scalars") == 1
    train(*changes, "train.steps=401")
    *first, last = (step for step, _ in Board().points()["training/loss"])
    assert 0 < len(first) < 400
    assert (first, last) == (list(range(1, len(first) + 1)), 401)


def test_scalars_can_be_turned_off():
    train("train.tensorboard=false")
    assert "tensorboard" not in names_in("run")
