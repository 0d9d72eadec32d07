"""Trains with Lightning, saves in the background, and resumes on any number of devices.

python examples/lightning_resume.py run --epochs 2 --devices 2 --sharded
python examples/lightning_resume.py run --epochs 4 --devices 3 --sharded
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from shardkeep.lightning import CheckpointIO

VOCABULARY = 96


class NextToken(lightning.LightningModule):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Embedding(VOCABULARY, width), nn.Dropout(0.1), nn.Linear(width, VOCABULARY)
        )

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def on_train_start(self) -> None:
        self.print(f"starting at step {self.global_step}")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        (tokens,) = batch
        return nn.functional.cross_entropy(self.net(tokens), (tokens * 7 + 1) % VOCABULARY)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--sharded", action="store_true", help="use FSDP2 instead of DDP")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    checkpoints = ModelCheckpoint(
        arguments.directory, save_last="link", enable_version_counter=False
    )
    trainer = lightning.Trainer(
        plugins=[CheckpointIO(asynchronous=True)],
        callbacks=[checkpoints],
        strategy=ModelParallelStrategy(arguments.devices, 1) if arguments.sharded else "auto",
        devices=arguments.devices,
        max_epochs=arguments.epochs,
        logger=False,
        enable_progress_bar=False,
    )
    batches = DataLoader(TensorDataset(torch.arange(VOCABULARY)), batch_size=12, shuffle=True)
    trainer.fit(NextToken(), batches, ckpt_path="last")

    model = NextToken.load_from_checkpoint(checkpoints.last_model_path)
    trainer.print(f"{checkpoints.last_model_path} holds a model of width {model.hparams['width']}")


if __name__ == "__main__":
    main()
