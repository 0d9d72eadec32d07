"""Tests URLs, links to numbered steps, and runs that hold the checkpoints of other tools."""

import os
from pathlib import Path

import numpy as np
import pytest

import shardkeep


def state_of(value):
    return {"w": np.full(3, value)}


def touch(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(b"data")


def test_url_is_never_a_local_path():
    folded = Path("gs://models/run")
    urls = [folded, folded.absolute(), str(folded), "S3://b/k", Path("lakefs://b/k"), "c::s3://b/k"]
    for url in urls:
        for call in [lambda path: shardkeep.save(state_of(1), path), shardkeep.Run, shardkeep.load]:
            with pytest.raises(shardkeep.InvalidArgumentError, match="this is a URL"):
                call(url)
    assert os.listdir() == []
    for local in ["run-12:30:00/saved", "runs/lr:/saved", "a:b"]:
        shardkeep.save(state_of(1), local)


def test_no_save_through_a_link_rewrites_a_numbered_step():
    shardkeep.Run("run").save(7, state_of(7))
    shardkeep.save(state_of(1), "plain")
    os.symlink("step-00000007/", "run/latest")
    os.symlink("run/latest", "best")
    for path in ["run/latest", "best", "best/", "best/."]:
        for save in [shardkeep.save, shardkeep.async_save]:
            with pytest.raises(FileExistsError, match="link to the numbered step"):
                save(state_of(0), path, overwrite=True)
    with pytest.raises(FileExistsError, match="link to the numbered step"):
        shardkeep.convert("plain", "best", to="native", overwrite=True)

    os.mkdir("branch")
    os.symlink("../run/step-00000007", "branch/step-00000007")
    branch = shardkeep.Run("branch")
    assert branch.resume(state_of(0)) == 7
    with pytest.raises(FileExistsError, match="link to the numbered step"):
        branch.save(7, state_of(0))
    assert shardkeep.load("run")["w"][0] == 7


def test_other_links_are_followed():
    shardkeep.Run("run").save(7, state_of(7))
    shardkeep.save(state_of(1), "plain")
    os.symlink("plain", "alias")
    os.symlink("run", "scratch")
    shardkeep.save(state_of(2), "alias", overwrite=True)
    shardkeep.Run("scratch").save(7, state_of(3), overwrite=True)
    assert [shardkeep.load(path)["w"][0] for path in ("plain", "run")] == [2, 3]


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-40/model.safetensors",
        "global_step40/mp_rank_00_model_states.pt",
        "iter_0000040/mp_rank_00/model_optim_rng.pt",
        "40/_CHECKPOINT_METADATA",
        "checkpoints/step_40/__0_0.distcp",
        "epoch=3-step=40.ckpt",
        "weights_40.npz",
        "last.pth",
    ],
)
def test_resume_does_not_start_from_nothing_beside_a_checkpoint(name):
    touch(f"run/{name}")
    run = shardkeep.Run("run")
    with pytest.raises(shardkeep.InvalidArgumentError, match=name.partition("/")[0]):
        run.resume(state_of(0))
    run.save(40, state_of(4))
    assert shardkeep.Run("run").resume(state_of(0)) == 40


def test_resume_notices_own_checkpoints_under_other_names_and_ignores_other_files():
    for name in ["config.json", "logs/0/stdout.log", "train.bin", "epoch_0/sample.png"]:
        touch(f"run/{name}")
    touch("run/step-00000001/pending-0123456789abcdef")
    touch("run/step-00000001/shard-0123456789abcdef-00000.h5")
    os.symlink("step-00000001", "run/latest")
    assert shardkeep.Run("run").resume(state_of(0)) is None
    shardkeep.save(state_of(1), "run/step-9")
    with pytest.raises(shardkeep.InvalidArgumentError, match="step-9"):
        shardkeep.Run("run").resume(state_of(0))
