"""Saves and restores each rank's own random generators and positions of loaders in a Trainer.

Lightning saves no generator, and gives rank 0's positions to all ranks, however many there are.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist

from shardkeep import _checkpoint
from shardkeep._adapters._lightning import _files
from shardkeep._adapters._lightning._job import job_of
from shardkeep._adapters._lightning._packing import RANKS, Keys, find, put
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._generators import Rng
from shardkeep._state import _loaders, _nesting
from shardkeep._state._names import child

_TRAIN_LOADERS = ("loops", "fit_loop", "state_dict", "combined_loader")
_BATCHES = ("loops", "fit_loop", "epoch_loop.batch_progress")

# For each of `_wrappers`, the generators' states from which it drew this epoch's order.
_drawn_from: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
# The wrappers that must draw a saved epoch's order again.
_redrawing: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _at(value: Any, keys: Keys) -> Any:
    """Returns the value that `keys` lead to in nested dicts, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _positions(checkpoint: dict[str, Any]) -> list[tuple[Keys, Any]]:
    """Returns the loaders' positions in `checkpoint`, each with the keys that lead to it.

    They are those that Lightning has collected, and torchdata's in any other state.
    """
    collected = _at(checkpoint, _TRAIN_LOADERS)
    others = {key: item for key, item in checkpoint.items() if key not in ("loops", RANKS)}
    return [(_TRAIN_LOADERS, collected)] * bool(collected) + [*find(others, _loaders.is_position)]


def train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _samplers(trainer: Any) -> list[Any]:
    loaders = train_loaders(trainer)
    owners = [*loaders, *(getattr(each, "batch_sampler", None) for each in loaders)]
    return [getattr(each, "sampler", None) for each in owners]


def _wrappers(trainer: Any) -> list[Any]:
    """Returns the data sets of indices by which Lightning distributes samplers it does not know."""
    datasets = (getattr(sampler, "dataset", None) for sampler in _samplers(trainer))
    return [each for each in datasets if type(each).__name__ == "_DatasetSamplerWrapper"]


