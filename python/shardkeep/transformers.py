"""Makes transformers' Trainer and its subclasses save and resume with Shardkeep.

shardkeep.transformers.enable(trainer)
trainer.train(resume_from_checkpoint=True)
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from shardkeep._adapters import _libraries
from shardkeep._adapters._hugging_face import _accelerators
from shardkeep._adapters._trainer import _directory, _weights
from shardkeep._adapters._trainer._checkpoints import Save, Saves, Stored
from shardkeep._adapters._trainer._plan import Plan
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import note
from shardkeep._ranks._collectives import from_first_rank, merge_lists, together

__all__ = ["enable", "wait"]

_Trainer: Any = transformers.Trainer

# Trainer has no hook for saving or loading, so these are overridden.
_OVERRIDDEN = {
    "train": "self resume_from_checkpoint",
    "set_initial_training_values": "self args dataloader",
    "create_scheduler": "self num_training_steps",
    "_init_training_state": "self",
    "_prepare_for_training": "self",
    "_run_epoch": "self model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch "
    "trial ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
    "steps_trained_in_current_epoch",
    "_maybe_log_save_evaluate": "self",
    "_finalize_training": "self",
    "_get_output_dir": "self trial",
    "_save": "self output_dir state_dict",
    "_save_checkpoint": "self model trial",
    "_save_optimizer_and_scheduler": "self output_dir",
    "_save_scaler": "self output_dir",
    "_save_rng_state": "self output_dir",
    "_push_from_checkpoint": "self checkpoint_folder",
    "_load_from_checkpoint": "self resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "self checkpoint",
    "_load_rng_state": "self checkpoint",
    "_load_best_model": "self",
}
# These callbacks of transformers read a checkpoint only if the attribute says so.
_UPLOADS: dict[str, Callable[[Any], object]] = {
    "WandbCallback": lambda callback: getattr(callback, "_log_model", "checkpoint") == "checkpoint",
    "MLflowCallback": lambda callback: getattr(callback, "_log_artifacts", True),
    "TrackioCallback": lambda _: False,
    "SwanLabCallback": lambda _: False,
}


def enable(
    trainer: Any, *, wait_for_callbacks: bool = True, strict: bool = True, cast: bool = False
) -> None:
    """Makes `trainer` save its checkpoints in the background, and resume on any number of ranks.

    Call it on every rank, before `train`.

    Args:
        wait_for_callbacks: Whether a save must be on disk before a callback's `on_save` runs, or a
            subclass's `_save_checkpoint` goes on. Turn it off if none of yours touches the files.
        strict: As for `shardkeep.load`, when a checkpoint is loaded.
        cast: As for `shardkeep.load`, when a checkpoint is loaded.
    """
    if not isinstance(trainer, _Trainer):
        raise InvalidArgumentError(f"enable() takes a Trainer, not a {type(trainer).__name__}.")
    functions = {f"Trainer.{name}": parameters for name, parameters in _OVERRIDDEN.items()}
    _libraries.require(transformers, (5, 5), "5.17.0", functions)
    _accelerators.check(trainer.accelerator, trainer.args.save_on_each_node)
    if not isinstance(trainer, _Hooks):
        kind = type(trainer)
        # The hooks come below the subclass, so that its overrides still run around them.
        bases = (_Outermost, _Hooks) if kind is _Trainer else (_Outermost, kind, _Hooks)
        trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
        trainer._shardkeep = _Adapter(kind)
    trainer._shardkeep.waits_for_callbacks = wait_for_callbacks
    trainer._shardkeep.load_options = {"strict": strict, "cast": cast}


def wait(trainer: Any) -> None:
    """Waits until the last checkpoint is in place, as `train` does. This call is collective."""
    trainer._shardkeep.saves.wait()


class _Adapter:
    """What the hooks of one Trainer share."""

    def __init__(self, kind: type) -> None:
        self.subclasses = [each for each in kind.__mro__ if each not in _Trainer.__mro__]
        self.waits_for_callbacks = True
        self.load_options: dict[str, Any] = {}
        self.saves = Saves()
        self.save: Save | None = None  # The save whose files are being staged, if any.
        self.resumed: Stored | None = None
        self.plan: Plan | None = None
        self.last_step = -1  # The loop asks twice at this step whether to save, if an epoch ends.
        self.is_epoch_over = False
        self.is_in_loop = False
        self.has_said_why_it_waits = False
        self.jit_managers: dict[Any, Any] = {}

    def overriding(self, *names: str) -> list[type]:
        """Returns the user's subclasses of Trainer that define one of the methods `names`."""
        return [each for each in self.subclasses if vars(each).keys() & names]

    def unknown_saver(self) -> type | None:
        """Returns a subclass other than TRL's that overrides `_save_checkpoint`."""
        overriding = self.overriding("_save_checkpoint")
        return next((kind for kind in overriding if not kind.__module__.startswith("trl.")), None)

    def reader(self, trainer: Any) -> str | None:
        """Names code that may expect the checkpoint on disk as soon as Trainer has saved."""
        if not self.waits_for_callbacks:
            return None
        if (kind := self.unknown_saver()) is not None:
            return f"{kind.__name__}._save_checkpoint"
        for callback in trainer.callback_handler.callbacks:
            method = getattr(callback.on_save, "__func__", None)
            owner = getattr(method, "__qualname__", "").partition(".")[0]
            is_theirs = getattr(method, "__module__", "").startswith("transformers.integrations.")
            if method is not TrainerCallback.on_save and (
                not is_theirs or owner not in _UPLOADS or _UPLOADS[owner](callback)
            ):
                return f"{type(callback).__name__}.on_save"
        return None

    @contextlib.contextmanager
    def saving(self, trainer: Any, trial: Any) -> Iterator[None]:
        """Stages what the enclosed code writes for a checkpoint, and then saves the state."""
        if self.save is not None:
            yield
            return
        self.save = save = self.saves.begin(trainer, trainer._get_output_dir(trial))
        try:
            yield
        finally:
            self.save = None
        self.saves.finish(trainer, save, self.plan, self.is_epoch_over)
        # Callbacks such as a logger's may be on one rank only.
        readers = merge_lists(lambda: {"": [r] if (r := self.reader(trainer)) else []})[""]
        if readers and trainer.args.should_save and not self.has_said_why_it_waits:
            self.has_said_why_it_waits = True
            note(
                f"training waits for each save, since {readers[0]} may read it. If that touches "
                "none of the checkpoint's files, give enable() wait_for_callbacks=False."
            )
        args = trainer.args
        pushes = args.push_to_hub and args.hub_strategy != "end"
        if readers or pushes or not self.is_in_loop or trainer.control.should_training_stop:
            self.saves.wait()
        if pushes:
            trainer._push_from_checkpoint(save.path)


