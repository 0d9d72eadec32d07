"""On one rank, Lightning behaves with the plug-in as it does with its own files."""

import os
import runpy
import shutil
import signal
import sys
import threading
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import harness
import shardkeep
from jobs import script
from lightning_tasks import QUIET, SAMPLES, Task, saved, trainer
from shardkeep._adapters._lightning import _files, _patching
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


def test_save_replaces_a_link_to_a_step_and_leaves_the_step():
    plugin = CheckpointIO()
    plugin.save_checkpoint({"global_step": 4}, "epoch=0-step=4.ckpt")
    os.symlink("epoch=0-step=4.ckpt", "last.ckpt")
    plugin.save_checkpoint({"global_step": 6}, "last.ckpt")
    assert shardkeep.load("epoch=0-step=4.ckpt") == {"global_step": 4}
    assert shardkeep.load("last.ckpt") == {"global_step": 6}


def test_damage_in_lightnings_own_file_is_found():
    model = Task()
    data = bytearray(Path(saved(model)).read_bytes())
    data[data.index(model.net[0].weight.detach().numpy().tobytes())] ^= 1
    Path("saved.ckpt").write_bytes(data)
    with pytest.raises(shardkeep.CorruptError, match=r"saved\.ckpt"):
        CheckpointIO().load_checkpoint("saved.ckpt")


def listing(directory):
    return {
        path.name: (path.is_symlink() and os.readlink(path), shardkeep.load(path)["global_step"])
        for path in Path(directory).iterdir()
    }


@pytest.mark.parametrize(
    "options",
    [
        {"filename": "best", "monitor": "score", "save_top_k": 2, "save_last": "link"},
        {"filename": "same", "save_top_k": -1, "every_n_train_steps": 2},
        {"filename": "same", "enable_version_counter": False, "save_last": "link"},
        {"monitor": "score", "save_last": True, "save_weights_only": True},
        {"save_last": "link"},
    ],
)
def test_two_jobs_in_one_directory_leave_lightnings_names(options):
    def run(directory, *plugins):
        for epochs in 4, 2:
            callback = ModelCheckpoint(directory, **options)
            trainer(*plugins, callbacks=[callback], max_epochs=epochs).fit(Task())
        return listing(directory), os.path.basename(callback.best_model_path)

    assert run("ours", CheckpointIO(asynchronous=True)) == run("theirs")


