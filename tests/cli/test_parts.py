"""One part of a checkpoint never passes for the whole."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from checkpoints import (
    INDEX,
    framed,
    header_for,
    names_in,
    normal,
    read_safetensors,
    read_tensors,
    write_safetensors,
)
from harness import HANG_SECONDS, call, fixture, need_module, refused, report, shardkeep
from pickles import mapping, plain, view, write_torch


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    need_module("torch")
    directory = tmp_path_factory.mktemp("saves")
    job = Path(__file__).with_name("sharded_safetensors_job.py")
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    call(sys.executable, job, cwd=directory, env=variables, timeout=HANG_SECONDS)
    return directory


def is_refused_as_a_part(path, *saying):
    refused("convert", path, "out.safetensors", saying=["--allow-incomplete", *saying])
    assert "out.safetensors" not in names_in(".")
    assert report("inspect", path)["part"]


@pytest.mark.peer
@pytest.mark.parametrize(
    "way", ["rows", "two-files", "grid", "hybrid", "consolidated/sharded", "alone"]
)
def test_what_the_real_writer_leaves_reads_as_whole_tensors(saves, way):
    assert shardkeep("convert", saves / way, "out.safetensors").stderr == ""
    assert read_safetensors("out.safetensors") == read_safetensors(saves / "whole.safetensors")
    assert b"DCP_" not in Path("out.safetensors").read_bytes()
    assert shardkeep("verify", saves / way).stderr == ""
    shardkeep("diff", saves / way, saves / "whole.safetensors")


@pytest.mark.peer
def test_consolidated_save_is_read_without_the_ranks_files(saves):
    save = saves / "consolidated"
    shardkeep("convert", save, "out")
    assert read_tensors("out") == read_tensors(save)
    assert report("inspect", "out")["objects"] == {}
    assert [each["path"] for each in report("verify", save)["others"]] == [str(save / "sharded")]
    shardkeep("diff", save, "out")


@pytest.mark.peer
def test_save_that_was_never_consolidated_is_read_from_its_subdirectory(saves):
    shutil.copytree(saves / "consolidated/sharded", "save/sharded")
    shardkeep("reshard", "save", "native", "--layout", "dp=3")
    assert read_tensors("native") == read_safetensors(saves / "whole.safetensors")


@pytest.mark.peer
@pytest.mark.parametrize("way", ["rows", "two-files", "grid"])
def test_no_file_can_be_lost_unnoticed(saves, way):
    shutil.copytree(saves / way, "save")
    for file in sorted(Path("save").iterdir()):
        file.rename("aside")
        refused("convert", "save", "out", saying=["missing"])
        assert shardkeep("verify", "save", status=None).returncode != 0
        Path("aside").rename(file)


@pytest.mark.peer
def test_first_rank_alone_and_any_ranks_file_are_parts(saves):
    files = sorted((saves / "rows").iterdir())
    for file in files:
        is_refused_as_a_part(file, "one rank's slices")
    is_refused_as_a_part(shutil.copy(files[2], "renamed.safetensors"), "one rank's slices")
    Path("first").mkdir()
    shutil.copy(files[0], "first")
    is_refused_as_a_part("first", "how many ranks")
    assert "only a part" in shardkeep("verify", files[0]).stdout


@pytest.mark.peer
def test_ranks_that_overwrote_each_others_file_leave_no_model(saves):
    shardkeep("convert", saves / "overwritten", "out", status=2)


@pytest.mark.peer
def test_one_ranks_value_does_not_stand_for_those_of_all(saves):
    listing = report("inspect", saves / "uncoordinated")
    assert [each["name"] for each in listing["tensors"]] == ["same"]
    assert listing["objects"] == {"step": 7}
    unread = {each["name"] for each in report("verify", saves / "uncoordinated")["not_checked"]}
    assert unread == {"own", "seed"}
    for target in ("out", "out.safetensors"):
        refused("convert", saves / "uncoordinated", target, saying=["'own'", "'seed'"])
        assert not Path(target).exists()
    shardkeep("convert", saves / "uncoordinated", "out", "--exclude", "own", "--exclude", "seed")
    assert [each["name"] for each in report("inspect", "out")["tensors"]] == ["same"]


def write_rank(rank, **slices):
    """Writes the file of `rank`. `slices` gives each tensor's offsets and its values."""
    Path("save").mkdir(exist_ok=True)
    info = {name: {"saved_offsets": offsets} for name, (offsets, _) in slices.items()}
    header = header_for({name: each[:2] for name, (_, each) in slices.items()})
    header["__metadata__"] = {"DCP_SHARDING_INFO": json.dumps(info)}
    data = b"".join(each.data for _, each in slices.values())
    Path(f"save/shard-{rank:05}-model-00001-of-00001.safetensors").write_bytes(
        framed(header) + data
    )