class _Outermost(_Trainer):  # type: ignore[misc]
    """The override that `enable` puts around those of the user's subclass."""

    _shardkeep: _Adapter

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Begins the save early, so that it includes the files which TRL's trainers write into
        it.
        """
        adapter = self._shardkeep
        is_known = adapter.unknown_saver() is None
        with adapter.saving(self, trial) if is_known else contextlib.nullcontext():
            super()._save_checkpoint(model, trial, *args, **kwargs)


class _Hooks(_Trainer):  # type: ignore[misc]
    """The overrides that `enable` puts between Trainer and the user's subclass."""

    _shardkeep: _Adapter

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Finds the checkpoint to resume from, and then trains as Trainer does."""
        adapter, path, run = self._shardkeep, resume_from_checkpoint, self.args.output_dir
        adapter.saves.wait()
        if path:
            together(lambda: _directory.clear(run) if self.args.should_save else None)
        if path is True:
            path = from_first_rank(lambda: _directory.newest(os.fspath(run)))
        adapter.resumed = Stored(os.fspath(path), adapter.load_options) if path else None
        # Ranks get SIGTERM at different moments, and would each save at another point of the step.
        callbacks = self.callback_handler.callbacks
        adapter.jit_managers = {
            each: each.jit_manager for each in callbacks if isinstance(each, JITCheckpointCallback)
        }
        for callback in adapter.jit_managers:
            callback.jit_manager = None
        try:
            return super().train(path, *args, **kwargs)
        finally:
            adapter.resumed = None
            self._return_jit_managers()
            adapter.saves.join()  # After an exception, the program may go on with a new Trainer.

    def _return_jit_managers(self) -> None:
        """Gives the just-in-time checkpoint callbacks back the managers that `train` has taken."""
        for callback, manager in self._shardkeep.jit_managers.items():
            callback.jit_manager = manager

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        adapter = self._shardkeep
        values = super().set_initial_training_values(args, dataloader)
        adapter.plan = Plan(self, dataloader, values)
        if adapter.resumed is not None:
            adapter.resumed.resume(adapter.plan)
        return adapter.plan.values()

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        start, plan = super()._init_training_state(*args, **kwargs), self._shardkeep.plan
        return (plan and plan.start) or start

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        plan = self._shardkeep.plan
        if plan is None or plan.schedule_steps is None or self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, *args, **kwargs)
        scheduler = super().create_scheduler(plan.schedule_steps, *args, **kwargs)
        if isinstance(scheduler, LambdaLR):
            scheduler.lr_lambdas = [plan.stretched(each) for each in scheduler.lr_lambdas]
        return scheduler

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        self._shardkeep.saves.frozen(self)
        return prepared

    def _run_epoch(self, **options: Any) -> None:
        adapter, step = self._shardkeep, self.state.global_step
        plan, is_first = adapter.plan, options["epoch"] == options["epochs_trained"]
        if plan is not None:
            batch = options["steps_trained_in_current_epoch"] if is_first else 0
            plan.begin_epoch(options["epoch"], step, batch)
            if is_first and plan.start is not None and adapter.resumed is not None:
                adapter.resumed.restore_generators(self)
                options["steps_in_epoch"] = plan.batches_in_first_epoch or options["steps_in_epoch"]
        adapter.last_step, adapter.is_epoch_over = step, False
        super()._run_epoch(**options)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Runs Trainer's work after a step, and saves and stops if any rank has had SIGTERM."""
        adapter, step = self._shardkeep, self.state.global_step
        # A job that stops inside an epoch also calls on_epoch_end.
        is_cut_short = self.control.should_training_stop and self.state.epoch % 1 != 0
        adapter.is_epoch_over = step == adapter.last_step and not is_cut_short
        adapter.last_step = step
        managers = [each for each in adapter.jit_managers.values() if each is not None]
        is_stopping = bool(managers) and bool(
            merge_lists(
                lambda: {"": ["stop" for each in managers if each.is_checkpoint_requested]}
            )[""]
        )
        adapter.is_in_loop = True
        try:
            super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            adapter.is_in_loop = False
        for manager in managers if is_stopping else ():
            manager.is_checkpoint_requested = False
        if is_stopping and not self.control.should_training_stop:
            self.control.should_training_stop = True
            self._save_checkpoint(self.model, None)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._shardkeep.saves.wait()
        self._return_jit_managers()
        return super()._finalize_training(*args, **kwargs)

    def _get_output_dir(self, trial: Any) -> Any:
        save = self._shardkeep.save
        return super()._get_output_dir(trial) if save is None else os.path.dirname(save.staged)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        adapter = self._shardkeep
        with adapter.saving(self, trial):
            save = adapter.save
            assert save is not None
            names = "save_model", "_save"
            has_own = bool(adapter.overriding(*names) or vars(self).keys() & names)
            bare = _accelerators.bare_model(self.accelerator, self.model)
            save.write_weights = _weights.begin(self, bare, save.staged, save.frozen, has_own)
            with _libraries.replaced(self, "save_model", lambda *_, **__: None):
                super()._save_checkpoint(model, trial)
            self._note_best_checkpoint(save)

    def _note_best_checkpoint(self, save: Save) -> None:
        """Corrects the path of the best checkpoint, which Trainer has sought among the staged
        ones.
        """
        state = self.state
        if state.best_global_step and self.args.save_strategy != "no":
            best = os.path.join(save.run, _directory.name_of(state.best_global_step))
            if best == save.path or from_first_rank(lambda: "yes" * os.path.exists(best)):
                state.best_model_checkpoint = best
        path = os.path.join(save.staged, _directory.STATE_FILE)
        together(lambda: state.save_to_json(path) if self.args.should_save else None)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._shardkeep.save is None:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if self._shardkeep.save is None:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._shardkeep.save is None:
            super()._save_rng_state(output_dir)
        elif self.args.should_save:
            # Without the adapter, Trainer would resume these weights with a new optimizer, and say
            # nothing. But it also loads one of these files, and then fails on the function's name.
            for name in ("rng_state.pth", "rng_state_0.pth"):
                torch.save(enable, os.path.join(output_dir, name))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._shardkeep.save is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _stored(self, path: str) -> Stored:
        """Returns the checkpoint at `path`, which is the one being resumed if the paths are
        equal.
        """
        adapter = self._shardkeep
        if adapter.resumed is not None and adapter.resumed.path == os.fspath(path):
            return adapter.resumed
        return Stored(os.fspath(path), adapter.load_options)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        frozen = self._shardkeep.saves.frozen(self)
        if (stored := self._stored(resume_from_checkpoint)).is_native:
            stored.load_model(self.model if model is None else model, frozen)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and (stored := self._stored(checkpoint)).is_native:
            stored.load_training_state(self)
        elif self.args.device.type == "cpu":
            # With several ranks, Trainer would map the optimizer to "cpu:0", which torch refuses.
            with _libraries.replaced(self.args, "distributed_state", None):
                super()._load_optimizer_and_scheduler(checkpoint)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._stored(checkpoint).restore_generators(self):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if (stored := self._stored(self.state.best_model_checkpoint)).is_native:
            stored.load_model(self.model, None)
        else:
            super()._load_best_model()