def _generators_of(owners: list[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in owners)
    return [each for each in found if isinstance(each, torch.Generator)]


def _states(owners: list[Any]) -> dict[str, Any]:
    """Returns the states of the global generators, and of the generators of `owners`."""
    own = [each.get_state() for each in _generators_of(owners)]
    return {"global": Rng().state_dict(), "own": own}


def _set_states(owners: list[Any], states: dict[str, Any]) -> None:
    Rng().load_state_dict(states["global"])
    if len(found := _generators_of(owners)) == len(states["own"]):
        for generator, state in zip(found, states["own"], strict=True):
            generator.set_state(state)


def _generator_owners(trainer: Any) -> list[Any]:
    """Returns the training loaders and their samplers, which may each have a generator."""
    wrapped = [each._sampler for each in _wrappers(trainer)]
    return [*train_loaders(trainer), *_samplers(trainer), *wrapped]


def generators(trainer: Any) -> dict[str, Any]:
    """Returns the states of this rank's global generators, and of those of its training loaders."""
    return _states(_generator_owners(trainer))


def before_wrapper_draws(wrapper: Any) -> None:
    """Notes the generators from which `wrapper` draws its order, or sets them during a resume.

    A loader that resumes draws its order again, several times.
    """
    if wrapper in _redrawing:
        _set_states([wrapper._sampler], _drawn_from[wrapper])
    else:
        _drawn_from[wrapper] = _states([wrapper._sampler])


def rewind(own: dict[str, Any], trainer: Any) -> None:
    """Makes the training loaders draw the order of the epoch that was saved."""
    _set_states(_generator_owners(trainer), own["epoch_start"] or own["generators"])
    for wrapper, states in zip(_wrappers(trainer), own["wrappers"], strict=False):
        if states is not None:
            _drawn_from[wrapper] = states
            _redrawing.add(wrapper)


def restore(own: dict[str, Any], trainer: Any) -> None:
    """Sets the generators as they were at the save."""
    _redrawing.clear()
    _set_states(_generator_owners(trainer), own["generators"])
    trainer.fit_loop._last_train_dl_reload_epoch = own["loaders_made_in_epoch"]


@contextlib.contextmanager
def drawing_from(states: dict[str, Any] | None, trainer: Any) -> Iterator[None]:
    """Sets the generators during the block, if `states` is given."""
    if states is None:
        yield
        return
    before = generators(trainer)
    _set_states(_generator_owners(trainer), states)
    try:
        yield
    finally:
        _set_states(_generator_owners(trainer), before)


def _before_unused_batch(trainer: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """Returns the positions and generators from before a batch that was read ahead, if one was."""
    is_ahead = getattr(trainer.fit_loop._data_fetcher, "batches", None)
    return job_of(trainer).before_fetch if is_ahead else None


def trained_positions(trainer: Any) -> list[Any]:
    """Returns the positions of the stateful loaders after the last batch that training took."""
    loop, last = trainer.fit_loop, job_of(trainer).last_positions
    if before := _before_unused_batch(trainer):
        return before[0]
    if loop._data_fetcher is None and last is not None:
        return last
    return [] if loop._combined_loader is None else list(loop._combined_loader._state_dicts())


def _is_exhausted(trainer: Any) -> bool:
    """Returns whether the training loaders have given all of their data.

    An epoch may also end at `limit_train_batches`, or with the end of another loader.
    """
    loaders = train_loaders(trainer)
    if len(loaders) == 1 and job_of(trainer).has_run_dry:
        return True
    taken = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    stateful = [each for each in loaders if _nesting.is_stateful(each)]
    return all(_length(each) == taken for each in stateful or loaders)


def _length(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader) if isinstance(loader, Sized) else None
    return None


def carry_over(trainer: Any, positions: list[Any], was_exhausted: bool) -> None:
    """Loads those positions from the end of an epoch on which the next epoch may depend."""
    loaders = [each for each in train_loaders(trainer) if _nesting.is_stateful(each)]
    if len(loaders) != len(positions):
        return
    for loader, position in zip(loaders, positions, strict=True):
        dataset = getattr(loader, "dataset", None)
        if can_start_again(loader) and isinstance(dataset, torch.utils.data.IterableDataset):
            # A new iterator keeps only what the data set itself remembers.
            carries = _nesting.is_stateful(dataset)
        else:
            carries = not was_exhausted
        if carries:
            loader.load_state_dict(position)


def with_ranks(checkpoint: dict[str, Any], trainer: Any, *, in_step: bool) -> dict[str, Any]:
    """Returns `checkpoint` with all ranks' generators and positions, gathered on rank 0.

    A checkpoint without optimizer states is returned as it is. For any other, the call is
    collective if `in_step`. Otherwise the other ranks may never come, as after an exception, and
    only their number is recorded.
    """
    if "optimizer_states" not in checkpoint:
        return checkpoint
    ranks: list[Any] = [None] * trainer.world_size
    if in_step or len(ranks) == 1:
        before = _before_unused_batch(trainer)
        # A job that has resumed and not yet trained has still to take up its record.
        ranks[0] = job_of(trainer).own or {
            "generators": generators(trainer),
            "epoch_start": job_of(trainer).epoch_start,
            "before_fetch": before and before[1],
            "is_exhausted": _is_exhausted(trainer),
            "wrappers": [_drawn_from.get(each) for each in _wrappers(trainer)],
            "loaders_made_in_epoch": trainer.fit_loop._last_train_dl_reload_epoch,
            "positions": _positions(checkpoint),
        }
        if len(ranks) > 1 and _loaders.job_size() == len(ranks):
            dist.gather_object(ranks[0], ranks if trainer.is_global_zero else None)
    return checkpoint | {RANKS: ranks}


def _ranks_of_older_checkpoint(path: str) -> int | None:
    """Returns how many ranks saved a checkpoint that has no record per rank, or None if unknown."""
    if not _files.is_native(path):
        return _loaders.ranks_of_dcp(path)
    stored = _checkpoint.open(path)
    return next((stored[name] for name in stored if name.endswith(_loaders.RANKS_KEY)), None)


def take_own(
    checkpoint: dict[str, Any], path: str, trainer: Any, resized_loaders: str
) -> tuple[dict[str, Any] | None, bool | None]:
    """Puts this rank's positions into `checkpoint`, and returns its own record, if it has one.

    The second result says whether the loaders were exhausted. It is None where the positions are
    left to Lightning or dropped.
    """
    ranks, here = checkpoint.pop(RANKS, None), trainer.world_size
    if not isinstance(ranks, list):
        ranks = None
    if trainer.state.fn != "fit":
        return None, None
    if ranks and len(ranks) == here and all(ranks):
        own: dict[str, Any] = ranks[trainer.global_rank]
        for keys, position in own["positions"]:
            put(checkpoint, keys, position)
        return own, _were_exhausted(checkpoint, [own], trainer)
    positions = _positions(checkpoint)
    if not positions:
        return None, None
    saved_on = len(ranks) if ranks else _ranks_of_older_checkpoint(path)
    if saved_on in (None, here):
        return None, None
    were_exhausted = _were_exhausted(checkpoint, ranks, trainer)
    if resized_loaders == "first":
        return None, were_exhausted
    has_begun = _at(checkpoint, (*_BATCHES, "total", "ready"))
    if has_begun and not were_exhausted and resized_loaders == "refuse":
        name = None
        for key in positions[0][0]:
            name = child(name, key)
        raise InvalidArgumentError(
            f"{path}: {name!r} is a data loader's position before the end of its data on "
            f"{saved_on} rank{'s' * (saved_on != 1)}, and does not say how {here} should go on. "
            f"Resume on {saved_on}. To read the data from its beginning again, give "
            "CheckpointIO(resized_loaders='restart'), or 'first' if the loader handles the change "
            "itself."
        )
    for keys, position in positions:
        put(checkpoint, keys, type(position)())
    return None, None


def _were_exhausted(checkpoint: dict[str, Any], ranks: list[Any] | None, trainer: Any) -> bool:
    """Returns whether the loaders of all `ranks` had given all of their data at the save."""
    if ranks and all(each and "is_exhausted" in each for each in ranks):
        return all(each["is_exhausted"] for each in ranks)
    # Lightning's own flag is also set where a limit ends the epoch.
    limit = trainer.limit_train_batches
    is_unlimited = isinstance(limit, float) and limit == 1
    return is_unlimited and bool(_at(checkpoint, (*_BATCHES, "is_last_batch")))


def can_start_again(loader: Any) -> bool:
    """Returns whether a second iter() is known to give a whole epoch, and to skip none."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        return False
    return not _nesting.is_stateful(loader) or type(loader).__module__.startswith("torchdata.")
