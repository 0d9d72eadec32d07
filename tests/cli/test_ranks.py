"""Tests the example program, and commands that share their work, on several ranks under mpirun."""

import numpy as np
import pytest

from checkpoints import (
    expected_hashes,
    hashes_of,
    names_in,
    read_tensors,
    shards_of,
    small_model,
    stored_pieces,
    tensor,
    write_hf,
)
from harness import fixture, refused, report, run, shardkeep


def test_example_saves_on_four_ranks_and_loads_on_three_and_on_one():
    saved = run("save_and_load", "save", "saved", ranks=4).stdout
    assert sorted(saved.splitlines()) == [
        f"rank {rank} saved rows {250 * rank}:{250 * rank + 250}" for rank in range(4)
    ]
    assert len(shards_of("saved")) == 4
    assert read_tensors("saved") == {"weight": tensor(np.arange(64_000).reshape(1000, 64))}
    assert report("inspect", "saved")["objects"] == {"step": 1000}

    for ranks, columns in [(3, ["0:22", "22:44", "44:64"]), (None, ["0:64"])]:
        loaded = run("save_and_load", "load", "saved", ranks=ranks).stdout
        assert sorted(loaded.splitlines()) == [
            f"rank {rank} loaded columns {each} of step 1000: correct"
            for rank, each in enumerate(columns)
        ]


def test_example_fails_on_all_ranks_when_a_shard_is_missing():
    run("save_and_load", "save", "saved", ranks=2)
    shard = shards_of("saved")[1]
    shard.unlink()
    result = run("save_and_load", "load", "saved", ranks=3, status=2)
    assert str(shard) in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("case", ["hf_gpt2", "hf_llama_gqa", None])
def test_main_job_gives_back_the_original(case):
    if case:
        original = fixture(case)
    else:
        run("make_small_gpt2", original := "small")
    shardkeep("reshard", original, "cut", "--layout", "tp=2,pp=2")
    result = shardkeep("reshard", "cut", "fsdp", "--layout", "dp=3", ranks=3)
    assert result.stdout.count("Wrote") == 1
    assert len(shards_of("fsdp")) == 3
    assert shardkeep("verify", "fsdp", ranks=2).stdout.count("OK") == 1
    shardkeep("convert", "fsdp", "out", "--to", "hf")
    shardkeep("diff", original, "out")
    expected = expected_hashes(case) if case else hashes_of(read_tensors(original))
    assert hashes_of(read_tensors("out")) == expected


@pytest.mark.parametrize("ranks", [3, 5])
def test_layout_does_not_depend_on_the_number_of_writers(ranks):
    shardkeep("reshard", fixture("hf_gpt2"), "alone", "--layout", "tp=2,pp=2")
    shardkeep("reshard", fixture("hf_gpt2"), "together", "--layout", "tp=2,pp=2", ranks=ranks)
    assert stored_pieces("together") == stored_pieces("alone")
    assert hashes_of(read_tensors("together")) == expected_hashes("hf_gpt2")


@pytest.mark.parametrize(
    "options",
    [["--to", "shardkeep"], ["--to", "safetensors"], ["--to", "hf", "--max-shard-size", "1"]],
    ids=lambda options: options[1],
)
def test_ranks_overwrite_any_format_together(options):
    shardkeep("convert", write_hf("old", small_model()), "out", *options)
    shardkeep("convert", write_hf("new", small_model(1)), "out", *options, "--overwrite", ranks=4)
    assert read_tensors("out") == small_model(1)
    assert names_in(".") == ["new", "old", "out"]


def test_error_is_printed_once(source, native):
    refused("convert", source, native, ranks=3, saying=[native, "--overwrite"])
    refused("verify", "absent", ranks=3, saying=["absent"])


def test_ranks_that_name_different_paths_are_refused(source):
    shardkeep("convert", source, "c0")
    own = ["bash", "-c", 'exec "$@" c$OMPI_COMM_WORLD_RANK', "bash"]
    refused("verify", ranks=2, under=own, saying=["'c0' on rank 0", "'c1' on rank 1"])


def test_storage_that_ranks_do_not_share_is_named_as_the_cause(source):
    own = ["bash", "-c", 'mkdir $OMPI_COMM_WORLD_RANK && cd "$_" && exec "$@"', "bash"]
    command = ["reshard", source.resolve(), "out", "--layout", "dp=2", "--timeout", 8]
    refused(*command, ranks=2, under=own, saying=["00001.h5", "all ranks share"])


def test_view_is_written_once(native):
    assert shardkeep("view", native, "view.h5", ranks=3).stdout.count("Wrote") == 1
