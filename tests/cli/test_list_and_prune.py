"""Tests what a run directory holds, and which of its steps a prune keeps."""

import os
import shutil
from pathlib import Path

import pytest

from checkpoints import files_under, flip_bit, names_in, shards_of, small_model, write_safetensors
from harness import refused, report, shardkeep

PENDING = "pending-00000000000000aa"
STRAY = "shard-00000000000000aa-00000.h5"


def step(number):
    return Path(f"run/step-{number:08}")


def steps():
    return [int(path.name[5:]) for path in sorted(Path("run").glob("step-*"))]


def states():
    return {entry["step"]: entry["state"] for entry in report("list", "run")["steps"]}


def start_save(number):
    step(number).mkdir(exist_ok=True)
    (step(number) / PENDING).touch()
    (step(number) / STRAY).write_bytes(b"x" * 1000)


def flip_payload(number):
    shard = Path(shards_of(step(number))[0])
    flip_bit(shard, shard.stat().st_size // 2)


@pytest.fixture(autouse=True)
def _run_directory():
    write_safetensors("in.safetensors", small_model())
    shardkeep("reshard", "in.safetensors", step(10), "--layout", "dp=2")
    for number in (20, 30, 40, 50):
        shutil.copytree(step(10), step(number))


def test_list_gives_states_sizes_and_leftovers():
    size = sum(path.stat().st_size for path in step(10).iterdir())
    start_save(10)
    os.truncate(shards_of(step(30))[1], 5)
    (step(40) / "manifest").unlink()
    flip_bit(step(50) / "manifest", 40)
    start_save(60)
    step(70).mkdir()
    (step(70) / "notes.txt").touch()

    listing = report("list", "run")
    assert listing["latest"] == 20
    assert list(states().values()) == [
        *["complete"] * 2,
        *["damaged"] * 3,
        "unfinished",
        "foreign",
    ]
    first, second, cut_off, *_, unfinished, _ = listing["steps"]
    assert first["bytes"] == second["bytes"] == size
    leftovers = [{"path": PENDING, "bytes": 0}, {"path": STRAY, "bytes": 1000}]
    assert first["leftovers"] == unfinished["leftovers"] == leftovers
    assert second["leftovers"] == []
    assert "has 5 bytes" in cut_off["problem"]

    text = shardkeep("list", "run/").stdout
    assert "7 steps" in text
    assert "The latest complete one is 20." in text
    assert "2 files, 1000 B" in text
    assert "has 5 bytes" in text


def test_directory_without_steps_is_an_empty_run():
    Path("empty").mkdir()
    assert report("list", "empty") == {"path": "empty", "latest": None, "steps": []}
    assert "no steps" in shardkeep("list", "empty").stdout
    assert "removed 0 of 0" in shardkeep("prune", "empty", "--keep", "1").stdout


@pytest.mark.parametrize("command", [["list"], ["prune", "--keep", "1"]])
def test_what_is_no_run_is_refused(command):
    refused(*command, "nowhere", saying=["nowhere", "no such directory"])
    refused(*command, "in.safetensors", saying=["in.safetensors", "a file, not a run"])
    refused(*command, step(10), saying=[step(10), "one checkpoint, not a run"])


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "", "9" * 30])
def test_numbers_that_make_no_sense_remove_nothing(value):
    refused("prune", "run", "--keep", value, saying=["--keep", "at least 1"])
    refused("prune", "run", "--keep", "1", "--keep-every", value, saying=["--keep-every"])
    refused("prune", "run", saying=["--keep"])
    assert len(steps()) == 5


@pytest.mark.parametrize("ranks", [None, 3])
def test_prune_keeps_the_newest_and_the_multiples(ranks):
    before = files_under("run")
    arguments = ["prune", "run", "--keep", "2", "--keep-every", "20"]
    assert "would remove 2 of 5" in shardkeep(*arguments, "--dry-run", ranks=ranks).stdout
    assert files_under("run") == before
    assert shardkeep(*arguments, ranks=ranks).stdout.count("removed 2 of 5") == 1
    assert steps() == [20, 40, 50]
    shardkeep("verify", "run", "--all")


def test_only_complete_steps_count():
    start_save(15)
    start_save(60)
    for number in (10, 40, 50):
        Path(shards_of(step(number))[0]).unlink()
    shardkeep("prune", "run", "--keep", "1")
    assert states() == {30: "complete", 40: "damaged", 50: "damaged", 60: "unfinished"}


def test_run_without_a_complete_step_loses_nothing():
    start_save(5)
    for number in (10, 20, 30, 40, 50):
        (step(number) / "manifest").unlink()
    before = files_under("run")
    shardkeep("prune", "run", "--keep", "1")
    assert files_under("run") == before


@pytest.mark.parametrize(
    ("options", "kept"),
    [([], [30, 40, 50]), (["--verify"], [20, 30, 40, 50]), (["--quick"], [40, 50])],
)
def test_checks_keep_a_flipped_bit_from_displacing_a_good_step(options, kept):
    flip_payload(50)
    flip_payload(30)
    result = shardkeep("prune", "run", "--keep", "2", *options)
    assert ("damaged" in result.stdout) == (options != ["--quick"])
    assert steps() == kept


def test_save_below_a_damaged_step_is_left_to_finish():
    flip_payload(50)
    start_save(45)
    shardkeep("prune", "run", "--keep", "1")
    assert steps() == [40, 45, 50]


def test_other_files_stay_and_do_not_trouble_later_commands():
    Path("run/metrics.jsonl").touch()
    (step(10) / "eval.json").touch()
    shardkeep("prune", "run", "--keep", "1")
    assert names_in(step(10)) == ["eval.json"]
    assert names_in("run") == ["metrics.jsonl", step(10).name, step(50).name]
    assert f"{step(10)}: it holds no checkpoint" in shardkeep("verify", "run", "--all").stderr
    assert "removed 0 of 2" in shardkeep("prune", "run", "--keep", "1").stdout


def test_links_and_their_targets_stay():
    step(10).rename("pretrained")
    step(10).symlink_to("../pretrained")
    Path("run/best").symlink_to(step(20).name)
    step(60).symlink_to(step(30).name)
    Path("run/dangling").symlink_to("nowhere")
    shardkeep("prune", "run", "--keep", "1")
    assert steps() == [10, 20, 30, 50, 60]
    assert len(report("verify", "run", "--all")["steps"]) == 5
