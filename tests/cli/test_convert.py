"""Tests the options of convert and reshard, and what they may and may not replace."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    INDEX,
    Tensor,
    files_under,
    names_in,
    normal,
    random_bits,
    read_safetensors,
    read_tensors,
    shards_of,
    small_model,
    tensor,
    to_bf16,
    write_hf,
    write_safetensors,
)
from harness import fixture, refused, report, shardkeep

MODEL = small_model()
FORMATS = ["shardkeep", "safetensors", "hf"]


def converted(tensors, *options):
    write_safetensors("in.safetensors", tensors)
    shardkeep("convert", "in.safetensors", "out.safetensors", *options)
    return read_tensors("out.safetensors")


def prefixed(prefix, tensors):
    return {prefix + name: each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("out", [], "shardkeep"),
        ("out.safetensors", [], "safetensors"),
        ("out.safetensors", ["--to", "shardkeep"], "shardkeep"),
        ("a/b/out", ["--to", "hf"], "hf"),
    ],
)
def test_format_comes_from_to_or_else_from_the_extension(target, options, expected):
    result = shardkeep("convert", write_hf("in", MODEL), target, *options)
    assert result.stdout.startswith(f"Wrote {target} ({expected}): 3 tensors")
    assert report("inspect", target)["format"] == expected
    assert read_tensors(target) == MODEL


def test_reshard_writes_the_native_format_whatever_the_extension(source):
    shardkeep("reshard", source, "out.safetensors", "--layout", "dp=2")
    assert len(shards_of("out.safetensors")) == 2


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (["--include", "head.*"], ["head.bias", "head.weight"]),
        (["--include", "*.bias", "--include", "e?bed.*"], ["embed.weight", "head.bias"]),
        (["--include", "[a-f]*"], ["embed.weight"]),
        (["--exclude", "*.bias", "--exclude", "embed*"], ["head.weight"]),
        (["--exclude", "*.bias", "--include", "head.*"], ["head.weight"]),
    ],
)
def test_globs_choose_tensors(options, kept):
    assert converted(MODEL, *options) == {name: MODEL[name] for name in kept}


def test_glob_that_matches_nothing_is_pointed_out(source):
    assert "haed.*" in shardkeep("convert", source, "out", "--exclude", "haed.*").stderr
    refused("convert", source, "none", "--include", "head", saying=["'head'", "inspect"])


def test_filter_keeps_the_configuration():
    part = ["--include", "head.*", "--allow-incomplete"]
    shardkeep("convert", write_hf("in", MODEL), "out", "--to", "hf", *part)
    assert names_in("out") == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("renames", "names"),
    [
        (["head.=lm."], ["embed.weight", "lm.bias", "lm.weight"]),
        (["head.="], ["embed.weight", "bias", "weight"]),
        (["=m."], ["m.embed.weight", "m.head.bias", "m.head.weight"]),
        (["weight=w"], ["embed.weight", "head.bias", "head.weight"]),
        (["head=a", "embed=b"], ["b.weight", "a.bias", "a.weight"]),
    ],
)
def test_rename_replaces_a_prefix(renames, names):
    options = [word for rename in renames for word in ("--rename", rename)]
    assert converted(MODEL, *options) == dict(zip(names, MODEL.values(), strict=True))


def test_rename_that_merges_two_names_is_refused(source):
    refused("convert", source, "out", "--rename", "head.=embed.", saying=["embed.weight"])


def test_order_is_filter_rename_cast_layout(source):
    shardkeep(
        *["reshard", source, "out", "--layout", "dp=2", "--dtype", "bf16"],
        *["--rename", "head.bias=kept", "--rename", "head.weight=w"],
        *["--include", "head.*", "--keep-dtype", "kept"],
    )
    assert read_tensors("out") == {
        "kept": MODEL["head.bias"],
        "w": to_bf16(MODEL["head.weight"]),
    }
    assert len(shards_of("out")) == 2


def test_bf16_rounds_to_nearest_even():
    roundings = {
        0x3F808000: 0x3F80,  # Ties go to the even neighbour.
        0x3F818000: 0x3F82,
        0x3F808001: 0x3F81,
        0x3F807FFF: 0x3F80,
        0x80000000: 0x8000,
        0x00008001: 0x0001,  # Subnormals are not flushed.
        0x7F7F7FFF: 0x7F7F,  # The next value would overflow.
        0xFF800000: 0xFF80,
    }
    tensors = {
        "edges": Tensor("F32", (8 * 9,), np.array([*roundings] * 9, "u4").tobytes()),
        "nan": Tensor("F32", (33,), np.full(33, 0x7F800001, "u4").tobytes()),
        "random": normal(301, 77),
    }
    out = converted(tensors, "--dtype", "bf16")
    assert np.frombuffer(out["edges"].data, "u2").tolist() == [*roundings.values()] * 9
    assert np.isnan(out["nan"].array()).all()
    assert out["random"] == to_bf16(tensors["random"])


@pytest.mark.parametrize("dtype", ["F16", "F32", "F64"])
def test_casts_equal_numpy(dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(5001) * 10.0 ** rng.integers(-9, 4, 5001)
    tensors = {each: tensor(values, each) for each in ["F16", "F32", "F64"]}
    tensors["BF16"] = to_bf16(tensors["F32"])
    assert converted(tensors, "--dtype", dtype.lower()) == {
        name: tensor(each.array(), dtype) for name, each in tensors.items()
    }


def test_dtype_spares_integers_and_optimizer_state():
    spared = {
        "model.ids": tensor([1, 2**40], "I64"),
        "model.mask": tensor([1, 0], "BOOL"),
        "optimizer.exp_avg.w": normal(4, seed=1),
        "optimizer.master.w": normal(4, seed=2),
        "optimizer.state.0.step": tensor(1001),
    }
    out = converted(spared | {"model.w": normal(4)}, "--dtype", "bf16")
    assert out == spared | {"model.w": to_bf16(normal(4))}


def test_dtype_refuses_fp8_whose_scale_it_would_ignore():
    tensors = {"w8": random_bits("F8_E4M3", 4, 4), "w8_scale_inv": normal(1)}
    source = write_safetensors("in.safetensors", tensors)
    refused("convert", source, "out", "--dtype", "bf16", saying=["w8", "F8_E4M3", "scale"])


@pytest.mark.parametrize("said_in", ["config.json", "quantize_config.json"])
def test_dtype_refuses_to_round_the_scales_of_a_quantized_model(said_in):
    source = write_hf("in", {"q.weight": random_bits("U8", 8, 1), "q.weight.absmax": normal(1)})
    (source / said_in).write_text('{"quantization_config": {"bits": 4}}')
    refused("convert", source, "out", "--dtype", "bf16", saying=["q.weight", "quantized"])
    shardkeep("convert", source, "out")


def test_dtype_is_recorded_in_the_configuration():
    source = write_hf("in", MODEL, dtype="float32", note="float32")
    shardkeep("convert", source, "out", "--to", "hf", "--dtype", "bf16")
    config = json.loads(Path("out/config.json").read_text())
    assert config == {"model_type": "toy", "dtype": "bfloat16", "note": "float32"}


@pytest.mark.parametrize("case", ["hf_gpt2", "hf_llama_gqa", "hf_t5"])
@pytest.mark.parametrize(
    "wrapper", ["model.", "model.module.", "model._orig_mod.", "module.", "module._forward_module."]
)
def test_hf_export_drops_wrappers_and_optimizer_state(case, wrapper):
    weights = read_tensors(fixture(case))
    state = prefixed(wrapper, weights) | prefixed("optimizer.exp_avg.", weights)
    write_safetensors("in.safetensors", state)
    result = shardkeep(
        "convert", "in.safetensors", "out", "--to", "hf", "--config", fixture(case) / "config.json"
    )
    assert read_tensors("out") == weights
    assert "optimizer state" in result.stderr


def test_prefix_that_was_renamed_away_is_not_dropped_twice():
    weights = prefixed("model.", MODEL)
    write_hf("in", prefixed("model.", weights) | prefixed("optimizer.exp_avg.", weights))
    shardkeep("convert", "in", "renamed", "--to", "hf", "--rename", "model.=")
    assert "--rename" not in shardkeep("convert", "in", "plain", "--to", "hf").stderr
    assert read_tensors("renamed") == read_tensors("plain") == weights


@pytest.mark.parametrize("wrapper", ["net.", "module.model."])
def test_optimizer_that_names_its_parameters_shows_the_wrapper(wrapper):
    write_hf("in", prefixed(wrapper, MODEL) | prefixed("optimizer.exp_avg.", MODEL))
    shardkeep("convert", "in", "out", "--to", "hf")
    assert read_tensors("out") == MODEL


def test_prefix_that_may_be_a_wrapper_is_refused_with_advice_that_works():
    write_hf("in", prefixed("net.", MODEL) | {"opt.state.0.exp_avg": normal(1)})
    refused(
        "convert", "in", "out", "--to", "hf", saying=["--rename 'net.='", "--rename 'net.=net.'"]
    )
    shardkeep("convert", "in", "out", "--to", "hf", "--rename", "net.=")
    assert read_tensors("out") == MODEL
    shardkeep("convert", "in", "kept", "--to", "hf", "--rename", "net.=net.")
    assert read_tensors("kept") == prefixed("net.", MODEL)


def test_prefix_that_transformers_replaces_itself_is_no_wrapper():
    """Nemotron-H's files say "backbone." where its modules say "model."."""
    names = ["embeddings.weight", "layers.0.norm.weight", "norm_f.weight"]
    weights = {f"backbone.{name}": normal(2) for name in names} | {"lm_head.weight": normal(2)}
    shardkeep("convert", write_hf("in", weights, model_type="nemotron_h"), "out", "--to", "hf")
    assert read_tensors("out") == weights


