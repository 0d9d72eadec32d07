"""Saves and loads the checkpoints of one transformers Trainer. The methods are collective."""

import dataclasses
import fnmatch
import os
from collections.abc import Callable
from typing import Any

from transformers import TrainerState
from transformers.trainer_utils import rotate_checkpoints

from shardkeep import _core
from shardkeep._adapters._hugging_face import _accelerators, _frozen, _reseeding
from shardkeep._adapters._hugging_face._frozen import Digests, FrozenWeights
from shardkeep._adapters._hugging_face._positions import Position
from shardkeep._adapters._pending_save import PendingSave
from shardkeep._adapters._trainer import _directory
from shardkeep._adapters._trainer._directory import STATE_FILE
from shardkeep._adapters._trainer._plan import Plan, Progress
from shardkeep._base._errors import CorruptError
from shardkeep._base._remedies import NO_KEYWORDS, Wording, worded_by
from shardkeep._generators import Rng
from shardkeep._load import load
from shardkeep._markers import PerRank
from shardkeep._ranks._collectives import from_first_rank, together
from shardkeep._save import async_save
from shardkeep._state._loaders import job_size

_LOADING = Wording(elsewhere=dict.fromkeys(("strict", "cast"), "shardkeep.transformers.enable()"))


class Save:
    """One checkpoint, from when Trainer writes its small files until it has been handed over."""

    def __init__(self, run: str, step: int, frozen: Digests) -> None:
        self.run, self.name, self.frozen = run, _directory.name_of(step), frozen
        self.path = os.path.join(run, self.name)
        self.staged = os.path.abspath(os.path.join(_directory.staging(run), self.name))
        self.write_weights: Callable[[], None] | None = None


class Saves:
    """The saves of one Trainer, of which at most one is in flight."""

    def __init__(self) -> None:
        self._in_flight: PendingSave | None = None
        self._frozen: FrozenWeights | None = None

    def frozen(self, trainer: Any) -> FrozenWeights:
        """Returns the model's frozen weights. The first call must precede any training or load."""
        model = _accelerators.bare_model(trainer.accelerator, trainer.model)
        if self._frozen is None or self._frozen.model is not model:
            self._frozen = FrozenWeights(model)
        return self._frozen

    def wait(self) -> None:
        """Returns once the last checkpoint is in its place, and the older ones are rotated."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            together(in_flight.wait)

    def join(self) -> None:
        """Waits for this rank's part of the last save. It is not collective, and never raises."""
        if self._in_flight is not None:
            self._in_flight.join()

    def begin(self, trainer: Any, run: str) -> Save:
        """Waits for the last save, and makes the staging directory for the next."""
        self.wait()
        save = Save(run, trainer.state.global_step, self.frozen(trainer).unchanged())

        def prepare() -> None:
            if trainer.args.should_save:
                _directory.clear(run)
                os.makedirs(save.staged)

        together(prepare)
        return save

    @worded_by(NO_KEYWORDS)
    def finish(self, trainer: Any, save: Save, plan: Plan | None, is_epoch_over: bool) -> None:
        """Starts to write the state, and returns once it is copied.

        Rank 0 then moves the checkpoint into its place in the background, and removes older ones.
        """
        args, handle = trainer.args, None
        state: dict[str, Any] = {"model": trainer.model_wrapped}
        if not args.save_only_model:
            state |= _training_state(trainer) | {"rng": Rng()}
            state |= _place(plan, trainer.state.global_step, is_epoch_over)
            state["frozen"] = save.frozen
        is_weights_only = args.save_only_model
        if save.write_weights is not None or not is_weights_only:
            exclude = _frozen.patterns("model", save.frozen)
            handle = async_save(state, save.staged, exclude=exclude)
        run, limit = os.path.abspath(save.run), args.save_total_limit
        best = trainer.state.best_model_checkpoint
        best = best and os.path.join(run, os.path.basename(os.path.normpath(best)))

        def publish() -> None:
            if save.write_weights is not None:
                save.write_weights()
                if is_weights_only:
                    _core.remove_checkpoint(os.fsencode(save.staged))
            _directory.publish(run, save.name)
            rotate_checkpoints(run, limit, best, use_mtime=True)

        self._in_flight = PendingSave(save.path, handle, publish if args.should_save else None)