def test_links_and_removals_wait_for_the_save_and_training_does_not(monkeypatch):
    may_publish, publish = threading.Event(), _files._Destination.publish
    may_publish.set()
    seen = {}

    def held(destination):
        assert may_publish.wait(harness.HANG_SECONDS)
        publish(destination)

    class Watcher(lightning.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                trainer.strategy.checkpoint_io.wait()
                may_publish.clear()
            if trainer.current_epoch == 2:
                seen.update({path.name: path.resolve().name for path in Path("run").glob("*.ckpt")})
                may_publish.set()

    monkeypatch.setattr(_files._Destination, "publish", held)
    callbacks = [Watcher(), ModelCheckpoint("run", "{epoch}", save_last="link")]
    trainer(CheckpointIO(asynchronous=True), callbacks=callbacks, max_epochs=3).fit(Task())
    assert seen == {"epoch=0.ckpt": "epoch=0.ckpt", "last.ckpt": "epoch=0.ckpt"}
    assert listing("run") == {"epoch=2.ckpt": (False, 9), "last.ckpt": ("epoch=2.ckpt", 9)}


def test_failed_save_removes_nothing(monkeypatch):
    plugin = CheckpointIO(asynchronous=True)
    plugin.save_checkpoint({"global_step": 1}, "run/old.ckpt")
    plugin.wait()
    monkeypatch.setattr(_files._Destination, "publish", lambda _: os.rmdir("nowhere"))
    plugin.save_checkpoint({"global_step": 2}, "run/new.ckpt")
    plugin.remove_checkpoint("run/old.ckpt")
    with pytest.raises(shardkeep.IoError, match=r"new\.ckpt"):
        plugin.teardown()
    assert listing("run") == {"old.ckpt": (False, 1)}


def test_save_spares_the_unfinished_save_of_a_job_that_lives():
    other = _files._Destination(os.path.abspath("run/other.ckpt"))
    shardkeep.save({"global_step": 1}, other.directory)
    CheckpointIO().save_checkpoint({"global_step": 2}, "run/own.ckpt")
    other.publish()
    other.close()
    assert listing("run") == {"other.ckpt": (False, 1), "own.ckpt": (False, 2)}


def test_best_checkpoint_is_there_when_training_ends():
    class Reader(Task):
        def on_train_end(self):
            self.found = os.listdir("run")

    model, callback = Reader(), ModelCheckpoint("run", "{epoch}", monitor="score")
    fitted = trainer(CheckpointIO(asynchronous=True), callbacks=[callback], max_epochs=4)
    fitted.fit(model)
    assert model.found == ["epoch=3.ckpt"]
    other = Task()
    fitted.predict(other, DataLoader(SAMPLES), ckpt_path="best")
    assert exact(other.state_dict()) == exact(model.state_dict())


def test_tuner_restores_the_weights_and_leaves_no_checkpoint():
    model = Task()
    before = exact(model.state_dict())
    Tuner(trainer(CheckpointIO(asynchronous=True))).lr_find(model, num_training=4)
    assert exact(model.state_dict()) == before
    assert os.listdir() == []


def test_slurm_requeues_after_a_whole_save_even_if_its_signal_comes_during_one(monkeypatch):
    for name, value in {"NTASKS": "1", "JOB_NAME": "job", "JOB_ID": "7"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    at_requeue, write = [], shardkeep._writer.Writer.start

    def signalled(*arguments, **keywords):
        signal.raise_signal(signal.SIGUSR1)
        return write(*arguments, **keywords)

    monkeypatch.setattr(shardkeep._writer.Writer, "start", signalled)
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.signal_connector.call",
        lambda _: at_requeue.append(sorted(os.listdir())),
    )
    model, plugins = Task(), (CheckpointIO(asynchronous=True), SLURMEnvironment())
    trainer(*plugins, callbacks=[ModelCheckpoint("run")]).fit(model)
    assert at_requeue == [["hpc_ckpt_1.ckpt", "run"]]
    resumed = Task()
    trainer(*plugins).fit(resumed)
    assert exact(resumed.state_dict()) == exact(model.state_dict())


@pytest.mark.parametrize(
    ("loader", "options", "every", "step"),
    [
        (DataLoader, {"max_epochs": 4}, None, 6),
        (DataLoader, {"max_epochs": -1, "max_steps": 12}, None, 6),
        (DataLoader, {"max_epochs": 4}, 3, 6),
        (DataLoader, {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1}, None, 6),
        (StatefulDataLoader, {"max_epochs": 4}, None, 6),
        (StatefulDataLoader, {"max_epochs": 4}, 1, 5),
        (StatefulDataLoader, {"max_epochs": 4}, 1, 6),
        (StatefulDataLoader, {"max_epochs": -1, "max_steps": 12}, 1, 7),
        (StatefulDataLoader, {"max_epochs": -1, "max_steps": 12}, None, 6),
    ],
)
def test_dropout_and_shuffling_go_on_bit_for_bit(loader, options, every, step):
    has_generator = every is None

    def run(seed, **resume):
        torch.manual_seed(seed)
        model, generator = Task(), torch.Generator().manual_seed(seed) if has_generator else None
        callback = ModelCheckpoint(str(seed), "{step}", save_top_k=-1, every_n_train_steps=every)
        batches = loader(SAMPLES, batch_size=2, shuffle=True, generator=generator)
        trainer(CheckpointIO(), callbacks=[callback], **options).fit(model, batches, **resume)
        return exact(model.state_dict())

    assert run(0) == run(1, ckpt_path=f"0/step={step}.ckpt")


class Stream(torch.utils.data.IterableDataset):
    """A data set of no known length that draws random numbers and goes on where it stopped."""

    def __init__(self):
        self.taken = []

    def __iter__(self):
        while True:
            self.taken.append(0)
            if len(self.taken) % 6 == 0:
                return
            yield torch.rand(4) + len(self.taken)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


@pytest.mark.parametrize(
    ("options", "every", "steps"),
    [
        ({"max_epochs": 3}, 1, [2, 5, 9]),
        ({"max_epochs": 3}, None, [5]),
        ({"max_epochs": -1, "max_steps": 12}, None, [5]),
        ({"max_epochs": 3, "limit_train_batches": 2}, None, [2]),
    ],
)
def test_stream_loses_and_repeats_no_batch(options, every, steps):
    def run(name, seed, **resume):
        torch.manual_seed(seed)
        callback = ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=every)
        fitted, model = trainer(CheckpointIO(), callbacks=[callback], **options), Task()
        fitted.fit(model, StatefulDataLoader(Stream()), **resume)
        return fitted.global_step, exact(model.state_dict())

    unbroken = run("unbroken", 0)
    for step in steps:
        assert run(str(step), 1, ckpt_path=f"unbroken/step={step}.ckpt") == unbroken, step


def test_save_after_fit_has_the_positions_at_which_it_ended():
    def run(steps, seed, **resume):
        torch.manual_seed(seed)
        fitted, model = trainer(CheckpointIO(), max_epochs=-1, max_steps=steps), Task()
        fitted.fit(model, StatefulDataLoader(SAMPLES, batch_size=2, shuffle=True), **resume)
        fitted.save_checkpoint(f"{steps}.ckpt")
        return exact(model.state_dict())

    unbroken = run(6, 0)
    for steps in 2, 3:
        run(steps, 0)
        run(steps, 2, ckpt_path=f"{steps}.ckpt")  # This run trains nothing, and saves again.
        assert run(6, 1, ckpt_path=f"{steps}.ckpt") == unbroken, steps