@pytest.mark.parametrize("backups", [["old"], ["old", "older"]])
def test_overwrite_spares_weights_that_were_moved_aside(backups):
    write_hf("out", MODEL).joinpath("model.safetensors").unlink()
    files = [write_safetensors(f"out/model.{name}.safetensors", MODEL) for name in backups]
    shardkeep("convert", write_hf("in", small_model(1)), "out", "--to", "hf", "--overwrite")
    assert read_tensors("out") == small_model(1)
    assert all(read_safetensors(file) == MODEL for file in files)


def test_weights_that_a_native_checkpoint_hides_are_pointed_out(native):
    write_safetensors(native / "model.safetensors", MODEL)
    assert "Hugging Face weights beside it" in shardkeep("inspect", native).stderr


def test_overwrite_leaves_no_stage_behind_read_only_directories():
    write_hf("out", MODEL)
    for name in ["a/inner", "top"]:
        Path("out", name).mkdir(parents=True)
        Path("out", name, "log").write_text("mine")
        Path("out", name).chmod(0o555)
    # Without this capability, permissions bind root too.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    new = write_hf("in", small_model(1))
    shardkeep("convert", new, "out", "--to", "hf", "--overwrite", under=as_a_user)
    assert names_in(".") == ["in", "out"]
    for name in ["a/inner", "top"]:
        assert Path("out", name, "log").read_text() == "mine"
        assert Path("out", name).stat().st_mode & 0o777 == 0o555