def _training_state(trainer: Any) -> dict[str, Any]:
    """Returns the optimizer, the scheduler, any scaler, and any parameters outside the model."""
    state = {
        "optimizer": _accelerators.bare_optimizer(trainer.optimizer),
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        "beside": _trained_beside_model(trainer) or None,
    }
    return {key: value for key, value in state.items() if value is not None}


def _trained_beside_model(trainer: Any) -> list[Any]:
    """Returns the optimizer's parameters that are not the model's, such as those of a loss."""
    trainer.model_wrapped.state_dict()  # FSDP2 then shows the shards that an optimizer has.
    inside = set(map(id, trainer.model_wrapped.parameters()))
    groups = getattr(trainer.optimizer, "param_groups", ())
    return [each for group in groups for each in group["params"] if id(each) not in inside]


def _place(plan: Plan | None, step: int, is_epoch_over: bool) -> dict[str, Any]:
    """Returns the entries that say where in its data and its schedule the run is at `step`."""
    if plan is None:
        return {"progress": None, "position": PerRank(None)}
    position = plan.position(step)
    return {
        "progress": dataclasses.asdict(plan.progress(step, is_epoch_over)),
        "position": PerRank(position and vars(position)),
    }


class Stored:
    """A checkpoint to load from, which may be Shardkeep's or Trainer's own."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self.path, self._options = path, options
        self.is_native = bool(from_first_rank(lambda: "yes" * _directory.is_native(path)))
        self.has_restored_generators = False

    @worded_by(_LOADING)
    def _load(self, state: dict[str, Any], **options: Any) -> dict[str, Any]:
        try:
            load(state, self.path, **options)
        except CorruptError as error:
            raise CorruptError(
                f"{error.message} To go on from an earlier checkpoint, give its path as "
                "resume_from_checkpoint, and move this one out of the output directory.",
                remedies=error.remedies,
            ) from None
        return state

    def load_model(self, model: Any, frozen: FrozenWeights | None) -> None:
        """Loads the weights into `model`. With `frozen`, it first checks those that are not
        stored.
        """
        left_out = self._load({"frozen": None})["frozen"]
        if frozen is not None:
            frozen.check(self.path, left_out)
        self._load(
            {"model": model},
            exclude=_frozen.patterns("model", left_out),
            take_first=_accelerators.buffer_patterns("model", model),
            **self._options,
        )

    def load_training_state(self, trainer: Any) -> None:
        state = _training_state(trainer)
        if "scaler" in state and not _accelerators.has_scaler(self.path):
            del state["scaler"]
        # The model gives its names to the optimizer's parameters.
        self._load(
            state | {"model": trainer.model_wrapped},
            exclude="model.*",
            take_first="beside.*",
            **self._options,
        )

    def _ranks_of_trainers_own(self) -> int:
        """Returns how many ranks saved a checkpoint of Trainer's own, or else the job's number."""

        def count() -> str:
            names = os.listdir(self.path)
            return str(
                len(fnmatch.filter(names, "rng_state_*.pth")) or names.count("rng_state.pth")
            )

        return int(from_first_rank(count)) or job_size()

    def resume(self, plan: Plan) -> None:
        """Makes `plan` go on from this checkpoint's place in the data."""
        if not self.is_native:
            state = TrainerState.load_from_json(os.path.join(self.path, STATE_FILE))
            plan.resume_from_state(state, self._ranks_of_trainers_own(), self.path)
            return
        place = self._load({"progress": None, "position": PerRank(None)}, take_first="position*")
        if place["progress"] is not None:
            position = place["position"].value
            plan.resume(Progress(**place["progress"]), position and Position(**position), self.path)

    def restore_generators(self, trainer: Any) -> bool:
        """Sets the global generators, or returns False if that is left to Trainer."""
        replica = _accelerators.replica_of(trainer.accelerator)
        if self.has_restored_generators:
            return True
        if self.is_native:
            _reseeding.restore(self.path, replica)
        elif self._ranks_of_trainers_own() != job_size():
            _reseeding.reseed_anew(self.path, replica)
        else:
            return False
        self.has_restored_generators = True
        return True
