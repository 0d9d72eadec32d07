"""A Python job of many ranks that loads one state from several formats, in several layouts.

Usage: many_ranks.py RANKS [FORMAT]...

It works in the current directory. For each load it prints a line of JSON with the times at which
the load began and ended, so that cluster.py can tell which file system calls belong to it. A last
line has the most sockets that Shardkeep had open on any rank.
"""

import contextlib
import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

import shardkeep
from forking import run_ranks

LAYOUTS: dict[str, Placement] = {"replicas": Replicate(), "rows": Shard(0), "columns": Shard(1)}
WHOLE = {f"layers.{i}.weight": torch.randn(1024, 1024) for i in range(32)}
SIZE_BYTES = sum(tensor.nbytes for tensor in WHOLE.values())


def sockets() -> int:
    count = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += str(descriptor.readlink()).startswith("socket:")
    return count


@contextlib.contextmanager
def watching_sockets(counts: list[int]) -> Iterator[None]:
    """Adds the number of open sockets to `counts`, several times a second."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(0.1):
            counts.append(sockets())

    thread = threading.Thread(target=watch)
    thread.start()
    yield
    ended.set()
    thread.join()


def run_rank(rank: int, size: int, formats: list[str]) -> None:
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))

    def laid_out(layout: str) -> dict[str, DTensor]:
        placements = [LAYOUTS[layout]]
        return {
            n: distribute_tensor(t, mesh, placements, src_data_rank=None) for n, t in WHOLE.items()
        }

    if "DCP" in formats:
        dcp_save(laid_out("rows"), checkpoint_id="DCP")
    dist.barrier()
    before = sockets()
    shardkeep.async_save(WHOLE, "native").wait()
    counts = [sockets()]
    for path in formats:
        for layout in LAYOUTS:
            expected = laid_out(layout)
            state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
            start_ns = time.monotonic_ns()
            dist.barrier()
            with watching_sockets(counts):
                shardkeep.load(state, path)
            dist.barrier()
            times = {"start_ns": start_ns, "end_ns": time.monotonic_ns()}
            for name, tensor in state.items():
                assert isinstance(tensor, DTensor)
                if not torch.equal(tensor.to_local(), expected[name].to_local()):
                    sys.exit(f"{path} loaded wrong values as {layout}")
            if rank == 0:
                load = {"format": path, "layout": layout, "size_bytes": SIZE_BYTES}
                print(json.dumps(load | times), flush=True)
    most = torch.tensor(max(counts) - before)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    if rank == 0:
        print(json.dumps({"sockets": int(most)}), flush=True)
    dist.destroy_process_group()


def main(size: int, formats: list[str]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.save(WHOLE, "torch.save")
    safetensors.torch.save_file(WHOLE, "safetensors")
    if not run_ranks(size, run_rank, size, formats):
        sys.exit("a rank failed")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(int(sys.argv[1]), sys.argv[2:])
