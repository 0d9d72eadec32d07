"""Times Adam, snapshots, training steps and saves on GPU 0, beside its limits and PyTorch.

Usage: gpu.py PROGRAMS DIRECTORY [--rehearse]

PROGRAMS holds shardkeep and gpu_bench. DIRECTORY is on the disk to save to, and needs 6 GB.
--rehearse takes tiny sizes and leaves PyTorch on the CPU, for the emulated plug-in: that checks
this script, and its figures mean nothing.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

RUN = """
model = { from = "model", dtype = "bf16" }
data = { path = "tokens.npy", shuffle = false }
train.device = "cuda"
optimizer = { lr = 1e-4, weight_decay = 0.1, max_grad_norm = 1.0 }
checkpoint.keep = 1
"""


@dataclass(frozen=True)
class Sizes:
    device: str
    model: dict[str, int]
    batch: int
    length: int
    rounds: int
    steps_per_save: int


FULL = Sizes("cuda", {}, batch=16, length=1024, rounds=5, steps_per_save=100)
TINY = {"vocab_size": 64, "n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 8}
REHEARSAL = Sizes("cpu", TINY, batch=1, length=8, rounds=1, steps_per_save=2)

Timing = tuple[float, int]  # The seconds taken, and the bytes that moved.


def seconds_each(work: Callable[[], object], repeats: int, sizes: Sizes) -> float:
    """Returns the mean time of `repeats` calls of `work`, waiting once for the device."""
    wait = torch.cuda.synchronize if sizes.device == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def print_ratio(label: str, ratios: list[float], target: float | None) -> None:
    ratio = statistics.median(ratios)
    verdict = (
        "" if target is None else f"; target {target}: {'met' if ratio >= target else 'MISSED'}"
    )
    print(f"  {label}: {ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f}){verdict}", flush=True)


@contextmanager
def our_timer(programs: Path, directory: Path, count: int) -> Iterator[Callable[[str], Timing]]:
    with subprocess.Popen(
        [programs / "gpu_bench", str(count), directory / "snapshot"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def timing(case: str) -> Timing:
            assert process.stdout is not None
            print(case, file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise SystemExit(f"gpu_bench failed in {case}")
            figure = json.loads(line)
            return figure["seconds"], figure["bytes"]

        yield timing


def measure_memory(programs: Path, directory: Path, count: int, sizes: Sizes) -> None:
    weights = torch.randn(count, device=sizes.device, requires_grad=True)
    weights.grad = torch.randn_like(weights)
    peer = torch.optim.AdamW([weights], weight_decay=0.1, fused=True)
    cases = ["adam-f32", "adam-bf16", "copy", "snapshot", "pinned-copy", "digest"]
    rounds = []
    with our_timer(programs, directory, count) as timing:
        for _ in range(sizes.rounds + 1):
            timings = {case: timing(case) for case in cases}
            timings["AdamW(fused=True)"] = (
                seconds_each(peer.step, 20, sizes),
                timings["adam-f32"][1],
            )
            rounds.append({case: moved / seconds for case, (seconds, moved) in timings.items()})
    del rounds[0]

    print(f"GB/s for {count:,} parameters")
    for case in rounds[0]:
        print(f"  {case}: {statistics.median(rates[case] for rates in rounds) / 1e9:.1f}")
    print("Ratios of those")
    for case, limit, target in [
        ("adam-f32", "copy", 0.85),
        ("adam-bf16", "copy", 0.85),
        ("adam-f32", "AdamW(fused=True)", 1),
        ("snapshot", "pinned-copy", 0.9),
        ("digest", "pinned-copy", None),
    ]:
        print_ratio(f"{case} / {limit}", [rates[case] / rates[limit] for rates in rounds], target)


def our_steps(
    programs: Path, directory: Path, sizes: Sizes, settings: dict[str, float]
) -> list[dict[str, float]]:
    """Runs `shardkeep train` with `settings`, and returns the lines of its metrics.jsonl."""
    settings = settings | {
        "data.seq_len": sizes.length,
        "train.global_batch": sizes.batch,
        "train.micro_batch": sizes.batch,
    }
    with tempfile.TemporaryDirectory(dir=directory) as run:
        changes = [f"--set={key}={value}" for key, value in settings.items()]
        command = [str(programs / "shardkeep"), "train", str(directory / "run.toml"), *changes]
        subprocess.run(
            [*command, f"--set=checkpoint.dir={run}"], stdout=subprocess.DEVNULL, check=True
        )
        return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def peer_step(directory: Path, dropout: float, ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Returns a step of transformers in pure bf16, with SDPA and fused AdamW, and not compiled."""
    rates = {f"{site}_pdrop": dropout for site in ["embd", "attn", "resid"]}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        directory / "model", dtype=torch.bfloat16, use_cache=False, **rates
    )
    torch.nn.Module.to(model, ids.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)

    def step() -> torch.Tensor:
        loss: torch.Tensor = model(ids, labels=ids).loss
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure_steps(programs: Path, directory: Path, ids: torch.Tensor, sizes: Sizes) -> None:
    print(f"A bf16 step of {sizes.batch} x {sizes.length} tokens")
    steps = max(4, sizes.steps_per_save // 3)
    for dropout in [0.0, 0.1]:
        peer = peer_step(directory, dropout, ids)
        first_loss = peer().item()
        seconds_each(peer, 3, sizes)
        times = []
        for _ in range(min(3, sizes.rounds)):
            settings = {"model.dropout": dropout, "train.steps": steps, "checkpoint.every": 0}
            log = our_steps(programs, directory, sizes, settings)
            if dropout == 0 and abs(log[0]["loss"] - first_loss) > 0.02:
                raise SystemExit(f"the first losses differ: {log[0]['loss']} and {first_loss}")
            ours = statistics.mean(line["seconds"] for line in log[steps // 4 : -1])
            times.append((ours, seconds_each(peer, steps, sizes)))
        ours, theirs = (1000 * statistics.median(side) for side in zip(*times, strict=True))
        label = f"dropout {dropout}: {ours:.1f} ms, PyTorch {theirs:.1f} ms; as fast"
        print_ratio(label, [their_time / our_time for our_time, their_time in times], 1)


def measure_saves(programs: Path, directory: Path, sizes: Sizes) -> None:
    every = sizes.steps_per_save

    def seconds(interval: int) -> float:
        settings: dict[str, float] = {"train.steps": 3 * every, "checkpoint.every": interval}
        log = our_steps(programs, directory, sizes, settings)
        return sum(line["seconds"] for line in log[every:])

    before, saving, after = seconds(0), seconds(every), seconds(0)
    cost = 2 * saving / (before + after) - 1
    print(f"{2 * every} steps with a save every {every}: {saving:.2f} s")
    print(f"  without saves, before and after: {before:.2f} s and {after:.2f} s")
    print(f"  cost: {cost:.2%}; target under 1%: {'met' if cost < 0.01 else 'MISSED'}")


def main(programs: Path, parent: str, sizes: Sizes) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="shardkeep-bench-", dir=parent) as name:
        directory = Path(name).resolve()
        config = transformers.AutoConfig.for_model("gpt2", **sizes.model)
        model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        model.save_pretrained(directory / "model")
        ids = torch.randint(config.vocab_size, (sizes.batch, sizes.length))
        np.save(directory / "tokens.npy", ids.numpy())
        (directory / "run.toml").write_text(RUN)

        print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}")
        measure_memory(programs, directory, model.num_parameters(), sizes)
        measure_steps(programs, directory, ids.to(sizes.device), sizes)
        measure_saves(programs, directory, sizes)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[3:] not in ([], ["--rehearse"]):
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], REHEARSAL if sys.argv[3:] else FULL)
