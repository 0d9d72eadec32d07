"""Saves or loads an FSDP2 model and its AdamW state with PyTorch's own distributed checkpoints.

python dcp_job.py save|save-alone|load DIRECTORY RANKS RECORD.safetensors [WIDTH LAYERS]
"""

import multiprocessing
import os
import sys
import tempfile

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

import torch
import torch._dynamo  # It is imported before the fork, or each rank would spend seconds on it.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def whole_tensors(value, prefix):
    if isinstance(value, dict):
        parts = (whole_tensors(item, f"{prefix}{key}.") for key, item in value.items())
        return {name: each for part in parts for name, each in part.items()}
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return {prefix[:-1]: value.clone()} if torch.is_tensor(value) else {}


def work(rank, store, action, directory, ranks, record, width="13", layers="2"):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=int(ranks))
    torch.manual_seed(action == "load")
    model = torch.nn.Sequential(
        *(torch.nn.Linear(int(width), int(width)) for _ in range(int(layers)))
    )
    fully_shard(model, mesh=init_device_mesh("cpu", (int(ranks),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 if action == "load" else 0.01)
    if action != "load":
        model(torch.randn(3, int(width))).square().sum().backward()
        optimizer.step()
    state = dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))
    if action == "load":
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        assert optimizer.param_groups[0]["lr"] == 0.01
    else:
        dcp.save(state, checkpoint_id=directory, use_collectives=action == "save")
    tensors = whole_tensors(state, "") if record else None
    if rank == 0 and record:
        save_file(tensors, record)
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        processes = [
            multiprocessing.get_context("fork").Process(
                target=work, args=(rank, f"{scratch}/store", *sys.argv[1:])
            )
            for rank in range(int(sys.argv[3]))
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))
