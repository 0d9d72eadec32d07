"""Starts small training runs, and compares their results."""

import json
from pathlib import Path

import numpy as np

from checkpoints import read_safetensors
from harness import shardkeep

VOCABULARY = 101
SMALL_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCABULARY,
    "n_positions": 32,
    "n_embd": 16,
    "n_head": 4,
    "n_layer": 4,
    "initializer_range": 0.2,
}
SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}
SMALL_T5 = {
    "model_type": "t5",
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 20,
    "num_heads": 4,
    "num_layers": 2,
    "decoder_start_token_id": 0,
}
SMALL_ESM = {
    "model_type": "esm",
    "vocab_size": 33,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "position_embedding_type": "rotary",
    "token_dropout": True,
    "pad_token_id": 1,
    "mask_token_id": 32,
    "initializer_range": 0.2,
}
RUN = """\
[model]
config = "config.json"
[data]
path = "tokens.npy"
seq_len = 16
[train]
steps = 6
global_batch = 6
[optimizer]
lr = 1e-3
[checkpoint]
dir = "run"
every = 2
keep = 2
"""


def write_run(model=SMALL_GPT2, directory=Path()):
    (directory / "config.json").write_text(json.dumps(model))
    np.save(directory / "tokens.npy", np.random.default_rng(0).integers(0, VOCABULARY, 2000))
    (directory / "run.toml").write_text(RUN)


def train_arguments(*changes):
    return ["train", "run.toml", *(word for change in changes for word in ["--set", change])]


def train(*changes, **options):
    __tracebackhide__ = True
    return shardkeep(*train_arguments(*changes), **options)


def metrics(run="run"):
    """Returns the logged metrics of `run` without the time, which no two runs share."""
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def arrays_in(path):
    return {name: each.array() for name, each in read_safetensors(path).items()}


def results_of(model, **batch):
    """Returns what `eval --grads` gives, computed by a `model` of transformers."""
    output = model(**batch)
    output.loss.backward()
    results = {f"grad.{name}": weight.grad for name, weight in model.named_parameters()}
    results |= {"logits": output.logits, "loss": output.loss}
    return {name: each.detach().numpy() for name, each in results.items() if each is not None}


def assert_close(found, expected, tolerance=1e-4):
    """Asserts that `found` differs by at most `tolerance` times each expected array's largest
    value.
    """
    __tracebackhide__ = True
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].shape == values.shape, name
        assert np.abs(found[name] - values).max() <= tolerance * np.abs(values).max(), name
