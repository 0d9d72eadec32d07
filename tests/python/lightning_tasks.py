"""Provides a small module and a quiet Trainer for the tests of Lightning on one rank."""

import lightning
import torch
from torch.utils.data import DataLoader

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
SAMPLES = torch.arange(24.0).view(6, 4) / 24


def trainer(*plugins, **options):
    defaults = {"logger": False, "max_epochs": 1, "enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(plugins=list(plugins), **QUIET | defaults | options)


class Task(lightning.LightningModule):
    """A module whose epochs have three steps. Each epoch's score is the next of `scores`."""

    scores = (3.0, 1.0, 4.0, 0.5, 5.0, 0.1)

    def __init__(self, width: int = 3, setting=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout())
        self.lr = 0.01

    def training_step(self, batch):
        self.log("score", self.scores[self.current_epoch % 6])
        return self.net(batch).square().mean()

    def predict_step(self, batch):
        return self.net(batch)

    def train_dataloader(self):
        return DataLoader(SAMPLES, batch_size=2, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def saved(model, *plugins, path="saved.ckpt", **options):
    fitted = trainer(*plugins)
    fitted.fit(model, **options)
    fitted.save_checkpoint(path)
    return path
