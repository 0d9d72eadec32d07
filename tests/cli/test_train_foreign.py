"""The trainer resumes other programs' checkpoints as those programs do, and they resume ours."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoints import read_tensors
from harness import HANG_SECONDS, MEGATRON_CASES, fixture, refused, shardkeep, unavailable

STEPS, BATCH, LENGTH, VOCABULARY = 3, 2, 8, 41
# With the usual epsilon, Adam would blow the rounding noise of a gradient that is zero, such as
# that of the keys' bias, up to whole steps.
ADAM = {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-4}
# The programs sum in different orders. A step moves a weight by about `lr`.
TOLERANCE = 2e-5

SHARED = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
GPT2 = SHARED | {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 8}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LLAMA = SHARED | {"model_type": "llama", "hidden_size": 16, "intermediate_size": 24}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TIED_LLAMA = LLAMA | {"tie_word_embeddings": True}
JOBS = {
    "torch": (GPT2, {"program": "torch", "ranks": 1}),
    "fsdp": (GPT2, {"program": "fsdp", "flatten": False}),
    "fsdp-flattened": (TIED_LLAMA, {"program": "fsdp", "flatten": True}),
    "zero2": (GPT2, {"program": "deepspeed", "stage": 2}),
    "zero3": (LLAMA, {"program": "deepspeed", "stage": 3}),
}


def write_inputs(directory):
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(STEPS * BATCH, LENGTH))
    np.save(directory / "tokens.npy", tokens.astype(np.int32))
    (directory / "run.toml").write_text(
        f"data = {{path = 'tokens.npy', seq_len = {LENGTH}, shuffle = false}}\n"
        f"train = {{steps = {STEPS}, global_batch = {BATCH}, device = 'cpu'}}\n"
        "schedule.kind = 'constant'\n"
        "[optimizer]\nmax_grad_norm = 0\n"
        + "".join(f"{key} = {value}\n" for key, value in ADAM.items())
    )


def command(directory, run, settings):
    settings = {"checkpoint.dir": Path(run).resolve()} | settings
    changes = [word for key, value in settings.items() for word in ["--set", f"{key}={value}"]]
    return ["train", directory / "run.toml", *changes]


def train(directory, run, settings):
    """Trains `run`, and returns the tensors of its last step."""
    shardkeep(*command(directory, run, settings))
    return arrays(max(Path(run).glob("step-*")))


def arrays(path):
    return {name: each.array() for name, each in read_tensors(path).items()}


def distance(ours, folder):
    theirs = arrays(folder / "final.safetensors")
    assert {f"model.{name}" for name in theirs} == {n for n in ours if n.startswith("model.")}
    return max(np.abs(ours[f"model.{name}"] - each).max() for name, each in theirs.items())


def assert_continues(directory, name, settings):
    ours = train(directory, "run", settings)
    assert distance(ours, directory / name) < TOLERANCE
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    theirs = json.loads((directory / name / "losses.json").read_text())
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(theirs, abs=TOLERANCE)
    afresh = train(directory, "afresh", settings | {"optimizer.load_state": "false"})
    assert distance(afresh, directory / name) > 100 * TOLERANCE


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """Returns the directory in which foreign_job.py has run all jobs."""
    for package in ["deepspeed", "transformers"]:
        if importlib.util.find_spec(package) is None:
            unavailable(f"the Python package {package} is not installed")
    directory = tmp_path_factory.mktemp("peers")
    write_inputs(directory)
    universal = directory / "ours/universal"
    jobs = JOBS | {"ours": (GPT2, {"program": "deepspeed", "stage": 2, "load": str(universal)})}
    for name, (config, _) in jobs.items():
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps(config))
    settings = {"model.config": directory / "ours/config.json", "model.dtype": "bf16"}
    train(directory, directory / "ours/run", settings | {"optimizer.master_weights": "remainders"})
    shardkeep("convert", directory / "ours/run", universal, "--to", "deepspeed-universal")

    common = {"ranks": 2, "batch": BATCH, "adam": ADAM}
    options = {name: common | each for name, (_, each) in jobs.items()}
    (directory / "jobs.json").write_text(json.dumps(options))
    script = Path(__file__).with_name("foreign_job.py")
    result = subprocess.run(
        [sys.executable, script, directory], capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return directory


@pytest.mark.peer
@pytest.mark.parametrize("name", JOBS)
def test_we_continue_as_the_program_that_saved(peers, name):
    folder = peers / name
    settings = {"model.from": folder / "checkpoint", "model.config": folder / "config.json"}
    assert_continues(peers, name, settings)


@pytest.mark.peer
@pytest.mark.parametrize("target", ["hdf5", "deepspeed-universal", "megatron"])
def test_we_continue_from_a_conversion(peers, target):
    folder = peers / "zero3"
    options = ["--to", target, "--config", folder / "config.json"]
    shardkeep("convert", folder / "checkpoint", "converted", *options)
    assert_continues(peers, "zero3", {"model.from": Path("converted").resolve()})


@pytest.mark.peer
def test_deepspeed_continues_a_run_with_remainders_as_we_do(peers):
    assert_continues(peers, "ours", {"model.from": peers / "ours/run"})


@pytest.mark.peer
@pytest.mark.parametrize("name", ["fsdp", "zero2"])
def test_tensor_parallel_ranks_continue_alike(peers, name):
    folder = peers / name
    settings = {"model.from": folder / "checkpoint", "model.config": folder / "config.json"}
    shardkeep(*command(peers, "run", settings | {"parallel.layout": "tp=2"}), ranks=2)
    assert distance(arrays(max(Path("run").glob("step-*"))), folder) < TOLERANCE


@pytest.mark.parametrize("case", MEGATRON_CASES[1:])
def test_megatrons_masters_and_moments_are_loaded(case, tmp_path):
    write_inputs(tmp_path)
    shardkeep("convert", fixture(case), "named", "--names", "hf", "--master-weights")
    stored = arrays("named")
    still = {"optimizer.lr": 0, "train.steps": 1}
    resumed = train(tmp_path, "resumed", still | {"model.from": fixture(case)})
    afresh = still | {"model.from": tmp_path / "named", "optimizer.load_state": "false"}
    gradients = train(tmp_path, "afresh", afresh)
    assert resumed.keys() == stored.keys()
    for name, each in resumed.items():
        if name.startswith("model."):
            np.testing.assert_array_equal(each, stored[name])
            continue
        # Both runs have added the same gradient, so they differ by the decayed stored moment.
        beta = ADAM["betas"][name.startswith("optimizer.exp_avg_sq.")]
        expected = beta * stored[name] + gradients[name]
        np.testing.assert_allclose(each, expected, atol=1e-6 * np.abs(expected).max())


def test_configuration_says_where_megatrons_padding_starts(tmp_path):
    write_inputs(tmp_path)
    source = fixture("megatron013_distopt_flattened")
    shardkeep("convert", source, "padded", "--to", "hf")
    config = json.loads(Path("padded/config.json").read_text())
    assert config["vocab_size"] == 48
    Path("config.json").write_text(json.dumps(config | {"vocab_size": 45}))
    ours = train(tmp_path, "run", {"model.from": source, "model.config": "config.json"})
    assert len(ours["optimizer.exp_avg.model.embed_tokens.weight"]) == 45


def test_checkpoint_of_another_model_is_refused(tmp_path):
    write_inputs(tmp_path)
    config = json.loads((fixture("hf_gpt2") / "config.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"n_layer": 1}))
    settings = {"model.from": fixture("hf_gpt2"), "model.config": "config.json"}
    saying = [fixture("hf_gpt2"), "no place for", "h.1.", "model.config"]
    refused(*command(tmp_path, "run", settings), saying=saying)
