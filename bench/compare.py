"""Times the Python package beside DCP, torch.save, safetensors, Orbax and the machine's limits.

Usage: compare.py DIRECTORY ROUNDS [usual | tiny | large | tenfold]...
"""

import ctypes
import gc
import os
import re
import shutil
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import disk
import shardkeep
import states
from contenders import Contender, Dcp, Shardkeep, safetensors_files, torch_save
from forking import run_ranks
from race import OURS, Results, Sample, race, report
from states import RANKS, Shapes, State

SHAPES = ["usual", "tiny", "large", "tenfold"]
RESERVED_BYTES = 5 << 30  # The kernel, the ranks' Python and the `memcpy` blocks need this.

Entries: TypeAlias = dict[str, Callable[[], Sample]]


def _status_mib(key: str) -> float:
    found = re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def timed(call: Callable[[], Any]) -> Sample:
    """Returns the slower rank's time for `call`, and the most that a rank's peak memory rose.

    If `call` returns a function, that is the rest of its work, which is not timed.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_mib("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    rest = call()
    seconds = time.perf_counter() - start
    if callable(rest):
        rest()
    figures = torch.tensor([seconds, _status_mib("VmHWM") - before])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return Sample(*figures.tolist())


def in_empty(directory: str, call: Callable[[], Any]) -> Sample:
    if dist.get_rank() == 0:
        shutil.rmtree(directory, ignore_errors=True)
        os.mkdir(directory)
        os.sync()
    return timed(call)


class Races:
    def __init__(self, title: str, shapes: Shapes, rounds: int, peers: list[Contender]) -> None:
        self.title = f"{title}, {states.size_bytes(shapes) / 1e9:.2f} GB"
        self.shapes, self.rounds = shapes, rounds
        self.ours = Shardkeep()
        self.contenders = [self.ours, *peers]
        self.limit_file = Path("O_DIRECT", str(dist.get_rank()))
        self.cut(0)

    def cut(self, matrix_dim: int) -> None:
        self.state = State({"": (2, 8)})
        for contender in self.contenders:
            contender.prepare(self.state)  # A tiny state lets the last one be freed first.
        self.state = State(self.shapes, matrix_dim)
        for contender in self.contenders:
            contender.prepare(self.state)
        gc.collect()
        gc.freeze()  # In a long run these objects are old too, and the collector skips them.

    def run(self, row: str, entries: Entries, limit: str | None) -> None:
        results = race(entries, self.rounds)
        if dist.get_rank() == 0:
            report(self.title, row, results, limit)

    def memcpy(self) -> Entries:
        """Returns an entry that copies a rank's share, in blocks far larger than any cache."""
        blocks = torch.ones(2, min(self.state.size_bytes, 512 << 20), dtype=torch.uint8)

        def copy() -> None:
            for left in range(self.state.size_bytes, 0, -blocks.shape[1]):
                size = min(left, blocks.shape[1])
                ctypes.memmove(blocks[0].data_ptr(), blocks[1].data_ptr(), size)

        return {"memcpy": partial(timed, copy)}

    def _saves(self) -> Entries:
        write = partial(disk.write_direct, self.limit_file, self.state.size_bytes)
        calls = {"O_DIRECT": write} | {c.name: partial(c.save, self.state) for c in self.contenders}
        return {name: partial(in_empty, name, call) for name, call in calls.items()}

    def _load(self, contender: Contender, prepare: Callable[[Path], None]) -> Sample:
        self.state.clear()
        if dist.get_rank() == 0:
            prepare(Path(contender.name))
        sample = timed(partial(contender.load, self.state))
        if not self.state.is_intact():
            sys.exit(f"{contender.name} loaded wrong values")
        return sample

    def _cold_loads(self) -> Entries:
        entries: Entries = {"O_DIRECT": partial(timed, partial(disk.read_direct, self.limit_file))}
        return entries | {c.name: partial(self._load, c, disk.evict) for c in self.contenders}

    def first_save(self) -> None:
        """Times saves that reuse nothing: each is on a new group, and has to connect its ranks."""

        def on_new_group() -> Sample:
            group = dist.new_group()
            save = partial(shardkeep.save, self.state.nested, OURS, process_group=group)
            sample = in_empty(OURS, save)
            dist.destroy_process_group(group)
            return sample

        peers = {name: save for name, save in self._saves().items() if name == "safetensors"}
        self.run("first save", {OURS: on_new_group} | peers, None)

    def save_and_cold_load(self) -> None:
        self.run("durable save", self._saves(), "O_DIRECT")
        self.run("cold load", self._cold_loads(), "O_DIRECT")

    def save_and_cold_load_one_at_a_time(self) -> None:
        """Times saves and cold loads of a state so large that the disk holds one checkpoint."""
        saves, loads = self._saves(), self._cold_loads()
        loaded: Results = {name: [] for name in loads}

        def both(name: str) -> Sample:
            saved = saves[name]()
            loaded[name].append(loads[name]())
            in_empty(name, lambda: None)
            return saved

        self.run("durable save", {name: partial(both, name) for name in saves}, "O_DIRECT")
        if dist.get_rank() == 0:
            report(self.title, "cold load", loaded, "O_DIRECT")

    def warm_load(self, row: str = "warm load", resharding: bool = False) -> None:
        able = [c for c in self.contenders if c.can_reshard or not resharding]
        entries = self.memcpy() | {c.name: partial(self._load, c, disk.warm) for c in able}
        self.run(row, entries, "memcpy")

    def resharded_load(self) -> None:
        self.cut(1)
        self.warm_load("warm load, rows to columns", resharding=True)

    def stall(self, peer: Any, row: str, **options: bool) -> None:
        ours = partial(self.ours.start, self.state, **options)
        entries = self.memcpy() | {
            OURS: partial(in_empty, OURS, ours),
            peer.name: partial(in_empty, peer.name, partial(peer.start, self.state)),
        }
        self.run(row, entries, "memcpy")

    def conversion(self) -> None:
        """Times a DCP checkpoint's conversion on rank 0, where both tools are imported already."""

        def convert(call: Callable[[str, str], object]) -> Sample:
            if dist.get_rank() != 0:
                return timed(lambda: None)
            disk.warm(Path("DCP"))
            return in_empty("merged", lambda: call("DCP", "merged/state.pt"))

        calls: dict[str, Any] = {OURS: shardkeep.convert, "DCP": dcp_to_torch_save}
        self.run("DCP to a torch file", {n: partial(convert, c) for n, c in calls.items()}, None)


