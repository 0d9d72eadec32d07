"""Trains a small model with FSDP2, saves in the background, and resumes on any number of ranks.

torchrun --nproc-per-node 4 examples/fsdp2_resume.py run --steps 20
torchrun --nproc-per-node 3 examples/fsdp2_resume.py run --steps 40

After SIGTERM or SIGUSR1 it saves its current step, and exits.
"""

import argparse
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep

VOCABULARY = 101
WIDTH = 64
GLOBAL_BATCH = 120
SAVE_EVERY = 10


def build_model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def train(directory: str, steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = build_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with shardkeep.Run(directory, keep=3) as run:
        done = run.resume(state) or 0
        if done and rank == 0:
            print(f"resumed from step {done} on {ranks} rank{'s' * (ranks > 1)}")
        for step in range(done + 1, steps + 1):
            # The batch follows from the step, so it does not depend on the number of ranks.
            generator = torch.Generator().manual_seed(step)
            tokens = torch.randint(VOCABULARY, [GLOBAL_BATCH], generator=generator)[rank::ranks]
            tokens = tokens.to(device)
            loss = nn.functional.cross_entropy(model(tokens), (tokens * 7 + 1) % VOCABULARY)
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            stops = run.should_stop()
            if step % SAVE_EVERY == 0 or step == steps or stops:
                run.async_save(step, state)
                if rank == 0:
                    print(f"step {step}: loss {loss.item():.4f}, saving {run.path(step)}")
            if stops:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("shardkeep").setLevel(logging.INFO)  # Each save then logs what it has cost.

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments.directory, arguments.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