def test_trainer_without_the_plug_in_replaces_a_checkpoint_and_a_link():
    saved(Task(), CheckpointIO(), path="run/a.ckpt")
    Path("run/a.ckpt/notes").write_text("mine")
    os.symlink("a.ckpt", "run/last.ckpt")
    later = trainer(max_epochs=2)
    later.fit(Task())
    later.save_checkpoint("run/last.ckpt")
    assert shardkeep.load("run/a.ckpt")["global_step"] == 3
    # Lightning alone moves its file into the directory.
    shutil.copy("run/last.ckpt", "run/a.ckpt/tmp1234")
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"step 6 .*run/a\.ckpt/tmp1234"):
        trainer(max_epochs=2).fit(Task(), ckpt_path="run/a.ckpt")
    later.save_checkpoint("run/a.ckpt")
    assert [torch.load(path)["global_step"] for path in Path("run").glob("*.ckpt")] == [6, 6]
    assert sorted(path.name for path in Path("run").glob("*/*")) == ["notes", "tmp1234"]


def test_removal_frees_the_name_and_keeps_other_files():
    plugin = CheckpointIO()
    plugin.save_checkpoint({"global_step": 1}, "run/a.ckpt")
    Path("run/a.ckpt/notes").write_text("mine")
    plugin.remove_checkpoint("run/a.ckpt")
    assert not os.path.exists("run/a.ckpt")
    assert [path.read_text() for path in Path("run").glob("*/*")] == ["mine"]


def test_home_directory_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    path = saved(Task(5), CheckpointIO(), path="~/a.ckpt")
    assert os.listdir() == ["home"]
    assert Task.load_from_checkpoint(path).hparams.width == 5
    for plugins in [], [CheckpointIO()]:
        resumed = trainer(*plugins)
        resumed.fit(Task(5), ckpt_path=path)
        assert resumed.ckpt_path == path


def test_fabric_reads_back_what_it_is_still_saving():
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO(asynchronous=True)])
    model, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    fabric.save("state.ckpt", {"model": fabric.setup(model), "step": 4})
    assert shardkeep.load("state.ckpt")["step"] == 4
    fabric.save("state.ckpt", {"model": fabric.setup(model), "step": 5})
    assert fabric.load("state.ckpt", {"model": fabric.setup(other)}) == {"step": 5}
    assert exact(other.state_dict()) == exact(model.state_dict())


def test_what_cannot_work_is_refused_before_training(monkeypatch):
    logger = CSVLogger("logs")
    logger._log_model = True  # The loggers of W&B and MLflow keep their option there.
    with pytest.raises(shardkeep.UnsupportedError, match="log_model=False"):
        trainer(CheckpointIO(), logger=logger).fit(Task())
    with pytest.raises(shardkeep.UnsupportedError, match="by itself"):
        trainer(AsyncCheckpointIO(CheckpointIO())).fit(Task())
    remote = trainer(CheckpointIO(), callbacks=[ModelCheckpoint("memory://run")])
    with pytest.raises(shardkeep.UnsupportedError, match="cannot save to a URL"):
        remote.fit(Task())
    assert remote.global_step == 0
    strategy = object.__new__(lightning.pytorch.strategies.DeepSpeedStrategy)
    strategy.checkpoint_io = CheckpointIO()
    with pytest.raises(shardkeep.UnsupportedError, match="Remove the plug-in"):
        strategy.connect(Task())

    monkeypatch.setattr(_patching, "_installed", {"lightning.fabric"})
    monkeypatch.delattr(ModelCheckpoint, "_link_checkpoint")
    with pytest.raises(shardkeep.UnsupportedError, match="_link_checkpoint, which Lightning"):
        CheckpointIO()
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.raises(shardkeep.UnsupportedError, match=r"is version 2\.4\.0"):
        CheckpointIO()


def test_fresh_process_loads_by_the_import_alone_and_trains_under_the_other_name():
    saved(Task(5), CheckpointIO())
    script(f"""
        import torch
        import shardkeep.lightning
        import lightning

        class Bare(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Linear(4, width))

        assert Bare.load_from_checkpoint("saved.ckpt").net[0].out_features == 5

        import pytorch_lightning
        from pytorch_lightning.demos.boring_classes import BoringModel

        plugins = [shardkeep.lightning.CheckpointIO(asynchronous=True)]
        trainer = pytorch_lightning.Trainer(plugins=plugins, max_steps=2, **{QUIET})
        trainer.fit(model := BoringModel())
        path = trainer.checkpoint_callback.best_model_path
        assert shardkeep.open(path).format == "shardkeep"
        assert BoringModel.load_from_checkpoint(path).layer.weight.equal(model.layer.weight)
    """)


def test_example_resumes(monkeypatch, capsys):
    for epochs in 2, 3:
        monkeypatch.setattr(sys, "argv", ["", "run", f"--epochs={epochs}"])
        runpy.run_path(str(harness.ROOT / "examples/lightning_resume.py"), run_name="__main__")
    assert "starting at step 16" in capsys.readouterr().out
    assert listing("run")["last.ckpt"][1] == 24
