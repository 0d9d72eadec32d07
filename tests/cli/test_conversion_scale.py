"""Any two formats convert, in bounded memory and with the source read about once."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoints import framed, header_for, normal
from harness import HANG_SECONDS, need_module, need_tool, report, shardkeep
from pickles import mapping, view, write_torch

pytestmark = [pytest.mark.slow, pytest.mark.large]

# In this order, Megatron's transposed matrices are made from cut tensors and are transposed back.
FORMATS = [
    "safetensors",
    "torch",
    "hdf5",
    "shardkeep",
    "dcp",
    "megatron",
    "hf",
    "deepspeed-universal",
]
LAYOUTS = {name: ["--layout", "tp=2,dp=2"] for name in ["shardkeep", "dcp"]}
LIMIT_MIB = 96


def size_of(path):
    path = Path(path)
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def remove(path):
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink()


def convert_within_bounds(source, target, *args):
    # The shell's counters include those of the children that it has waited for.
    meter = ["bash", "-c", '"$@" && cat /proc/$$/io >io', "bash"]
    meter += [need_tool("time"), "--format=%M", "--output=peak_kib"]
    limit_mib = min(LIMIT_MIB, size_of(source) // 8 // 2**20)
    shardkeep("convert", source, target, *args, "--max-memory", f"{limit_mib}MiB", under=meter)
    peak_mib = int(Path("peak_kib").read_text()) / 1024
    share = int(re.search(r"rchar: (\d+)", Path("io").read_text())[1]) / size_of(source)
    print(Path(source).name, *args, f"{peak_mib:.0f} MiB, read {share:.2f} times")
    assert peak_mib < limit_mib
    assert share <= 1.2


def write_gpt2(directory, vocabulary, width, layers):
    """Writes a GPT-2, whose matrices Megatron transposes, and returns its number of tensors."""
    shapes = {"wte.weight": [vocabulary, width], "wpe.weight": [64, width]}
    shapes |= {f"ln_f.{part}": [width] for part in ["weight", "bias"]}
    for layer in range(layers):
        widths = {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }
        for name, (inputs, outputs) in widths.items():
            shapes[f"h.{layer}.{name}.weight"] = [inputs * width, outputs * width]
            shapes[f"h.{layer}.{name}.bias"] = [outputs * width]
        shapes |= {f"h.{layer}.ln_{i}.{part}": [width] for i in "12" for part in ["weight", "bias"]}
    Path(directory).mkdir()
    values = normal((vocabulary + 1000) * width).data
    with open(Path(directory, "model.safetensors"), "wb") as file:
        file.write(framed(header_for({f"transformer.{n}": ("F32", s) for n, s in shapes.items()})))
        for number, shape in enumerate(shapes.values()):
            file.write(memoryview(values)[4 * number :][: 4 * int(np.prod(shape))])
    config = {"model_type": "gpt2", "n_embd": width, "n_layer": layers, "n_head": 8}
    Path(directory, "config.json").write_text(
        json.dumps(config | {"n_positions": 64, "vocab_size": vocabulary})
    )
    return len(shapes)


def configuration_for(source_format):
    """Returns the options that give a source its configuration, if its format cannot hold one."""
    return ["--config", "model/config.json"] if source_format == "safetensors" else []


def assert_holds_the_model(path, its_format, tensor_count):
    assert report("inspect", path)["format"] == its_format
    # A universal checkpoint that is made from Megatron's has the tied head as one more tensor.
    compared = report("diff", "--weights", "model", path)["tensors_compared"]
    assert compared in (tensor_count, tensor_count + 1)


@pytest.mark.parametrize("start", FORMATS)
def test_every_pair_of_formats_keeps_the_weights(start):
    count = write_gpt2("model", vocabulary=300, width=32, layers=2)
    shardkeep("convert", "model", "source", "--to", start, *LAYOUTS.get(start, []))
    for target in FORMATS:
        shardkeep("convert", "source", target, "--to", target, *configuration_for(start))
        assert_holds_the_model(target, target, count)


@pytest.mark.usefixtures("_remove_files_afterwards")
def test_each_reader_and_each_writer_stays_within_bounds():
    # The embedding alone is larger than the bound.
    count = write_gpt2("model", vocabulary=50_000, width=512, layers=40)
    Path(FORMATS[0]).hardlink_to("model/model.safetensors")
    for source, target in itertools.pairwise([*FORMATS, FORMATS[0]]):
        options = [*LAYOUTS.get(target, []), *configuration_for(source)]
        convert_within_bounds(source, target, "--to", target, *options)
        remove(source)
        assert_holds_the_model(target, target, count)


@pytest.mark.usefixtures("_remove_files_afterwards")
def test_transposed_and_tied_tensors_are_read_once():
    count = 1024 * 1536
    views = {f"w{i}": view((1536, 1024), (1, 1536), key=str(i), count=count) for i in range(50)}
    views |= {name: view((50 * count,), (1,), key="50", count=50 * count) for name in "ab"}
    write_torch("in.pt", mapping(**views), [bytes(4 * count)] * 50 + [bytes(200 * count)])
    convert_within_bounds("in.pt", "out", "--to", "safetensors")
    shardkeep("diff", "in.pt", "out")


@pytest.mark.peer
@pytest.mark.usefixtures("_remove_files_afterwards")
def test_zero_3_to_every_format_that_holds_its_state():
    need_module("deepspeed")
    job = [
        sys.executable,
        Path(__file__).with_name("deepspeed_job.py"),
        "--save",
        "zero",
        "--stage",
        "3",
    ]
    job += ["--vocab", "8000", "--hidden", "1024", "--ffn", "4096", "--layers", "5", "--steps", "1"]
    subprocess.run(job, check=True, timeout=HANG_SECONDS)
    for target in ["shardkeep", "safetensors", "torch", "dcp", "deepspeed-universal", "hdf5"]:
        convert_within_bounds("zero", "out", "--to", target)
        assert report("diff", "zero", "out")["tensors_compared"] > 0
        remove("out")
