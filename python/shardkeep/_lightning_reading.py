"""Reading a checkpoint whole, in the form that Lightning's own loader returns."""

import os
import pickle
from collections.abc import Callable
from typing import Any

from shardkeep import _checkpoint, _lightning_files, _lightning_values
from shardkeep._arguments import PathLike, Patterns
from shardkeep._errors import CorruptError, Error
from shardkeep._lightning_values import BUFFERS, PICKLES, RANKS
from shardkeep._load import load
from shardkeep._tools import verify


def buffer_names(path: PathLike) -> list[str]:
    """Returns the names whose first copy serves where the ranks cannot each get their own.

    Lightning's own checkpoints keep only one rank's buffers.
    """
    return list(_checkpoint.open(path).get(BUFFERS, ()))


def read(
    path: PathLike,
    map_location: Any,
    weights_only: bool | None,
    *,
    may_keep_data: bool,
    include: Patterns = (),
    exclude: Patterns = (),
) -> dict[str, Any]:
    """Returns the checkpoint at `path`, as Shardkeep reads it."""
    first = () if include or exclude else buffer_names(path)
    state = load(path, include=include, exclude=exclude, take_first=first, framework="torch")
    return _lightning_values.unpack(state, map_location, weights_only, may_keep_data=may_keep_data)


def read_hyperparameters(path: PathLike) -> dict[str, Any]:
    """Returns the module's hyperparameters under `weights_only=True`, and reads no weights."""
    key, stored = "hyper_parameters", _checkpoint.open(path)
    tops = {name.partition(".")[0] for name in stored}
    if key not in tops:
        return {}
    include = [key if key in stored else f"{key}.*", *([f"{PICKLES}.*"] * (PICKLES in tops))]
    found: dict[str, Any] = read(path, None, True, may_keep_data=False, include=include)[key]
    return found


def read_any(
    path: PathLike,
    map_location: Any,
    weights_only: bool | None,
    by_lightning: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """As `read`, but leaves a URL and a file that Lightning has written to `by_lightning`."""
    _lightning_files.wait()
    if "://" in os.fsdecode(path):
        return by_lightning()
    if not os.path.isfile(path) or not _is_lightnings_file(path):
        return read(path, map_location, weights_only, may_keep_data=True)
    if not (report := verify(path)):  # torch.load does not check the file's checksums.
        raise CorruptError(
            f"{report.damage[0].message} Copy it again, or resume from an earlier checkpoint."
        )
    try:
        return by_lightning()
    except pickle.UnpicklingError:
        data = read(path, map_location, weights_only, may_keep_data=True)
        if not all(_lightning_values.is_enough_to_resume(data, (key,)) for key in data):
            raise
        return data


def _is_lightnings_file(path: PathLike) -> bool:
    """Returns False for a file of another format, and for one that was converted from ours."""
    try:
        stored = _checkpoint.open(path)
    except Error:
        return False  # The read says what is wrong with it.
    return stored.format == "torch" and not any(n.startswith((PICKLES, RANKS)) for n in stored)
