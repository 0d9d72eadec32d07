"""Times shardkeep.export beside a gather and save_pretrained, for a Llama of 1.3 GB under FSDP2.

Usage: export.py SCRATCH [ROUNDS]

Three Gloo ranks hold the model. The two sides take turns. An export is on disk when it returns and
save_pretrained's files are not, so those are timed both without and with a sync.
"""

import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep

RANKS = 3
SIZES = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096}


def build() -> Any:
    library: Any = transformers
    mesh = init_device_mesh("cpu", (RANKS,))
    with torch.device("meta"):
        config = library.LlamaConfig(**SIZES, num_hidden_layers=16, num_attention_heads=16)
        model = library.LlamaForCausalLM(config)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().uniform_()
    return model


def gather_and_save(model: Any, path: Path, sync: bool) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        model.save_pretrained(path, state_dict=state)
        for file in path.iterdir() if sync else ():
            with file.open("rb") as opened:
                os.fsync(opened.fileno())


def status_mib(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def measure(call: Callable[[], object]) -> list[float]:
    """Returns the seconds taken and the MiB of memory added, each the most of any rank."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status_mib("VmRSS")
    dist.barrier()
    start = time.perf_counter()
    call()
    figures = torch.tensor([time.perf_counter() - start, status_mib("VmHWM") - before])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def be_rank(rank: int, scratch: Path, rounds: int) -> None:
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=RANKS)
    model, path = build(), scratch / "model"
    sides: dict[str, Callable[[], object]] = {
        "shardkeep.export": lambda: shardkeep.export(model, path),
        "gather, save_pretrained": lambda: gather_and_save(model, path, sync=False),
        "gather, save_pretrained, sync": lambda: gather_and_save(model, path, sync=True),
    }
    results: dict[str, list[list[float]]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, call in sides.items():
            results[name].append(measure(call))
            if rank == 0:
                shutil.rmtree(path)
    for name, figures in results.items() if rank == 0 else ():
        seconds, added = zip(*figures, strict=True)
        print(
            f"{name:30} {statistics.median(seconds):5.2f} s ({min(seconds):.2f} to "
            f"{max(seconds):.2f}), adds at most {max(added):.0f} MiB to a rank"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    spawning: Any = torch.multiprocessing
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 5
    spawning.spawn(be_rank, (Path(sys.argv[1]).resolve(), count), nprocs=RANKS)
