"""The hooks that make a Trainer go on with the batches and the random numbers that were next."""

import contextlib
import copy
import sys
import weakref
from typing import Any

from shardkeep._adapters._libraries import replaced
from shardkeep._adapters._lightning import _files, _rank_state, _waiting
from shardkeep._adapters._lightning._job import job_of
from shardkeep._adapters._lightning._patching import FABRIC, TRAINER, Hook, hook, plugin_of

_CONNECTOR = "trainer.connectors.checkpoint_connector:_CheckpointConnector"

# Each fetcher of training batches leads to a weak reference to its Trainer.
_trainers: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@hook(TRAINER, "loops.fit_loop:_select_data_fetcher")
def _make_fetcher(original: Hook, trainer: Any, stage: Any) -> Any:
    """Keeps a resume from reading ahead until it knows whether the loaders start a new epoch."""
    fetcher, job = original(trainer, stage), job_of(trainer)
    job.before_fetch, job.last_positions, job.owes_batch = None, None, False
    if plugin_of(trainer.strategy):
        _trainers[fetcher] = weakref.ref(trainer)
    if job.was_exhausted is not None and getattr(fetcher, "prefetch_batches", 0) == 1:
        job.owes_batch, fetcher.prefetch_batches = True, 0
    return fetcher


@hook(TRAINER, "loops.fetchers:_DataFetcher.__next__")
def _fetch(original: Hook, fetcher: Any) -> Any:
    """Notes the positions before Lightning reads a batch ahead, which no save may count.

    It does that in a loader without a length.
    """
    trainer = _trainers[fetcher]() if fetcher in _trainers else None
    if trainer is None:
        return original(fetcher)
    job, reads_ahead = job_of(trainer), fetcher.length is None and hasattr(fetcher, "batches")
    if reads_ahead and (positions := fetcher.combined_loader._state_dicts()):
        job.before_fetch = copy.deepcopy(positions), _rank_state.generators(trainer)
    job.has_run_dry = False
    try:
        return original(fetcher)
    except StopIteration:
        job.has_run_dry = True
        raise


@hook(TRAINER, "loops.fit_loop:_FitLoop.on_save_checkpoint")
def _save_positions(original: Hook, loop: Any) -> Any:
    """Makes Lightning save the positions after the last batch that was trained on."""
    if not plugin_of(loop.trainer.strategy) or loop._combined_loader is None:
        return original(loop)
    positions = _rank_state.trained_positions(loop.trainer)
    with replaced(loop._combined_loader, "_state_dicts", lambda: positions):
        return original(loop)


@hook(TRAINER, f"{_CONNECTOR}.resume_start")
def _resume_start(
    original: Hook, connector: Any, checkpoint_path: Any = None, weights_only: bool | None = None
) -> None:
    """Takes this rank's own positions and generators from the checkpoint that was read."""
    trainer = connector.trainer
    plugin, job = plugin_of(trainer.strategy), job_of(trainer)
    job.own = job.was_exhausted = None
    if plugin and checkpoint_path:
        _waiting.on_all_ranks(trainer.strategy)
    original(connector, checkpoint_path, weights_only)
    checkpoint = connector._loaded_checkpoint
    if checkpoint_path and (plugin or _files.is_native(checkpoint_path)):
        resized = plugin.resized_loaders if plugin else "refuse"
        path = _files.local(checkpoint_path)
        job.own, job.was_exhausted = _rank_state.take_own(checkpoint, path, trainer, resized)


@hook(TRAINER, f"{_CONNECTOR}.restore")
def _restore_after_tuning(original: Hook, connector: Any, *arguments: Any, **keywords: Any) -> None:
    """Keeps the generators as they are when the tuner puts the weights back."""
    original(connector, *arguments, **keywords)
    job = job_of(connector.trainer)
    job.own = job.was_exhausted = None


@hook(TRAINER, "loops.fit_loop:_FitLoop._load_combined_loader_states")
def _load_positions(original: Hook, loop: Any) -> None:
    """Sets the saved epoch and its generators, from which a loader draws its order again."""
    trainer, job = loop.trainer, job_of(loop.trainer)
    if job.own is not None:
        _rank_state.rewind(job.own, trainer)
        set_epoch = sys.modules[original.__module__]._set_sampler_epoch
        for loader in _rank_state.train_loaders(trainer):
            set_epoch(loader, loop.epoch_progress.current.processed)
    if plugin_of(trainer.strategy):
        job.epoch_start = _rank_state.generators(trainer)
    if job.was_exhausted is not None and not loop.restarting:
        # Lightning drops the positions at the end of an epoch, but a stream goes on from there.
        _rank_state.carry_over(trainer, loop._combined_loader_states_to_load, job.was_exhausted)
    original(loop)


@hook(FABRIC, "utilities.distributed:_DatasetSamplerWrapper.reset")
def _draw_order(original: Hook, wrapper: Any) -> None:
    _rank_state.before_wrapper_draws(wrapper)
    original(wrapper)


@hook(TRAINER, "loops.fit_loop:_FitLoop.on_advance_start")
def _start_epoch(original: Hook, loop: Any) -> None:
    """Restores the generators, now that the Trainer has drawn all that it draws at its start."""
    job = job_of(loop.trainer)
    job.is_resumed_epoch, job.was_exhausted = job.was_exhausted is not None, None
    own, job.own = job.own, None
    job.redraw = own and own.get("before_fetch")
    if own is not None:
        _rank_state.restore(own, loop.trainer)
    original(loop)


@hook(TRAINER, "loops.training_epoch_loop:_TrainingEpochLoop.on_run_start")
def _start_batches(original: Hook, loop: Any, data_fetcher: Any) -> None:
    """Makes a resumed epoch start its iterator as an unbroken run does, with the same seed."""
    trainer, job = loop.trainer, job_of(loop.trainer)
    progress, owed, job.owes_batch = loop.batch_progress, job.owes_batch, False
    if owed:
        data_fetcher.prefetch_batches = 1
    if job.is_resumed_epoch and loop.restarted_on_train_batch_end and progress.is_last_batch:
        # Lightning has counted the epoch as ended, but resets these only if it knows its length.
        for each in progress, loop.scheduler_progress, loop.automatic_optimization.optim_progress:
            each.reset_on_run()
    fetched = progress.current.ready
    if trainer.current_epoch > 0 and not fetched:
        if plugin_of(trainer.strategy):
            job.epoch_start = _rank_state.generators(trainer)
        if job.is_resumed_epoch and all(
            map(_rank_state.can_start_again, _rank_state.train_loaders(trainer))
        ):
            iter(data_fetcher)
            owed = False
    elif job.is_resumed_epoch and fetched and loop._num_ready_batches_reached():
        # Under max_steps, Lightning would add a batch to an epoch that had ended.
        data_fetcher.done, owed = True, False
    if owed and data_fetcher.length is None:
        with _rank_state.drawing_from(job.redraw, trainer), contextlib.suppress(StopIteration):
            data_fetcher.batches.append(next(data_fetcher))
    original(loop, data_fetcher)
