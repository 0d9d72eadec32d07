import dataclasses
import os

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import shardkeep
from shardkeep.lightning import CheckpointIO
from states import exact

pytestmark = pytest.mark.filterwarnings("ignore")


class Regression(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(epochs, plugin, seed=0, directory="kept", resume=None):
    torch.manual_seed(seed)
    model = Regression(0.01 * (1 + seed))
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        plugins=plugin,
        callbacks=ModelCheckpoint(directory, "{epoch}", monitor="loss", save_last=True),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(torch.arange(24.0).view(6, 4), batch_size=2)
    trainer.fit(model, batches, ckpt_path=resume)
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    parts = model, trainer.optimizers[0], scheduler
    return trainer.global_step, [exact(dict(part.state_dict())) for part in parts]


@pytest.fixture
def uninterrupted():
    return fit(4, None, directory="theirs")


@pytest.mark.parametrize("asynchronous", [False, True])
def test_trainer_resumes_through_the_plug_in(uninterrupted, asynchronous):
    fit(2, CheckpointIO(asynchronous=asynchronous))
    assert shardkeep.open("kept/last.ckpt").format == "shardkeep"
    assert fit(4, CheckpointIO(asynchronous=asynchronous), seed=1, resume="last") == uninterrupted
    assert sorted(os.listdir("kept")) == sorted(os.listdir("theirs"))


def test_trainer_resumes_from_lightnings_own_file(uninterrupted):
    fit(2, None, directory="old")
    assert fit(4, CheckpointIO(), seed=1, resume="old/last.ckpt") == uninterrupted


@pytest.mark.parametrize("asynchronous", [False, True])
def test_run_goes_on_in_the_directory_of_lightnings_own_files(uninterrupted, asynchronous):
    fit(2, None)
    assert fit(4, CheckpointIO(asynchronous=asynchronous), seed=1, resume="last") == uninterrupted
    assert sorted(os.listdir("kept")) == sorted(os.listdir("theirs"))


def test_link_to_a_save_in_flight_can_be_made_at_once():
    plugin = CheckpointIO(asynchronous=True)
    for number in range(20):
        plugin.save_checkpoint({"n": number}, f"{number}/first.ckpt")
        os.symlink("first.ckpt", f"{number}/last.ckpt")
    assert plugin.load_checkpoint("19/last.ckpt") == {"n": 19}


@dataclasses.dataclass
class Settings:
    sizes: tuple
    activation: object


def test_any_hyperparameter_is_kept_as_data():
    given = {"rate": 0.1, "kind": torch.nn.ReLU, "config": Settings((1, 2), torch.nn.ELU(0.5))}
    CheckpointIO().save_checkpoint({"hyper_parameters": given}, "saved.ckpt")
    kept = shardkeep.load("saved.ckpt")["hyper_parameters"]
    assert (kept["rate"], kept["kind"].data) == (0.1, "torch.nn.modules.activation.ReLU")
    config = kept["config"].data["state"]
    assert (config["sizes"], config["activation"].data["state"]["alpha"]) == ((1, 2), 0.5)


def test_save_replaces_a_link_to_a_step_and_leaves_the_step():
    plugin = CheckpointIO()
    plugin.save_checkpoint({"global_step": 4}, "epoch=0-step=4.ckpt")
    os.symlink("epoch=0-step=4.ckpt", "last.ckpt")
    plugin.save_checkpoint({"global_step": 6}, "last.ckpt")
    assert shardkeep.load("epoch=0-step=4.ckpt") == {"global_step": 4}
    assert shardkeep.load("last.ckpt") == {"global_step": 6}
