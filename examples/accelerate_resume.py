"""Trains a small model in a loop with Accelerate, and resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/accelerate_resume.py run --steps 20
torchrun --nproc-per-node 3 examples/accelerate_resume.py run --steps 40
"""

import argparse
import glob
import itertools
import os

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardkeep

VOCABULARY = 101
SAVE_EVERY = 10


class Place:
    """The position in the data. The step is not enough, as an epoch's length depends on ranks."""

    step = epoch = batch = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "epoch": self.epoch, "batch": self.batch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


def train(directory: str, steps: int) -> None:
    project = ProjectConfiguration(directory, automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(project_config=project, cpu=not torch.cuda.is_available())

    shardkeep.accelerate.enable(accelerator)

    set_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Dropout(0.1), nn.Linear(64, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.arange(1000) % VOCABULARY), batch_size=16, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(place := Place())
    if glob.glob(os.path.join(glob.escape(directory), "checkpoints/*/manifest")):
        accelerator.load_state()
        accelerator.print(f"resumed from step {place.step}")

    while place.step < steps:
        batches = accelerator.skip_first_batches(loader, place.batch) if place.batch else loader
        for (tokens,) in itertools.islice(batches, steps - place.step):
            loss = nn.functional.cross_entropy(model(tokens), (tokens * 7 + 1) % VOCABULARY)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            place.step, place.batch = place.step + 1, place.batch + 1
            if place.step % SAVE_EVERY == 0:
                path = accelerator.save_state()
                accelerator.print(f"step {place.step}: loss {loss.item():.4f}, saving {path}")
        place.epoch, place.batch = place.epoch + 1, 0
    accelerator.end_training()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    train(arguments.directory, arguments.steps)


if __name__ == "__main__":
    main()
