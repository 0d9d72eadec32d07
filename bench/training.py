"""Times steps of GPT-2 124M beside transformers' and PyTorch's, on the same cores.

Usage: training.py TRAIN_BENCH [ROUNDS]

Both sides start from the same weights and see the same batches. They take turns, a step at a time,
after one step each to warm up.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

RUN = """
model.from = "model"
data = { path = "tokens.npy", shuffle = false }
train = { steps = 1000000, device = "cpu" }
optimizer = { lr = 1e-4, weight_decay = 0.1, max_grad_norm = 1.0 }
checkpoint = { every = 0, async = false }
"""
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}

Figures = dict[str, float]


@dataclass(frozen=True)
class Case:
    dtype: str
    batch: int
    length: int
    dropout: float

    def __str__(self) -> str:
        return f"{self.dtype}, {self.batch} x {self.length}, dropout {self.dropout}"


# Without AVX-512, PyTorch takes minutes for a bf16 step of 1,024 tokens.
HAS_FAST_BF16 = torch.backends.cpu.get_cpu_capability() == "AVX512"
CASES = [
    Case("f32", 4, 256, 0.0),
    Case("f32", 4, 256, 0.1),
    Case("f32", 1, 1024, 0.0),
    Case("bf16", 4, 256, 0.0) if HAS_FAST_BF16 else Case("bf16", 1, 32, 0.0),
]


class Peer:
    """Trains with transformers, its default attention and fused AdamW, without torch.compile."""

    def __init__(self, directory: Path, case: Case) -> None:
        rates = {f"{site}_pdrop": case.dropout for site in ["embd", "attn", "resid"]}
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            directory / "model", dtype=DTYPES[case.dtype], use_cache=False, **rates
        )
        self.model.train()
        groups = [
            {
                "params": [each for each in self.model.parameters() if each.ndim == ndim],
                "weight_decay": decay,
            }
            for ndim, decay in [(2, 0.1), (1, 0.0)]
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)

    def step(self, ids: torch.Tensor) -> Figures:
        start = time.perf_counter()
        loss = self.model(ids, labels=ids).loss
        loss.backward()
        backward_end = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        update_start = time.perf_counter()
        self.optimizer.step()
        update_end = time.perf_counter()
        self.optimizer.zero_grad()
        return {
            "step": time.perf_counter() - start,
            "norm": update_start - backward_end,
            "adam": update_end - update_start,
            "loss": loss.item(),
        }


def take_turns(
    program: str, directory: Path, case: Case, rounds: int
) -> list[tuple[Figures, Figures]]:
    batches = np.random.default_rng(0).integers(0, 50257, (rounds + 1, case.batch, case.length))
    np.save(directory / "tokens.npy", batches.reshape(-1, case.length))
    changes = [
        f"model.dtype={case.dtype}",
        f"model.dropout={case.dropout}",
        f"data.seq_len={case.length}",
        f"train.global_batch={case.batch}",
        f"train.micro_batch={case.batch}",
    ]
    peer = Peer(directory, case)
    turns = []
    with subprocess.Popen(
        [program, directory / "run.toml", *changes],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as ours:
        assert ours.stdin is not None
        assert ours.stdout is not None
        ours.stdout.readline()
        for ids in torch.from_numpy(batches):
            print(file=ours.stdin, flush=True)
            turns.append((json.loads(ours.stdout.readline()), peer.step(ids)))
    if case.dropout == 0 and abs(turns[0][0]["loss"] - turns[0][1]["loss"]) > 0.02:
        raise SystemExit(f"{case}: the two do not compute the same loss: {turns[0]}")
    return turns[1:]


def print_row(label: str, times: list[tuple[float, float]]) -> None:
    ours, theirs = (statistics.median(side) for side in zip(*times, strict=True))
    ratios = [peer / own for own, peer in times]
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{label:48} {ours:8.3f} s {theirs:8.3f} s {statistics.median(ratios):6.2f} x {spread}")


def print_memory(program: str, directory: Path, parameters: int) -> None:
    print("\nBytes for each parameter on one rank, in bf16 with remainders")
    for ranks in [1, 2, 4]:
        command = ["mpirun", "-n", str(ranks), program, str(directory / "run.toml")]
        output = subprocess.check_output(
            [*command, "model.dtype=bf16", "data.seq_len=128"], stdin=subprocess.DEVNULL
        )
        held = json.loads(output)
        weights, state = held["weight_bytes"] / parameters, held["state_bytes"] / parameters
        print(
            f"dp={ranks}: {weights:.3f} of weights + {state:.3f} of state = {weights + state:.3f}"
        )


def main(program: str, rounds: int) -> None:
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(prefix="shardkeep-bench-") as name:
        directory = Path(name)
        (directory / "run.toml").write_text(RUN)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())  # type: ignore[no-untyped-call]
        model.save_pretrained(directory / "model")
        parameters = model.num_parameters()
        del model

        print(f"GPT-2 124M on {cores} cores; medians of {rounds} rounds")
        print(f"{'':48} {'Shardkeep':>10} {'PyTorch':>10}  as fast")
        for case in CASES:
            turns = take_turns(program, directory, case, rounds)
            for label, parts in [
                (f"Step: {case}", ["step"]),
                ("  Adam", ["adam"]),
                ("  Adam with the norm and clipping", ["norm", "adam"]),
            ]:
                print_row(
                    label,
                    [
                        (sum(own[part] for part in parts), sum(peer[part] for part in parts))
                        for own, peer in turns
                    ],
                )
        print_memory(program, directory, parameters)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        raise SystemExit(__doc__)
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) == 3 else 5)
