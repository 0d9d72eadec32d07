"""What each rank has of its own in a Trainer: random generators and the positions of loaders.

Lightning saves no generator, and gives rank 0's positions to all ranks, however many there are.
"""

import os
from typing import Any

import torch
import torch.distributed as dist

from shardkeep import _checkpoint, _lightning_files, _loaders, _nesting
from shardkeep._errors import InvalidArgumentError
from shardkeep._generators import Rng
from shardkeep._lightning_values import RANKS, Keys, find, put

_TRAIN_LOADERS = ("loops", "fit_loop", "state_dict", "combined_loader")


def _at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _positions(checkpoint: dict[str, Any]) -> list[tuple[Keys, Any]]:
    """Returns those that Lightning has collected, and torchdata's in any other state."""
    collected = _at(checkpoint, _TRAIN_LOADERS)
    others = {key: item for key, item in checkpoint.items() if key not in ("loops", RANKS)}
    return [(_TRAIN_LOADERS, collected)] * bool(collected) + [*find(others, _loaders.is_position)]


def train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _loader_generators(trainer: Any) -> list[torch.Generator]:
    found = []
    for loader in train_loaders(trainer):
        batches = getattr(loader, "batch_sampler", None)
        owners = loader, getattr(loader, "sampler", None), getattr(batches, "sampler", None)
        found += [getattr(owner, "generator", None) for owner in owners]
    return [each for each in found if isinstance(each, torch.Generator)]


def with_ranks(checkpoint: dict[str, Any], trainer: Any, *, in_step: bool) -> dict[str, Any]:
    """Returns `checkpoint`, with what each rank has of its own on rank 0.

    It is collective if `in_step`. Otherwise the other ranks may never come, as after an exception,
    and only their number is recorded.
    """
    if "optimizer_states" not in checkpoint:
        return checkpoint
    ranks: list[Any] = [None] * trainer.world_size
    if in_step or len(ranks) == 1:
        ranks[0] = {
            "rng": Rng().state_dict(),
            "loader_generators": [each.get_state() for each in _loader_generators(trainer)],
            "positions": _positions(checkpoint),
        }
        if len(ranks) > 1 and _loaders.job_size() == len(ranks):
            dist.gather_object(ranks[0], ranks if trainer.is_global_zero else None)
    return checkpoint | {RANKS: ranks}


def _ranks_of_older_checkpoint(path: str) -> int | None:
    if not _lightning_files.is_native(path):
        return _loaders.ranks_of_dcp(path)
    stored = _checkpoint.open(path)
    return next((stored[name] for name in stored if name.endswith(_loaders.RANKS_KEY)), None)


def take_own(
    checkpoint: dict[str, Any], path: Any, trainer: Any, resized_loaders: str
) -> dict[str, Any] | None:
    """Puts this rank's positions into `checkpoint`, and returns what `restore` takes, if anything."""
    ranks, here = checkpoint.pop(RANKS, None), trainer.world_size
    if not isinstance(ranks, list):
        ranks = None
    if trainer.state.fn != "fit":
        return None
    if ranks and len(ranks) == here and all(ranks):
        own: dict[str, Any] = ranks[trainer.global_rank]
        for keys, position in own["positions"]:
            put(checkpoint, keys, position)
        return own
    positions = _positions(checkpoint)
    if not positions or resized_loaders == "first":
        return None
    saved_on = len(ranks) if ranks else _ranks_of_older_checkpoint(os.fsdecode(path))
    if saved_on in (None, here):
        return None
    progress = _at(checkpoint, ("loops", "fit_loop", "epoch_loop.batch_progress"))
    is_within_epoch = progress["current"]["ready"] and not progress["is_last_batch"]
    if is_within_epoch and resized_loaders == "refuse":
        name = None
        for key in positions[0][0]:
            name = _nesting.child(name, key)
        raise InvalidArgumentError(
            f"{os.fsdecode(path)}: {name!r} is a data loader's position within an epoch on "
            f"{saved_on} rank{'s' * (saved_on != 1)}, and does not say how {here} should go on. "
            f"Resume on {saved_on}, or from the end of an epoch. To start the loader anew, give "
            "CheckpointIO(resized_loaders='restart'). If it handles the change itself, give 'first'."
        )
    for keys, position in positions:
        put(checkpoint, keys, type(position)())
    return None


def restore(own: dict[str, Any], trainer: Any) -> None:
    """Sets this rank's generators, once the Trainer has drawn all that it draws at its start."""
    Rng().load_state_dict(own["rng"])
    generators = _loader_generators(trainer)
    if len(generators) == len(own["loader_generators"]):
        for generator, state in zip(generators, own["loader_generators"], strict=True):
            generator.set_state(state)


def can_start_again(loader: Any) -> bool:
    """Returns whether a second iter() is known to give a whole epoch, and to skip none."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        return False
    return not _nesting.is_stateful(loader) or type(loader).__module__.startswith("torchdata.")