def run_shape(shape: str, rounds: int) -> None:
    import orbax_contender  # JAX must not be imported before the fork.

    usual = states.gpt2()
    if shape == "tenfold":
        # The state fits in memory only once. That rules out snapshots, warm loads and Orbax,
        # which loads a copy.
        shapes = states.gpt2_of_about(10 * states.size_bytes(usual))
        peers = [Dcp(), torch_save(), safetensors_files()]
        Races("Ten times", shapes, rounds, peers).save_and_cold_load_one_at_a_time()
        return
    orbax_contender.connect()
    dcp, orbax = Dcp(), orbax_contender.Orbax()
    free_bytes = states.memory_bytes() - RESERVED_BYTES
    title, shapes = {
        "usual": ("GPT-2", usual),
        "tiny": ("50,000 tensors", states.tiny()),
        "large": ("A third of memory", states.gpt2_of_about(free_bytes / 3)),
    }[shape]
    races = Races(title, shapes, rounds, [dcp, torch_save(), safetensors_files(), orbax])
    if shape == "tiny":
        races.first_save()
    races.save_and_cold_load()
    races.warm_load()
    races.conversion()
    # To reshard, Orbax takes more than three times the state, and the kernel would kill it.
    orbax.can_reshard = shape != "large"
    races.resharded_load()
    races.stall(orbax, "stall, tensors left alone", background_copy=True)
    races.stall(dcp, "stall, with a copy")


def run_rank(rank: int, shape: str, rounds: int) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # torchrun gives each rank one thread too.
    store = Path(f"{shape}.store").absolute().as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    run_shape(shape, rounds)
    dist.destroy_process_group()


def main(directory: str, rounds: int, shapes: list[str]) -> None:
    os.chdir(directory)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for shape in shapes:
        if not run_ranks(RANKS, run_rank, shape, rounds):
            sys.exit(f"a rank failed on the shape '{shape}'")
        for each in filter(Path.is_dir, Path().iterdir()):
            shutil.rmtree(each)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(SHAPES):
        sys.exit(__doc__)
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:] or SHAPES)
