"""Between any two formats, memory stays under its bound and the source is read about once."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoints import framed, header_for, normal
from harness import HANG_SECONDS, need_module, need_tool, shardkeep
from pickles import mapping, view, write_torch

pytestmark = [pytest.mark.slow, pytest.mark.large]

FORMATS = [
    "shardkeep",
    "safetensors",
    "hf",
    "torch",
    "dcp",
    "megatron",
    "deepspeed-universal",
    "hdf5",
]
LIMIT_MIB = 96
WIDTH, LAYERS = 512, 40


def size_of(path):
    path = Path(path)
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def remove(path):
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink()


def convert_within_bounds(source, *args):
    # The shell's counters include those of the children that it has waited for.
    meter = ["bash", "-c", '"$@" && cat /proc/$$/io >io', "bash"]
    meter += [need_tool("time"), "--format=%M", "--output=peak_kib"]
    limit_mib = min(LIMIT_MIB, size_of(source) // 8 // 2**20)
    shardkeep("convert", source, "out", *args, "--max-memory", f"{limit_mib}MiB", under=meter)
    remove("out")
    peak_mib = int(Path("peak_kib").read_text()) / 1024
    share = int(re.search(r"rchar: (\d+)", Path("io").read_text())[1]) / size_of(source)
    print(Path(source).name, *args, f"{peak_mib:.0f} MiB, read {share:.2f} times")
    assert peak_mib < limit_mib
    assert share <= 1.2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A GPT-2, whose matrices Megatron transposes. Its embedding alone is larger than the bound."""
    shapes = {"wte.weight": [50_000, WIDTH], "wpe.weight": [64, WIDTH]}
    shapes |= {f"ln_f.{part}": [WIDTH] for part in ["weight", "bias"]}
    for layer in range(LAYERS):
        widths = {
            "attn.c_attn": (1, 3),
            "attn.c_proj": (1, 1),
            "mlp.c_fc": (1, 4),
            "mlp.c_proj": (4, 1),
        }
        for name, (inputs, outputs) in widths.items():
            shapes[f"h.{layer}.{name}.weight"] = [inputs * WIDTH, outputs * WIDTH]
            shapes[f"h.{layer}.{name}.bias"] = [outputs * WIDTH]
        shapes |= {f"h.{layer}.ln_{i}.{part}": [WIDTH] for i in "12" for part in ["weight", "bias"]}
    directory = tmp_path_factory.mktemp("model")
    values = normal(51_000 * WIDTH).data
    with open(directory / "model.safetensors", "wb") as file:
        file.write(framed(header_for({f"transformer.{n}": ("F32", s) for n, s in shapes.items()})))
        for number, shape in enumerate(shapes.values()):
            file.write(memoryview(values)[4 * number :][: 4 * int(np.prod(shape))])
    config = {"model_type": "gpt2", "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 8}
    (directory / "config.json").write_text(
        json.dumps(config | {"n_positions": 64, "vocab_size": 50_000})
    )
    yield directory
    shutil.rmtree(directory)


@pytest.mark.usefixtures("_remove_files_afterwards")
@pytest.mark.parametrize("start", FORMATS)
def test_every_pair_of_formats(model, start):
    layout = ["--layout", "tp=2,dp=2"] if start in ("shardkeep", "dcp") else []
    shardkeep("convert", model, start, "--to", start, *layout)
    for target in FORMATS:
        config = ["--config", model / "config.json"] if start == "safetensors" else []
        convert_within_bounds(start, "--to", target, *config)


@pytest.mark.usefixtures("_remove_files_afterwards")
def test_transposed_and_tied_tensors_are_read_once():
    count = 1024 * 1536
    views = {f"w{i}": view((1536, 1024), (1, 1536), key=str(i), count=count) for i in range(50)}
    views |= {name: view((50 * count,), (1,), key="50", count=50 * count) for name in "ab"}
    write_torch("in.pt", mapping(**views), [bytes(4 * count)] * 50 + [bytes(200 * count)])
    convert_within_bounds("in.pt", "--to", "safetensors")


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
        convert_within_bounds("zero", "--to", target)
