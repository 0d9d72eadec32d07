"""Times how long transformers' Trainer stands still for a checkpoint of GPT-2 124M.

Usage: trainer.py SCRATCH [ROUNDS]

One job has two Trainers, of which one has the adapter. They take turns to train a step and save,
first in one process and then on two Gloo ranks. The stall is the time from the end of a step to
the beginning of the next, on the slowest rank. Each save is on disk before the next one begins, as
it is when saves are minutes apart.
"""

import os
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import shardkeep.transformers

_library: Any = transformers
TOKENS = 32


class Stopwatch(_library.TrainerCallback):  # type: ignore[misc]
    """Times a Trainer's stalls, and makes two Trainers take turns, each on its own thread."""

    def __init__(self, trainer: Any, turns: tuple[threading.Semaphore, ...], ours: bool) -> None:
        self.stalls: list[float] = []
        self.until_whole: list[float] = []
        self._trainer, self._is_ours = trainer, ours
        self._mine, self._others = turns
        self._start = 0.0

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        args.distributed_state.wait_for_everyone()
        self._start = time.perf_counter()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if not state.global_step:
            return
        stall = time.perf_counter() - self._start
        if self._is_ours:
            shardkeep.transformers.wait(self._trainer)
        figures = torch.tensor([stall, time.perf_counter() - self._start])
        if dist.is_initialized():
            dist.all_reduce(figures, dist.ReduceOp.MAX)
        self.stalls.append(figures[0].item())
        self.until_whole.append(figures[1].item())
        os.sync()  # Trainer leaves its files in the page cache, which would slow the other side.
        self._others.release()
        self._mine.acquire()


def make_trainer(directory: Path, rounds: int) -> Any:
    tokens = torch.arange(TOKENS)
    args = _library.TrainingArguments(
        str(directory),
        use_cpu=True,
        per_device_train_batch_size=1,
        max_steps=rounds + 2,
        save_steps=1,
        save_total_limit=2,
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    model = _library.GPT2LMHeadModel(_library.GPT2Config())
    samples = [{"input_ids": tokens, "labels": tokens}] * 100 * rounds
    trainer = _library.Trainer(model, args, train_dataset=samples)
    trainer.remove_callback(_library.PrinterCallback)
    return trainer


def take_turns(scratch: Path, rounds: int) -> list[Stopwatch]:
    turns = threading.Semaphore(1), threading.Semaphore(0)
    watches, threads = [], []

    def train(trainer: Any, mine: threading.Semaphore, others: threading.Semaphore) -> None:
        mine.acquire()
        trainer.train()
        others.release()

    for is_ours, order in ((False, turns), (True, turns[::-1])):
        trainer = make_trainer(scratch / ("ours" if is_ours else "own"), rounds)
        if is_ours:
            shardkeep.transformers.enable(trainer)
        watches.append(Stopwatch(trainer, order, is_ours))
        trainer.add_callback(watches[-1])
        threads.append(threading.Thread(target=train, args=(trainer, *order)))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return watches


def be_rank(rank: int, ranks: int, scratch: Path, rounds: int) -> None:
    _library.logging.set_verbosity_error()
    if ranks > 1:
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=ranks)
    own, ours = take_turns(scratch / str(ranks), rounds)
    if rank != 0:
        return
    shares = [a / b for a, b in zip(ours.stalls[1:], own.stalls[1:], strict=True)]
    print(f"{ranks} rank{'s' * (ranks > 1)}, medians of {rounds} saves after the first")
    for name, watch in (("Trainer", own), ("Shardkeep", ours)):
        print(
            f"  {name:10} stalls {statistics.median(watch.stalls[1:]):.3f} s, and the first time "
            f"{watch.stalls[0]:.2f} s; its checkpoint is there after "
            f"{statistics.median(watch.until_whole[1:]):.2f} s"
        )
    print(
        f"  Our share of Trainer's stall: {statistics.median(shares):.3f} ({min(shares):.3f} to "
        f"{max(shares):.3f}); the target is at most 0.2"
    )


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    spawning: Any = torch.multiprocessing
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 7
    for size in (1, 2):
        spawning.spawn(be_rank, (size, Path(sys.argv[1]).resolve(), count), nprocs=size)
