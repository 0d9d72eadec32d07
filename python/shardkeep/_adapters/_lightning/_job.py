"""What the hooks remember about one Trainer."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Job:
    own: dict[str, Any] | None = None  # The generators that a resume is still to set.
    epoch_start: dict[str, Any] | None = None  # The generators before this epoch's iterator.
    # The positions and the generators before the batch that Lightning has read ahead.
    before_fetch: tuple[list[Any], dict[str, Any]] | None = None
    last_positions: list[Any] | None = None  # Lightning resets the loaders when training ends.
    has_run_dry: bool = False  # The latest fetch found no batch.
    was_exhausted: bool | None = None  # This is None unless a resume has positions that fit.
    owes_batch: bool = False  # A resume has put off reading ahead.
    redraw: dict[str, Any] | None = None  # The generators with which that batch is read.
    is_resumed_epoch: bool = False
    is_saving: bool = False
    is_requeuing: bool = False
    requeue: Callable[[], None] | None = None  # SLURM's signal came during a save.


_jobs: "weakref.WeakKeyDictionary[Any, Job]" = weakref.WeakKeyDictionary()


def job_of(trainer: Any) -> Job:
    return _jobs.setdefault(trainer, Job())
