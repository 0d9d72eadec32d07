"""--dtype leaves alone what it must, and refuses what it would spoil."""

import json
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    files_under,
    inspected_hashes,
    names_in,
    normal,
    random_bits,
    read_tensors,
    tensor,
    to_bf16,
    write_hf,
    write_safetensors,
)
from harness import fixture, refused, shardkeep

FORMATS = ["shardkeep", "safetensors", "hf", "torch", "dcp", "hdf5", "deepspeed-universal"]
QUANTIZED = {
    "gptq": {"qweight": random_bits("I32", 1, 8), "scales": normal(1, 8)},
    "int8": {"weight": random_bits("I8", 8, 8), "SCB": normal(8)},
    "mlx": {"weight": random_bits("U32", 8, 1), "scales": normal(8, 1), "biases": normal(8, 1)},
    "mxfp4": {"up_blocks": random_bits("U8", 8, 1, 16), "up_scales": random_bits("U8", 8, 1)},
    "nf4-in-floats": {
        "weight": random_bits("F32", 8, 1),
        "weight.absmax": normal(1),
        "weight.quant_map": normal(16),
    },
}


def dtypes_in(path):
    return {name: found[0] for name, found in inspected_hashes(path).items()}


def wide_in(path):
    return {name for name, dtype in dtypes_in(path).items() if dtype == "F32"}


@pytest.mark.parametrize("layer", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_layer_is_known_without_a_configuration(layer):
    layer = {f"fc.{name}": value for name, value in layer.items()}
    write_safetensors("in.safetensors", layer | {"norm.weight": normal(8)})
    command = ["convert", "in.safetensors", "out.safetensors", "--dtype", "bf16"]
    refused(*command, saying=["'fc.", "quantized"])
    refused(*command, "--keep-dtype", next(iter(layer)), saying=["quantized"])
    assert names_in(".") == ["in.safetensors"]
    shardkeep(*command, "--keep-dtype", "fc.*")
    assert read_tensors("out.safetensors") == layer | {"norm.weight": to_bf16(normal(8))}


def test_integer_buffers_and_an_8_bit_optimizer_do_not_stop_a_cast():
    spared = {
        "model.position_ids": random_bits("I64", 1, 8),
        "model.attn.mask": random_bits("U8", 8, 8),
        "optimizer.state.0.step": tensor(3),
        "optimizer.state.0.state1": random_bits("U8", 8, 8),
        "optimizer.state.0.absmax1": normal(1),
    }
    write_safetensors("in.safetensors", spared | {"model.attn.scale": normal(8)})
    shardkeep("convert", "in.safetensors", "out.safetensors", "--dtype", "bf16")
    assert read_tensors("out.safetensors") == spared | {"model.attn.scale": to_bf16(normal(8))}


def write_overflowing_model(path):
    """Writes a model in which only the last element of the last file is too large for the cast."""
    large = np.zeros((300, 1000))
    large[-1, -1] = -65520
    return write_hf(path, {"a.weight": normal(300, 1000), "z.weight": tensor(large)})


@pytest.mark.parametrize("target", FORMATS)
def test_overflow_writes_nothing(target):
    write_overflowing_model("in")
    refused("convert", "in", "out", "--to", target, "--dtype", "f16", saying=["z.weight", "F16"])
    assert names_in(".") == ["in"]


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("target", ["shardkeep", "hf"])
def test_overflow_in_place_keeps_the_original(target, ranks):
    options = ["--to", target, *(["--max-shard-size", "700KB"] if target == "hf" else [])]
    shardkeep("convert", write_overflowing_model("in"), "model", *options)
    before = files_under(".")
    for path in ["model", "new"]:
        command = ["convert", "model", path, *options, "--dtype", "f16", "--overwrite"]
        assert "'z.weight'" in shardkeep(*command, ranks=ranks, status=2).stderr
        assert files_under(".") == before
        assert names_in(".") == ["in", "model"]


def test_largest_value_and_infinity_are_no_overflow():
    write_safetensors("in.safetensors", {"w": tensor([65519, -np.inf])})
    assert shardkeep("convert", "in.safetensors", "out", "--dtype", "f16").stderr == ""
    assert read_tensors("out") == {"w": tensor([65504, -np.inf], "F16")}


def test_keep_dtype_takes_the_models_own_names_and_must_match():
    weights = read_tensors(fixture("hf_llama_gqa"))
    write_safetensors("in.safetensors", {f"module.{name}": each for name, each in weights.items()})
    config = fixture("hf_llama_gqa") / "config.json"
    command = ["convert", "in.safetensors", "out", "--to", "hf", "--config", config]
    refused(*command, "--dtype", "f64", "--keep-dtype", "norm", saying=["no tensor matches"])
    shardkeep(*command, "--dtype", "f64", "--keep-dtype", "model.norm.*")
    assert [name for name, dtype in dtypes_in("out").items() if dtype != "F64"] == [
        "model.norm.weight"
    ]


@pytest.mark.parametrize("target", [*FORMATS, "megatron"])
def test_fp32_modules_stay_in_any_format_and_under_any_wrapper(target):
    """The wrapper's own name has T5's pattern, "wo", in it."""
    weights = read_tensors(fixture("hf_t5"))
    write_safetensors("in.safetensors", {f"network.{name}": each for name, each in weights.items()})
    config = ["--config", fixture("hf_t5") / "config.json"]
    shardkeep("convert", "in.safetensors", "between", "--to", target, "--dtype", "f16", *config)
    shardkeep("convert", "between", "out", "--to", "hf", *config)
    assert wide_in("out") == {name for name in weights if ".wo." in name}


def test_models_that_a_configuration_nests_count():
    bias = "language_model.layers.0.mlp.gate.e_score_correction_bias"
    write_safetensors("in.safetensors", {bias: to_bf16(normal(4)), "vision.weight": normal(4)})
    config = {"model_type": "custom", "text_config": {"model_type": "glm4_moe"}}
    Path("config.json").write_text(json.dumps(config))
    shardkeep("convert", "in.safetensors", "out", "--dtype", "bf16", "--config", "config.json")
    assert dtypes_in("out") == {bias: "F32", "vision.weight": "BF16"}
