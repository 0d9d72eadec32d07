"""A source that changes while it is open is an error, and the tools cover whole directories."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import shardkeep

TARGETS = {"w.safetensors": None, "w.pt": None, "w.h5": None, "dcp": "dcp"}


def write(path, value, **options):
    shardkeep.save({name: np.full(5000, value, "f4") for name in "ab"}, "plain", overwrite=True)
    shardkeep.convert("plain", path, **options)


def data_file(path):
    return next(Path(path).glob("*.distcp")) if Path(path).is_dir() else Path(path)


def rewrite(file, new):
    with open(file, "r+b") as out:
        out.write(new.read_bytes())


def rewrite_and_restore_time(file, new):
    before = file.stat()
    rewrite(file, new)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(file, _):
    os.truncate(file, 100)


def replace(file, new):
    new.replace(file)


@pytest.mark.parametrize("change", [rewrite, rewrite_and_restore_time, truncate, replace])
@pytest.mark.parametrize("name", TARGETS)
def test_file_that_changes_between_two_reads_is_named(name, change):
    write(name, 1, to=TARGETS[name])
    write(f"new-{name}", 2, to=TARGETS[name])
    checkpoint = shardkeep.open(name)
    assert checkpoint["a"][0] == 1
    change(data_file(name), data_file(f"new-{name}"))
    with pytest.raises(shardkeep.ReplacedError, match=data_file(name).name):
        checkpoint["b"][...]


def test_one_of_several_files_is_replaced():
    Path("config.json").write_text('{"model_type": "toy"}')
    for name, value in [("model", 1), ("new", 2)]:
        write(name, value, to="hf", config="config.json", max_shard_size=25000)
    checkpoint = shardkeep.open("model")
    last = "model-00002-of-00002.safetensors"
    os.replace(f"new/{last}", f"model/{last}")
    with pytest.raises(shardkeep.ReplacedError, match=last):
        checkpoint["a"][...]


def test_one_ranks_slices_do_not_open():
    info = json.dumps({"w": {"saved_offsets": [4]}})
    save_file({"w": np.ones(4, "f4")}, "rank.safetensors", {"DCP_SHARDING_INFO": info})
    with pytest.raises(shardkeep.InvalidArgumentError, match="slices"):
        shardkeep.open("rank.safetensors")


def test_verify_and_diff_answer_for_the_files_in_a_directory():
    write("a", 1)
    write("a/optimizer.pt", 2)
    Path("a/small.gguf").write_bytes(b"GGUF" + bytes(99))
    shutil.copytree("a", "b")
    report = shardkeep.verify("b")
    assert report.ok
    assert [Path(path).name for path in report.others] == ["optimizer.pt"]
    assert [Path(each.file).name for each in report.not_checked] == ["small.gguf"]
    assert shardkeep.diff("a", "b").equal

    os.truncate("b/optimizer.pt", 500)
    assert [Path(each.file).name for each in shardkeep.verify("b").damage] == ["optimizer.pt"]
    assert [each.name for each in shardkeep.diff("a", "b").differences] == ["optimizer.pt"]


def test_tools_do_not_fall_back_to_an_older_step():
    for step in (1, 2):
        shardkeep.save({"w": np.ones(3)}, f"run/step-0000000{step}")
    next(Path("run/step-00000002").glob("shard-*")).unlink()
    assert not shardkeep.verify("run")
    assert len(shardkeep.verify("run", all=True).others) == 2
    with pytest.raises(shardkeep.CorruptError, match="step-00000002"):
        shardkeep.diff("run", "run/step-00000001")
    with pytest.raises(shardkeep.CorruptError, match="step-00000002"):
        shardkeep.convert("run", "out")
