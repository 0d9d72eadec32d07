"""Times the built-in trainer on GPU 0, with GPT-2 124M in bf16. It does not need torch.

`bandwidth` times Adam and a snapshot beside plain copies. `step` times a step, and `dropout` one
with dropout. `saving` times what a save in every 100 steps costs.
"""

import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

from gpu_setting import SMALL, Setting, parse, print_figure

DROPOUT = 0.1
_RUN = """
model = { config = "config.json", dtype = "bf16", dropout = 0.0 }
data = { path = "tokens.npy", shuffle = false }
train.device = "cuda"
optimizer = { lr = 1e-4, weight_decay = 0.1, max_grad_norm = 1.0 }
checkpoint = { every = 0, keep = 1 }
"""
_BANDWIDTHS = {
    "adam-f32": "Adam in f32",
    "adam-bf16": "Adam in bf16",
    "copy": "device copy",
    "snapshot": "C++ snapshot",
    "pinned-copy": "C++ pinned copy",
    "digest": "C++ digest",
}


def batch_of(setting: Setting) -> npt.NDArray[np.int64]:
    """Returns the tokens that every step trains on."""
    shape = setting.shape(SMALL)
    return np.random.default_rng(0).integers(shape.vocabulary, size=(shape.batch, shape.length))


def steps_per_round(setting: Setting) -> int:
    return 2 if setting.is_rehearsal else 20


def train(
    setting: Setting, changes: Mapping[str, object], under: Sequence[str] = ()
) -> list[dict[str, float]]:
    """Runs `shardkeep train` with `changes` to its keys, and returns the lines of its log."""
    shape = setting.shape(SMALL)
    config = {
        "model_type": "gpt2",
        "vocab_size": shape.vocabulary,
        "n_positions": shape.length,
        "n_embd": shape.width,
        "n_head": shape.heads,
        "n_layer": shape.layers,
    }
    sizes = {"train.global_batch": shape.batch, "train.micro_batch": shape.batch}
    with tempfile.TemporaryDirectory(dir=setting.storage) as name:
        directory = Path(name)
        (directory / "config.json").write_text(json.dumps(config))
        (directory / "run.toml").write_text(_RUN)
        np.save(directory / "tokens.npy", batch_of(setting))
        command = [*under, str(setting.programs / "shardkeep"), "train", f"{name}/run.toml"]
        command += [f"--set={key}={value}" for key, value in {**sizes, **changes}.items()]
        subprocess.run([*command, "--set=train.log_every=20"], check=True)
        lines = (directory / "run/metrics.jsonl").read_text().splitlines()
    log = [json.loads(line) for line in lines]
    if any(line["skipped"] for line in log):
        raise SystemExit("a gradient was not finite, so the trainer skipped an update.")
    return log


def measure_bandwidth(setting: Setting) -> None:
    count = setting.shape(SMALL).parameters()
    cases = list(_BANDWIDTHS) * (1 + setting.rounds)
    with tempfile.TemporaryDirectory(dir=setting.storage) as directory:
        command = [str(setting.programs / "gpu_bench"), str(count), f"{directory}/snapshot"]
        output = subprocess.check_output(command, input="\n".join(cases), text=True)
    rates = [line["bytes"] / line["seconds"] / 1e9 for line in map(json.loads, output.splitlines())]
    for index, name in enumerate(_BANDWIDTHS.values()):
        print_figure(name, rates[index :: len(_BANDWIDTHS)][1:], "GB/s")


def measure_step(setting: Setting, name: str, dropout: float) -> None:
    each = steps_per_round(setting)
    # The first round warms up. The last step is left out, since it ends with a save.
    steps = (1 + setting.rounds) * each
    log = train(setting, {"model.dropout": dropout, "train.steps": steps + 1})
    times = [1000 * line["seconds"] for line in log]
    rounds = [statistics.mean(times[start : start + each]) for start in range(each, steps, each)]
    print_figure(name, rounds, "ms", f"{batch_of(setting).size} tokens")


def measure_saving(setting: Setting) -> None:
    every = 2 if setting.is_rehearsal else 100

    def seconds(interval: int) -> float:
        log = train(setting, {"train.steps": 3 * every, "checkpoint.every": interval})
        return sum(line["seconds"] for line in log[every:])

    before, saving, after = seconds(0), seconds(every), seconds(0)
    note = f"{2 * every} steps take {saving:.2f} s, and {before:.2f} s and {after:.2f} s without"
    print_figure("cost of saves to training", [200 * saving / (before + after) - 100], "%", note)


def main() -> None:
    measures: dict[str, Callable[[Setting], None]] = {
        "bandwidth": measure_bandwidth,
        "step": lambda setting: measure_step(setting, "step", 0.0),
        "dropout": lambda setting: measure_step(setting, "step with dropout", DROPOUT),
        "saving": measure_saving,
    }
    setting = parse(__doc__, measures)
    for name in setting.names:
        measures[name](setting)


if __name__ == "__main__":
    main()