def test_files_that_are_not_carried_along_are_named():
    source = write_hf("in", MODEL)
    for name in ["README.md", ".gitattributes"]:
        (source / name).touch()
    assert shardkeep("convert", source, "quiet").stderr == ""
    write_safetensors(source / "model.fp16.safetensors", MODEL)
    (source / "checkpoint-5").mkdir()
    notes = shardkeep("convert", source, "out").stderr
    assert "'checkpoint-5', 'model.fp16.safetensors'" in notes


def test_safetensors_export_keeps_every_name():
    state = prefixed("module.", MODEL) | prefixed("optimizer.exp_avg.", MODEL)
    assert converted(state) == state


def test_hf_export_needs_a_configuration(source):
    refused("convert", source, "out", "--to", "hf", saying=["config.json", "--config"])
    donor = write_hf("donor", small_model(1))
    (donor / "tokenizer.json").write_text("{}")
    shardkeep("convert", source, "out", "--to", "hf", "--config", donor)
    assert names_in("out") == ["config.json", "model.safetensors", "tokenizer.json"]
    assert read_tensors("out") == MODEL


def test_what_the_target_cannot_hold_is_named():
    assert "config.json" in shardkeep("convert", write_hf("in", MODEL), "out.safetensors").stderr


@pytest.mark.parametrize(
    ("size", "per_file"),
    [
        ("1", [1, 1, 1, 1]),
        ("2KB", [1, 1, 1, 1]),
        ("2KiB", [2, 2]),
        ("3.5KB", [3, 1]),
    ],
)
def test_max_shard_size_bounds_each_file(size, per_file):
    tensors = {f"w{i}": normal(256, seed=i) for i in range(4)}
    shardkeep("convert", write_hf("in", tensors), "out", "--to", "hf", "--max-shard-size", size)
    count = len(per_file)
    files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    assert names_in("out") == ["config.json", *files, INDEX]
    assert [len(read_safetensors(Path("out", file))) for file in files] == per_file
    assert json.loads(Path("out", INDEX).read_text())["metadata"]["total_size"] == 4096
    assert read_tensors("out") == tensors


