"""The manual's links lead somewhere, and its commands run as they are written."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from checkpoints import tensor, writable_copy, write_safetensors
from harness import ROOT, fixture, need_tool, shardkeep, shell
from launching import need_gloo
from manual import PAGES, samples
from training import SMALL_GPT2, metrics, write_run

RUNS_HERE = re.compile(r"(mpirun -n \d+ )?shardkeep |python -c ")


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_and_named_files_exist(name):
    page = PAGES[name]
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"
    folders = "bench|ckpt|cmake|convert|cuda|docs|examples|python|scripts|tests|train"
    for file in re.findall(rf"`((?:{folders})/[\w./-]+)`", text):
        assert (ROOT / file).exists() or file.startswith("examples/runs"), file


def test_index_lists_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)\)", PAGES["index"].read_text()))
    assert linked == PAGES.keys() - {"README.md", "index"}


def scripts():
    """Returns, by id, the words that tell which kind of run is meant, and the commands."""
    found = {}
    for name, text in samples("sh", "console").items():
        lines = [line.removeprefix("$ ") for line in text.splitlines()]
        if commands := [line for line in lines if RUNS_HERE.match(line)]:
            found[name] = name, commands
    recipes = re.findall(
        r"^\| (.*) \| `(shardkeep .*)` \|$", PAGES["converting.md"].read_text(), re.M
    )
    return found | {f"recipe-{n}": (aim, [command]) for n, (aim, command) in enumerate(recipes)}


SCRIPTS = scripts()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Makes small stand-ins for the files that the manual expects its reader to have."""
    here = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples", here / "examples", ignore=shutil.ignore_patterns("runs"))
    config = SMALL_GPT2 | {"vocab_size": 256, "n_positions": 256, "n_head": 2, "n_layer": 2}
    shutil.copytree(here / "examples/models/gpt2", here / "fresh")
    (here / "fresh/config.json").write_text(json.dumps(config))
    changes = [
        "model.config=../fresh",
        "checkpoint.dir=../run",
        "train.steps=1",
        "model.dtype=bf16",
    ]
    shardkeep("train", "examples/gpt2.toml", *(f"--set={each}" for each in changes), cwd=here)
    shardkeep("convert", "run", "headed", "--to", "hf", "--master-weights", cwd=here)
    shardkeep("convert", "headed", "gpt2", "--to", "hf", "--rename", "transformer.=", cwd=here)
    (here / "page.txt").write_text((here / "examples/data/text.txt").read_text())
    (here / "corpus.txt").write_text((here / "page.txt").read_text() * 20)
    ids = tensor(np.arange(16).reshape(2, 8), "I64")
    write_safetensors(here / "batch.safetensors", {"input_ids": ids, "labels": ids})
    (run_file,) = (text for text in samples("toml").values() if text.startswith("# run.toml"))
    (here / "run.toml").write_text(run_file)
    return here


def provide(name, aim, made):
    """Creates at `name` the file or directory that the manual expects to be there."""
    aim = aim.lower()
    megatron, llama = "megatron_distopt_fully_reshardable", "hf_llama_gqa"
    cases = {
        "last.ckpt": "lightning",
        "model.pt": "torch_zip_train",
        "fsdp-checkpoint": "dcp_fsdp2_torch2_13",
        "dcp": "dcp_fsdp2_torch2_13",
        "zero3-run": "deepspeed_zero3",
        "megatron-run": megatron,
        "legacy-run": megatron,
        "model": llama,
    }
    if "megatron" in aim:
        cases["run"] = megatron
    elif "deepspeed" in aim or "zero_to_fp32" in aim:
        cases["run"] = "deepspeed_zero3"
    conversions = {"tp2-pp2": ["--layout=tp=2,pp=2"], "dp3": ["--layout=dp=3"]}
    conversions |= {"checkpoint": ["--to=dcp"], "base-model": ["--to=hf"], "merged.pt": []}
    conversions |= {"model.weights.h5": [], "run/step-00001000": []}
    if name == "last.ckpt" and aim.startswith("readme"):
        shardkeep("convert", made / "gpt2", name, "--rename", "=state_dict.net.")
    elif name == "checkpoint-500" or (name == "model" and "prove that an export" in aim):
        writable_copy(made / "gpt2", name)
    elif name in cases:
        writable_copy(fixture(cases[name]), name)
    elif name in conversions:
        shardkeep("convert", made / "gpt2", name, *conversions[name])
    elif name == "archive":
        shardkeep("convert", "run", name)
    elif name == "config.json":
        Path(name).write_text('{"model_type": "toy"}')
    elif name == "run/global_step1000":
        shutil.copytree("run/global_step3", name)
    else:
        first = Path(name).parts[0]
        for each in {"run.toml": [first, "gpt2", "corpus.txt"]}.get(first, [first]):
            writable_copy(made / each, each)


def inputs_of(command):
    words = shlex.split(command, comments=True)
    if "shardkeep" not in words or "completion" in words:
        return []
    verb, *rest = words[words.index("shardkeep") + 1 :]
    rest = [word for word in rest if word != "--weights"]
    named = [
        rest[i + 1] for i, word in enumerate(rest) if word in ["--text", "--batch", "--config"]
    ]
    return [word.rstrip("/") for word in rest[: 2 if verb == "diff" else 1] + named]


@pytest.mark.peer
@pytest.mark.parametrize("name", SCRIPTS)
def test_commands_succeed(name, made):
    aim, commands = SCRIPTS[name]
    for command in commands:
        if command.startswith("mpirun"):
            need_tool("mpirun")
        for each in inputs_of(command):
            if not Path(each).exists():
                provide(each, aim, made)
        shell(command)


def test_every_command_has_its_row():
    commands = re.findall(r"^  (\w+)  +[A-Z]", shardkeep("--help").stdout, re.MULTILINE)
    rows = re.findall(r"^\| \[`(\w+) ", PAGES["cli.md"].read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(commands)


@pytest.mark.peer
def test_torchrun_example_trains_and_resumes_on_other_ranks():
    need_tool("torchrun")
    need_gloo()
    write_run()
    example = shlex.quote(str(ROOT / "examples/torchrun.sh"))
    shell(f"RANKS=2 {example} run.toml --set parallel.layout=tp=2 --set train.stop_after=3")
    shell(f"RANKS=3 {example} run.toml")
    assert [line["step"] for line in metrics()] == [1, 2, 3, 4, 5, 6]