def test_copies_of_a_slice_must_agree():
    write_rank(1, w=([0], normal(3)), bias=([0], normal(2)))
    write_rank(2, w=([3], normal(3)), bias=([0], normal(2)))
    assert [each["shape"] for each in report("inspect", "save")["tensors"]] == [[2], [6]]
    write_rank(2, w=([3], normal(3)), bias=([0], normal(2, seed=1)))
    refused("convert", "save", "out", saying=["'bias'", "differs"])


def test_file_of_an_earlier_save_on_more_ranks_is_refused():
    write_rank(1, w=([0], normal(6)))
    write_rank(2, w=([6], normal(6)))
    write_rank(3, w=([8], normal(4)))
    refused("convert", "save", "out", saying=["stored twice"])


def test_configuration_and_index_show_that_the_last_rank_is_lost():
    for rank in (1, 2):
        write_rank(rank, w=([5 * (rank - 1)], normal(5)))
    Path("save/config.json").write_text('{"hidden_size": 15}')
    is_refused_as_a_part("save", "add up to 10", "15")
    refused("verify", "save", saying=["last ranks"])
    shardkeep("convert", "save", "part.safetensors", "--allow-incomplete")

    Path("save/config.json").unlink()
    Path("model").mkdir()
    Path("save").rename("model/sharded")
    index = {"metadata": {"total_size": 60}, "weight_map": {"w": "model.safetensors"}}
    Path("model", INDEX).write_text(json.dumps(index))
    is_refused_as_a_part("model/sharded", "60 bytes")


def test_one_of_a_models_files_converts_only_on_purpose():
    first = write_torch("pytorch_model-00001-of-00002.bin", mapping(w=view()))
    is_refused_as_a_part(first, "file 1 of 2")
    assert shardkeep("convert", first, "part.safetensors", "--allow-incomplete").stderr == ""
    assert shardkeep("convert", first, "model-00001-of-00002.safetensors").stderr == ""
    assert "Not compared" in shardkeep("diff", first, "part.safetensors").stdout
    shardkeep("convert", shutil.copy(first, "pytorch_model-00001-of-00001.bin"), "whole")


def test_index_shows_that_a_file_of_any_name_is_a_part():
    write_safetensors("layer0.safetensors", {"a": normal(2)})
    weight_map = {"a": "layer0.safetensors", "b": "layer1.safetensors"}
    Path(INDEX).write_text(json.dumps({"weight_map": weight_map}))
    is_refused_as_a_part("layer0.safetensors", "'b'")


def test_megatron_ranks_file_is_whole_only_if_the_model_was_not_cut():
    def write(rank, size):
        Path(f"iteration/mp_rank_0{rank}").mkdir(parents=True, exist_ok=True)
        path = f"iteration/mp_rank_0{rank}/model_optim_rng.pt"
        args = (
            b"cargparse\nNamespace\n)\x81" + mapping(tensor_model_parallel_size=plain(size)) + b"b"
        )
        return write_torch(path, mapping(model=mapping(w=view()), args=args))

    assert shardkeep("convert", write(0, 1), "whole").stderr == ""
    is_refused_as_a_part(write(0, 2), "model-parallel", "'iteration'")


def test_deepspeed_file_is_whole_only_if_it_has_all_weights():
    stage_2, stage_3 = (fixture(f"deepspeed_zero{stage}") / "global_step3" for stage in (2, 3))
    assert shardkeep("convert", stage_2 / "mp_rank_00_model_states.pt", "whole").stderr == ""
    is_refused_as_a_part(shutil.copy(min(stage_2.glob("*optim_states.pt")), "a.pt"), "optimizer")
    is_refused_as_a_part(shutil.copy(min(stage_3.glob("*model_states.pt")), "b.pt"), "placeholders")


@pytest.mark.parametrize("case", ["deepspeed_zero3", "megatron_tp2_pp2"])
def test_merged_file_is_whole_although_it_keeps_the_settings_of_the_ranks(case):
    shardkeep("convert", fixture(case), "merged.pt")
    assert "part" not in report("inspect", "merged.pt")
