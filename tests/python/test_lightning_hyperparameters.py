"""Hyperparameters and other pickled values come back as from Lightning's own files."""

import argparse
import collections
import dataclasses
import datetime
import enum
import os
import pickle
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

import harness
import shardkeep
from lightning_tasks import QUIET, SAMPLES, Task, saved, trainer
from shardkeep.lightning import CheckpointIO
from states import exact

pytestmark = pytest.mark.filterwarnings("ignore")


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


class Colour(enum.Enum):
    RED = 1


class Data(lightning.LightningDataModule):
    def __init__(self, split=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.seen = 0

    def train_dataloader(self):
        self.seen += 6
        return DataLoader(SAMPLES, batch_size=2)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_module_and_datamodule_load_from_checkpoint():
    model = Task(5, {"sizes": (1, [2]), "name": "a"})
    path = saved(model, CheckpointIO(asynchronous=True), datamodule=Data(0.3))
    loaded, data = Task.load_from_checkpoint(path), Data.load_from_checkpoint(Path(path))
    assert loaded.hparams == model.hparams
    assert exact(loaded.state_dict()) == exact(model.state_dict())
    assert (data.hparams.split, data.seen) == (0.3, 6)
    assert CheckpointIO().load_checkpoint(path, "meta")["state_dict"]["net.0.bias"].is_meta
    theirs = trainer().predict(Task(5), DataLoader(SAMPLES), ckpt_path=path)
    assert exact(theirs) == exact(trainer().predict(model, DataLoader(SAMPLES)))


def omegaconf_setting():
    return harness.need_module("omegaconf").OmegaConf.create({"a": 1, "b": "${a}", "c": "???"})


@pytest.mark.parametrize(
    "make",
    [
        lambda: [Colour.RED],
        lambda: torch.nn.GELU,
        lambda: Settings((1, 2), torch.nn.functional.relu),
        lambda: argparse.Namespace(kind=torch.nn.SiLU, depth=2),
        lambda: collections.defaultdict(list, a=[Path("data")]),
        lambda: {(1, 2): datetime.timedelta(3)},
        omegaconf_setting,
    ],
)
def test_hyperparameter_needs_the_trust_that_lightnings_file_needs(make):
    setting = make()
    for path in (
        saved(Task(2, setting), path="theirs.ckpt"),
        saved(Task(2, setting), CheckpointIO()),
    ):
        with pytest.raises(pickle.UnpicklingError):
            Task.load_from_checkpoint(path)
        loaded = Task.load_from_checkpoint(path, weights_only=False).hparams.setting
        assert (type(loaded), loaded) == (type(setting), setting)
        resumed = trainer(CheckpointIO(), max_epochs=2)
        resumed.fit(Task(2), ckpt_path=path)
        assert resumed.global_step == 6


class Configured(lightning.LightningModule):
    training_step, train_dataloader, scores = Task.training_step, Task.train_dataloader, Task.scores

    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = torch.nn.Linear(4, config.width)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_omegaconf_as_all_hyperparameters_keeps_its_class():
    config = harness.need_module("omegaconf").OmegaConf.create({"width": 5, "twin": "${width}"})
    path = saved(Configured(config), CheckpointIO())
    assert Configured.load_from_checkpoint(path, weights_only=False).hparams.twin == 5


def test_allowed_class_loads_without_full_trust():
    path = saved(Task(2, Settings((1,), None)), CheckpointIO())
    with torch.serialization.safe_globals([Settings]):
        assert Task.load_from_checkpoint(path).hparams.setting == Settings((1,), None)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_any_state_comes_back_but_runs_only_if_trusted():
    plugin, sparse = CheckpointIO(), torch.eye(3).to_sparse()
    plugin.save_checkpoint({"callbacks": {"a": (1, Trap())}, "adjacency": sparse}, "saved.ckpt")
    for trust in None, True:
        with pytest.raises(pickle.UnpicklingError):
            plugin.load_checkpoint("saved.ckpt", weights_only=trust)
    shardkeep.load("saved.ckpt")
    assert not os.path.exists("ran")
    loaded = plugin.load_checkpoint("saved.ckpt", weights_only=False)
    assert os.path.exists("ran")
    assert loaded["callbacks"] == {"a": (1, None)}
    assert loaded["adjacency"].is_sparse
    assert loaded["adjacency"].to_dense().equal(torch.eye(3))


def test_checkpoint_without_pickles_asks_for_the_hyperparameters_that_are_only_data():
    checkpoint = torch.load(saved(Task(2)))
    checkpoint["hyper_parameters"]["setting"] = shardkeep.Opaque("global", "torch.nn.ELU")
    shardkeep.save(checkpoint, "older.ckpt")
    with pytest.raises(shardkeep.InvalidArgumentError, match="'setting' only as data"):
        Task.load_from_checkpoint("older.ckpt")
    loaded = Task.load_from_checkpoint("older.ckpt", setting=torch.nn.ELU)
    assert exact(dict(loaded.state_dict())) == exact(dict(checkpoint["state_dict"]))


def test_converted_file_loads_with_lightning_alone_and_resumes():
    model = Task(2, torch.nn.ELU)
    shardkeep.convert(saved(model, CheckpointIO()), "file.ckpt", to="torch")
    assert torch.load("file.ckpt", weights_only=True)["global_step"] == 3
    loaded = Task.load_from_checkpoint("file.ckpt", setting=torch.nn.ELU)
    assert exact(loaded.state_dict()) == exact(model.state_dict())
    for plugins in [], [CheckpointIO()]:
        resumed = trainer(*plugins, max_epochs=2)
        resumed.fit(Task(2), ckpt_path="file.ckpt")
        assert resumed.global_step == 6


def test_cli_builds_the_saved_subclass(monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:1])

    def run(*words):
        return LightningCLI(
            lightning.LightningModule,
            subclass_mode_model=True,
            args=["fit", f"--model={Task.__module__}.Task", *words],
            save_config_callback=None,
            seed_everything_default=False,
            trainer_defaults=QUIET | {"logger": False, "max_epochs": 1},
        )

    first = run("--model.width=7", "--trainer.plugins=shardkeep.lightning.CheckpointIO")
    path = first.trainer.checkpoint_callback.best_model_path
    assert shardkeep.open(path).format == "shardkeep"
    assert exact(run(f"--ckpt_path={path}").model.state_dict()) == exact(first.model.state_dict())
    assert Task.load_from_checkpoint(path).hparams.width == 7


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("key", ["callbacks", "hyper_parameters"])
def test_what_flat_names_cannot_hold_comes_back_from_its_pickle(key):
    one, plugin, cycle = torch.ones(2), CheckpointIO(), {}
    cycle["self"] = cycle
    for value in (
        torch.nn.Parameter(one),
        one.clone().requires_grad_(),
        one.as_subclass(Marked),
        collections.OrderedDict(b=collections.OrderedDict(c=one), a=1),
        {"a.b": one, "a": {"b": 2 * one}},
        collections.defaultdict(list, {1: one, "1": 2 * one}),
        cycle,
    ):
        plugin.save_checkpoint({key: {"x": value}}, "saved.ckpt")
        loaded = plugin.load_checkpoint("saved.ckpt", weights_only=False)[key]["x"]
        assert (type(loaded), repr(loaded)) == (type(value), repr(value))
