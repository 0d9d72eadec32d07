"""A run directory stands for its newest finished step."""

import shutil
from pathlib import Path

import pytest

import reference_reader
from checkpoints import (
    files_under,
    flip_bit,
    hashes_of,
    inspected_hashes,
    read_tensors,
    shards_of,
    small_model,
    write_safetensors,
)
from harness import refused, report, shardkeep

# If the steps were compared as text, the last would sort before the second.
STEPS = [10, 99_999_999, 100_000_000]
FIRST, SECOND, LATEST = (Path(f"run/step-{step:08}") for step in STEPS)


@pytest.fixture(autouse=True)
def _run_directory():
    for seed, path in reversed(list(enumerate([FIRST, SECOND, LATEST]))):
        write_safetensors("in.safetensors", small_model(seed))
        shardkeep("reshard", "in.safetensors", path, "--layout", "dp=2")


def test_every_command_takes_the_latest_step():
    Path("run/metrics.jsonl").write_text("{}\n")
    assert inspected_hashes("run") == hashes_of(small_model(2))
    assert report("verify", "run")["path"] == str(LATEST)
    shardkeep("diff", "run", LATEST)
    shardkeep("diff", "run", SECOND, status=1)
    assert str(LATEST) in shardkeep("view", "run", "view.h5").stdout
    assert shardkeep("convert", "run", "out").stderr == ""
    assert read_tensors("out") == small_model(2)


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda: (LATEST / "manifest").unlink(), id="no manifest"),
        pytest.param(lambda: flip_bit(LATEST / "manifest", 40), id="damaged manifest"),
        pytest.param(lambda: shards_of(LATEST)[1].unlink(), id="missing shard"),
        pytest.param(lambda: shards_of(LATEST)[1].write_bytes(b"x"), id="short shard"),
    ],
)
def test_damaged_step_is_passed_over_only_to_inspect_the_run(spoil):
    spoil()
    refused("convert", "run", "out", saying=[LATEST, "damaged"])
    assert report("verify", "run", status=1)["path"] == str(LATEST)
    assert str(LATEST) in shardkeep("inspect", "run").stderr
    assert inspected_hashes("run") == hashes_of(small_model(1))


def test_ranks_agree_on_the_step_and_name_the_skipped_one_once():
    (LATEST / "manifest").rename(LATEST / f"pending-{1:016x}")
    result = shardkeep("reshard", "run", "out", "--layout", "dp=3", ranks=2)
    assert result.stderr.count("passed over") == 1
    assert read_tensors("out") == small_model(1)


def test_run_without_a_complete_step_is_an_error():
    for step in [FIRST, SECOND, LATEST]:
        shards_of(step)[0].unlink()
    refused("inspect", "run", saying=["run", "complete"])


def test_verify_all_finds_damage_in_an_older_step():
    shardkeep("verify", "run", "--all")
    shard = reference_reader.read(SECOND).shards[0]
    flip_bit(shard.path, min(shard.entries.values())[0])
    shardkeep("verify", "run")
    shardkeep("verify", "run", "--all", "--quick")
    steps = report("verify", "run", "--all", status=1)["steps"]
    assert [(Path(step["path"]), step["ok"]) for step in steps] == [
        (FIRST, True),
        (SECOND, False),
        (LATEST, True),
    ]


def test_verify_all_counts_a_missing_shard_as_damage():
    shard = shards_of(LATEST)[0]
    shard.unlink()
    assert str(shard) in shardkeep("verify", "run", "--all", status=1).stdout


def test_verify_all_checks_steps_in_other_formats():
    shutil.rmtree(FIRST)
    FIRST.mkdir()
    weights = Path(shutil.copy("in.safetensors", FIRST / "model.safetensors"))
    assert len(report("verify", "run", "--all")["steps"]) == 3
    weights.write_bytes(weights.read_bytes()[:-1])
    assert str(weights) in shardkeep("verify", "run", "--all", status=1).stdout


@pytest.mark.parametrize("ranks", [None, 2])
def test_verify_all_fails_for_a_link_to_nowhere_after_checking_the_rest(ranks):
    shutil.rmtree(FIRST)
    FIRST.symlink_to("unmounted")
    result = shardkeep("verify", "run", "--all", status=2, ranks=ranks)
    assert f"{FIRST}: no such file" in result.stderr
    assert result.stdout.count("OK") == 2


def test_copy_with_new_file_times_has_the_same_latest_step():
    shutil.copytree("run", "copy", copy_function=shutil.copyfile)
    shutil.rmtree("run")
    assert inspected_hashes("copy") == hashes_of(small_model(2))


def test_run_directory_is_not_overwritten_by_one_checkpoint():
    before = files_under("run")
    refused("convert", "in.safetensors", "run", "--overwrite", saying=["run directory"])
    assert files_under("run") == before
