"""Keeps what the hooks have to remember about each Trainer."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Job:
    """The state that the hooks keep for one Trainer."""

    # This rank's record from the checkpoint, until a resume has set its generators.
    own: dict[str, Any] | None = None
    epoch_start: dict[str, Any] | None = None  # The generators before this epoch's iterator.
    # The positions and the generators before the batch that Lightning has read ahead.
    before_fetch: tuple[list[Any], dict[str, Any]] | None = None
    # The loaders' positions at the end of training, when Lightning resets them.
    last_positions: list[Any] | None = None
    has_run_dry: bool = False  # The latest fetch found no batch.
    # Whether the loaders were exhausted at the save, or None unless a resume has positions that
    # fit.
    was_exhausted: bool | None = None
    owes_batch: bool = False  # A resume has put off reading ahead.
    redraw: dict[str, Any] | None = None  # The generators with which that batch is read.
    is_resumed_epoch: bool = False
    is_saving: bool = False
    is_requeuing: bool = False
    # The handler of SLURM's signal, if that came during a save.
    requeue: Callable[[], None] | None = None


_jobs: "weakref.WeakKeyDictionary[Any, Job]" = weakref.WeakKeyDictionary()


def job_of(trainer: Any) -> Job:
    return _jobs.setdefault(trainer, Job())
