"""Finds a Trainer's place in its data and its schedule, even if the size of a step has changed.

Trainer finds the epoch and the batch by dividing the step. That holds only while each step has had
the same number of samples, so a checkpoint records them instead.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from transformers.trainer_utils import has_length

from shardkeep._adapters._hugging_face import _batches, _positions
from shardkeep._adapters._hugging_face._positions import Position, Tracker
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._state._loaders import job_size

_RESTART_ADVICE = "set ignore_data_skip=True"


@dataclasses.dataclass
class Progress:
    """How far the training has come. It is the same on all ranks, and is stored as a dict."""

    step: int
    epoch: int
    is_epoch_over: bool  # Its evaluation and the callbacks' on_epoch_end have run.
    step_size: tuple[int, int, int]  # The ranks, the size of a batch, and the accumulation.
    steps_per_epoch: int
    # The job has taken this many more steps than it would have with steps of the present size.
    extra_steps: int = 0
    # The schedule counts steps of the size that the run began with, of which an epoch has so many.
    schedule_steps_per_epoch: float = 0
    schedule_step: float = 0
    # The step and the schedule's step at the last change of size.
    schedule_origin: tuple[int, float] = (0, 0)


class Plan:
    """The epochs and steps of one call of train(). All ranks compute the same plan."""

    def __init__(self, trainer: Any, loader: Any, values: tuple[Any, ...]) -> None:
        """Makes the plan from `values`, which Trainer's set_initial_training_values() returns."""
        self._args, self._loader, self._values = trainer.args, loader, values
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._steps_per_epoch: int = values[1]
        self.tracker: Tracker | None = _positions.follow(loader)
        self._step_size = job_size(), trainer._train_batch_size, self._accumulation
        self._extra_steps = 0
        self._schedule_steps_per_epoch: float = self._steps_per_epoch
        self._origin: tuple[int, float] = 0, 0
        self.start: tuple[int, int] | None = None  # The epoch and batch, unless Trainer finds them.
        self.batches_in_first_epoch: int | None = None
        self._epoch = self._first_step = self._first_batch = 0

    def resume(self, saved: Progress, position: Position | None, path: str) -> None:
        """Goes on from the `saved` progress and the loader's `position`, of the checkpoint at
        `path`.
        """
        if position is None or self.tracker is None:
            if saved.step_size != self._step_size and not self._args.ignore_data_skip:
                raise InvalidArgumentError(
                    f"{path}: the number of ranks, the size of a batch or the accumulation has "
                    f"changed from {saved.step_size} to {self._step_size}, and this data loader "
                    "does not say which samples are left. Resume with those that saved it. To "
                    f"begin an epoch again, and so repeat its samples, {_RESTART_ADVICE}."
                )
            return
        has_moved = saved.step_size != self._step_size
        has_moved |= position.batching != _batches.batching_of(self._loader)
        if self._args.max_steps < 0 or self._is_sized():
            has_other_data = saved.steps_per_epoch != self._steps_per_epoch
            if has_other_data and not has_moved and saved.schedule_origin[0] == 0:
                return
            has_moved |= has_other_data
        epoch = saved.epoch
        if position.is_inside_epoch and not saved.is_epoch_over:
            if self._args.ignore_data_skip:
                position = position.at_start()
            elif has_moved:
                position = self._moved(position, path)
        if position.is_finished or saved.is_epoch_over:
            goes_on = self._args.max_steps < 0 or saved.step < self._args.max_steps
            if goes_on and not saved.is_epoch_over and not self._args.ignore_data_skip:
                # The epoch runs without batches, for its evaluation and its on_epoch_end.
                position.batches = self._steps_per_epoch * self._accumulation
            else:
                epoch, position = epoch + 1, position.at_start()
        self.start = epoch, position.batches
        if position.first_sample and not position.is_finished and self._is_sized():
            self.batches_in_first_epoch = position.first_batch + self._batches_from(position)
        self._schedule_steps_per_epoch = saved.schedule_steps_per_epoch
        if has_moved:
            done = epoch * self._steps_per_epoch + position.batches // self._accumulation
            self._extra_steps, self._origin = saved.step - done, (saved.step, saved.schedule_step)
        else:
            self._extra_steps, self._origin = saved.extra_steps, saved.schedule_origin
        self.tracker.resume(position, path, _RESTART_ADVICE)

    def _is_sized(self) -> bool:
        return bool(has_length(self._loader))

    def _batches_from(self, position: Position) -> int:
        """Returns how many batches are left after the samples that `position` has taken."""
        with _batches.starting_at(self._loader, position.first_sample, 0):
            return len(self._loader)

    def _moved(self, position: Position, path: str) -> Position:
        """Returns `position` for batches of the present size.

        The batches that are left are numbered so that the epoch's last step takes the last of them.
        """
        _positions.check_can_move(position, self._loader, path, _RESTART_ADVICE)
        moved = dataclasses.replace(position.at_start(), first_sample=position.samples)
        moved.batching = _batches.batching_of(self._loader)
        if moved.batching[0] != position.batching[0]:
            moved.draws_at_start = None
        if self._is_sized():
            steps_left = math.ceil(self._batches_from(moved) / self._accumulation)
            moved.first_batch = (self._steps_per_epoch - steps_left) * self._accumulation
            moved.batches, moved.is_finished = moved.first_batch, steps_left == 0
        return moved

    def values(self) -> tuple[Any, ...]:
        """Returns Trainer's values, with the steps or the epochs that finish the run."""
        epochs, *middle, _ = self._values
        if self._args.max_steps > 0 and self._is_sized():
            epochs = math.ceil((self._max_steps - self._extra_steps) / self._steps_per_epoch)
        return epochs, *middle, self._max_steps

    @property
    def _max_steps(self) -> int:
        return int(self._values[-1]) + (self._extra_steps if self._args.max_steps < 0 else 0)

    @property
    def schedule_steps(self) -> int | None:
        """Returns the length of the schedule, if that is not the run's number of steps."""
        if self._args.max_steps > 0 or self._origin[0] == 0:
            return None
        return math.ceil(float(self._args.num_train_epochs) * self._schedule_steps_per_epoch)

    def _schedule_step(self, step: int) -> float:
        """Returns the schedule's step at `step`. What is left of it is spread over the steps
        left.
        """
        if (length := self.schedule_steps) is None:
            return step
        first, at = self._origin
        return at + (step - first) * (length - at) / max(self._max_steps - first, 1)

    def stretched(self, factor: Callable[[Any], float]) -> Callable[[int], float]:
        """Returns the learning-rate `factor` as a function of the job's step, and not the
        schedule's.
        """
        return lambda step: factor(max(self._schedule_step(step), 0))

    def begin_epoch(self, epoch: int, step: int, batch: int) -> None:
        """Notes that `epoch` begins, or goes on, at `step` and `batch`."""
        self._epoch, self._first_step, self._first_batch = epoch, step, batch

    def progress(self, step: int, is_epoch_over: bool) -> Progress:
        return Progress(
            step,
            self._epoch,
            is_epoch_over,
            self._step_size,
            self._steps_per_epoch,
            self._extra_steps,
            self._schedule_steps_per_epoch,
            self._schedule_step(step),
            self._origin,
        )

    def position(self, step: int) -> Position | None:
        """Returns the loader's position after the batches that were trained on up to `step`.

        A callback may save inside a step, whose batches are fetched but not trained on.
        """
        if self.tracker is None:
            return None
        position = self.tracker.position()
        trained = self._first_batch + (step - self._first_step) * self._accumulation
        if step == self._first_step and not self._first_batch and not position.first_sample:
            return position.at_start()
        if trained < position.batches:
            position.batches, position.is_finished = trained, False
        return position

    def resume_from_state(self, state: Any, ranks: int, path: str) -> None:
        """Goes on from a checkpoint of Trainer's own, which has only the fraction of its epoch."""
        size = ranks, state.train_batch_size or self._step_size[1], self._accumulation
        if size == self._step_size:
            return
        saved = Progress(state.global_step, int(state.epoch), False, size, 0)
        order = _batches.order_of(self._loader) if self.tracker else None
        is_plain = self._args.parallelism_config is None and not getattr(
            self._args.accelerator_config, "split_batches", False
        )
        # No generator of a sampler is in such a checkpoint.
        if not order or "generator" in order or _batches.is_stream(self._loader) or not is_plain:
            self.resume(saved, None, path)
            return
        per_batch = ranks * size[1]
        rounded = math.floor if self._args.dataloader_drop_last else math.ceil
        batches = round(state.epoch % 1 * rounded(len(self._loader.dataset) / per_batch))
        saved.schedule_step = state.global_step
        saved.schedule_steps_per_epoch = state.global_step / state.epoch if state.epoch else 0
        if self._args.max_steps < 0 and state.num_train_epochs == self._args.num_train_epochs:
            saved.schedule_steps_per_epoch = state.max_steps / state.num_train_epochs
        self.resume(saved, Position((ranks, per_batch), order, batches=batches), path)
