"""Saves one model on four ranks with PyTorch's HuggingFaceStorageWriter, in several ways.

Each way gets a directory in the working directory, and whole.safetensors gets the whole tensors.
"""

import multiprocessing
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

RANKS = 4
SHAPES = {
    "embed.weight": (40, 12),
    "up.weight": (20, 12),
    "down.weight": (12, 20),
    "norm.weight": (12,),
    "gate.weight": (2, 12),  # Two ranks get no rows of this tensor.
}


def work(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    cut = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
    plain = {"scale": torch.tensor(0.5), "positions": torch.arange(7.0)}
    line, grid = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))

    def save(directory, mesh, placements, **options):
        state = {
            name: distribute_tensor(each, mesh, placements(each), src_data_rank=None)
            for name, each in cut.items()
        }
        writer = dcp.HuggingFaceStorageWriter(directory, **{"save_distributed": True} | options)
        dcp.save(state | plain, storage_writer=writer)

    def rows(_):
        return [Shard(0)]

    numbers = {name: 1 + i % 2 for i, name in enumerate([*cut, *plain])}
    save("rows", line, rows)
    save("two-files", line, rows, fqn_to_index_mapping=numbers)
    save("consolidated", line, rows, enable_consolidation=True)
    save("overwritten", line, rows, save_distributed=False)
    save("grid", grid, lambda each: [Shard(0), Shard(1) if each.ndim > 1 else Replicate()])
    save("hybrid", grid, lambda _: [Replicate(), Shard(0)])
    if rank == 0:
        save_file(cut | plain, "whole.safetensors")
        dcp.save(cut | plain, storage_writer=dcp.HuggingFaceStorageWriter("alone"), no_dist=True)
    own = {"same": torch.ones(3), "own": torch.full([3], float(rank)), "seed": rank, "step": 7}
    dcp.save(own, checkpoint_id="uncoordinated", use_collectives=False)
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=work, args=(r, f"{scratch}/store")) for r in range(RANKS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))