@pytest.mark.parametrize("to", FORMATS)
def test_dry_run_shows_the_result_and_writes_nothing(to):
    write_hf("in", MODEL)
    result = shardkeep("convert", "in", "new/out", "--to", to, "--dtype", "bf16", "--dry-run")
    assert all(phrase in result.stdout for phrase in ["Would write", "head.bias", "BF16"])
    assert names_in(".") == ["in"]


@pytest.mark.parametrize("to", FORMATS)
def test_existing_target_needs_overwrite(to):
    shardkeep("convert", write_hf("old", MODEL), "out", "--to", to)
    command = ["convert", write_hf("new", small_model(1)), "out", "--to", to]
    before = files_under(".")
    refused(*command, saying=["out", "--overwrite"])
    refused(*command, "--dry-run", saying=["out", "--overwrite"])
    shardkeep(*command, "--overwrite", "--dry-run")
    assert files_under(".") == before
    shardkeep(*command, "--overwrite")
    assert read_tensors("out") == small_model(1)


@pytest.mark.parametrize("to", FORMATS)
def test_checkpoint_can_replace_itself(to):
    shardkeep("convert", write_hf("in", MODEL), "out", "--to", to)
    shardkeep("convert", "out", "out", "--to", to, "--dtype", "bf16", "--overwrite")
    assert read_tensors("out") == {name: to_bf16(each) for name, each in MODEL.items()}


def test_overwrite_removes_stale_weights_and_keeps_other_files():
    shardkeep("convert", write_hf("in", MODEL), "out", "--to", "hf", "--max-shard-size", "1")
    Path("out/README.md").write_text("mine")
    Path("out/link").symlink_to("README.md")
    shardkeep("convert", "in", "out", "--to", "hf", "--overwrite")
    assert names_in("out") == ["README.md", "config.json", "link", "model.safetensors"]
    assert Path("out/link").readlink() == Path("README.md")
    assert Path("out/README.md").read_text() == "mine"


@pytest.mark.parametrize("to", FORMATS)
def test_overwrite_does_not_replace_a_file_that_is_no_checkpoint(to):
    Path("thesis").write_text("four years of work")
    refused(
        "convert", write_hf("in", MODEL), "thesis", "--to", to, "--overwrite", saying=["thesis"]
    )
    assert Path("thesis").read_text() == "four years of work"


@pytest.mark.parametrize("to", ["shardkeep", "hf"])
def test_overwrite_of_an_ordinary_directory_keeps_its_files(to):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    shardkeep("convert", write_hf("in", MODEL), "out", "--to", to, "--overwrite")
    assert read_tensors("out") == MODEL
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("to", "name"), [("shardkeep", "manifest"), ("hf", "config.json")])
def test_overwrite_spares_a_foreign_file_with_a_name_that_it_needs(to, name):
    Path("out").mkdir()
    Path("out", name).write_text('{"my": "own file"}')
    refused("convert", write_hf("in", MODEL), "out", "--to", to, "--overwrite", saying=[name])
    assert files_under("out") == {name: b'{"my": "own file"}'}


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        (["--to", "gguf"], ["gguf", "safetensors"]),
        (["--dtype", "bf17"], ["bf17", "bf16"]),
        (["--dtype", "i8"], ["I8", "bf16"]),
        (["--rename", "head"], ["head", "="]),
        (["--max-memory", "lots"], ["--max-memory", "256MiB"]),
        (["--max-memory", "1MiB"], ["too low", "at least"]),
        (["--max-shard-size", "5 parsecs"], ["--max-shard-size"]),
        (["--rules", "absent.toml"], ["absent.toml", "gpt2"]),
        (["--config", "absent.json"], ["absent.json"]),
        (["--to", "safetensors", "--layout", "dp=2"], ["--layout"]),
    ],
)
def test_bad_option_is_refused_and_leaves_nothing(source, options, saying):
    refused("convert", source, "out", *options, saying=saying)
    assert names_in(".") == [source.name]


@pytest.mark.parametrize("key", ["master", "param", "fp32_param", "master_param"])
def test_master_weights_are_found_under_each_frameworks_key(key):
    master = normal(4)
    tensors = {"model.w": to_bf16(master), f"optimizer.state.w.{key}": master}
    source = write_safetensors("in.safetensors", tensors)
    shardkeep("convert", source, "out.safetensors", "--master-weights", "--include", "model.*")
    assert read_tensors("out.safetensors") == {"model.w": master}
