"""Times the Python package beside DCP, torch.save, safetensors and the machine's limits.

Usage: python_peers.py DIRECTORY ROUNDS
"""

import ctypes
import multiprocessing
import os
import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import async_save as dcp_async_save
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import disk
import shardkeep

RANKS = 2
KINDS = {
    "model": torch.bfloat16,
    "master": torch.float32,
    "exp_avg": torch.float32,
    "exp_avg_sq": torch.float32,
}

State: TypeAlias = dict[str, dict[str, DTensor]]
Contenders: TypeAlias = dict[str, Callable[[], Any]]


def gpt2_state(matrix_dim: int) -> State:
    """The same values however it is cut."""
    with torch.device("meta"):
        model = transformers.GPT2Model(transformers.GPT2Config())  # type: ignore[no-untyped-call]
    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)

    def cut(shape: torch.Size, dtype: torch.dtype) -> DTensor:
        placement = Shard(matrix_dim if len(shape) == 2 else 0)
        tensor = torch.rand(shape, dtype=dtype)
        return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)

    return {
        kind: {name: cut(each.shape, dtype) for name, each in model.named_parameters()}
        for kind, dtype in KINDS.items()
    }


def shards(state: State) -> dict[str, torch.Tensor]:
    return {f"{kind}.{name}": t.to_local() for kind in state for name, t in state[kind].items()}


def race(
    title: str,
    contenders: Contenders,
    rounds: int,
    before: Callable[[str], object] = str,
    after: Callable[[str, Any], object] = lambda name, result: None,
) -> None:
    """The first contender is the limit, and the second is ours. A first round does not count."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names if number % 2 == 0 else reversed(names):
            before(name)
            dist.barrier()
            start = time.perf_counter()
            result = contenders[name]()
            taken = torch.tensor(time.perf_counter() - start)
            after(name, result)
            dist.all_reduce(taken, dist.ReduceOp.MAX)
            seconds[name] += [taken.item()] * (number > 0)
    if dist.get_rank() != 0:
        return

    def ratio(a: str, b: str, form: str) -> str:
        ratios = [x / y for x, y in zip(seconds[a], seconds[b], strict=True)]
        return f"{statistics.median(ratios):{form}} ({min(ratios):{form}} to {max(ratios):{form}})"

    print(f"{title:38}{'of the limit':26}times our time")
    for name in names:
        print(
            f"  {name:22}{statistics.median(seconds[name]) * 1000:8.0f} ms   "
            f"{ratio(names[0], name, '.0%'):26}{ratio(name, names[1], '.2f')}",
            flush=True,
        )


def synced(write: Callable[[Any, Path], None], tensors: Any, path: Path) -> None:
    write(tensors, path)
    for each in [path, path.parent]:
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def copy_into(targets: dict[str, torch.Tensor], loaded: dict[str, torch.Tensor]) -> None:
    for name, target in targets.items():
        target.copy_(loaded[name])


def clear(name: str) -> None:
    if dist.get_rank() == 0:
        shutil.rmtree(name, ignore_errors=True)
        os.mkdir(name)
        os.sync()


class Races:
    """Each contender has a directory. torch.save and safetensors write a file for each rank."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.state = gpt2_state(0)
        self.own = shards(self.state)
        self.size_bytes = sum(tensor.nbytes for tensor in self.own.values())
        self.blocks = torch.ones(2, self.size_bytes, dtype=torch.uint8)

    def file(self, name: str) -> Path:
        return Path(name, str(dist.get_rank()))

    def memcpy(self) -> None:
        ctypes.memmove(self.blocks[0].data_ptr(), self.blocks[1].data_ptr(), self.size_bytes)

    def save(self) -> None:
        contenders: Contenders = {
            "O_DIRECT": lambda: disk.write_direct(self.file("O_DIRECT"), self.size_bytes),
            "shardkeep": lambda: shardkeep.save(self.state, "shardkeep"),
            "DCP": lambda: dcp_save(self.state, checkpoint_id="DCP"),
            "torch": lambda: synced(torch.save, self.own, self.file("torch")),
            "safetensors": lambda: synced(
                safetensors.torch.save_file, self.own, self.file("safetensors")
            ),
        }
        race("Durable save", contenders, self.rounds, before=clear)

    def load(self, title: str, matrix_dim: int, is_cold: bool) -> None:
        state = gpt2_state(matrix_dim)
        targets = shards(state)
        expected = {name: tensor.clone() for name, tensor in targets.items()}
        contenders: Contenders = (
            {"O_DIRECT": lambda: disk.read_direct(self.file("O_DIRECT"))}
            if is_cold
            else {"memcpy": self.memcpy}
        )
        contenders["shardkeep"] = lambda: shardkeep.load(state, "shardkeep")
        contenders["DCP"] = lambda: dcp_load(state, checkpoint_id="DCP")
        if matrix_dim == 0:
            contenders["torch"] = lambda: copy_into(
                targets, torch.load(self.file("torch"), mmap=True)
            )
            contenders["safetensors"] = lambda: copy_into(
                targets, safetensors.torch.load_file(self.file("safetensors"))
            )

        def prepare(name: str) -> None:
            for tensor in targets.values():
                tensor.zero_()
            (disk.evict if is_cold else disk.warm)(Path(name))

        def check(name: str, _: object) -> None:
            is_limit = name == next(iter(contenders))
            if not is_limit and not all(torch.equal(targets[n], expected[n]) for n in targets):
                sys.exit(f"{name} loaded wrong values")

        race(title, contenders, self.rounds, prepare, check)

    def stall(self) -> None:
        options = StagingOptions(
            use_pinned_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        stager = DefaultStager(options)
        contenders: Contenders = {
            "memcpy": self.memcpy,
            "shardkeep": lambda: shardkeep.async_save(self.state, "shardkeep"),
            "DCP": lambda: dcp_async_save(self.state, checkpoint_id="DCP"),
            "DCP, reused stager": lambda: dcp_async_save(
                self.state, checkpoint_id="DCP, reused stager", async_stager=stager
            ),
        }
        race(
            "Stall of an asynchronous save",
            contenders,
            self.rounds,
            before=clear,
            after=lambda _, handle: handle and handle.result(),
        )


def run_rank(rank: int, rounds: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # As under torchrun.
    store = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    races = Races(rounds)
    races.save()
    races.load("Cold load", 0, is_cold=True)
    races.load("Warm load", 0, is_cold=False)
    races.load("Warm load, rows to columns", 1, is_cold=False)
    races.stall()
    dist.destroy_process_group()


def main(directory: str, rounds: int) -> None:
    os.chdir(directory)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, rounds)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
